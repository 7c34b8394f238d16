//! The memory of a [`Page`](super::page::Page), from the system.

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{ptr, slice};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use rustix::time::{ClockId, Timespec, clock_gettime};

use super::page::PAGE;

const HUGE_PAGE: usize = 2 * PAGE;
/// A huge page takes longer than this if the system has to compact memory for it, or to get it back
/// from a hypervisor. Small pages are then the cheaper for a while.
const COSTLY: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
const SMALL_PAIRS_AFTER_COSTLY: u32 = 15;
static SMALL_PAIRS: AtomicU32 = AtomicU32::new(0);

/// [`PAGE`] bytes that nothing else refers to.
pub(super) struct Mapping(*mut u8);

// SAFETY: it owns its bytes, as a `Box` does.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

/// Linux aligns such a mapping by itself only since 6.7.
fn map_aligned() -> *mut u8 {
    let (len, access) = (2 * HUGE_PAGE, ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the system chooses the address.
    let all = unsafe { mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) };
    let all = all.unwrap_or_else(|_| handle_alloc_error(Layout::new::<[u8; HUGE_PAGE]>()));
    let skipped = all.addr().next_multiple_of(HUGE_PAGE) - all.addr();
    for unused in [0..skipped, skipped + HUGE_PAGE..len] {
        // SAFETY: it is part of the new mapping. An empty range is refused, which does no harm.
        let _ = unsafe { munmap(all.wrapping_byte_add(unused.start), unused.len()) };
    }
    all.wrapping_byte_add(skipped).cast()
}

impl Mapping {
    /// Two fill a huge page, which is cheaper to fault in, to walk through and to hand to a disk.
    pub fn pair() -> [Self; 2] {
        let start = map_aligned();
        // SAFETY: no advice here changes the bytes. Where one is refused, it costs only time.
        let advise = |advice| _ = unsafe { madvise(start.cast(), HUGE_PAGE, advice) };
        let is_huge =
            SMALL_PAIRS.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err();
        if is_huge {
            advise(Advice::LinuxHugepage);
        }
        let before = clock_gettime(ClockId::ThreadCPUTime);
        advise(Advice::LinuxPopulateWrite);
        if is_huge && clock_gettime(ClockId::ThreadCPUTime) - before > COSTLY {
            SMALL_PAIRS.store(SMALL_PAIRS_AFTER_COSTLY, Relaxed);
        }
        [0, PAGE].map(|offset| Self(start.wrapping_add(offset)))
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: these bytes are mapped until the drop, and began as zeros.
        unsafe { slice::from_raw_parts(self.0, PAGE) }
    }
}

impl DerefMut for Mapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and no other `Mapping` has them.
        unsafe { slice::from_raw_parts_mut(self.0, PAGE) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: no borrow outlives `self`.
        let _ = unsafe { munmap(self.0.cast(), PAGE) };
    }
}
