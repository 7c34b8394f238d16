//! Holes. A manifest has none, so a hole is stored as one block of zeros, named over and over.

use std::iter;
use std::sync::Arc;

use bytes::Bytes;

use super::page::PAGE;
use crate::manifest::{BlockId, Digest, Extent, Locator};

const fn block(md5: u128, size: u32) -> BlockId {
    BlockId { md5: Digest(md5.to_be_bytes()), size }
}

const BLOCKS: [BlockId; 3] = [
    block(0xfcd6bcb56c1689fcef28b57c22475bad, 64 << 10),
    block(0xb6d81b360a5672d80c27430f39153e2c, 1 << 20),
    block(0x7f614da9329cd3aebf59b91aadc30bf0, 64 << 20),
];

/// Reading these needs no server.
pub(super) fn is_zeros(id: BlockId) -> bool {
    BLOCKS.contains(&id)
}

/// The smallest block that covers a hole in a few extents.
pub(super) fn block_for(hole: u64) -> BlockId {
    let [smaller @ .., largest] = BLOCKS;
    smaller.into_iter().find(|id| hole <= 16 * u64::from(id.size)).unwrap_or(largest)
}

fn steps(len: u64, step: u64) -> impl Iterator<Item = u32> {
    let rest = Some(len % step).filter(|rest| *rest > 0);
    iter::repeat_n(step, (len / step) as usize).chain(rest).map(|len| len as u32)
}

pub(super) fn bytes(len: u64) -> impl Iterator<Item = Bytes> {
    static ZEROS: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| vec![0; PAGE]);
    steps(len, PAGE as u64).map(|len| Bytes::from_static(&ZEROS[..len as usize]))
}

pub(super) fn extents(block: &Arc<Locator>, len: u64) -> impl Iterator<Item = Extent> {
    steps(len, block.id().size.into()).map(|len| Extent { block: block.clone(), offset: 0, len })
}
