//! Why a change was not stored, or a collection not read.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{arvados, blocks, manifest};

/// The collection's state rules a change out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("the name is taken")]
    Exists,
    #[error("no such file or directory")]
    NotFound,
    #[error("the directory is not empty")]
    NotEmpty,
    #[error("not a directory")]
    NotADirectory,
    #[error("another writer changed the file, and --on-conflict is reject")]
    Clash,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Api(#[from] arvados::Error),
    #[error(transparent)]
    Blocks(#[from] blocks::Error),
    #[error(
        "collection {0} does not exist, is in the trash, or is not readable with this API token"
    )]
    NoCollection(String),
    #[error("the manifest of collection {0} is malformed: {1}")]
    Manifest(String, manifest::ParseError),
    #[error("collection {0}: {1}")]
    Changes(String, manifest::DeltaError),
    #[error("a collection that is named by its hash cannot change")]
    Immutable,
    #[error("collection {0} is another cluster's: set ARVADOS_API_HOST to that one to write to it")]
    Remote(String),
    #[error("--conditional-put-mode is mandate_token and no token was granted: {0}")]
    NoToken(String),
    #[error("the server has not answered an update")]
    Unanswered,
    #[error("the update may or may not have been stored: {0}")]
    InDoubt(Box<Error>),
    #[error(
        "{cause}. The changes are safe in {journal:?}. To send them, run `keepfs sync \
         keep:{collection}` on this host, or mount the collection again"
    )]
    Unsent { journal: PathBuf, collection: String, cause: Box<Error> },
    #[error("{path:?} was not stored in {collection}: {cause}{}", .saved.as_ref().map(|saved| format!(". Its bytes are in {saved:?}")).unwrap_or_default())]
    NotStored { collection: String, path: String, saved: Option<PathBuf>, cause: Box<Error> },
    #[error(
        "{changes} changes stay in {journal:?}, since the server refuses the signatures of their \
         blocks. Send them with the API token that wrote them, before those expire"
    )]
    OtherToken { journal: PathBuf, changes: usize },
    #[error(
        "{missing} of its bytes are in blocks whose signatures have expired, and count as zeros"
    )]
    Expired { missing: u64 },
    #[error("it comes after a file whose signatures have expired")]
    AfterExpired,
    #[error("{changes} changes were not made, since signatures have expired. {journal:?} has them")]
    GivenUp { journal: PathBuf, changes: usize },
    #[error("cannot use the journal {0:?}: {1}")]
    Journal(PathBuf, super::JournalError),
    #[error("{0:?}: {1}")]
    Local(PathBuf, Arc<std::io::Error>),
    #[error("the mount is shutting down")]
    Closed,
}

impl Error {
    pub(super) fn local(path: &Path) -> impl Fn(std::io::Error) -> Self + '_ {
        |error| Self::Local(path.to_owned(), Arc::new(error))
    }

    /// The HTTP status behind this error, if there was one.
    pub fn status(&self) -> Option<u16> {
        match self {
            Self::Api(error) => error.status(),
            Self::Blocks(error) => error.status(),
            Self::Unsent { cause, .. } | Self::NotStored { cause, .. } => cause.status(),
            _ => None,
        }
    }

    /// Whether the store, or the local disk under the journal, has no room.
    pub fn is_full(&self) -> bool {
        match self {
            Self::Api(error) => error.is_full(),
            Self::Blocks(error) => error.is_full(),
            Self::Unsent { cause, .. } => cause.is_full(),
            Self::Local(_, error) => {
                matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT))
            }
            _ => false,
        }
    }

    pub fn is_transient(&self) -> bool {
        match self {
            Self::Api(error) => error.is_transient(),
            Self::Blocks(error) => error.is_transient(),
            Self::Unanswered => true,
            _ => false,
        }
    }

    pub(super) fn may_have_applied(&self) -> bool {
        match self {
            Self::Api(error) => error.may_have_applied(),
            Self::Unanswered | Self::Changes(..) | Self::Manifest(..) => true,
            _ => false,
        }
    }
}
