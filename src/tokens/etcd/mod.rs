//! Tokens from etcd.
//!
//! A session is a lease. Each owner keeps its claims in one key under the token's prefix, tied to
//! that lease, and nobody else writes it. An owner asks by writing its claim as an attempt and
//! reading the prefix, in one transaction. If the [`Table`] of what it read has no obstacle, it holds
//! the lock: everyone who comes later finds the attempt and takes it for a grant. Otherwise it
//! rewrites the claim as queued, with the transaction's revision for a ticket, watches the last
//! obstacle alone, and attempts again when none is left. So there is no compare-and-swap to retry,
//! and a release wakes only those next in line.

mod client;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use url::Url;

use self::client::{Client, KeyValue, encode};
use super::service::{Caller, Declaration, Fault, Request, Service, Turn, Verdict};
use super::{Claim, Holder, Key, OwnerId, Status, Table};

pub(super) struct Etcd {
    client: Arc<Client>,
    root: String,
}

/// The value of an owner's key.
#[derive(Default, Serialize, Deserialize)]
struct Entry {
    held: Vec<Holder>,
    queued: Vec<(Holder, u64)>,
    /// Without a ticket, it has the revision at which it was written.
    attempt: Option<(Holder, Option<u64>)>,
}

impl Entry {
    fn is_empty(&self) -> bool {
        self.held.is_empty() && self.queued.is_empty() && self.attempt.is_none()
    }
}

/// The table as one who has had `ticket` all along may read it.
fn table<'a>(kvs: impl IntoIterator<Item = &'a KeyValue>, ticket: u64) -> Result<Table, Fault> {
    let mut claims = Vec::new();
    for kv in kvs.into_iter().filter(|kv| !kv.value.is_empty()) {
        let (owner, entry) = parse(kv).ok_or_else(|| {
            Fault::Refused(format!("etcd's key {:?} is not one that this keepfs wrote", kv.key))
        })?;
        let claim = |lock, ticket, granted| Claim { owner: owner.clone(), lock, ticket, granted };
        if let Some((lock, theirs)) = entry.attempt {
            // One who came after us and holds nothing found us in the way, if we conflict at all.
            let theirs = theirs.unwrap_or(kv.mod_revision);
            claims.push(claim(lock, theirs, theirs < ticket || !entry.held.is_empty()));
        }
        claims.extend(entry.held.into_iter().map(|lock| claim(lock, 0, true)));
        claims.extend(entry.queued.into_iter().map(|(lock, ticket)| claim(lock, ticket, false)));
    }
    Ok(claims.into_iter().collect())
}

fn parse(kv: &KeyValue) -> Option<(OwnerId, Entry)> {
    let mut words = kv.key.rsplit('/');
    let (owner, session) = (words.next()?.parse().ok()?, words.next()?.to_owned());
    Some((OwnerId { session, owner }, serde_json::from_str(&kv.value).ok()?))
}

impl Etcd {
    pub fn new(http: reqwest::Client, members: Vec<Url>, cluster: &str) -> Self {
        Self { client: Arc::new(Client::new(http, members)), root: format!("keepfs/{cluster}") }
    }

    /// A hash keeps keys short, and the names of files from whoever can read etcd.
    fn prefix(&self, key: &Key) -> String {
        let name = format!("{}/{}", key.collection.as_deref().unwrap_or_default(), key.name);
        format!("{}/tokens/{}", self.root, hex::encode(Sha256::digest(name)))
    }

    fn key_of(&self, key: &Key, owner: &OwnerId) -> String {
        format!("{}/{}/{}", self.prefix(key), owner.session, owner.owner)
    }

    fn all_of(&self, key: &Key) -> Value {
        let prefix = self.prefix(key);
        json!({"key": encode(&format!("{prefix}/")), "range_end": encode(&format!("{prefix}0"))})
    }

    /// Stores the caller's entry and returns the revision; with `read`, also the token's keys then.
    async fn write(
        &self,
        caller: Caller<'_>,
        entry: &Entry,
        read: bool,
    ) -> Result<(u64, Vec<KeyValue>), Fault> {
        let put = |key: &str, value: &str| json!({"request_put": {"key": key, "value": value, "lease": caller.session}});
        let key = encode(&self.key_of(caller.key, &caller.id()));
        let mut steps = vec![match entry.is_empty() {
            true => json!({"request_delete_range": {"key": key}}),
            false => put(&key, &encode(&json!(entry).to_string())),
        }];
        let fence = encode(&format!("{}/epochs/{}", self.root, caller.session));
        let epoch = encode(&format!("{:010}", caller.epoch));
        steps.extend((caller.epoch > 0).then(|| put(&fence, &epoch)));
        steps.extend(read.then(|| json!({"request_range": self.all_of(caller.key)})));
        // A comparison with a missing key fails, so the steps go on that side.
        let is_stale =
            json!({"key": fence, "target": "VALUE", "result": "GREATER", "value": epoch});
        let txn = json!({"compare": [is_stale], "failure": steps});
        let mut reply = self.client.call("kv/txn", &txn).await?;
        let range = reply.responses.pop().and_then(|last| last.response_range);
        match range {
            _ if reply.succeeded => Err(Fault::Fenced),
            None if read => Err(Fault::Refused("etcd left out part of its answer".into())),
            _ => Ok((reply.header.revision, range.map_or(Vec::new(), |range| range.kvs))),
        }
    }
}

#[async_trait]
impl Service for Etcd {
    async fn open(&self, lease: Duration) -> Result<(String, Duration), Fault> {
        let reply = self.client.call("lease/grant", &json!({"TTL": lease.as_secs()})).await?;
        self.client.learn_members();
        Ok((reply.id.to_string(), lease.min(Duration::from_secs(reply.ttl))))
    }

    async fn renew(&self, session: &str) -> Result<(), Fault> {
        let reply = self.client.call("lease/keepalive", &json!({"ID": session})).await?;
        self.client.learn_members();
        if reply.ttl > 0 { Ok(()) } else { Err(Fault::Fenced) }
    }

    async fn close(&self, session: &str) -> Result<(), Fault> {
        self.client.call("lease/revoke", &json!({"ID": session})).await.map(drop)
    }

    async fn declare(&self, caller: Caller<'_>, claims: &Declaration) -> Result<Verdict, Fault> {
        let queued = claims.waiting.iter().filter_map(|it| Some((it.lock.clone(), it.ticket?)));
        let mut entry = Entry {
            held: claims.held.clone(),
            queued: queued.collect(),
            attempt: claims.attempt.as_ref().map(|it| (it.lock.clone(), it.ticket)),
        };
        let (revision, kvs) = self.write(caller, &entry, entry.attempt.is_some()).await?;
        let Some((lock, ticket)) = entry.attempt.take() else {
            return Ok(Verdict { status: Status::Granted, ticket: None });
        };
        let ticket = ticket.unwrap_or(revision);
        let claim = Claim { owner: caller.id(), lock, ticket, granted: false };
        let verdict = |status| Ok(Verdict { status, ticket: Some(ticket) });
        let mut status = table(&kvs, ticket)?.admit(&claim, false);
        if status == Status::Busy && claims.may_queue() {
            // Two that would wait for each other may both be attempting. The later to queue sees it.
            entry.queued.push((claim.lock.clone(), ticket));
            let (_, kvs) = self.write(caller, &entry, !entry.held.is_empty()).await?;
            if table(&kvs, ticket)?.admit(&claim, true) != Status::Deadlock {
                return verdict(Status::Queued);
            }
            entry.queued.pop();
            status = Status::Deadlock;
        }
        if status != Status::Granted {
            self.write(caller, &entry, false).await?;
        }
        verdict(status)
    }

    async fn wait(&self, caller: Caller<'_>, request: &Request) -> Result<Turn, Fault> {
        let ticket = request.ticket.unwrap_or_default();
        let claim =
            Claim { owner: caller.id(), lock: request.lock.clone(), ticket, granted: false };
        let our_key = self.key_of(caller.key, &claim.owner);
        loop {
            let kvs = self.client.call("kv/range", &self.all_of(caller.key)).await?.kvs;
            let Some(ours) = kvs.iter().find(|kv| kv.key == our_key) else {
                return Err(Fault::Fenced);
            };
            let Some(last) = table(&kvs, ticket)?.obstacles(&claim).last().cloned() else {
                return Ok(Turn::TryAgain);
            };
            let blocks = |theirs: &KeyValue| {
                table([ours, theirs], ticket)
                    .is_ok_and(|two| two.obstacles(&claim).next().is_some())
            };
            // A watch from a past revision lags by up to 100 ms, so watch from now and read again.
            let key = self.key_of(caller.key, &last.owner);
            let mut events = self.client.watch(&key).await?;
            let now = self.client.call("kv/range", &json!({"key": encode(&key)})).await?;
            let mut is_blocked = now.kvs.first().is_some_and(blocks);
            while is_blocked {
                let event = events.next().await;
                let event = event.ok_or(Fault::Unanswered("etcd ended a watch".into()))?;
                is_blocked = event.kv.mod_revision <= now.header.revision || blocks(&event.kv);
            }
        }
    }

    async fn blocker(&self, caller: Caller<'_>, lock: &Holder) -> Result<Option<Holder>, Fault> {
        let reply = self.client.call("kv/range", &self.all_of(caller.key)).await?;
        Ok(table(&reply.kvs, u64::MAX)?.blocker(&caller.id(), lock))
    }
}
