//! Reading stored bytes, and telling whether local ones are the same.

use bytes::Bytes;

use crate::arvados::{self, md5};
use crate::blocks::{self, Blocks, Content};
use crate::manifest::{BlockId, Extent, Extents};

pub fn is_whole_block(extent: &Extent) -> bool {
    extent.len == extent.block.id().size
}

/// Whether the trouble is with one block, and not with the way to Keep.
pub fn is_lost_block(error: &blocks::Error) -> bool {
    matches!(error, blocks::Error::Get(_, cause)
        if matches!(cause, arvados::Error::Corrupt { .. }) || matches!(cause.status(), Some(404 | 500 | 502)))
}

/// One thread's. It holds on to its last block, which the other threads' downloads could push out
/// of the cache between one small file and the next; or to the reason why that could not be read.
pub struct Fetcher {
    blocks: Blocks,
    last: Option<(BlockId, Result<Vec<Bytes>, blocks::Error>)>,
}

impl Fetcher {
    pub fn new(blocks: Blocks) -> Self {
        Self { blocks, last: None }
    }

    pub async fn read(&mut self, stored: &[Extent]) -> Result<Vec<Bytes>, blocks::Error> {
        // A packed file lies in one block or two. A file that was written at random goes back and forth.
        if stored.len() > 2 {
            self.last = None;
            return self.read_through_cache(stored).await;
        }
        let mut chunks = Vec::new();
        for Extent { block, offset, len } in stored {
            let pages = match self.last.take().filter(|(id, _)| *id == block.id()) {
                Some((_, pages)) => pages,
                None => self.read_through_cache(&[Extent::whole(block.clone())]).await,
            };
            let (mut start, mut end) = (*offset as usize, (offset + len) as usize);
            for page in self.last.insert((block.id(), pages)).1.as_ref().map_err(Clone::clone)? {
                if start < end.min(page.len()) {
                    chunks.push(page.slice(start..end.min(page.len())));
                }
                (start, end) = (start.saturating_sub(page.len()), end.saturating_sub(page.len()));
            }
        }
        Ok(chunks)
    }

    async fn read_through_cache(&self, stored: &[Extent]) -> Result<Vec<Bytes>, blocks::Error> {
        let content = Content::from(&Extents::from_iter(stored.iter().cloned()));
        self.blocks.reader().read(&content, 0, content.len() as usize).await
    }

    /// A whole block is known by its hash. Only a part of one has to be fetched.
    pub async fn is_same(
        &mut self,
        mut local: Bytes,
        stored: &[Extent],
    ) -> Result<bool, blocks::Error> {
        if local.len() != stored.iter().map(|extent| extent.len as usize).sum::<usize>() {
            return Ok(false);
        }
        for run in stored.chunk_by(|one, next| !is_whole_block(one) && !is_whole_block(next)) {
            let is_same = match run {
                [whole] if is_whole_block(whole) => {
                    md5::digest([local.split_to(whole.len as usize)]).await == whole.block.id().md5
                }
                _ => match self.read(run).await {
                    Err(error) if is_lost_block(&error) => false,
                    theirs => theirs?.iter().all(|theirs| local.split_to(theirs.len()) == theirs),
                },
            };
            if !is_same {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
