//! Whether local bytes are the same as stored ones.

use bytes::Bytes;

use crate::arvados::md5;
use crate::blocks::{self, Content, Reader};
use crate::manifest::{Extent, Extents};

pub fn is_whole_block(extent: &Extent) -> bool {
    extent.len == extent.block.id().size
}

/// A whole block is known by its hash. Only a part of one has to be fetched.
pub async fn same_bytes(
    reader: &Reader,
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
            let content = Content::from(&Extents::from_iter([extent.clone()]));
            match reader.read(&content, 0, ours.len()).await {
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
