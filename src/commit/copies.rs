//! Stored bytes that are copied into new blocks before a change names them.

use std::time::Duration;

use super::Error;
use super::replica::Replica;
use crate::blocks::{Content, Part};
use crate::manifest::Extent;

/// A manifest cannot name a block by another cluster's signature.
pub(super) async fn localize(replica: &Replica, content: &mut Content) -> Result<(), Error> {
    let parts = content.parts();
    let remote = places(&parts, |extent| {
        extent.block.signature().is_none() && extent.block.expires().is_some()
    });
    if !remote.is_empty() {
        *content = copy(replica, parts, &remote).await?;
    }
    Ok(())
}

/// Each `fsync` of a growing file adds an extent, and each later one sends them all. A repack does not
/// help, since the open file would put the old extents back.
pub(super) async fn defragment(replica: &Replica, content: Content) -> Content {
    const SHORT: u32 = 64 << 10;
    const WORTHWHILE: usize = 128;
    /// The commit can do without.
    const PATIENCE: Duration = Duration::from_secs(3);
    let parts = content.parts();
    let short = places(&parts, |extent| extent.len < SHORT);
    let runs = short.chunk_by(|one, next| one + 1 == *next).filter(|run| run.len() > 1);
    let in_runs: Vec<usize> = runs.flatten().copied().collect();
    if in_runs.len() < WORTHWHILE {
        return content;
    }
    match tokio::time::timeout(PATIENCE, Box::pin(copy(replica, parts, &in_runs))).await {
        Ok(Ok(copied)) => copied,
        _ => content,
    }
}

fn stored(part: &Part) -> Option<&Extent> {
    if let Part::Stored(extent) = part { Some(extent) } else { None }
}

fn places(parts: &[Part], is_wanted: impl Fn(&Extent) -> bool) -> Vec<usize> {
    (0..parts.len()).filter(|place| stored(&parts[*place]).is_some_and(&is_wanted)).collect()
}

async fn copy(replica: &Replica, mut parts: Vec<Part>, places: &[usize]) -> Result<Content, Error> {
    let extents: Vec<Extent> =
        places.iter().filter_map(|place| stored(&parts[*place]).cloned()).collect();
    let copies = replica.context.blocks.rewrite(&extents, &replica.placement().await?).await?;
    for (place, copy) in places.iter().zip(copies) {
        parts[*place] = Part::Stored(copy);
    }
    Ok(parts.into_iter().collect())
}
