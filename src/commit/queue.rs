//! The way into a collection's commit queue.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::Error;
use super::change::{Change, Lineage, Queued};
use super::journal::Journal;
use super::plan::Memory;
use super::replica::Replica;
use super::worker::{Inheritance, Worker};
use crate::arvados::Placement;

pub(super) type Reply = oneshot::Sender<Result<(), Error>>;

pub(super) enum Message {
    Change(Queued, Urgency, Reply),
    Barrier(Barrier, Reply),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Urgency {
    /// Its author is waiting, and takes a failure over endless retries.
    Awaited,
    /// It was accepted, so it stays queued until it is stored.
    Deferred,
}

/// What to wait for, besides the changes that were queued before.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Barrier {
    /// No claim or receipt of ours is left.
    Clean,
    /// Nor is a repack, so the collection's hash stays. Also reports a change that was dropped.
    Settled,
}

/// The outcome of a queued change.
pub struct Ticket(oneshot::Receiver<Result<(), Error>>);

impl Ticket {
    pub async fn outcome(self) -> Result<(), Error> {
        self.0.await.unwrap_or(Err(Error::Closed))
    }
}

#[derive(Clone)]
pub(super) struct Queue {
    replica: Arc<Replica>,
    sender: mpsc::UnboundedSender<Message>,
    pub journal: Option<Arc<Journal>>,
    /// Held from numbering to sending, so that the journal and the queue have one order.
    next_number: Arc<Mutex<u64>>,
}

impl Queue {
    pub fn start(
        replica: Arc<Replica>,
        memory: Arc<Memory>,
        placement: Placement,
        journal: Option<Arc<Journal>>,
        inheritance: Inheritance,
    ) -> Self {
        let (sender, inbox) = mpsc::unbounded_channel();
        let worker = Worker::new(replica.clone(), memory, placement, journal.clone(), inheritance);
        tokio::spawn(worker.run(inbox));
        Self { replica, sender, journal, next_number: Arc::default() }
    }

    /// Queues a change. When this returns, a deferred one is in the journal; or stored, if the
    /// journal's disk is full or failing.
    pub async fn submit(
        &self,
        lineage: Lineage,
        change: Change,
        urgency: Urgency,
    ) -> Result<Ticket, Error> {
        let Some(journal) = self.journal_for(urgency) else {
            return self.push(lineage, change, urgency);
        };
        if journal.is_full() {
            self.barrier(Barrier::Clean).await?;
        }
        match self.defer(lineage, change.clone()).await {
            Err(error @ Error::Local(..)) => tracing::debug!("storing a change at once: {error}"),
            deferred => return deferred,
        }
        self.push(lineage, change, Urgency::Awaited)?.outcome().await?;
        let (reply, outcome) = oneshot::channel();
        let _ = reply.send(Ok(()));
        Ok(Ticket(outcome))
    }

    async fn defer(&self, lineage: Lineage, change: Change) -> Result<Ticket, Error> {
        /// Journaling more than this would hold up the thread for too long.
        const WRITTEN_IN_PLACE: u64 = 1 << 20;
        if change.content().is_none_or(|content| content.unstored_len() <= WRITTEN_IN_PLACE) {
            return self.push(lineage, change, Urgency::Deferred);
        }
        let queue = self.clone();
        tokio::task::spawn_blocking(move || queue.push(lineage, change, Urgency::Deferred))
            .await
            .map_err(|_| Error::Closed)?
    }

    fn journal_for(&self, urgency: Urgency) -> Option<&Journal> {
        self.journal.as_deref().filter(|_| urgency == Urgency::Deferred)
    }

    fn push(&self, lineage: Lineage, change: Change, urgency: Urgency) -> Result<Ticket, Error> {
        let mut next_number = self.next_number.lock();
        let queued = Queued { number: *next_number, lineage, change };
        if let Some(journal) = self.journal_for(urgency) {
            journal.record_change(&queued)?;
        }
        *next_number += 1;
        self.replica.count_pending(1);
        Ok(self.send(|reply| Message::Change(queued, urgency, reply)))
    }

    pub async fn barrier(&self, barrier: Barrier) -> Result<(), Error> {
        self.send(|reply| Message::Barrier(barrier, reply)).outcome().await
    }

    fn send(&self, message: impl FnOnce(Reply) -> Message) -> Ticket {
        let (reply, outcome) = oneshot::channel();
        let _ = self.sender.send(message(reply));
        Ticket(outcome)
    }
}
