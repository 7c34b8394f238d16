//! A file that is being written.

use std::cmp::Reverse;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::{Either, select, try_join_all};
use parking_lot::Mutex;

use super::content::Piece;
use super::memory::Buffer;
use super::page::PAGE;
use super::upload::Upload;
use super::{Blocks, Content, Error, Reader};
use crate::arvados::Placement;
use crate::manifest::MAX_BLOCK_SIZE;

/// Even as one hole, a file of this size takes a quarter of a million extents.
pub const MAX_FILE_SIZE: u64 = 16 << 40;
const BLOCK: u64 = MAX_BLOCK_SIZE as u64;

/// Clones share one file. What is still unstored when the last is dropped is discarded.
#[derive(Clone)]
pub struct Draft(Arc<Shared>);

pub(super) struct Shared {
    blocks: Blocks,
    placement: Placement,
    state: Mutex<State>,
}

struct State {
    content: Content,
    /// Gathers consecutive writes. It lies over `content`, within one page of the file.
    open: Option<(u64, Buffer)>,
    /// Bytes written since the draft last started an upload.
    unsent: u64,
    block_begun_at: Instant,
    /// The end of a full block that waits for the next.
    held_back: Option<u64>,
}

fn end_of(offset: u64, len: u64) -> Result<u64, Error> {
    offset.checked_add(len).filter(|end| *end <= MAX_FILE_SIZE).ok_or(Error::TooLarge)
}

impl State {
    fn open_end(&self) -> u64 {
        self.open.as_ref().map_or(0, |(start, buffer)| start + buffer.len() as u64)
    }

    fn closed(&mut self) -> &mut Content {
        if let Some((start, buffer)) = self.open.take() {
            self.content.overwrite(start, Piece::written(buffer.freeze_compactly()));
        }
        &mut self.content
    }
}

impl Draft {
    pub fn len(&self) -> u64 {
        let state = self.0.state.lock();
        state.content.len().max(state.open_end())
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Writes all of `data` without waiting, or nothing. Then [`Draft::write`] waits or says why not.
    #[must_use]
    pub fn try_write(&self, offset: u64, data: &[u8]) -> bool {
        let can =
            self.0.blocks.0.memory.admits_writers() && end_of(offset, data.len() as u64).is_ok();
        if can {
            self.0.write(offset, data);
        }
        can
    }

    /// Waits while the budget is full. Fails if Keep does not take the bytes that fill it.
    pub async fn write(&self, offset: u64, data: &[u8]) -> Result<(), Error> {
        end_of(offset, data.len() as u64)?;
        for (offset, data) in (offset..).step_by(PAGE).zip(data.chunks(PAGE)) {
            while !self.try_write(offset, data) {
                self.0.blocks.make_room().await?;
            }
        }
        Ok(())
    }

    pub fn set_len(&self, len: u64) -> Result<(), Error> {
        end_of(0, len)?;
        self.0.state.lock().closed().set_len(len);
        Ok(())
    }

    /// Writes `content` at `offset` by reference: no bytes are read or copied.
    pub fn splice(&self, offset: u64, content: &Content) -> Result<(), Error> {
        end_of(offset, content.len())?;
        self.0.state.lock().closed().splice(offset, content);
        Ok(())
    }

    pub fn snapshot(&self) -> Content {
        self.0.state.lock().closed().clone()
    }

    pub async fn read(
        &self,
        reader: &Reader,
        offset: u64,
        len: usize,
    ) -> Result<Vec<Bytes>, Error> {
        let content = {
            let mut state = self.0.state.lock();
            let end = offset.saturating_add(len as u64);
            let sees_open = state.open.as_ref().is_some_and(|(start, _)| {
                offset < state.open_end() && end > state.content.len().min(*start)
            });
            if sees_open { state.closed().clone() } else { state.content.clone() }
        };
        reader.read(&content, offset, len).await
    }
}

impl Shared {
    fn write(&self, mut offset: u64, mut data: &[u8]) {
        let mut state = self.state.lock();
        while !data.is_empty() {
            let room = PAGE - (offset % PAGE as u64) as usize;
            let (now, later) = data.split_at(room.min(data.len()));
            self.write_within_page(&mut state, offset, now);
            (offset, data) = (offset + now.len() as u64, later);
            if offset.is_multiple_of(BLOCK) {
                self.finish_block(&mut state, offset);
            }
        }
    }

    fn write_within_page(&self, state: &mut State, offset: u64, data: &[u8]) {
        state.unsent += data.len() as u64;
        let continues = offset == state.open_end();
        let starts_page = offset.is_multiple_of(PAGE as u64);
        match &mut state.open {
            Some((_, buffer)) if continues && !starts_page => buffer.extend(data),
            Some((start, buffer)) if (*start..*start + buffer.len() as u64).contains(&offset) => {
                let old = &mut buffer.as_mut()[(offset - *start) as usize..];
                let (over, beyond) = data.split_at(old.len().min(data.len()));
                old[..over.len()].copy_from_slice(over);
                buffer.extend(beyond);
            }
            open => {
                let expected = if open.is_some() && continues { PAGE } else { data.len() };
                state.closed();
                let mut buffer = self.blocks.0.memory.dirty_buffer(expected);
                buffer.extend(data);
                state.open = Some((offset, buffer));
                self.blocks.0.ram.trim();
            }
        }
    }

    /// Uploads the block that ends at `end`, unless the writer only happened to land there.
    fn finish_block(&self, state: &mut State, end: u64) {
        let block_at = |state: &mut State, end| state.closed().slice(end - BLOCK..end);
        if block_at(state, end).dirty_len() < BLOCK / 4 {
            return;
        }
        state.unsent = 0;
        let earlier = state.held_back.take();
        let took = std::mem::replace(&mut state.block_begun_at, Instant::now()).elapsed();
        if self.is_bound_by_hashing(took) && earlier.is_none() {
            state.held_back = Some(end);
            return;
        }
        for end in earlier.into_iter().chain([end]) {
            // A failure leaves the bytes dirty, and is met again by whoever next needs them stored.
            self.blocks.start_uploads(&[&block_at(state, end)], &self.placement);
        }
    }

    /// Two blocks hash in the time of one. So a lone, fast writer sends them in pairs, if the budget
    /// has room for a pair that is hashed, a pair that is sent, and the next block.
    fn is_bound_by_hashing(&self, time_for_a_block: Duration) -> bool {
        const FAST: Duration = Duration::from_millis(300);
        time_for_a_block < FAST
            && self.blocks.0.memory.dirty_limit >= 5 * MAX_BLOCK_SIZE
            && self.blocks.0.drafts.lock().len() == 1
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.blocks.0.drafts.lock().remove(&std::ptr::from_ref(self).addr());
    }
}

impl Blocks {
    pub fn draft(&self, base: Content, placement: Placement) -> Draft {
        let state = Mutex::new(State {
            content: base,
            open: None,
            unsent: 0,
            block_begun_at: Instant::now(),
            held_back: None,
        });
        let shared = Arc::new(Shared { blocks: self.clone(), placement, state });
        self.0.drafts.lock().insert(Arc::as_ptr(&shared).addr(), Arc::downgrade(&shared));
        Draft(shared)
    }

    /// Returns when writers may have room again.
    async fn make_room(&self) -> Result<(), Error> {
        let relief = pin!(self.0.memory.relief.notified());
        if self.0.memory.admits_writers() {
            return Ok(());
        }
        let uploads = self.spill();
        if uploads.is_empty() {
            // What fills the budget is on its way, or waits in a commit queue.
            relief.await;
            return Ok(());
        }
        // A failure signals relief too, and must not be missed for that.
        let mut uploads = pin!(try_join_all(uploads));
        match select(&mut uploads, relief).await {
            Either::Left((result, _)) => result.map(drop),
            Either::Right(_) if self.0.memory.admits_writers() => Ok(()),
            Either::Right(_) => uploads.await.map(drop),
        }
    }

    /// Uploads unfinished blocks, the largest first, until a good part of the budget is on its way.
    fn spill(&self) -> Vec<Upload> {
        let enough = self.0.memory.dirty_limit as u64 / 4;
        let mut wanted = enough.saturating_sub(self.0.uploads.bytes());
        if wanted == 0 {
            return Vec::new();
        }
        let mut drafts: Vec<_> = self.0.drafts.lock().values().filter_map(Weak::upgrade).collect();
        drafts.sort_by_cached_key(|draft| Reverse(draft.state.lock().unsent));
        let mut uploads = Vec::new();
        for draft in &drafts {
            let mut state = draft.state.lock();
            state.unsent = 0;
            let content = state.closed().clone();
            drop(state);
            wanted = wanted.saturating_sub(content.dirty_len());
            // Each on its own: whoever may read one file can fetch its blocks whole.
            uploads.extend(self.start_uploads(&[&content], &draft.placement));
            if wanted == 0 {
                break;
            }
        }
        uploads
    }
}
