//! Committing to a keepfs server: one request that carries its own preconditions.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Method;
use serde::{Deserialize, Serialize};

use super::plan::Plan;
use super::replica::Replica;
use super::{Error, clock};
use crate::arvados::Resend;
use crate::blocks::Packed;
use crate::manifest::{self, DeltaReader, Dir, Update};

/// Up to this many new bytes travel inside the commit, which saves a round trip and a disk flush.
pub(super) const INLINE_LIMIT: usize = 256 << 10;

/// A collection update. Stock Arvados gets none of the extensions.
#[derive(Default, Serialize)]
pub(super) struct Request<'a> {
    pub collection: Attributes,
    #[serde(flatten)]
    pub update: Update,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub replace_segments: BTreeMap<String, String>,
    pub select: &'a [&'a str],
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idempotency_key: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes_since: Option<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub blocks: Vec<String>,
}

#[derive(Default, Serialize)]
pub(super) struct Attributes {
    #[serde(skip_serializing_if = "Option::is_none")]
    manifest_text: Option<String>,
}

impl Request<'_> {
    /// The only way to send `manifest_text`. Beside an empty `replace_files` it would become the
    /// whole collection.
    pub fn editing(update: Update, supplied: &Dir) -> Self {
        let is_used =
            update.replace_files.values().any(|source| source.starts_with("manifest_text/"));
        let manifest_text = is_used.then(|| manifest::print(supplied));
        Self { collection: Attributes { manifest_text }, update, ..Self::default() }
    }
}

#[derive(Deserialize)]
struct Reply {
    #[serde(default)]
    refused: Vec<usize>,
    changes: String,
}

pub(super) fn new_key() -> String {
    format!("{}{:024x}", clock::stamp(), rand::random::<u128>() >> 32)
}

/// A server remembers keys for 30 days.
pub(super) fn may_be_forgotten(key: &str) -> bool {
    clock::age_of(key).is_some_and(|age| age > Duration::from_hours(29 * 24))
}

/// Returns the groups that the server refused.
pub(super) async fn commit(
    replica: &Replica,
    key: &str,
    plan: &Plan,
    packed: Option<&Packed>,
) -> Result<Vec<usize>, Error> {
    let (mut update, supplied) = plan.edits.to_update();
    update.preconditions.clone_from(&plan.groups);
    let mut request = Request::editing(update, &supplied);
    request.blocks.extend(packed.map(|packed| BASE64_STANDARD.encode(packed.bytes())));
    let reply = send(replica, key, request).await?;
    if let (Some(packed), Some(tree)) = (packed, replica.tree()) {
        let files = plan.edits.by_path.keys().filter_map(|path| tree.file(path));
        let mut blocks =
            files.flat_map(|file| file.extents.iter().rev()).map(|extent| &extent.block);
        if let Some(signed) = blocks.find(|block| block.id() == packed.id()) {
            packed.stored(signed);
        }
    }
    Ok(reply.refused)
}

/// Finds out what became of a request whose reply was lost, and keeps it from landing later.
pub(super) async fn resolve(
    replica: &Replica,
    key: &str,
    groups: usize,
) -> Result<Vec<usize>, Error> {
    // If this request is itself the first with the key, a repeat of it must also say that nothing
    // was applied. So it has as many groups, each of which fails: the root is never absent.
    let impossible = BTreeMap::from([("/".to_owned(), manifest::Precondition::Absent)]);
    let update = Update { preconditions: vec![impossible; groups], ..Update::default() };
    Ok(send(replica, key, Request { update, ..Request::default() }).await?.refused)
}

pub(super) async fn replace_segments(
    replica: &Replica,
    replace_segments: BTreeMap<String, String>,
) -> Result<(), Error> {
    send(replica, &new_key(), Request { replace_segments, ..Request::default() }).await.map(drop)
}

async fn send(replica: &Replica, key: &str, request: Request<'_>) -> Result<Reply, Error> {
    let _updating = replica.updating.lock().await;
    let (since, tree) = loop {
        match replica.versioned() {
            (since, Some(tree)) => break (since, tree),
            _ => replica.loaded().await?,
        };
    };
    let request = Request {
        select: &["uuid"],
        idempotency_key: Some(key),
        changes_since: Some(since),
        ..request
    };
    let asked = Instant::now();
    let mut reply: Reply = replica
        .context
        .api
        .send(Method::PUT, &replica.api_path(), &request, Resend::Always)
        .await?;
    let mut reader = DeltaReader::new(tree);
    let (version, tree) = reader
        .feed(reply.changes.as_bytes())
        .and_then(|()| reader.finish())
        .map_err(|error| Error::Changes(replica.id.clone(), error))?;
    if version > since + 1 || !reply.refused.is_empty() {
        replica.known.lock().other_writer_at = Some(Instant::now());
    }
    replica.install_version(asked, since, version, tree);
    reply.refused.sort_unstable();
    Ok(reply)
}
