//! One collection: its tree, and the queue for changes to it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::Error;
use super::change::{Change, Lineage};
use super::conflict::save_locally;
use super::copies;
use super::journal::{Journal, replay_abandoned};
use super::plan::Memory;
use super::queue::{Barrier, Queue, Ticket, Urgency};
use super::replica::{Kind, Observer, Replica};
use super::signatures;
use super::worker::Inheritance;
use crate::arvados::Placement;
use crate::blocks::Content;
use crate::manifest::{self, Dir};

pub struct Collection {
    pub(super) replica: Arc<Replica>,
    memory: Arc<Memory>,
    queue: OnceCell<Queue>,
    replayed: OnceCell<()>,
    permitted: OnceCell<()>,
}

impl Collection {
    pub(super) fn new(replica: Arc<Replica>) -> Arc<Self> {
        let (memory, queue, replayed, permitted) = Default::default();
        Arc::new(Self { replica, memory, queue, replayed, permitted })
    }

    /// A uuid, a portable data hash, or a name of its own for a scratch collection.
    pub fn id(&self) -> &str {
        &self.replica.id
    }

    /// Whether it is named by its hash.
    pub fn is_immutable(&self) -> bool {
        self.replica.kind == Kind::Immutable
    }

    pub fn is_scratch(&self) -> bool {
        self.replica.kind == Kind::Scratch
    }

    /// Whether this process takes changes to it. The server has the last word.
    pub fn is_writable(&self) -> bool {
        self.replica.context.options.writable && self.check_changeable().is_ok()
    }

    /// Another cluster refuses blocks that are signed here, and its replies to an update have
    /// signatures that are of no use here.
    fn check_changeable(&self) -> Result<(), Error> {
        match self.replica.kind {
            Kind::Immutable => Err(Error::Immutable),
            Kind::Mutable if !self.replica.context.api.cluster().is_home_of(self.id()) => {
                Err(Error::Remote(self.id().to_owned()))
            }
            _ => Ok(()),
        }
    }

    /// Whether changes are accepted before they are stored: see [`Self::defer`].
    pub fn defers(&self) -> bool {
        self.is_scratch() || self.replica.context.options.write_back
    }

    /// The tree, no older than `--refresh-time` if the server answers.
    pub async fn tree(&self) -> Result<Dir, Error> {
        if !self.replayed.initialized() && self.replica.kind == Kind::Mutable {
            self.replica.loaded().await?;
            self.replayed.get_or_init(|| replay_abandoned(&self.replica)).await;
        }
        self.replica.recent().await
    }

    /// The tree as it is known now, if it is loaded.
    pub fn known_tree(&self) -> Option<Dir> {
        self.replica.tree()
    }

    /// How much longer the tree may be used unchecked. It stays loaded for that long.
    pub fn time_to_live(&self) -> Duration {
        self.replica.note_use();
        self.replica.time_to_live()
    }

    /// The time of entries that have none of their own.
    pub fn default_mtime(&self) -> i64 {
        self.replica.known.lock().default_mtime
    }

    /// Takes in every change that was stored before this call.
    pub async fn refresh(&self) -> Result<(), Error> {
        self.replica.refresh().await.inspect(|()| self.replica.note_use())
    }

    /// The same, but it gives up soon on a server that is away.
    pub async fn refresh_if_answering(&self) {
        self.replica.refresh_if_answering().await;
        self.replica.note_use();
    }

    /// Whether we have just heard from the server, and know of no other writer.
    pub fn is_written_alone(&self) -> bool {
        const JUST_NOW: Duration = Duration::from_millis(100);
        let current_at = self.replica.known.lock().current_at;
        current_at.is_some_and(|at| at.elapsed() < JUST_NOW) && self.replica.knows_no_other_writer()
    }

    /// Fetches new signatures for the tree, for what its observer holds open, and for the journal.
    pub async fn renew(&self) -> Result<(), Error> {
        let fresh = signatures::renew(&self.replica, Vec::new()).await?;
        if let Some(journal) = self.queue.get().and_then(|queue| queue.journal.clone()) {
            let _ = tokio::task::spawn_blocking(move || journal.renew(&fresh)).await;
        }
        Ok(())
    }

    pub fn observe(&self, observer: Weak<dyn Observer>) {
        self.replica.observe(observer);
    }

    /// Asks the server whether we may write to it.
    pub async fn check_permission(&self) -> Result<(), Error> {
        self.check_changeable()?;
        self.replica.check_permission().await
    }

    /// Where its blocks go.
    pub async fn placement(&self) -> Result<Placement, Error> {
        self.replica.placement().await
    }

    /// Returns once the change is stored.
    pub async fn commit(&self, lineage: Lineage, change: Change) -> Result<(), Error> {
        self.enqueue(lineage, change).await?.outcome().await
    }

    /// Queues a change after all earlier ones, to be sent at once.
    pub async fn enqueue(&self, lineage: Lineage, change: Change) -> Result<Ticket, Error> {
        self.submit(lineage, change, Urgency::Awaited).await
    }

    /// Accepts a change for a later batch. Under write-back it is in the journal when this returns.
    pub async fn defer(&self, lineage: Lineage, change: Change) -> Result<Ticket, Error> {
        /// A server that is away must not keep changes from the journal.
        const PATIENCE: Duration = Duration::from_secs(2);
        let ask = || async {
            match tokio::time::timeout(PATIENCE, self.replica.check_permission()).await {
                Ok(Err(error)) if !error.is_transient() => Err(error),
                _ => Ok(()),
            }
        };
        self.queue().await?;
        self.permitted.get_or_try_init(ask).await?;
        self.submit(lineage, change, Urgency::Deferred).await
    }

    async fn submit(
        &self,
        lineage: Lineage,
        mut change: Change,
        urgency: Urgency,
    ) -> Result<Ticket, Error> {
        let queue = self.queue().await?;
        if let Change::Write { content, .. } | Change::Append { tail: content, .. } = &mut change {
            copies::localize(&self.replica, content).await?;
        }
        queue.submit(lineage, change, urgency).await
    }

    /// The same bytes in fewer extents, if many commits have left many short ones in a row.
    pub async fn defragment(&self, content: Content) -> Content {
        copies::defragment(&self.replica, content).await
    }

    /// Starts the queue's worker, which also clears what dead mounts left on stock.
    pub(super) async fn queue(&self) -> Result<&Queue, Error> {
        let start = || async {
            let replica = &self.replica;
            self.check_changeable()?;
            if replica.kind == Kind::Mutable {
                replica.context.api.cluster().check_writable()?;
            }
            let (_, placement) = tokio::try_join!(self.tree(), self.placement())?;
            let journaled = replica.kind == Kind::Mutable && replica.context.options.write_back;
            let journal = journaled.then(|| Arc::new(Journal::new(replica)));
            Ok(Queue::start(
                replica.clone(),
                self.memory.clone(),
                placement,
                journal,
                Inheritance::default(),
            ))
        };
        match self.queue.get() {
            Some(queue) => Ok(queue),
            None => Box::pin(self.queue.get_or_try_init(start)).await,
        }
    }

    /// The conflict path at which a file that lost a clash has ended up. Until this is called, later
    /// changes of that lineage follow it there; afterwards they must name that path.
    pub fn take_diversion(&self, lineage: Lineage) -> Option<String> {
        self.memory.take_diversion(lineage).map(|diversion| diversion.to)
    }

    /// Waits until all that was queued is stored, and no claim or receipt of ours is left.
    pub async fn sync(&self) -> Result<(), Error> {
        self.barrier(Barrier::Clean).await
    }

    /// As [`Self::sync`], and for repacking too, so that the hash stays. It also fails if a deferred
    /// change was given up since the last call.
    pub async fn settle(&self) -> Result<(), Error> {
        self.barrier(Barrier::Settled).await
    }

    async fn barrier(&self, barrier: Barrier) -> Result<(), Error> {
        match self.queue.get() {
            Some(queue) => queue.barrier(barrier).await,
            None => Ok(()),
        }
    }

    /// Settles, and returns the API record with its signed manifest.
    pub async fn record(&self) -> Result<Value, Error> {
        self.settle().await?;
        if !self.is_scratch() {
            return Ok(self.replica.context.api.get(&self.replica.api_path(), json!({})).await?);
        }
        let manifest_text = manifest::print(&self.tree().await?);
        Ok(json!({
            "uuid": null,
            "portable_data_hash": manifest::portable_data_hash(&manifest_text),
            "manifest_text": manifest_text,
            "storage_classes_desired": self.placement().await?.storage_classes,
        }))
    }

    /// Keeps bytes that were meant for `path` and will not be stored in a local folder, and logs it.
    /// Unless the writer `was_told`, the process will end in failure.
    pub async fn save_locally(&self, path: &str, content: &Content, cause: &Error, was_told: bool) {
        let (Ok(report) | Err(report)) =
            save_locally(&self.replica, path, Some(content), cause).await;
        match was_told && !self.defers() {
            true => self.replica.context.note_error(report.to_string()),
            false => self.replica.context.note_loss(report),
        }
    }
}
