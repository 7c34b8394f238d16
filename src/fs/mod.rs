//! The filesystem, free of the kernel.
//!
//! A collection's tree, kept by [`crate::commit`], is the truth. Inodes exist for what the kernel
//! has looked up, and each is reconciled with the tree when it is used or the tree changes. An inode
//! with changes that are not stored yet is *local*: it stands as it is until they are.

mod active;
mod attributes;
mod data;
mod error;
mod inodes;
mod kernel;
mod listing;
mod locks;
mod lookup;
mod names;
mod namespace;
mod open;
mod read_ahead;
mod reconcile;
mod rename;
mod save;
mod special;
mod status;
mod view;
pub mod views;
mod volume;

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;

pub use active::Access;
pub use attributes::{Attr, Caller, Kind, SetAttr, SetXattr};
pub use data::Allocate;
pub use error::Error;
pub use inodes::Ino;
use inodes::Inodes;
pub use kernel::{Kernel, Pending};
pub use listing::Listed;
pub use locks::{Lock, LockKind};
pub use names::{MAX_NAME, SYMLINK_SUFFIX};
pub use open::{Caching, OpenFlags, Opened};
pub use rename::RenameMode;
use special::record_text;
pub use special::{REFRESH_FILE, STATUS_FILE, SYNC_FILE};
use status::Counters;
pub use status::{Calls, Space, Status};
pub use view::{Entry, View};

use crate::commit::Collections;

/// A call that has taken this long may be answered with EINTR while its work goes on.
pub const INTERRUPTIBLE_AFTER: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Other users can reach the mount, so default modes let them in.
    pub allow_other: bool,
    /// Whether files named `*.keepfs-symlink` are symlinks.
    pub symlinks: bool,
    /// Of names, as programs see them. The default is UTF-8.
    pub encoding: Option<&'static encoding_rs::Encoding>,
}

pub struct Fs {
    this: Weak<Fs>,
    collections: Collections,
    options: Options,
    inodes: Mutex<Inodes>,
    kernel: OnceLock<Arc<dyn Kernel>>,
    runtime: tokio::runtime::Handle,
    counters: Counters,
}

impl Fs {
    pub fn new(collections: Collections, root: Entry, options: Options) -> Arc<Self> {
        let fs = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            collections,
            options,
            inodes: Mutex::new(Inodes::new(options)),
            kernel: OnceLock::new(),
            runtime: tokio::runtime::Handle::current(),
            counters: Counters::default(),
        });
        fs.with(|inodes| {
            let root = fs.inode_for(inodes, None, "", root);
            inodes[root].lookups = 1;
        });
        fs
    }

    pub fn collections(&self) -> &Collections {
        &self.collections
    }

    /// Stores all that is open or queued. Fails if anything that was ever accepted is not stored.
    pub async fn finish(&self) -> Result<(), Error> {
        self.save_all(None, true).await?;
        Ok(self.collections.finish().await?)
    }

    /// Works on the inodes, and then tells the kernel what that has outdated.
    fn with<T>(&self, work: impl FnOnce(&mut Inodes) -> T) -> T {
        let (result, outdated) = {
            let mut inodes = self.inodes.lock();
            let result = work(&mut inodes);
            inodes.drop_unused();
            let outdated = std::mem::take(&mut inodes.outdated).into_iter();
            (result, Vec::from_iter(outdated.map(|outdated| (outdated, inodes.round.join()))))
        };
        outdated.into_iter().for_each(|(outdated, pending)| self.announce(outdated, pending));
        result
    }

    fn arc(&self) -> Arc<Self> {
        self.this.upgrade().expect("a call is made through the Arc")
    }
}
