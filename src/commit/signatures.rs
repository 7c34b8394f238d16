//! Keeping the signatures of all blocks that are in use from expiring.

use std::collections::HashMap;
use std::sync::Arc;

use super::Error;
use super::replica::{Kind, Replica, now_seconds};
use crate::blocks::{Content, Part};
use crate::manifest::{BlockId, Extent, Locator};

/// Renews those of the tree, and those of open files. It is due at half their life.
pub(super) async fn renew(replica: &Replica) -> Result<(), Error> {
    replica.reload().await?;
    let (mut in_use, mut fresh) = (Vec::new(), HashMap::<BlockId, Arc<Locator>>::new());
    replica.loaded().await?.for_each_file(&mut |file| {
        let blocks = file.extents.iter().map(|extent| extent.block.clone());
        match replica.kind {
            Kind::Scratch => in_use.extend(blocks),
            _ => fresh.extend(blocks.map(|block| (block.id(), block))),
        }
    });
    for part in replica.open_contents().iter().flat_map(Content::parts) {
        if let Part::Stored(extent) = part {
            in_use.push(extent.block);
        }
    }
    let life = replica.context.api.cluster().signature_ttl.as_secs() as i64;
    let is_ageing = |block: &Locator| {
        block.expires().is_some_and(|at| i64::from(at) - now_seconds() < life * 3 / 4)
    };
    for block in in_use {
        // A block that no collection names gets a new signature only by being stored again.
        if !fresh.contains_key(&block.id()) && is_ageing(&block) && replica.context.options.writable
        {
            let whole = [Extent::whole(block.clone())];
            match replica.context.blocks.rewrite(&whole, &replica.placement().await?).await {
                Ok(copies) => {
                    fresh.extend(copies.into_iter().map(|copy| (copy.block.id(), copy.block)))
                }
                Err(error) => tracing::warn!("cannot renew the signature of {block:?}: {error}"),
            }
        }
        if let Some(fresh) = fresh.get(&block.id()) {
            block.renew(fresh);
        }
    }
    Ok(())
}
