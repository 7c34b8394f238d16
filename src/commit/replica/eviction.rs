//! Dropping the trees of idle collections.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Kind, Known, Replica};
use crate::commit::stock::Shelved;

const IDLE_AFTER: Duration = Duration::from_secs(5);
const MEASURE_EVERY: Duration = Duration::from_secs(60);
const BYTES_PER_FILE: usize = 160;

/// Drops the trees that were used longest ago until the rest fit in `budget` bytes.
pub(in crate::commit) async fn evict_idle(mut replicas: Vec<Arc<Replica>>, budget: usize) {
    replicas.retain(|replica| replica.is_loaded());
    replicas.sort_by_cached_key(|replica| replica.known.lock().used_at);
    let sizes: Vec<usize> = replicas.iter().map(|replica| replica.size()).collect();
    let mut total: usize = sizes.iter().sum();
    // The last one used stays, however large.
    replicas.pop();
    for (replica, size) in replicas.iter().zip(sizes) {
        if total > budget && replica.evict().await {
            tracing::debug!("evicted the tree of {}", replica.id);
            total -= size;
        }
    }
}

impl Known {
    fn is_idle(&self) -> bool {
        self.pending == 0 && self.used_at.is_none_or(|at| at.elapsed() > IDLE_AFTER)
    }
}

impl Replica {
    /// Measuring takes a walk, so a tree that keeps changing counts as it was until it is idle, and
    /// after that for a minute at a time.
    fn size(&self) -> usize {
        let tree = {
            let mut known = self.known.lock();
            let is_due = known.measured_at.is_none_or(|at| {
                known.is_idle() && (Some(at) < known.used_at || at.elapsed() > MEASURE_EVERY)
            });
            if known.is_measured || !is_due {
                return known.bytes;
            }
            (known.is_measured, known.measured_at) = (true, Some(Instant::now()));
            known.tree.clone().unwrap_or_default()
        };
        let mut bytes = BYTES_PER_FILE;
        tree.for_each_file(&mut |_| bytes += BYTES_PER_FILE);
        self.known.lock().bytes = bytes;
        bytes
    }

    /// Drops the tree if it is idle, and if nothing would be lost or go stale without it.
    async fn evict(&self) -> bool {
        let refresh_time = self.context.options.refresh_time;
        let is_cached_by_others = self.kind == Kind::Mutable
            && !self.time_to_live().is_zero()
            && self.known.lock().used_at.is_some_and(|at| at.elapsed() < refresh_time);
        if self.kind == Kind::Scratch || is_cached_by_others || !self.open_contents().is_empty() {
            return false;
        }
        let Ok(_no_refresh) = self.exchange.try_lock() else { return false };
        let to_shelve = {
            let known = self.known.lock();
            let has_to_clean = self.context.options.writable && known.stock.has_traces();
            if has_to_clean || !known.is_idle() {
                return false;
            }
            known.tree.clone().filter(|_| known.stock.has_attributes)
        };
        let shelved = match to_shelve {
            None => None,
            Some(tree) => match Shelved::write(tree).await {
                Ok(shelved) => Some(shelved),
                Err(error) => {
                    tracing::warn!("the tree of {} stays in memory: {error}", self.id);
                    // So that the next try is not a second later.
                    self.note_use();
                    return false;
                }
            },
        };
        let mut known = self.known.lock();
        if known.is_idle() {
            (known.tree, known.stock.shelved) = (None, shelved);
        }
        known.tree.is_none()
    }
}
