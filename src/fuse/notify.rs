//! Invalidating the kernel's caches without ever waiting on it in a handler.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use fuser::{INodeNo, Notifier};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::fs::{Ino, Kernel, Pending};

type Names = HashMap<Vec<u8>, Pending>;

/// Failures are ignored throughout: they mean that the kernel has nothing cached, or has unmounted.
pub(super) struct Invalidator {
    notifier: Notifier,
    runtime: Handle,
    /// By directory. Each has its own thread, so one whose lock is held delays no other.
    names: Arc<Mutex<HashMap<Ino, Names>>>,
    attributes: Arc<Mutex<HashSet<Ino>>>,
}

impl Invalidator {
    pub fn new(notifier: Notifier) -> Self {
        Self {
            notifier,
            runtime: Handle::current(),
            names: Arc::default(),
            attributes: Arc::default(),
        }
    }
}

impl Kernel for Invalidator {
    fn forget_attributes(&self, ino: Ino) {
        /// An answer that is on its way to the kernel may still bring it the old ones.
        const AGAIN_AFTER: Duration = Duration::from_millis(250);
        let _ = self.notifier.inval_inode(INodeNo(ino), -1, 0);
        let mut attributes = self.attributes.lock();
        if attributes.insert(ino) && attributes.len() == 1 {
            let (notifier, attributes) = (self.notifier.clone(), self.attributes.clone());
            self.runtime.spawn(async move {
                tokio::time::sleep(AGAIN_AFTER).await;
                let inos = std::mem::take(&mut *attributes.lock());
                inos.into_iter().for_each(|ino| drop(notifier.inval_inode(INodeNo(ino), -1, 0)));
            });
        }
    }

    fn forget_name(&self, parent: Ino, name: &[u8], pending: Pending) {
        let mut by_directory = self.names.lock();
        let has_thread = by_directory.contains_key(&parent);
        by_directory.entry(parent).or_default().entry(name.to_owned()).or_insert(pending);
        if has_thread {
            return;
        }
        let (notifier, by_directory) = (self.notifier.clone(), self.names.clone());
        self.runtime.spawn_blocking(move || {
            let next = || {
                let mut by_directory = by_directory.lock();
                let names = by_directory.remove(&parent).filter(|names| !names.is_empty())?;
                by_directory.insert(parent, Names::new());
                Some(names)
            };
            for (name, _pending) in std::iter::from_fn(next).flatten() {
                // Expiry spares what is mounted on the name. Kernels before 6.2 do not have it.
                let (parent, name) = (INodeNo(parent), OsStr::from_bytes(&name));
                let _ = notifier
                    .expire_entry(parent, name)
                    .or_else(|_| notifier.inval_entry(parent, name));
            }
        });
    }

    fn keep_data(&self, ino: Ino, data: &[u8]) {
        let _ = self.notifier.store(INodeNo(ino), 0, data);
    }

    fn forget_data(&self, ino: Ino, range: Range<u64>) {
        let _ = self.notifier.inval_inode(
            INodeNo(ino),
            range.start as i64,
            (range.end - range.start) as i64,
        );
    }
}
