//! Requests to stock Arvados. Each reply brings the whole manifest, which the replica then follows.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use super::shelf::Shelved;
use super::traces::Traces;
use crate::arvados::Resend;
use crate::commit::Error;
use crate::commit::conditional::Request;
use crate::commit::replica::Replica;
use crate::manifest::{self, Dir};

const SELECT: &[&str] = &["manifest_text", "portable_data_hash", "modified_at"];

/// What a replica knows of a stock collection besides its tree.
#[derive(Default)]
pub(in crate::commit) struct Known {
    hash: String,
    /// The results of our own updates whose events have not come yet.
    own_hashes: VecDeque<String>,
    /// An event has told of a state that we have not read.
    is_behind: bool,
    pub(super) traces: Traces,
    /// How long the last update took.
    pub(super) update_time: Duration,
    /// Attributes were set here, and they exist nowhere else.
    pub has_attributes: bool,
    /// The tree that has them, while it is evicted.
    pub shelved: Option<Arc<Shelved>>,
}

impl Known {
    pub fn has_traces(&self) -> bool {
        !(self.traces.claims.is_empty()
            && self.traces.receipts.is_empty()
            && self.traces.markers.is_empty())
    }

    /// Whether an event has told of another's update. `unread` has the hashes of those still waiting.
    pub fn has_news<'a>(&self, mut unread: impl Iterator<Item = &'a String>) -> bool {
        self.is_behind || unread.any(|hash| *hash != self.hash && !self.own_hashes.contains(hash))
    }

    /// Whether the event that announces this hash brings no news.
    pub fn accounts_for(&mut self, hash: &str) -> bool {
        let own = self.own_hashes.iter().position(|own| own == hash);
        let is_known = own.and_then(|at| self.own_hashes.remove(at)).is_some() || hash == self.hash;
        self.is_behind |= !is_known;
        is_known
    }
}

#[derive(Deserialize)]
struct Record {
    portable_data_hash: String,
    manifest_text: Option<String>,
    modified_at: Option<String>,
}

/// The caller holds the replica's `exchange`.
pub(in crate::commit) async fn fetch(replica: &Replica, whole: bool) -> Result<(), Error> {
    let (api, path) = (&replica.context.api, replica.api_path());
    if !whole && !std::mem::take(&mut replica.known.lock().stock.is_behind) {
        let asked = Instant::now();
        let record: Record = api.get(&path, json!({ "select": ["portable_data_hash"] })).await?;
        if record.portable_data_hash == replica.known.lock().stock.hash {
            replica.install(asked, |_| None);
            return Ok(());
        }
    }
    let asked = Instant::now();
    let record: Record = api.get(&path, json!({ "select": SELECT })).await?;
    if !whole {
        replica.known.lock().other_writer_at = Some(asked);
    }
    follow(replica, asked, record, |_| None).await.map(drop)
}

/// Sends one update, never twice, and returns the traces in its reply. If they show that a change
/// of ours is in, `expected` gives the tree that has its attributes.
pub(super) async fn update(
    replica: &Replica,
    request: Request<'_>,
    expected: impl FnOnce(&Traces) -> Option<Dir>,
) -> Result<Traces, Error> {
    const LEAST_WAIT: Duration = Duration::from_secs(30);
    let _in_turn = replica.exchange.lock().await;
    let wait = LEAST_WAIT.max(replica.known.lock().stock.update_time * 8);
    let (asked, path) = (Instant::now(), replica.api_path());
    let request = Request { select: SELECT, ..request };
    // Giving up leaves the request open: Arvados mishandles a client that hangs up.
    let sent = replica.context.api.send::<Record>(Method::PUT, &path, &request, Resend::IfUnsent);
    let reply = tokio::time::timeout(wait, sent).await;
    replica.known.lock().stock.update_time = asked.elapsed();
    let record = reply.map_err(|_| Error::Unanswered)??;
    {
        let own = &mut replica.known.lock().stock.own_hashes;
        own.truncate(63);
        own.push_front(record.portable_data_hash.clone());
    }
    follow(replica, asked, record, expected).await
}

/// Follows the reply from the tree as the replacement should leave it, and not from the old one, which
/// keeps the times of the repacked files.
pub(in crate::commit) async fn replace_segments(
    replica: &Replica,
    replace_segments: BTreeMap<String, String>,
) -> Result<(), Error> {
    let repack = manifest::Repack::parse(&replace_segments).ok();
    let expected = |_: &Traces| {
        let mut tree = replica.tree()?;
        repack?.apply(&mut tree);
        Some(tree)
    };
    update(replica, Request { replace_segments, ..Request::default() }, expected).await.map(drop)
}

async fn follow(
    replica: &Replica,
    asked: Instant,
    record: Record,
    expected: impl FnOnce(&Traces) -> Option<Dir>,
) -> Result<Traces, Error> {
    /// Longer manifests would hold up other tasks.
    const PARSED_IN_PLACE: usize = 1 << 20;
    let text = record.manifest_text.unwrap_or_default();
    let parsed = if text.len() <= PARSED_IN_PLACE {
        manifest::parse(&text)
    } else {
        tokio::task::spawn_blocking(move || manifest::parse(&text))
            .await
            .map_err(|_| Error::Closed)?
    };
    let mut fresh = parsed.map_err(|error| Error::Manifest(replica.id.clone(), error))?;
    let mut traces = Traces::extract(&mut fresh);
    let modified_at = record.modified_at.and_then(|text| text.parse::<jiff::Timestamp>().ok());
    let mtime = modified_at.map_or(0, |time| time.as_nanosecond() as i64);
    let earlier = match expected(&traces).or_else(|| replica.tree()) {
        None => unshelve(replica).await,
        loaded => loaded,
    };
    let followed = earlier.map(|mut tree| {
        tree.follow(&fresh, mtime);
        tree
    });
    replica.install(asked, |known| {
        traces.continue_watch(&known.stock.traces);
        known.stock.traces = traces.clone();
        known.stock.hash = record.portable_data_hash;
        if followed.is_none() {
            known.default_mtime = mtime;
        }
        Some(followed.unwrap_or(fresh))
    });
    Ok(traces)
}

async fn unshelve(replica: &Replica) -> Option<Dir> {
    let shelved = replica.known.lock().stock.shelved.clone()?;
    let lost = |error| format!("the modes and times in {} are lost: {error}", replica.id);
    shelved.read().await.map_err(|error| replica.context.note_error(lost(error))).ok()
}
