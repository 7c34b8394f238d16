//! Telling the kernel that what it has cached is out of date.

use std::ops::Range;

use futures::FutureExt;
use tokio::sync::watch;

use super::{Fs, Ino};
use crate::manifest::Name;

pub trait Kernel: Send + Sync {
    /// Takes effect before it returns, and does not block.
    fn forget_attributes(&self, ino: Ino);

    /// Takes effect later, since it needs the directory's lock, and then drops `pending`.
    fn forget_name(&self, parent: Ino, name: &[u8], pending: Pending);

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

/// Held for as long as the kernel may still show what is outdated.
pub struct Pending {
    _round: watch::Receiver<()>,
}

/// All that became outdated since someone last began to wait for the kernel.
#[derive(Default)]
pub(super) struct Round(watch::Sender<()>);

impl Round {
    pub fn join(&self) -> Pending {
        Pending { _round: self.0.subscribe() }
    }
}

pub(super) const ALL_DATA: Range<u64> = 0..i64::MAX as u64;

impl Fs {
    pub fn attach(&self, kernel: std::sync::Arc<dyn Kernel>) {
        let _ = self.kernel.set(kernel);
    }

    pub(super) fn announce(&self, outdated: Outdated, pending: Pending) {
        match (outdated, self.kernel.get()) {
            (Outdated::Attributes(ino), Some(kernel)) => kernel.forget_attributes(ino),
            (Outdated::Name(parent, name), Some(kernel)) => {
                if let Some(name) = self.options.encode(&name) {
                    kernel.forget_name(parent, &name, pending);
                }
            }
            (Outdated::Data(ino), _) => {
                let fs = self.arc();
                let forget = async move { fs.forget_data(ino, ALL_DATA).await };
                self.runtime.spawn(forget.map(|()| drop(pending)));
            }
            (Outdated::Unknown(ino), _) => {
                let fs = self.arc();
                self.runtime.spawn(async move { fs.catch_up(ino).await }.map(|()| drop(pending)));
            }
            (_, None) => {}
        }
    }

    /// Returns once the kernel shows nothing that was outdated before this call. The caller must
    /// hold no lock that another call may need, the kernel's on a directory included.
    pub(super) async fn wait_for_kernel(&self) {
        // A comparison in the first round may outdate a name in the second.
        for _ in 0..2 {
            // Whoever waits for the next round is to wait for this one too.
            let (round, next) =
                self.with(|inodes| (std::mem::take(&mut inodes.round), inodes.round.join()));
            if round.0.is_closed() {
                return;
            }
            // A task keeps that up even if this caller gives up.
            let wait = async move { round.0.closed().await }.map(|()| drop(next));
            let _ = self.runtime.spawn(wait).await;
        }
    }

    pub(super) async fn forget_data(&self, ino: Ino, range: Range<u64>) {
        if let Some(kernel) = self.kernel.get().cloned() {
            let _ = self.runtime.spawn_blocking(move || kernel.forget_data(ino, range)).await;
        }
    }
}
