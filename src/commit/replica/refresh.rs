//! Reading the server's state: when it is asked for, overdue, or announced by an event.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use serde_json::json;

use super::{Kind, Replica, half_life_from_now};
use crate::commit::clock::now_seconds;
use crate::commit::{Error, stock};
use crate::manifest::{DeltaReader, Dir};

/// How long a call waits for an overdue refresh before it makes do with the tree that it has.
const PATIENCE: Duration = Duration::from_secs(2);

/// What an event says of the collection's new state. With neither field, anything may have changed.
#[derive(Clone, Default)]
pub(in crate::commit) struct Notice {
    pub version: Option<u64>,
    pub hash: Option<String>,
}

impl Replica {
    /// The tree, refreshed first if that is overdue. While the server does not answer, the last
    /// known tree stays in use, so that a job can go on reading and journaling.
    pub async fn recent(self: &Arc<Self>) -> Result<Dir, Error> {
        if self.time_to_live().is_zero() && self.tree().is_some() {
            self.refresh_if_answering().await;
        }
        self.loaded().await
    }

    /// Catches up, but waits only a little for a server that is away, and only the first time.
    pub async fn refresh_if_answering(self: &Arc<Self>) {
        let (asked, mut read) = (Instant::now(), self.read.subscribe());
        let since = self.notice(Notice::default());
        let is_current =
            |(): &()| self.kind != Kind::Mutable || self.known.lock().current_at >= Some(asked);
        let _ = tokio::time::timeout_at((since + PATIENCE).into(), read.wait_for(is_current)).await;
    }

    /// Whether events flow, and we have lately seen nobody else write.
    pub fn knows_no_other_writer(&self) -> bool {
        const LATELY: Duration = Duration::from_secs(10);
        let known = self.known.lock();
        self.context.events_flow()
            && !known.stock.has_news(known.notices.iter().filter_map(|it| it.hash.as_ref()))
            && known.other_writer_at.is_none_or(|at| at.elapsed() > LATELY)
    }

    /// Takes in every change that was stored before this call.
    pub async fn refresh(&self) -> Result<(), Error> {
        if self.kind == Kind::Mutable { self.fetch(Instant::now(), false).await } else { Ok(()) }
    }

    /// Fetches the whole tree again, with new signatures.
    pub async fn reload(&self) -> Result<(), Error> {
        if self.kind != Kind::Scratch {
            return self.fetch(Instant::now(), true).await;
        }
        self.known.lock().renew_at = Some(half_life_from_now(&self.context));
        Ok(())
    }

    /// Whether a renewal is due. If that one fails, the next is due a little later.
    pub fn take_renewal(&self) -> bool {
        const AGAIN_AFTER: i64 = 10;
        let mut known = self.known.lock();
        let is_due = known.tree.is_some() && known.renew_at.is_some_and(|at| at <= now_seconds());
        if is_due {
            known.renew_at = Some(now_seconds() + AGAIN_AFTER);
        }
        is_due
    }

    pub(super) async fn fetch(&self, asked: Instant, whole: bool) -> Result<(), Error> {
        let _in_turn = self.exchange.lock().await;
        let (loaded, current_at) = {
            let _all_told = self.telling.lock();
            let known = self.known.lock();
            (known.tree.is_some(), known.current_at)
        };
        if loaded && !whole && current_at >= Some(asked) {
            return Ok(());
        }
        let whole = whole || !loaded;
        let result = if self.context.api.cluster().extensions {
            self.fetch_changes(whole).await
        } else {
            stock::fetch(self, whole).await
        };
        match result {
            Err(error) if error.status() == Some(404) => {
                return Err(Error::NoCollection(self.id.clone()));
            }
            result => result?,
        }
        if whole {
            self.schedule_renewal();
        }
        Ok(())
    }

    /// Notes when a tree that was read whole needs new signatures.
    fn schedule_renewal(&self) {
        let now = now_seconds();
        let mut first_expiry = now + self.context.api.cluster().signature_ttl.as_secs() as i64;
        self.tree().unwrap_or_default().for_each_file(&mut |file| {
            for expires in file.extents.iter().filter_map(|extent| extent.block.expires()) {
                first_expiry = first_expiry.min(expires.into());
            }
        });
        self.known.lock().renew_at = Some(now.midpoint(first_expiry));
    }

    async fn fetch_changes(&self, whole: bool) -> Result<(), Error> {
        let asked = Instant::now();
        let (since, tree) = self.versioned();
        let params = if whole || tree.is_none() { json!({}) } else { json!({ "since": since }) };
        let path = format!("{}/changes", self.api_path());
        let mut pauses = self.context.api.backoff();
        let (version, tree) = loop {
            let mut reader = DeltaReader::new(tree.clone().unwrap_or_default());
            let mut body = self.context.api.get_stream(&path, params.clone()).await?;
            let malformed = |error| Error::Changes(self.id.clone(), error);
            let read = async {
                while let Some(bytes) = body.next().await {
                    reader.feed(&bytes?).map_err(malformed)?;
                }
                reader.finish().map_err(malformed)
            };
            match read.await {
                Ok(read) => break read,
                Err(error) => tokio::time::sleep(pauses.next().ok_or(error)?).await,
            }
        };
        if !whole && version != since && self.updating.try_lock().is_ok() {
            self.known.lock().other_writer_at = Some(Instant::now());
        }
        self.install_version(asked, since, version, tree);
        Ok(())
    }

    /// Catches up in the background, and returns since when that has been under way.
    pub fn notice(self: &Arc<Self>, notice: Notice) -> Instant {
        let mut known = self.known.lock();
        if known.tree.is_none() || self.kind != Kind::Mutable {
            return Instant::now();
        }
        known.notices.push(notice);
        *known.catching_up.get_or_insert_with(|| {
            tokio::spawn(self.clone().catch_up());
            Instant::now()
        })
    }

    async fn catch_up(self: Arc<Self>) {
        const OWN_UPDATE: Duration = Duration::from_millis(200);
        loop {
            // Most events are about our own updates, whose replies say it all.
            drop(tokio::time::timeout(OWN_UPDATE, self.updating.lock()).await);
            drop(self.exchange.lock().await);
            let is_behind = {
                let mut known = self.known.lock();
                if known.notices.is_empty() {
                    known.catching_up = None;
                    return;
                }
                let mut is_behind = false;
                for notice in std::mem::take(&mut known.notices) {
                    is_behind |= match notice {
                        Notice { version: Some(version), .. } => version > known.version,
                        Notice { hash: Some(hash), .. } => !known.stock.accounts_for(&hash),
                        _ => true,
                    };
                }
                is_behind
            };
            if is_behind {
                match self.refresh().await {
                    Ok(()) => self.known.lock().catching_up = Some(Instant::now()),
                    Err(error) => {
                        self.context.note_error(format!("cannot refresh {}: {error}", self.id));
                        // Calls meanwhile see that this has been going on too long to wait for.
                        tokio::time::sleep(PATIENCE).await;
                    }
                }
            }
        }
    }
}
