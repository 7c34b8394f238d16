//! What the threads of one copy share: their work, their progress, and when to stop.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytes::BytesMut;
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressDrawTarget};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::fetcher::{Fetcher, is_lost_block};
use super::local::LastDir;
use crate::blocks::Blocks;
use crate::cli::progress::{self, counted};
use crate::commit;
use crate::manifest::MAX_BLOCK_SIZE;

/// More blocks than this do not move at once anyway.
const MOST_THREADS: u64 = 16;

/// What a thread keeps from one job to the next.
pub struct Thread {
    pub fetcher: Fetcher,
    pub buffer: BytesMut,
    pub last_dir: LastDir,
}

pub struct Transfer {
    pub blocks: Blocks,
    pub stop: CancellationToken,
    runtime: Handle,
    bar: ProgressBar,
    is_quiet: bool,
    started: Instant,
    copied: AtomicU64,
    copied_bytes: AtomicU64,
    skipped: AtomicU64,
    failures: AtomicU64,
}

impl Transfer {
    pub fn new(blocks: Blocks, is_quiet: bool) -> Self {
        let bar = progress::bar(0);
        if is_quiet {
            bar.set_draw_target(ProgressDrawTarget::hidden());
        }
        let (stop, copied, copied_bytes, skipped, failures) = Default::default();
        let (runtime, started) = (Handle::current(), Instant::now());
        Self {
            blocks,
            stop,
            runtime,
            bar,
            is_quiet,
            started,
            copied,
            copied_bytes,
            skipped,
            failures,
        }
    }

    /// Each works on up to a block.
    pub fn threads(&self) -> u64 {
        (self.blocks.stats().memory_budget / MAX_BLOCK_SIZE as u64).clamp(1, MOST_THREADS)
    }

    /// Shares out the jobs in their order.
    pub fn in_parallel<Job: Send>(&self, jobs: Vec<Job>, work: impl Fn(&mut Thread, Job) + Sync) {
        let threads = jobs.len().min(self.threads() as usize);
        let jobs = Mutex::new(jobs.into_iter());
        let next = || jobs.lock().next().filter(|_| !self.stop.is_cancelled());
        std::thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(|| {
                    let fetcher = Fetcher::new(self.blocks.clone());
                    let mut thread = Thread { fetcher, buffer: BytesMut::new(), last_dir: None };
                    std::iter::from_fn(next).for_each(|job| work(&mut thread, job));
                });
            }
        });
    }

    /// Blocks on a request that does no harm if it is abandoned when the copy stops.
    pub fn wait<T, E>(&self, request: impl Future<Output = Result<T, E>>) -> anyhow::Result<T>
    where
        anyhow::Error: From<E>,
    {
        match self.runtime.block_on(self.stop.run_until_cancelled(request)) {
            Some(outcome) => Ok(outcome?),
            None => Err(anyhow::Error::msg("stopped")),
        }
    }

    pub fn wait_to_the_end<T>(&self, request: impl Future<Output = T>) -> T {
        self.runtime.block_on(request)
    }

    /// Reports a failure. The copy goes on with other files, unless they would fare no better.
    pub fn check<T>(&self, outcome: anyhow::Result<T>) -> Option<T> {
        let error = match outcome {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        self.failures.fetch_add(1, Relaxed);
        if !self.stop.is_cancelled() {
            self.bar.suspend(|| eprintln!("keepfs: {error:#}"));
        }
        if is_general(&error) {
            self.stop.cancel();
        }
        None
    }

    pub fn expect(&self, bytes: u64) {
        self.bar.set_length(bytes);
        self.bar.reset();
    }

    pub fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
    }

    pub fn count_copied(&self, bytes: u64) {
        self.copied.fetch_add(1, Relaxed);
        self.copied_bytes.fetch_add(bytes, Relaxed);
    }

    pub fn count_skipped(&self) {
        self.skipped.fetch_add(1, Relaxed);
    }

    /// Prints the totals, and returns whether the copy is complete.
    pub fn conclude(self) -> bool {
        self.bar.finish_and_clear();
        if !self.is_quiet {
            eprintln!(
                "Copied {} ({}) in {:.1} s; {} already there.",
                counted(self.copied.into_inner(), "file"),
                ByteSize(self.copied_bytes.into_inner()),
                self.started.elapsed().as_secs_f64(),
                self.skipped.into_inner(),
            );
        }
        match (self.stop.is_cancelled(), self.failures.into_inner()) {
            (false, 0) => return true,
            (false, count) => {
                eprintln!(
                    "keepfs: the copy is not complete: see the {} above",
                    counted(count, "error")
                )
            }
            (true, _) => eprintln!(
                "keepfs: the copy stopped early. Copy to the same place again to finish it"
            ),
        }
        false
    }
}

/// Whether the trouble is with the server or the disk, and not with one file.
fn is_general(error: &anyhow::Error) -> bool {
    let is_full = |error: &std::io::Error| {
        matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT | libc::EROFS))
    };
    error.downcast_ref().is_some_and(is_full)
        || error.downcast_ref().is_some_and(|error| !is_lost_block(error))
        || error.downcast_ref().is_some_and(|error| !matches!(error, commit::Error::Refused(_)))
}
