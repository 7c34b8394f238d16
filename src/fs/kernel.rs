//! Telling the kernel that what it has cached is out of date.

use std::ops::Range;

use super::{Fs, Ino};
use crate::manifest::Name;

pub trait Kernel: Send + Sync {
    /// Takes effect before it returns, and does not block.
    fn forget_attributes(&self, ino: Ino);

    /// Takes effect later, since it needs the directory's lock.
    fn forget_name(&self, parent: Ino, name: &[u8]);

    /// Puts a whole file into the page cache. No read of it may be under way.
    fn keep_data(&self, ino: Ino, data: &[u8]);

    /// Blocks until the reads and writes of those pages that are under way have been answered.
    fn forget_data(&self, ino: Ino, range: Range<u64>);
}

/// Follow-up work that must not be done under the lock on the inodes.
pub(super) enum Outdated {
    Attributes(Ino),
    Name(Ino, Name),
    Data(Ino),
    /// An open file's extents have changed, and its bytes may have.
    Unknown(Ino),
}

pub(super) const ALL_DATA: Range<u64> = 0..i64::MAX as u64;

impl Fs {
    pub fn attach(&self, kernel: std::sync::Arc<dyn Kernel>) {
        let _ = self.kernel.set(kernel);
    }

    pub(super) fn announce(&self, outdated: Outdated) {
        match (outdated, self.kernel.get()) {
            (Outdated::Attributes(ino), Some(kernel)) => kernel.forget_attributes(ino),
            (Outdated::Name(parent, name), Some(kernel)) => {
                if let Some(name) = self.options.encode(&name) {
                    kernel.forget_name(parent, &name);
                }
            }
            (Outdated::Data(ino), _) => {
                let fs = self.arc();
                self.runtime.spawn(async move { fs.forget_data(ino, ALL_DATA).await });
            }
            (Outdated::Unknown(ino), _) => {
                let fs = self.arc();
                self.runtime.spawn(async move { fs.catch_up(ino).await });
            }
            (_, None) => {}
        }
    }

    pub(super) async fn forget_data(&self, ino: Ino, range: Range<u64>) {
        if let Some(kernel) = self.kernel.get().cloned() {
            let _ = self.runtime.spawn_blocking(move || kernel.forget_data(ino, range)).await;
        }
    }
}
