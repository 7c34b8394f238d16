//! Directories that are not inside a collection: projects, searches and the top of a mount.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

use super::Error;
use crate::commit::Collection;

/// What a name in a view leads to. Times are nanoseconds since the Unix epoch.
#[derive(Clone)]
pub enum Entry {
    /// The same directory is the same `Arc` for as long as anyone holds it.
    View(Arc<dyn View>),
    /// Its tree is not loaded until something in it is asked for.
    Collection { collection: Arc<Collection>, mtime: i64 },
    /// A read-only file.
    Text(Bytes),
}

/// The kernel keeps a view's answers for half a second and is never told of changes, so a view
/// must answer most calls from memory.
#[async_trait]
pub trait View: Send + Sync {
    async fn lookup(&self, name: &str) -> Result<Entry, Error>;

    async fn list(&self) -> Result<Vec<(String, Entry)>, Error>;

    async fn make_dir(&self, _name: &str) -> Result<Entry, Error> {
        Err(Error::NotPermitted)
    }

    /// Whatever is still queued for a collection has been stored before this is called.
    async fn remove_dir(&self, _name: &str) -> Result<(), Error> {
        Err(Error::NotPermitted)
    }

    /// Moves an entry to `target`, which may be this view.
    async fn rename(&self, _name: &str, _target: &dyn View, _new_name: &str) -> Result<(), Error> {
        Err(Error::NotPermitted)
    }

    /// The uuid of the project or user whose contents these are.
    fn project(&self) -> Option<String> {
        None
    }

    /// Whether its mode shows that entries can be made in it.
    fn is_writable(&self) -> bool {
        false
    }

    fn mtime(&self) -> i64;
}
