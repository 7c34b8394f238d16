//! The memory budget, and the buffers that count against it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use tokio::sync::Notify;

use super::page::{PAGE, Page};

/// A buffer that outgrows this moves from the heap to a page.
const LARGEST_ON_HEAP: usize = PAGE / 4;
/// What it takes to keep track of a buffer, so that a million tiny writes count too.
pub(super) const OVERHEAD: usize = 256;

pub(super) struct Memory {
    pub budget: usize,
    /// The part of the budget that writers may take.
    pub dirty_limit: usize,
    dirty: AtomicUsize,
    /// Signalled when a waiting writer should look again.
    pub relief: Notify,
}

impl Memory {
    pub fn new(budget: usize, dirty_limit: usize) -> Arc<Self> {
        Arc::new(Self { budget, dirty_limit, dirty: 0.into(), relief: Notify::new() })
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

    /// A buffer for bytes that are yet to be stored, which is charged to the writers.
    pub fn dirty_buffer(self: &Arc<Self>, expected: usize) -> Buffer {
        let mut buffer = Buffer::new(expected);
        buffer.charge = Some((self.clone(), 0));
        buffer.settle_charge();
        buffer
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
    storage: Storage,
    charge: Option<(Arc<Memory>, usize)>,
}

enum Storage {
    Heap(Vec<u8>),
    Page(Page),
}

impl Buffer {
    /// A buffer that its user has accounted for.
    pub fn new(expected: usize) -> Self {
        let storage = match expected {
            ..=LARGEST_ON_HEAP => Storage::Heap(Vec::with_capacity(expected)),
            _ => Storage::Page(Page::default()),
        };
        Self { storage, charge: None }
    }

    /// The caller must overwrite all of it.
    pub fn of_len(len: usize) -> Self {
        let mut buffer = Self::new(len);
        match &mut buffer.storage {
            Storage::Heap(heap) => heap.resize(len, 0),
            Storage::Page(page) => page.set_len(len),
        }
        buffer
    }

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
                self.storage = Storage::Page(Page::default());
                self.extend(&earlier);
                self.extend(bytes);
            }
            Storage::Page(page) => assert!(page.fill(bytes).is_empty(), "a buffer overflowed"),
        }
        self.settle_charge();
    }

    /// The memory stays charged until the last slice of the result is dropped.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    /// Like `freeze`, but first gives up a page that is mostly empty.
    pub fn freeze_compactly(mut self) -> Bytes {
        if matches!(self.storage, Storage::Page(_)) && self.len() < PAGE / 2 {
            self.storage = Storage::Heap(self.as_ref().to_vec());
            self.settle_charge();
        }
        self.freeze()
    }

    fn settle_charge(&mut self) {
        let Some((memory, charged)) = &mut self.charge else { return };
        let cost = match &self.storage {
            Storage::Heap(heap) => heap.capacity() + OVERHEAD,
            Storage::Page(_) => PAGE,
        };
        if cost > *charged {
            memory.dirty.fetch_add(cost - *charged, SeqCst);
        } else if cost < *charged {
            memory.refund(*charged - cost);
        }
        *charged = cost;
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        match &self.storage {
            Storage::Heap(heap) => heap,
            Storage::Page(page) => page.as_ref(),
        }
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Heap(heap) => heap,
            Storage::Page(page) => page.as_mut(),
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // The writer that the refund wakes is to find this page spare.
        self.storage = Storage::Heap(Vec::new());
        if let Some((memory, charged)) = &self.charge {
            memory.refund(*charged);
        }
    }
}
