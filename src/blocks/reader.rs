//! Reading a file, and guessing which of its blocks will be wanted next.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::download::Use;
use super::{Blocks, Content, Error, Part, zeros};
use crate::manifest::MAX_BLOCK_SIZE;

/// The kernel's reads arrive out of order, so one that lands this near still counts as the next.
const NEAR: u64 = 4 << 20;
/// Read-ahead is this many times what was read in order. A look at a file's header earns little.
const GROWTH: u64 = 64;
/// Eight blocks fill the lanes of the MD5 kernel.
const LONGEST_WINDOW: u64 = 8 * MAX_BLOCK_SIZE as u64;
/// The window is looked over again after this much progress, and no further than so many pieces.
const STRIDE: u64 = 2 << 20;
const MOST_PIECES: usize = 1024;
/// So many blocks, the one in hand included, keep a reader busy while more are fetched.
const LEAD: usize = 3;
/// Until it has read this much in order, a reader leaves most of its share of the disk to others
/// that may be about to begin.
const NEWCOMER: u64 = MAX_BLOCK_SIZE as u64 / 2;
/// A read of more parts is copied into one: the kernel takes few, and each may pin a buffer.
const MOST_CHUNKS: usize = 64;
/// After so many jumps to blocks that were not cached, the rest of the file is fetched.
const SCATTERED: u32 = 3;

/// One open file's reads.
pub struct Reader {
    blocks: Blocks,
    pattern: Mutex<Pattern>,
}

#[derive(Default)]
struct Pattern {
    /// Whether it counts among the readers that share the cache.
    is_counted: bool,
    next: u64,
    in_order: u64,
    /// The value of `in_order` at which to read ahead again.
    due: u64,
    jumps_that_missed: u32,
    sweep: Option<AbortOnDropHandle<()>>,
}

impl Blocks {
    pub fn reader(&self) -> Reader {
        Reader { blocks: self.clone(), pattern: Mutex::default() }
    }

    /// How much of a cache one reader may fill without pushing out what the others need.
    pub(super) fn share_of(&self, cache: u64) -> u64 {
        cache / 8 * 7 / self.0.readers.load(Relaxed).max(1) as u64
    }

    /// Whether the bytes are the same, whichever blocks hold them.
    pub async fn same_bytes(&self, left: &Content, right: &Content) -> Result<bool, Error> {
        const STEP: usize = 1 << 20;
        if left.len() != right.len() {
            return Ok(false);
        }
        let readers = [self.reader(), self.reader()];
        for offset in (0..left.len()).step_by(STEP) {
            let extents = |content: &Content| content.slice(offset..offset + STEP as u64).extents();
            if extents(left).is_some_and(|left| Some(left) == extents(right)) {
                continue;
            }
            let (left, right) = futures::try_join!(
                readers[0].read(left, offset, STEP),
                readers[1].read(right, offset, STEP)
            )?;
            if left.concat() != right.concat() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Reader {
    /// Gives fewer than `len` bytes only at the end of the file. It is ready when first polled if
    /// all of them are in memory, and any thread may poll it.
    pub async fn read(
        &self,
        content: &Content,
        offset: u64,
        len: usize,
    ) -> Result<Vec<Bytes>, Error> {
        let range = offset..offset.saturating_add(len as u64).min(content.len());
        let mut chunks = Vec::new();
        if range.is_empty() {
            return Ok(chunks);
        }
        let is_jump = self.note(content, range.clone());
        let parts = content.parts_within(range.clone());
        let mut joined = (parts.len() > MOST_CHUNKS).then(Vec::new);
        for part in parts {
            match part {
                Part::Bytes(bytes) => chunks.push(bytes),
                Part::Zeros(len) => chunks.extend(zeros::bytes(len)),
                Part::Stored(extent) => {
                    if !self.blocks.is_cached(&extent.block) {
                        self.note_miss(content, range.clone(), is_jump);
                    }
                    self.blocks.read_extent(&extent, &mut chunks).await?;
                }
            }
            if let Some(joined) = &mut joined {
                chunks.drain(..).for_each(|chunk| joined.extend_from_slice(&chunk));
            }
        }
        chunks.extend(joined.map(Bytes::from));
        Ok(chunks)
    }

    /// Reads ahead if that is due, and tells whether the read is a jump.
    fn note(&self, content: &Content, range: Range<u64>) -> bool {
        let mut pattern = self.pattern.lock();
        if !std::mem::replace(&mut pattern.is_counted, true) {
            self.blocks.0.readers.fetch_add(1, Relaxed);
        }
        let is_jump = range.start.abs_diff(pattern.next) > NEAR;
        if is_jump {
            (pattern.in_order, pattern.due) = (0, 0);
        }
        pattern.next = range.end;
        pattern.in_order += range.end - range.start;
        if pattern.in_order >= pattern.due.max(STRIDE / 2) {
            pattern.due = pattern.in_order + STRIDE;
            self.read_ahead(content, range, pattern.in_order);
        }
        is_jump
    }

    fn note_miss(&self, content: &Content, range: Range<u64>, is_jump: bool) {
        let mut pattern = self.pattern.lock();
        // The read's own blocks are fetched side by side in any case.
        let earned = if is_jump { 0 } else { pattern.in_order.min(pattern.due.max(STRIDE / 16)) };
        self.read_ahead(content, range, earned);
        if !is_jump {
            return;
        }
        pattern.jumps_that_missed += 1;
        if pattern.jumps_that_missed == SCATTERED && content.len() <= self.share() {
            let all = content.blocks_within(0..content.len());
            let sweep = self.blocks.sweep(all, self.share(), Use::Sometime);
            pattern.sweep = Some(AbortOnDropHandle::new(sweep));
        }
    }

    fn share(&self) -> u64 {
        self.blocks.share_of(self.blocks.cache_size())
    }

    fn read_ahead(&self, content: &Content, range: Range<u64>, in_order: u64) {
        if !self.blocks.can_prefetch() {
            return;
        }
        let window = in_order.saturating_mul(GROWTH).min(LONGEST_WINDOW);
        let usage = if in_order > 0 { Use::Soon } else { Use::Sometime };
        let in_memory = self.blocks.share_of(self.blocks.0.memory.left_by_writers() as u64);
        let on_disk = if in_order < NEWCOMER { self.share() / 8 } else { self.share() };
        let (mut taken, mut seen, mut missing) = (0, HashSet::new(), Vec::new());
        for block in content.blocks_within(range.start..range.end + window).take(MOST_PIECES) {
            if !seen.insert(block.id()) {
                continue;
            }
            taken += u64::from(block.id().size);
            let room = if self.blocks.fits_in_memory(block.id()) { in_memory } else { on_disk };
            if taken > room.min(2 * LONGEST_WINDOW) {
                // Two blocks hash in the time of one, so one that is far ahead waits for the next.
                if matches!(&missing[..], [(place, _)] if *place > LEAD) {
                    return;
                }
                break;
            }
            if self.blocks.is_worth_prefetching(&block) {
                missing.push((seen.len(), block));
            }
        }
        for (_, block) in missing {
            if !self.blocks.try_prefetch(&block, usage) {
                return;
            }
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if self.pattern.get_mut().is_counted {
            self.blocks.0.readers.fetch_sub(1, Relaxed);
        }
    }
}
