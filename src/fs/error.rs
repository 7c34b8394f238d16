//! Why a filesystem call failed.

use crate::commit::{self, Refusal};
use crate::{arvados, blocks, tokens};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("no such file or directory")]
    NotFound,
    #[error("the name is taken")]
    Exists,
    #[error("the directory is not empty")]
    NotEmpty,
    #[error("not a directory")]
    NotADirectory,
    #[error("is a directory")]
    IsADirectory,
    #[error("a collection or project cannot do that")]
    NotPermitted,
    #[error("permission denied")]
    Denied,
    #[error("read-only")]
    ReadOnly,
    #[error("not supported here")]
    Unsupported,
    #[error("invalid argument")]
    Invalid,
    #[error("the name is not valid in the mount's encoding")]
    InvalidName,
    #[error("the name or path is too long")]
    NameTooLong,
    #[error("the file would be too large")]
    TooLarge,
    #[error("the source and the destination are too far apart to rename")]
    CrossDevice,
    #[error("the file was replaced by another writer")]
    Stale,
    #[error("another writer changed the file, and --on-conflict is reject")]
    Clash,
    #[error("not an open file")]
    BadHandle,
    #[error("no such attribute")]
    NoAttribute,
    #[error("the attributes would be too large")]
    AttributesFull,
    #[error("past the end of the file")]
    PastEnd,
    #[error("interrupted")]
    Interrupted,
    #[error(transparent)]
    Token(#[from] tokens::Error),
    #[error(transparent)]
    Store(commit::Error),
}

impl From<commit::Error> for Error {
    fn from(error: commit::Error) -> Self {
        match error {
            commit::Error::Refused(Refusal::Exists) => Self::Exists,
            commit::Error::Refused(Refusal::NotFound) => Self::NotFound,
            commit::Error::Refused(Refusal::NotEmpty) => Self::NotEmpty,
            commit::Error::Refused(Refusal::NotADirectory) => Self::NotADirectory,
            commit::Error::Refused(Refusal::Clash) => Self::Clash,
            commit::Error::Immutable | commit::Error::Remote(_) => Self::ReadOnly,
            error => Self::Store(error),
        }
    }
}

impl From<arvados::Error> for Error {
    fn from(error: arvados::Error) -> Self {
        Self::Store(error.into())
    }
}

impl From<blocks::Error> for Error {
    fn from(error: blocks::Error) -> Self {
        match error {
            blocks::Error::TooLarge => Self::TooLarge,
            error => Self::Store(error.into()),
        }
    }
}
