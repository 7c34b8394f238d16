//! Reading stored bytes, and telling whether local ones are the same.

use bytes::Bytes;

use crate::arvados::md5;
use crate::blocks::{self, Blocks, Content};
use crate::manifest::{BlockId, Extent, Extents};

pub fn is_whole_block(extent: &Extent) -> bool {
    extent.len == extent.block.id().size
}

/// One thread's. It holds on to its last block, which the other threads' downloads could push out
/// of the cache between one small file and the next.
pub struct Fetcher {
    blocks: Blocks,
    last: Option<(BlockId, Vec<Bytes>)>,
}

impl Fetcher {
    pub fn new(blocks: Blocks) -> Self {
        Self { blocks, last: None }
    }

    pub async fn read(&mut self, stored: &[Extent]) -> Result<Vec<Bytes>, blocks::Error> {
        let mut chunks = Vec::new();
        for Extent { block, offset, len } in stored {
            let pages = match self.last.take().filter(|(id, _)| *id == block.id()) {
                Some((_, pages)) => pages,
                None => {
                    let whole = Content::from(&Extents::from_iter([Extent::whole(block.clone())]));
                    self.blocks.reader().read(&whole, 0, block.id().size as usize).await?
                }
            };
            let (mut start, mut end) = (*offset as usize, (offset + len) as usize);
            for page in &pages {
                if start < end.min(page.len()) {
                    chunks.push(page.slice(start..end.min(page.len())));
                }
                (start, end) = (start.saturating_sub(page.len()), end.saturating_sub(page.len()));
            }
            self.last = Some((block.id(), pages));
        }
        Ok(chunks)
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
        for extent in stored {
            let mut ours = local.split_to(extent.len as usize);
            let is_same = if is_whole_block(extent) {
                md5::digest([ours]).await == extent.block.id().md5
            } else {
                match self.read(std::slice::from_ref(extent)).await {
                    // A copy is the way to repair a file whose block is lost.
                    Err(error) if error.status() == Some(404) => false,
                    theirs => theirs?.iter().all(|theirs| ours.split_to(theirs.len()) == theirs),
                }
            };
            if !is_same {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
