//! Packing written bytes into blocks, and storing those in Keep.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use bytes::Bytes;
use futures::future::{BoxFuture, Shared, try_join_all};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::cell::{self, Cell, State};
use super::content::Piece;
use super::memory::Buffer;
use super::page::PAGE;
use super::{Blocks, Content, Error, zeros};
use crate::arvados::{Placement, Sum};
use crate::manifest::{BlockId, Extent, Locator, MAX_BLOCK_SIZE};

const PARALLEL_PUTS: usize = 8;
/// A block up to this size stays in the cache, as a repack or a comparison may soon want it.
const LARGEST_KEPT: usize = 4 << 20;

/// One block's upload, which runs whether or not anyone waits for it.
pub(super) type Upload = Shared<BoxFuture<'static, Result<(), Error>>>;

pub(super) struct Uploads {
    /// Held while cells change from dirty to uploading, so that each goes into one block.
    packing: Mutex<()>,
    slots: Semaphore,
    bytes: AtomicU64,
}

impl Default for Uploads {
    fn default() -> Self {
        Self { packing: Mutex::new(()), slots: Semaphore::new(PARALLEL_PUTS), bytes: 0.into() }
    }
}

impl Uploads {
    /// How many written bytes are on their way.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(SeqCst)
    }
}

/// Cells that are to make one block.
#[derive(Default)]
pub(super) struct Batch {
    pub cells: Vec<Arc<Cell>>,
    pub chunks: Vec<Bytes>,
    pub len: usize,
}

/// The dirty cells of `contents`, in blocks. Only what is larger than a block is split.
pub(super) fn batches(contents: &[&Content]) -> Vec<Batch> {
    let (mut full, mut batch, mut seen) = (Vec::new(), Batch::default(), HashSet::new());
    for content in contents {
        let mut together = content.dirty_len() as usize;
        for cell in content.cells() {
            let Some(bytes) = cell.dirty_bytes().filter(|_| seen.insert(Arc::as_ptr(cell))) else {
                continue;
            };
            if batch.len > 0 && batch.len + together.max(bytes.len()) > MAX_BLOCK_SIZE {
                full.push(std::mem::take(&mut batch));
            }
            together = 0;
            batch.len += bytes.len();
            batch.cells.push(cell.clone());
            batch.chunks.push(bytes);
        }
    }
    full.extend(Some(batch).filter(|batch| batch.len > 0));
    full
}

impl Blocks {
    /// Returns once Keep has all of `contents`, whose [`Content::extents`] are then known. Never
    /// waits for memory. After a failure nothing is lost, and it can be called again.
    pub async fn store(&self, contents: &[&Content], placement: &Placement) -> Result<(), Error> {
        let written = async {
            loop {
                let ours = self.start_uploads(contents, placement);
                try_join_all(ours).await?;
                let mut is_stored = true;
                for cell in
                    contents.iter().flat_map(|content| content.cells()).cloned().collect::<Vec<_>>()
                {
                    let upload = match &*cell.state.lock() {
                        State::Stored(_) => continue,
                        State::Dirty(_) => None,
                        State::Uploading(_, upload) => Some(upload.clone()),
                    };
                    match upload {
                        Some(upload) => upload.await?,
                        None => is_stored = false,
                    }
                }
                if is_stored {
                    return Ok(());
                }
            }
        };
        futures::try_join!(written, self.store_holes(contents, placement)).map(drop)
    }

    /// Copies the extents into as few new blocks as hold them, and returns where each now is.
    pub async fn rewrite(
        &self,
        extents: &[Extent],
        placement: &Placement,
    ) -> Result<Vec<Extent>, Error> {
        const PARALLEL_READS: usize = 8;
        let (mut copies, mut rest) = (Vec::new(), extents);
        while !rest.is_empty() {
            let mut size = 0;
            let fitting = rest.iter().take_while(|extent| {
                size += extent.len as usize;
                size <= MAX_BLOCK_SIZE
            });
            let (group, later) = rest.split_at(fitting.count().max(1));
            let reads = group.iter().cloned().map(|extent| {
                let blocks = self.clone();
                async move {
                    let mut chunks = Vec::new();
                    blocks.read_extent(&extent, &mut chunks).await.map(|_| chunks)
                }
            });
            let mut reads = stream::iter(reads.collect::<Vec<_>>()).buffered(PARALLEL_READS);
            let mut pages = Vec::new();
            while let Some(chunks) = reads.try_next().await? {
                for chunk in chunks.iter().flat_map(|chunk| chunk.chunks(PAGE)) {
                    if pages.last().is_none_or(|page: &Buffer| page.len() + chunk.len() > PAGE) {
                        pages.push(self.0.memory.dirty_buffer(chunk.len()));
                    }
                    pages.last_mut().into_iter().for_each(|page| page.extend(chunk));
                }
            }
            let block =
                self.put(pages.into_iter().map(|page| page.freeze()).collect(), placement).await?;
            copies.extend(group.iter().scan(0, |end, &Extent { len, .. }| {
                *end += len;
                Some(Extent { block: block.clone(), offset: *end - len, len })
            }));
            rest = later;
        }
        Ok(copies)
    }

    /// Starts uploading whatever of `contents` is dirty.
    pub(super) fn start_uploads(
        &self,
        contents: &[&Content],
        placement: &Placement,
    ) -> Vec<Upload> {
        let _alone = self.0.uploads.packing.lock();
        batches(contents).into_iter().map(|batch| self.start_upload(batch, placement)).collect()
    }

    fn start_upload(&self, Batch { cells, chunks, len }: Batch, placement: &Placement) -> Upload {
        let (finished, outcome) = tokio::sync::oneshot::channel();
        let upload = outcome.map(|outcome| outcome.unwrap_or(Err(Error::Aborted))).boxed().shared();
        for cell in &cells {
            let mut state = cell.state.lock();
            if let State::Dirty(bytes) = &*state {
                *state = State::Uploading(bytes.clone(), upload.clone());
            }
        }
        self.0.uploads.bytes.fetch_add(len as u64, SeqCst);
        let (blocks, placement) = (self.clone(), placement.clone());
        self.0.runtime.spawn(async move {
            let outcome = blocks.put(chunks, &placement).await;
            match &outcome {
                Ok(block) => cell::mark_stored(&cells, block),
                Err(_) => cell::mark_dirty(&cells),
            }
            drop(cells);
            blocks.0.uploads.bytes.fetch_sub(len as u64, SeqCst);
            blocks.0.memory.relief.notify_waiters();
            finished.send(outcome.map(drop)).ok();
        });
        upload
    }

    async fn store_holes(&self, contents: &[&Content], placement: &Placement) -> Result<(), Error> {
        let mut holes = BTreeMap::<BlockId, Vec<_>>::new();
        for piece in contents.iter().flat_map(|content| content.pieces()) {
            if let Piece::Hole { block, id, .. } = piece
                && block.get().is_none()
            {
                holes.entry(*id).or_default().push(block);
            }
        }
        for (id, holes) in holes {
            let chunks = Vec::from_iter(zeros::bytes(id.size.into()));
            let block = self.send(Sum::Md5(id.md5), &chunks, placement).await?;
            holes.iter().for_each(|hole| _ = hole.set(block.clone()));
        }
        Ok(())
    }

    async fn put(
        &self,
        mut chunks: Vec<Bytes>,
        placement: &Placement,
    ) -> Result<Arc<Locator>, Error> {
        let size = chunks.iter().map(Bytes::len).sum::<usize>();
        // The copy is outside the budget until it is in the cache, so there must be room to spare.
        let has_room = self.0.memory.dirty() < self.0.memory.budget / 4;
        let kept = (size <= LARGEST_KEPT && has_room).then(|| Bytes::from(chunks.concat()));
        if let Some(whole) = &kept {
            chunks = vec![whole.clone()];
        }
        let block = self.send(self.0.keep.sum(&chunks).await, &chunks, placement).await?;
        if let Some(whole) = &kept {
            self.0.ram.insert_whole(block.id(), whole);
        }
        Ok(block)
    }

    async fn send(
        &self,
        sum: Sum,
        chunks: &[Bytes],
        placement: &Placement,
    ) -> Result<Arc<Locator>, Error> {
        let _slot = self.0.uploads.slots.acquire().await;
        self.0.keep.put(sum, chunks, placement).await.map(Arc::new).map_err(Error::Put)
    }
}
