//! A block so small that it travels inside the request that commits it.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;

use super::cell::{self, Cell};
use super::upload::{Batch, batches};
use super::{Blocks, Content};
use crate::manifest::{BlockId, Digest, Extent, Extents, Locator};

pub struct Packed {
    blocks: Blocks,
    unsigned: Arc<Locator>,
    bytes: Bytes,
    cells: Vec<Arc<Cell>>,
    /// By the cell's address.
    offsets: HashMap<usize, u32>,
}

impl Blocks {
    /// All that is unstored in `contents` as one block, if that has from 1 to `limit` bytes.
    pub fn pack_small(&self, contents: &[&Content], limit: usize) -> Option<Packed> {
        let [Batch { cells, chunks, len }] = batches(contents).try_into().ok()?;
        if len > limit {
            return None;
        }
        let bytes = Bytes::from(chunks.concat());
        let id = BlockId { md5: Digest::of(&bytes), size: len as u32 };
        let offsets = cells.iter().scan(0, |end, cell| {
            *end += cell.len;
            Some((Arc::as_ptr(cell).addr(), *end - cell.len))
        });
        let (offsets, unsigned) = (offsets.collect(), Arc::new(Locator::new(id, None)));
        let packed = Packed { blocks: self.clone(), unsigned, bytes, cells, offsets };
        // It does not hold holes, or bytes that another upload has taken.
        contents.iter().all(|content| packed.locate(content).is_some()).then_some(packed)
    }
}

impl Packed {
    pub fn id(&self) -> BlockId {
        self.unsigned.id()
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Where one of the packed contents will be. This block appears without a signature.
    pub fn extents(&self, content: &Content) -> Extents {
        self.locate(content).expect("the content is one of those that were packed")
    }

    /// Records that the server has the block, which frees the contents' memory.
    pub fn stored(&self, signed: &Arc<Locator>) {
        cell::mark_stored(&self.cells, signed);
        self.blocks.0.ram.insert_whole(self.id(), &self.bytes);
    }

    fn locate(&self, content: &Content) -> Option<Extents> {
        content.extents_with(|cell| {
            let offset = *self.offsets.get(&Arc::as_ptr(cell).addr())?;
            Some(Extent { block: self.unsigned.clone(), offset, len: cell.len })
        })
    }
}
