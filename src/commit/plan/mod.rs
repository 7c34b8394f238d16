//! Turning a batch of changes into one update. All conflict rules are here, for every back end.

mod edits;
mod rules;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use lru::LruCache;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub(super) use self::edits::{Edit, Edits, beneath};
use self::rules::Planner;
use super::change::{Lineage, Queued};
use super::context::Context;
use super::{Error, Refusal};
use crate::blocks::{Content, Packed};
use crate::manifest::{Digest, Dir, Extents, Precondition};

/// A file that lost a clash: it was meant for `from` and is at `to`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Diversion {
    pub from: String,
    pub to: String,
}

/// What becomes of one change if its group is applied.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Verdict {
    pub number: u64,
    pub lineage: Lineage,
    pub group: usize,
    pub refusal: Option<Refusal>,
    pub diversion: Option<Diversion>,
    /// The file was renamed or removed, so an earlier diversion no longer leads to it.
    pub leaves_path: bool,
}

/// An update that is about to be sent, or whose fate is not known yet.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Attempt {
    /// The idempotency key, or the id of the claim and its receipt.
    pub key: String,
    pub verdicts: Vec<Verdict>,
}

pub(super) struct Plan {
    pub edits: Edits,
    /// The changes of a group share paths, and stand or fall together.
    pub groups: Vec<BTreeMap<String, Precondition>>,
    /// One for each of the first changes of the batch. The rest need a later update.
    pub verdicts: Vec<Verdict>,
}

/// What planning remembers from one batch to the next.
pub(super) struct Memory {
    diversions: Mutex<LruCache<Lineage, Diversion>>,
    /// Comparing large files can outlast a claim; the next try must not start over.
    comparisons: Mutex<LruCache<(Digest, Digest), bool>>,
}

impl Default for Memory {
    fn default() -> Self {
        const COMPARISONS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
        const DIVERSIONS: NonZeroUsize = NonZeroUsize::new(1 << 16).unwrap();
        let mut diversions = LruCache::unbounded();
        diversions.resize(DIVERSIONS);
        Self {
            diversions: Mutex::new(diversions),
            comparisons: Mutex::new(LruCache::new(COMPARISONS)),
        }
    }
}

impl Memory {
    pub fn diversion(&self, lineage: Lineage) -> Option<Diversion> {
        self.diversions.lock().get(&lineage).cloned()
    }

    pub fn take_diversion(&self, lineage: Lineage) -> Option<Diversion> {
        self.diversions.lock().pop(&lineage)
    }

    /// Records a verdict that has taken effect.
    pub fn learn(&self, verdict: &Verdict) {
        let mut diversions = self.diversions.lock();
        if let Some(diversion) = &verdict.diversion {
            diversions.put(verdict.lineage, diversion.clone());
        } else if verdict.leaves_path {
            diversions.pop(&verdict.lineage);
        }
    }

    /// Equal extents mean equal bytes. A repack changes extents, so equal sizes call for a look.
    pub async fn same_bytes(
        &self,
        context: &Context,
        ours: &Content,
        theirs: &Extents,
    ) -> Result<bool, Error> {
        if ours.len() != theirs.size() {
            return Ok(false);
        }
        let stored = ours.extents();
        if stored.as_ref() == Some(theirs) {
            return Ok(true);
        }
        let key = stored.map(|stored| (stored.tag(), theirs.tag()));
        if let Some(known) = key.and_then(|key| self.comparisons.lock().get(&key).copied()) {
            return Ok(known);
        }
        let same = match context.blocks.same_bytes(ours, &theirs.into()).await {
            // Bytes that can no longer be read must not block the path for good.
            Err(error) if matches!(error.status(), Some(401 | 404)) => false,
            result => result?,
        };
        if let Some(key) = key {
            self.comparisons.lock().put(key, same);
        }
        Ok(same)
    }
}

/// Plans as many of the first changes as one update can hold, against the tree `look`. Their
/// contents are in Keep, or else in `packed`.
pub(super) async fn plan(
    context: &Context,
    memory: &Memory,
    look: Dir,
    batch: &[Queued],
    packed: Option<&Packed>,
) -> Result<Plan, Error> {
    let mut planner = Planner::new(context, memory, look, packed);
    for queued in batch {
        if !planner.add(queued).await? {
            break;
        }
    }
    Ok(planner.finish())
}
