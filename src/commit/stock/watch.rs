//! Noticing that Arvados has undone one of our commits.
//!
//! When a client hangs up during an update, Arvados drops its lock and still stores that update, over
//! those that were made meanwhile. Their receipts go with them. So while other mounts are at work we
//! keep each receipt a little longer, and commit its changes again if it vanishes.

use std::time::{Duration, Instant};

use super::may_have_lost_receipt;
use super::traces::Traces;
use crate::commit::change::Queued;

/// The abandoned update began before ours did, and takes about as long.
const UPDATES_TO_OUTLAST: u32 = 4;
const LONGEST: Duration = Duration::from_secs(10);

struct Commit {
    id: String,
    changes: Vec<Queued>,
    until: Instant,
}

#[derive(Default)]
pub(super) struct Watch {
    /// Oldest first.
    commits: Vec<Commit>,
    pub undone: Vec<Queued>,
}

impl Watch {
    pub fn add(&mut self, id: &str, changes: Vec<Queued>, update_time: Duration) {
        let until = Instant::now() + LONGEST.min(update_time * UPDATES_TO_OUTLAST);
        self.commits.push(Commit { id: id.to_owned(), changes, until });
    }

    /// Takes in the traces that the collection had at `seen_at`, or later.
    pub fn review(&mut self, traces: &Traces, seen_at: Option<Instant>) {
        let vanished =
            self.commits.extract_if(.., |commit| !traces.receipts.contains_key(&commit.id));
        self.undone.extend(
            vanished
                .filter(|commit| !may_have_lost_receipt(&commit.id))
                .flat_map(|commit| commit.changes),
        );
        self.commits.retain(|commit| seen_at < Some(commit.until));
    }

    /// Until when this receipt has to stay, if it is still watched.
    pub fn until(&self, id: &str) -> Option<Instant> {
        self.commits.iter().find(|commit| commit.id == id).map(|commit| commit.until)
    }

    pub fn ends(&self) -> impl Iterator<Item = Instant> {
        self.commits.iter().map(|commit| commit.until)
    }
}
