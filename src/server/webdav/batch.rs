//! Commits that arrive while one is under way share the next, as a mount's do. No timer delays a
//! lone writer.

use std::collections::HashMap;
use std::sync::Arc;

use axum::http::StatusCode;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::locks;
use crate::manifest::{BlockId, Dir, File, Node, Update, path};
use crate::server::catalog::edit::Edit;
use crate::server::db::{Sql, sql};
use crate::server::{Caller, Error, Result, Server};

const MAX_BATCH: usize = 64;

/// One request's change to a collection.
pub struct Write {
    /// All that it changes lies at or beneath this path.
    pub scope: String,
    /// With one group of preconditions.
    pub update: Update,
    /// To be put at `scope`.
    pub file: Option<File>,
    pub block: Option<(BlockId, Bytes)>,
    /// What preconditions cannot say. It is refused if a lock meets this condition,
    pub unseen_lock: Sql,
    /// or if this finds a row.
    pub unseen_attributes: Option<Sql>,
}

/// The uuids of a collection and of an API token.
type Key = (String, String);
type Waiting = (Write, oneshot::Sender<Result<bool>>);

/// A queue is there for as long as a task serves it.
#[derive(Clone, Default)]
pub struct Batches(Arc<Mutex<HashMap<Key, Vec<Waiting>>>>);

impl Batches {
    /// Returns false if it was refused, or shared its commit with one that a new lock refused.
    pub async fn commit(
        &self,
        server: &Server,
        caller: &Caller,
        uuid: &str,
        write: Write,
    ) -> Result<bool> {
        let (reply, outcome) = oneshot::channel();
        let key = (uuid.to_owned(), caller.token_uuid.clone());
        let start = || {
            server.spawn(self.clone().serve(server.clone(), caller.clone(), key.clone()));
            Vec::new()
        };
        self.0.lock().entry(key.clone()).or_insert_with(start).push((write, reply));
        outcome.await.unwrap_or(Err(Error::Interrupted))
    }

    async fn serve(self, server: Server, caller: Caller, key: Key) {
        while let Some(batch) = self.take(&key) {
            let (writes, replies): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
            let outcome =
                server.edit_collection(&caller, &key.0, merge(&server, &key.0, writes)).await;
            let outcome = outcome.map_err(|error| error.for_client());
            for (index, reply) in replies.into_iter().enumerate() {
                let _ = reply.send(match &outcome {
                    Ok(outcome) => Ok(!outcome.refused.contains(&index)),
                    Err(error) if error.status() == StatusCode::LOCKED => Ok(false),
                    Err(error) => Err(error.for_client()),
                });
            }
        }
    }

    /// The first in the queue, as far as they keep apart.
    fn take(&self, key: &Key) -> Option<Vec<Waiting>> {
        let mut queues = self.0.lock();
        let queue = queues.get_mut(key)?;
        let is_apart = |at: &usize| {
            queue[..*at].iter().all(|earlier| !path::overlap(&earlier.0.scope, &queue[*at].0.scope))
        };
        match (0..queue.len().min(MAX_BATCH)).take_while(is_apart).count() {
            0 => queues.remove(key).and(None),
            count => Some(queue.drain(..count).collect()),
        }
    }
}

fn merge(server: &Server, uuid: &str, writes: Vec<Write>) -> Edit {
    let (mut edit, mut unseen_locks, mut obstacles) = (Edit::default(), Vec::new(), Vec::new());
    for Write { scope, update, file, block, unseen_lock, unseen_attributes } in writes {
        let Update { replace_files, preconditions, make_directories, attributes } = update;
        edit.update.replace_files.extend(replace_files);
        edit.update.preconditions.extend(preconditions);
        edit.update.make_directories.extend(make_directories);
        edit.update.attributes.extend(attributes);
        if let Some(file) = file {
            let supplied = edit.supplied.get_or_insert_with(Dir::default);
            supplied.insert(&scope, Node::File(file)).expect("the scopes keep apart");
            edit.update
                .replace_files
                .insert(path::absolute(&scope), format!("manifest_text/{scope}"));
        }
        edit.blocks.extend(block);
        unseen_locks.push(unseen_lock);
        obstacles.extend(unseen_attributes);
    }
    obstacles.push(locks::select(&server.db.query(), uuid, Sql::join(unseen_locks, " OR ")));
    let exists = obstacles.into_iter().map(|select| sql!("EXISTS (").append(select).push(")"));
    Edit {
        guard: Some(Sql::join(exists, " OR ")),
        keeps_attributes: true,
        is_tentative: true,
        ..edit
    }
}
