//! Why bytes could not be read or stored.

use std::path::PathBuf;
use std::sync::Arc;

use super::MAX_FILE_SIZE;
use crate::arvados;
use crate::manifest::BlockId;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("cannot read block {0}: {1}")]
    Get(BlockId, arvados::Error),
    #[error("cannot store a block: {0}")]
    Put(arvados::Error),
    #[error("cannot use the disk cache in {0:?}: {1}")]
    Cache(PathBuf, Arc<std::io::Error>),
    #[error("there is no disk cache to fill")]
    NoDiskCache,
    #[error("a file can have at most {} TiB", MAX_FILE_SIZE >> 40)]
    TooLarge,
    #[error("the transfer of a block was cut short")]
    Aborted,
}

impl Error {
    fn cause(&self) -> Option<&arvados::Error> {
        match self {
            Self::Get(_, cause) | Self::Put(cause) => Some(cause),
            _ => None,
        }
    }

    /// Keep's HTTP status. After 401 the block's signature needs renewing.
    pub fn status(&self) -> Option<u16> {
        self.cause()?.status()
    }

    pub fn is_full(&self) -> bool {
        self.cause().is_some_and(arvados::Error::is_full)
    }

    pub fn is_transient(&self) -> bool {
        self.cause().is_some_and(arvados::Error::is_transient)
    }
}
