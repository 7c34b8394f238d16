//! Finding a block in the caches, or fetching it once for all who want it.

use std::collections::{HashMap, HashSet};
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinHandle;

use super::disk::Entry;
use super::download::Use;
use super::ram::Pages;
use super::{Blocks, Error, zeros};
use crate::manifest::{BlockId, Extent, Locator};

/// Each download takes a socket and a file, and all must fit under `ulimit -n 256`.
const WANTED_SLOTS: usize = 16;
const AHEAD_SLOTS: usize = 32;
/// A block that could not be fetched is not fetched ahead again for this long.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);
const FAILURES_REMEMBERED: NonZero<usize> = NonZero::new(256).unwrap();

/// A verified block.
#[derive(Clone)]
pub(super) enum Block {
    Ram(Pages),
    Disk(Arc<Entry>),
}

type Fetch = Shared<BoxFuture<'static, Result<Block, Error>>>;

pub(super) struct Fetches {
    running: Mutex<HashMap<BlockId, Fetch>>,
    failed: Mutex<LruCache<BlockId, Instant>>,
    /// Apart, so that a read never queues behind guesses.
    wanted: Arc<Semaphore>,
    ahead: Arc<Semaphore>,
    pub hits: AtomicU64,
    pub misses: AtomicU64,
}

impl Default for Fetches {
    fn default() -> Self {
        Self {
            running: Mutex::default(),
            failed: Mutex::new(LruCache::new(FAILURES_REMEMBERED)),
            wanted: Arc::new(Semaphore::new(WANTED_SLOTS)),
            ahead: Arc::new(Semaphore::new(AHEAD_SLOTS)),
            hits: 0.into(),
            misses: 0.into(),
        }
    }
}

/// Small blocks cost round trips rather than bandwidth, so more of them go at once.
fn slots_for(id: BlockId) -> u32 {
    if is_small(id) { 1 } else { 2 }
}

fn is_small(id: BlockId) -> bool {
    id.size <= 4 << 20
}

impl Blocks {
    /// Fetches blocks in the background, in order, as far as half of the cache holds them.
    pub fn prefetch(&self, blocks: impl IntoIterator<Item = Arc<Locator>>) {
        self.sweep(blocks, self.cache_size() / 2, Use::Soon);
    }

    /// Returns when the disk cache has the block, and tells whether it had to be fetched.
    pub async fn warm(&self, locator: &Arc<Locator>) -> Result<bool, Error> {
        let disk = self.0.disk.as_ref().ok_or(Error::NoDiskCache)?;
        if needs_no_fetch(locator) || self.on_disk(locator).is_some() {
            return Ok(false);
        }
        let _slot = self.0.fetches.wanted.acquire().await;
        self.download_to_disk(disk, locator, false).await.map(|_| true)
    }

    pub(super) fn sweep(
        &self,
        blocks: impl IntoIterator<Item = Arc<Locator>>,
        mut room: u64,
        usage: Use,
    ) -> JoinHandle<()> {
        let mut seen = HashSet::new();
        let blocks = blocks.into_iter().filter(|block| seen.insert(block.id()));
        let fitting = blocks.map_while(|block| {
            room = room.checked_sub(block.id().size.into())?;
            Some(block)
        });
        let (this, fitting) = (self.clone(), Vec::from_iter(fitting));
        self.0.runtime.spawn(async move {
            for block in fitting {
                let slots =
                    this.0.fetches.ahead.clone().acquire_many_owned(slots_for(block.id())).await;
                if this.is_worth_prefetching(&block) {
                    let usage = if is_small(block.id()) { Use::Soon } else { usage };
                    drop(this.fetch(&block, slots.ok(), usage));
                }
            }
        })
    }

    pub(super) fn can_prefetch(&self) -> bool {
        self.0.fetches.ahead.available_permits() > 0
    }

    /// Returns false if too many downloads are under way.
    pub(super) fn try_prefetch(&self, block: &Arc<Locator>, usage: Use) -> bool {
        let slots = self.0.fetches.ahead.clone().try_acquire_many_owned(slots_for(block.id()));
        slots.map(|slots| drop(self.fetch(block, Some(slots), usage))).is_ok()
    }

    /// Also marks the block as recently used.
    pub(super) fn is_cached(&self, locator: &Locator) -> bool {
        needs_no_fetch(locator) || self.cached(locator).is_some()
    }

    pub(super) async fn read_extent(
        &self,
        extent: &Extent,
        out: &mut Vec<Bytes>,
    ) -> Result<(), Error> {
        let locator = &extent.block;
        if needs_no_fetch(locator) {
            out.extend(zeros::bytes(extent.len.into()));
            return Ok(());
        }
        let range = extent.offset as usize..(extent.offset + extent.len) as usize;
        let (fetches, mut block) = (&self.0.fetches, self.cached(locator));
        if block.is_some() { &fetches.hits } else { &fetches.misses }.fetch_add(1, Relaxed);
        // A damaged copy on disk is replaced once. After that the disk is not trusted with it.
        for _ in 0..2 {
            let found = match block.take() {
                Some(block) => block,
                None => self.fetch(locator, None, Use::Soon).await?,
            };
            let entry = match found {
                Block::Disk(entry) => entry,
                Block::Ram(pages) => {
                    pages.read(range, out);
                    return Ok(());
                }
            };
            match entry.read(range.clone(), &self.0.runtime).await {
                Ok(chunks) => {
                    out.extend(chunks);
                    return Ok(());
                }
                Err(error) => self.0.disk.iter().for_each(|disk| disk.discard(&entry, &error)),
            }
        }
        let (blocks, locator) = (self.clone(), locator.clone());
        let download = self.0.runtime.spawn(async move { blocks.download_to_ram(&locator).await });
        download.await.map_err(|_| Error::Aborted)??.read(range, out);
        Ok(())
    }

    fn cached(&self, locator: &Locator) -> Option<Block> {
        let in_ram = self.0.ram.get(locator.id()).map(Block::Ram);
        in_ram.or_else(|| self.on_disk(locator).map(Block::Disk))
    }

    fn on_disk(&self, locator: &Locator) -> Option<Arc<Entry>> {
        self.0.disk.as_ref()?.find(self.key(locator))
    }

    pub(super) fn is_worth_prefetching(&self, locator: &Locator) -> bool {
        let fetches = &self.0.fetches;
        let failed_at = fetches.failed.lock().peek(&locator.id()).copied();
        let is_running = fetches.running.lock().contains_key(&locator.id());
        !is_running
            && failed_at.is_none_or(|at| at.elapsed() > PAUSE_AFTER_FAILURE)
            && !self.is_cached(locator)
    }

    /// Joins the block's download, or starts it. It goes on even if nobody waits.
    fn fetch(
        &self,
        locator: &Arc<Locator>,
        slots: Option<OwnedSemaphorePermit>,
        usage: Use,
    ) -> Fetch {
        let start = || {
            let (blocks, locator) = (self.clone(), locator.clone());
            let task = self.0.runtime.spawn(async move {
                let fetches = &blocks.0.fetches;
                let _slots = match slots {
                    Some(slots) => Some(slots),
                    None => fetches.wanted.clone().acquire_owned().await.ok(),
                };
                let outcome = match blocks.cached(&locator) {
                    Some(block) => Ok(block),
                    None => blocks.download(&locator, usage).await,
                };
                if outcome.is_err() {
                    fetches.failed.lock().put(locator.id(), Instant::now());
                }
                fetches.running.lock().remove(&locator.id());
                outcome
            });
            task.map(|outcome| outcome.unwrap_or(Err(Error::Aborted))).boxed().shared()
        };
        self.0.fetches.running.lock().entry(locator.id()).or_insert_with(start).clone()
    }
}

fn needs_no_fetch(locator: &Locator) -> bool {
    locator.id() == BlockId::EMPTY || zeros::is_zeros(locator.id())
}
