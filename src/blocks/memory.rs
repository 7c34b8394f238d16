//! The memory budget, and the buffers that count against it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use memmap2::MmapMut;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// Large data moves in pages of this size, which are reused: fresh memory costs as much as MD5.
pub(super) const PAGE: usize = 1 << 20;
/// A buffer that outgrows this moves from the heap to a page.
const LARGEST_ON_HEAP: usize = PAGE / 4;
/// What it takes to keep track of a buffer, so that a million tiny writes count too.
pub(super) const OVERHEAD: usize = 256;
/// Pages that nobody wanted for this long go back to the system.
const IDLE_TIME: Duration = Duration::from_secs(5);

pub(super) struct Memory {
    pub budget: usize,
    /// The part of the budget that writers may take.
    pub dirty_limit: usize,
    dirty: AtomicUsize,
    spare: Mutex<Spare>,
    /// Signalled when a waiting writer should look again.
    pub relief: Notify,
}

#[derive(Default)]
struct Spare {
    pages: Vec<MmapMut>,
    was_used: bool,
}

impl Memory {
    pub fn new(budget: usize, dirty_limit: usize) -> Arc<Self> {
        let (dirty, spare, relief) = Default::default();
        let memory = Arc::new(Self { budget, dirty_limit, dirty, spare, relief });
        let weak = Arc::downgrade(&memory);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(IDLE_TIME).await;
                let Some(memory) = weak.upgrade() else { return };
                if !std::mem::take(&mut memory.spare.lock().was_used) {
                    memory.limit_spare(0);
                }
            }
        });
        memory
    }

    pub fn dirty(&self) -> usize {
        self.dirty.load(SeqCst)
    }

    pub fn admits_writers(&self) -> bool {
        self.dirty() < self.dirty_limit
    }

    pub fn left_by_writers(&self) -> usize {
        self.budget.saturating_sub(self.dirty())
    }

    pub fn limit_spare(&self, bytes: usize) {
        self.spare.lock().pages.truncate(bytes / PAGE);
    }

    /// A buffer for bytes that are yet to be stored, which is charged to the writers.
    pub fn dirty_buffer(self: &Arc<Self>, expected: usize) -> Buffer {
        let mut buffer = self.buffer(expected);
        buffer.charged = Some(0);
        buffer.settle_charge();
        buffer
    }

    /// A buffer that its user has accounted for.
    pub fn buffer(self: &Arc<Self>, expected: usize) -> Buffer {
        let storage = match expected {
            ..=LARGEST_ON_HEAP => Storage::Heap(Vec::with_capacity(expected)),
            _ => Storage::Page(self.page(), 0),
        };
        Buffer { memory: self.clone(), storage, charged: None }
    }

    fn page(&self) -> MmapMut {
        let mut spare = self.spare.lock();
        spare.was_used = true;
        let page = spare.pages.pop();
        drop(spare);
        page.unwrap_or_else(|| {
            let fresh = memmap2::MmapOptions::new().len(PAGE).populate().map_anon();
            fresh.unwrap_or_else(|_| {
                std::alloc::handle_alloc_error(std::alloc::Layout::new::<[u8; PAGE]>())
            })
        })
    }

    fn refund(&self, bytes: usize) {
        let before = self.dirty.fetch_sub(bytes, SeqCst);
        if before >= self.dirty_limit && before - bytes < self.dirty_limit {
            self.relief.notify_waiters();
        }
    }
}

/// Up to a page of bytes.
pub(super) struct Buffer {
    memory: Arc<Memory>,
    storage: Storage,
    charged: Option<usize>,
}

enum Storage {
    Heap(Vec<u8>),
    Page(MmapMut, usize),
}

impl Buffer {
    pub fn len(&self) -> usize {
        self.as_ref().len()
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        match &mut self.storage {
            Storage::Heap(heap) if heap.len() + bytes.len() <= LARGEST_ON_HEAP => {
                heap.extend_from_slice(bytes);
            }
            Storage::Heap(heap) => {
                let earlier = std::mem::take(heap);
                self.storage = Storage::Page(self.memory.page(), 0);
                self.extend(&earlier);
                self.extend(bytes);
            }
            Storage::Page(page, len) => {
                page[*len..][..bytes.len()].copy_from_slice(bytes);
                *len += bytes.len();
            }
        }
        self.settle_charge();
    }

    /// Takes the length that it was made for. The caller must overwrite all of it.
    pub fn with_len(mut self, wanted: usize) -> Self {
        match &mut self.storage {
            Storage::Heap(heap) => heap.resize(wanted, 0),
            Storage::Page(_, len) => *len = wanted,
        }
        self
    }

    /// The memory stays charged until the last slice of the result is dropped.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    /// Like `freeze`, but first gives up a page that is mostly empty.
    pub fn freeze_compactly(mut self) -> Bytes {
        if matches!(self.storage, Storage::Page(_, len) if len < PAGE / 2) {
            self.replace_storage(Storage::Heap(self.as_ref().to_vec()));
            self.settle_charge();
        }
        self.freeze()
    }

    fn replace_storage(&mut self, storage: Storage) {
        if let Storage::Page(page, _) = std::mem::replace(&mut self.storage, storage) {
            self.memory.spare.lock().pages.push(page);
        }
    }

    fn settle_charge(&mut self) {
        let Some(charged) = &mut self.charged else { return };
        let cost = match &self.storage {
            Storage::Heap(heap) => heap.capacity() + OVERHEAD,
            Storage::Page(..) => PAGE,
        };
        if cost > *charged {
            self.memory.dirty.fetch_add(cost - *charged, SeqCst);
        } else if cost < *charged {
            self.memory.refund(*charged - cost);
        }
        *charged = cost;
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        match &self.storage {
            Storage::Heap(heap) => heap,
            Storage::Page(page, len) => &page[..*len],
        }
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Heap(heap) => heap,
            Storage::Page(page, len) => &mut page[..*len],
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.replace_storage(Storage::Heap(Vec::new()));
        if let Some(charged) = self.charged {
            self.memory.refund(charged);
        }
    }
}
