//! What all collections of one process share: clients, options and counters.

use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Error;
use crate::arvados::{Api, Events};
use crate::blocks::Blocks;
use crate::tokens::Tokens;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum OnConflict {
    /// The first to commit keeps the name; the other version gets a conflict name
    #[default]
    KeepBoth,
    /// Fail the close with ESTALE, and save the bytes in a local folder
    Reject,
    /// The last close wins
    Overwrite,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum PutMode {
    /// Check, then write, with no token or claim
    ApiOnly,
    /// Wait for a contended path's token, and go on without it if the service does not answer
    #[default]
    PreferToken,
    /// Fail without a token
    MandateToken,
}

#[derive(Clone, Debug)]
pub struct Options {
    /// Whether this process takes changes, and clears what dead mounts left in a collection.
    pub writable: bool,
    /// Changes are accepted once they are in the journal.
    pub write_back: bool,
    pub on_conflict: OnConflict,
    pub put_mode: PutMode,
    /// The age at which a tree is checked again before use.
    pub refresh_time: Duration,
    /// About how much memory the trees of idle collections may keep.
    pub tree_cache: usize,
    /// Holds journals and rejected files.
    pub state_dir: PathBuf,
}

/// Totals since the process started, except for `pending`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stats {
    /// Changes that are queued or on their way.
    pub pending: u64,
    pub committed: u64,
    pub batches: u64,
    pub conflicts: u64,
    pub last_conflict: Option<String>,
    /// Conditional writes that went on without their token.
    pub token_fallbacks: u64,
    pub repacked_blocks: u64,
    pub errors: u64,
    pub last_error: Option<String>,
}

pub(super) struct Context {
    pub api: Api,
    pub blocks: Blocks,
    pub tokens: Tokens,
    pub events: Option<Events>,
    pub options: Options,
    pub stats: Mutex<Stats>,
    pub first_loss: Mutex<Option<Error>>,
}

impl Context {
    pub fn note_conflict(&self, collection: &str, path: &str, kept_as: &str) {
        let message =
            format!("conflict in {collection}: two versions of {path:?}; one is now {kept_as:?}");
        tracing::warn!("{message}");
        let mut stats = self.stats.lock();
        stats.conflicts += 1;
        stats.last_conflict = Some(message);
    }

    pub fn note_error(&self, message: String) {
        tracing::error!("{message}");
        let mut stats = self.stats.lock();
        stats.errors += 1;
        stats.last_error = Some(message);
    }

    /// Records that something which was accepted is not stored, for the exit status too.
    pub fn note_loss(&self, error: Error) {
        self.note_error(error.to_string());
        self.first_loss.lock().get_or_insert(error);
    }

    pub fn events_flow(&self) -> bool {
        self.events.as_ref().is_some_and(Events::is_flowing)
    }
}
