//! File data between the kernel and Keep: the memory budget, the caches, read-ahead, packing and
//! upload. Knows no paths.

mod cell;
mod content;
mod disk;
mod download;
mod draft;
mod error;
mod fetch;
mod mapping;
mod memory;
mod pack;
pub mod page;
mod ram;
mod reader;
mod upload;
mod zeros;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

pub use content::{Content, Part};
pub use draft::{Draft, MAX_FILE_SIZE};
pub use error::Error;
pub use pack::Packed;
pub use reader::Reader;

use crate::arvados::Keep;
use crate::manifest::MAX_BLOCK_SIZE;

#[derive(Clone, Debug)]
pub struct Options {
    /// The budget in bytes for all file data in memory, written or read.
    pub memory: u64,
    pub disk_cache: Option<DiskCache>,
}

impl Options {
    pub const DEFAULT_MEMORY: u64 = 384 << 20;
}

impl Default for Options {
    fn default() -> Self {
        Self { memory: Self::DEFAULT_MEMORY, disk_cache: None }
    }
}

/// Blocks are kept in a private folder of `dir`, which all of one user's processes share.
#[derive(Clone, Debug)]
pub struct DiskCache {
    pub dir: PathBuf,
    pub size: u64,
}

/// Sizes are in bytes, and counts run from the start.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Stats {
    pub memory_budget: u64,
    /// Memory that holds bytes which Keep does not have yet.
    pub dirty_bytes: u64,
    /// Blocks cached in memory.
    pub cached_bytes: u64,
    /// Reads that needed no request, and reads that waited for one.
    pub cache_hits: u64,
    pub cache_misses: u64,
    pub gets: u64,
    pub puts: u64,
    pub bytes_received: u64,
    pub bytes_sent: u64,
}

/// The block layer of one process. Cheap to clone, and usable from any thread.
#[derive(Clone)]
pub struct Blocks(Arc<Inner>);

struct Inner {
    keep: Keep,
    runtime: Handle,
    memory: Arc<memory::Memory>,
    ram: ram::RamCache,
    disk: Option<Arc<disk::Disk>>,
    fetches: fetch::Fetches,
    uploads: upload::Uploads,
    /// By address, so that a full budget can make them upload what they hold.
    drafts: Mutex<HashMap<usize, Weak<draft::Shared>>>,
    /// The readers that share the cache.
    readers: AtomicUsize,
}

impl Blocks {
    /// Must be called within a tokio runtime, on which all transfers then run.
    pub fn new(keep: Keep, options: Options) -> Self {
        const LEAST_MEMORY: usize = 8 << 20;
        let budget = usize::try_from(options.memory).unwrap_or(usize::MAX).max(LEAST_MEMORY);
        // Without a disk, a reader needs room for whole blocks, which writers must leave it.
        let for_readers = match options.disk_cache {
            Some(_) => budget / 8,
            None => (budget / 3).min(2 * MAX_BLOCK_SIZE),
        };
        let memory = memory::Memory::new(budget, budget - for_readers);
        Self(Arc::new(Inner {
            keep,
            runtime: Handle::current(),
            ram: ram::RamCache::new(memory.clone()),
            memory,
            disk: options.disk_cache.map(|options| Arc::new(disk::Disk::new(options))),
            fetches: fetch::Fetches::default(),
            uploads: upload::Uploads::default(),
            drafts: Mutex::default(),
            readers: AtomicUsize::new(0),
        }))
    }

    /// How many bytes of blocks the cache can hold.
    pub fn cache_size(&self) -> u64 {
        let in_memory = self.0.memory.left_by_writers() as u64;
        self.0.disk.as_ref().map_or(0, |disk| disk.capacity()).max(in_memory)
    }

    /// Its configured size, or less if the disk lacks the room. This looks at the disk.
    pub fn disk_cache_size(&self) -> u64 {
        self.0.disk.as_ref().map_or(0, |disk| disk.measure())
    }

    pub fn stats(&self) -> Stats {
        let traffic = self.0.keep.traffic();
        Stats {
            memory_budget: self.0.memory.budget as u64,
            dirty_bytes: self.0.memory.dirty() as u64,
            cached_bytes: self.0.ram.size() as u64,
            cache_hits: self.0.fetches.hits.load(Relaxed),
            cache_misses: self.0.fetches.misses.load(Relaxed),
            gets: traffic.gets,
            puts: traffic.puts,
            bytes_received: traffic.bytes_received,
            bytes_sent: traffic.bytes_sent,
        }
    }
}
