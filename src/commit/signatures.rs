//! Keeping the signatures of all blocks that are in use from expiring.

use std::collections::HashMap;
use std::sync::Arc;

use super::Error;
use super::clock::now_seconds;
use super::replica::{Kind, Replica};
use crate::blocks::{Content, Part};
use crate::manifest::{BlockId, Extent, Locator};

/// Blocks with signatures that were just given.
#[derive(Default)]
pub(super) struct Fresh(HashMap<BlockId, Arc<Locator>>);

impl Fresh {
    pub fn renew(&self, block: &Locator) {
        if let Some(fresh) = self.0.get(&block.id()) {
            block.renew(fresh);
        }
    }
}

/// With repeats.
pub(super) fn blocks_of(content: &Content) -> impl Iterator<Item = Arc<Locator>> + use<> {
    content.parts().into_iter().filter_map(|part| match part {
        Part::Stored(extent) => Some(extent.block),
        _ => None,
    })
}

/// Renews those of the tree, of open files and of `queued`. It is due at half their life.
pub(super) async fn renew(replica: &Replica, queued: Vec<Content>) -> Result<Fresh, Error> {
    replica.reload().await?;
    let (mut in_use, mut fresh) = (Vec::new(), Fresh::default());
    replica.loaded().await?.for_each_file(&mut |file| {
        let blocks = file.extents.iter().map(|extent| extent.block.clone());
        match replica.kind {
            Kind::Scratch => in_use.extend(blocks),
            _ => fresh.0.extend(blocks.map(|block| (block.id(), block))),
        }
    });
    in_use.extend(replica.open_contents().iter().chain(&queued).flat_map(blocks_of));
    let life = replica.context.api.cluster().signature_ttl.as_secs() as i64;
    let is_ageing = |block: &Locator| {
        block.expires().is_some_and(|at| i64::from(at) - now_seconds() <= life * 3 / 4)
    };
    for block in in_use {
        // A block that no collection names gets a new signature only by being stored again.
        if !fresh.0.contains_key(&block.id())
            && is_ageing(&block)
            && replica.context.options.writable
        {
            let whole = [Extent::whole(block.clone())];
            match replica.context.blocks.rewrite(&whole, &replica.placement().await?).await {
                Ok(copies) => {
                    fresh.0.extend(copies.into_iter().map(|copy| (copy.block.id(), copy.block)))
                }
                Err(error) => tracing::warn!("cannot renew the signature of {block:?}: {error}"),
            }
        }
        fresh.renew(&block);
    }
    Ok(fresh)
}
