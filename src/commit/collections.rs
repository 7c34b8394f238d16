//! All collections that a process knows, and their upkeep: events, signatures and memory.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;

use super::context::{Context, Options, Stats};
use super::replica::{Kind, Notice, Replica, evict_idle};
use super::{Collection, Error};
use crate::arvados::{Api, Event, Events, Placement};
use crate::blocks::Blocks;
use crate::manifest::is_portable_data_hash;
use crate::tokens::Tokens;

const UPKEEP_EVERY: Duration = Duration::from_secs(1);

/// Cheap to clone.
#[derive(Clone)]
pub struct Collections(Arc<Inner>);

struct Inner {
    context: Arc<Context>,
    by_id: Mutex<HashMap<String, Arc<Collection>>>,
}

impl Collections {
    pub fn new(
        api: Api,
        blocks: Blocks,
        tokens: Tokens,
        events: Option<Events>,
        options: Options,
    ) -> Self {
        let heard = events.as_ref().map(Events::subscribe);
        let context = Arc::new(Context {
            api,
            blocks,
            tokens,
            events,
            options,
            stats: Mutex::default(),
            first_loss: Mutex::default(),
        });
        let inner = Arc::new(Inner { context, by_id: Mutex::default() });
        if let Some(heard) = heard {
            tokio::spawn(pass_on_events(Arc::downgrade(&inner), heard));
        }
        tokio::spawn(keep_up(Arc::downgrade(&inner)));
        Self(inner)
    }

    pub fn api(&self) -> &Api {
        &self.0.context.api
    }

    pub fn blocks(&self) -> &Blocks {
        &self.0.context.blocks
    }

    pub fn tokens(&self) -> &Tokens {
        &self.0.context.tokens
    }

    pub fn events(&self) -> Option<&Events> {
        self.0.context.events.as_ref()
    }

    pub fn options(&self) -> &Options {
        &self.0.context.options
    }

    pub fn stats(&self) -> Stats {
        self.0.context.stats.lock().clone()
    }

    /// Logs a failure, and keeps it for `keepfs status`.
    pub fn note_error(&self, message: String) {
        self.0.context.note_error(message);
    }

    /// The collection with this uuid or hash. Makes no request.
    pub fn get(&self, id: &str) -> Arc<Collection> {
        let kind = if is_portable_data_hash(id) { Kind::Immutable } else { Kind::Mutable };
        self.insert(id, || Replica::new(self.0.context.clone(), id.to_owned(), kind, None))
    }

    /// The same with its tree loaded, which shows that it exists and can be read.
    pub async fn open(&self, id: &str) -> Result<Arc<Collection>, Error> {
        let collection = self.get(id);
        collection.tree().await?;
        // Asked now, so that changes can be journaled if the server goes away.
        if collection.is_writable() && collection.defers() {
            collection.placement().await?;
        }
        Ok(collection)
    }

    /// An empty collection that has no record: its blocks go to Keep, and its tree stays here.
    pub fn scratch(&self, placement: Placement) -> Arc<Collection> {
        let id = format!("tmp-{:016x}", rand::random::<u64>());
        self.insert(&id, || {
            Replica::new(self.0.context.clone(), id.clone(), Kind::Scratch, Some(placement))
        })
    }

    fn insert(&self, id: &str, new: impl FnOnce() -> Arc<Replica>) -> Arc<Collection> {
        self.0.by_id.lock().entry(id.to_owned()).or_insert_with(|| Collection::new(new())).clone()
    }

    /// Settles every collection, and returns the first failure.
    pub async fn settle(&self) -> Result<(), Error> {
        let all = self.0.all();
        futures::future::join_all(all.iter().map(|collection| collection.settle()))
            .await
            .into_iter()
            .collect()
    }

    /// Refreshes every tree that is loaded, and returns the first failure.
    pub async fn refresh(&self) -> Result<(), Error> {
        const AT_ONCE: usize = 16;
        let loaded = self.0.all().into_iter().filter(|it| it.replica.is_loaded());
        let refreshes = Vec::from_iter(loaded.map(|it| async move { it.refresh().await }));
        let outcomes = futures::stream::iter(refreshes).buffer_unordered(AT_ONCE);
        outcomes.collect::<Vec<_>>().await.into_iter().collect()
    }

    /// Settles for the last time. Fails if anything that was ever accepted is not stored.
    pub async fn finish(&self) -> Result<(), Error> {
        let settled = self.settle().await;
        self.tokens().close().await;
        settled.and(self.0.context.first_loss.lock().clone().map_or(Ok(()), Err))
    }
}

impl Inner {
    fn all(&self) -> Vec<Arc<Collection>> {
        self.by_id.lock().values().cloned().collect()
    }
}

async fn pass_on_events(inner: Weak<Inner>, mut heard: Receiver<Event>) {
    loop {
        let (event, inner) = (heard.recv().await, inner.upgrade());
        match (event, inner) {
            (Err(RecvError::Closed), _) | (_, None) => return,
            (Ok(Event::Changed { uuid, portable_data_hash, version, .. }), Some(inner)) => {
                let collection = inner.by_id.lock().get(&uuid).cloned();
                if let Some(collection) = collection {
                    collection.replica.notice(Notice { version, hash: portable_data_hash });
                }
            }
            (Ok(Event::Gap) | Err(RecvError::Lagged(_)), Some(inner)) => {
                for collection in inner.all() {
                    collection.replica.notice(Notice::default());
                }
            }
        }
    }
}

async fn keep_up(inner: Weak<Inner>) {
    loop {
        tokio::time::sleep(UPKEEP_EVERY).await;
        let Some(inner) = inner.upgrade() else { return };
        inner.by_id.lock().retain(|_, it| {
            let known = it.replica.known.lock();
            Arc::strong_count(it) > 1 || known.tree.is_some() || known.stock.shelved.is_some()
        });
        let all = inner.all();
        let replicas = all.iter().map(|collection| collection.replica.clone()).collect();
        evict_idle(replicas, inner.context.options.tree_cache).await;
        for collection in all {
            let renews = collection.replica.take_renewal();
            let cleans =
                collection.is_writable() && collection.replica.known.lock().stock.has_traces();
            if renews || cleans {
                tokio::spawn(async move {
                    if cleans {
                        let _ = collection.queue().await;
                    }
                    if renews && let Err(error) = collection.renew().await {
                        tracing::warn!(
                            "cannot renew the signatures of {}: {error}",
                            collection.id()
                        );
                    }
                });
            }
        }
    }
}
