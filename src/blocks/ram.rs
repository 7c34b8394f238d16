//! Verified blocks in memory, in whatever part of the budget the writers leave.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::memory::{Memory, OVERHEAD};
use super::page::{self, PAGE};
use crate::manifest::BlockId;

/// A whole block. Every page but the last is full.
#[derive(Clone)]
pub(super) struct Pages(pub Arc<[Bytes]>);

impl Pages {
    pub fn read(&self, range: Range<usize>, out: &mut Vec<Bytes>) {
        out.extend((range.start / PAGE..range.end.div_ceil(PAGE)).map(|index| {
            let start = index * PAGE;
            self.0[index].slice(range.start.saturating_sub(start)..(range.end - start).min(PAGE))
        }));
    }
}

pub(super) struct RamCache {
    memory: Arc<Memory>,
    state: Mutex<State>,
    released: Notify,
}

struct State {
    blocks: LruCache<BlockId, Pages>,
    size: usize,
    /// Set aside for downloads.
    reserved: usize,
}

fn cost(id: BlockId) -> usize {
    id.size as usize + OVERHEAD
}

impl RamCache {
    pub fn new(memory: Arc<Memory>) -> Self {
        let state = State { blocks: LruCache::unbounded(), size: 0, reserved: 0 };
        Self { memory, state: Mutex::new(state), released: Notify::new() }
    }

    pub fn size(&self) -> usize {
        self.state.lock().size
    }

    pub fn get(&self, id: BlockId) -> Option<Pages> {
        self.state.lock().blocks.get(&id).cloned()
    }

    pub fn insert(&self, id: BlockId, pages: Pages) {
        let mut state = self.state.lock();
        if state.blocks.put(id, pages).is_none() {
            state.size += cost(id);
        }
        self.evict(&mut state, 1);
    }

    /// Keeps a block that was just written.
    pub fn insert_whole(&self, id: BlockId, bytes: &Bytes) {
        self.insert(id, Pages(bytes.chunks(PAGE).map(|page| bytes.slice_ref(page)).collect()));
    }

    /// Makes way for writers. The latest block stays, or a copy would fetch it anew for each read.
    pub fn trim(&self) {
        self.evict(&mut self.state.lock(), 1);
    }

    /// Waits for room to download into. A lone download always gets it, so none waits on a writer.
    pub async fn reserve(&self, bytes: usize) -> Reservation<'_> {
        loop {
            let released = pin!(self.released.notified());
            {
                let mut state = self.state.lock();
                if state.reserved == 0 || state.reserved + bytes <= self.memory.left_by_writers() {
                    state.reserved += bytes;
                    self.evict(&mut state, 0);
                    return Reservation { cache: self, bytes };
                }
            }
            released.await;
        }
    }

    fn evict(&self, state: &mut State, spared: usize) {
        let room = self.memory.left_by_writers();
        while state.size + state.reserved > room
            && state.blocks.len() > spared
            && let Some((id, _)) = state.blocks.pop_lru()
        {
            state.size -= cost(id);
        }
        page::limit_spare(room.saturating_sub(state.size));
    }
}

pub(super) struct Reservation<'a> {
    cache: &'a RamCache,
    bytes: usize,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.cache.state.lock().reserved -= self.bytes;
        self.cache.released.notify_waiters();
    }
}
