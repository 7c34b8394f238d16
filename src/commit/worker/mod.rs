//! The task behind a collection's queue: when a batch goes, when a barrier passes, and the chores
//! in between.

mod batch;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::Error;
use super::backend::Backend;
use super::change::Queued;
use super::journal::Journal;
use super::plan::{Attempt, Memory};
use super::queue::{Barrier, Message, Reply, Urgency};
use super::repack::Repacker;
use super::replica::Replica;
use crate::arvados::Placement;

/// How long deferred changes gather, unless someone waits or a block's worth has come.
const LINGER: Duration = Duration::from_millis(500);
const ENOUGH_BYTES: u64 = 32 << 20;
/// The pause before work that nobody waits for is tried again.
const REST: Duration = Duration::from_secs(3);

/// What a dead mount's journal held.
#[derive(Default)]
pub(super) struct Inheritance {
    pub changes: Vec<Queued>,
    /// The update that was on its way.
    pub attempt: Option<Attempt>,
}

struct Pending {
    queued: Queued,
    urgency: Urgency,
    reply: Option<Reply>,
}

struct Waiter {
    barrier: Barrier,
    reply: Reply,
    /// The number of the last change that it waits for.
    last: Option<u64>,
    /// Set once those are stored: when they will be known to stay.
    passes_at: Option<Instant>,
}

pub(super) struct Worker {
    replica: Arc<Replica>,
    memory: Arc<Memory>,
    journal: Option<Arc<Journal>>,
    /// The journal is a dead mount's, so nothing more is coming.
    is_replay: bool,
    backend: Backend,
    repacker: Repacker,
    /// In the order of their numbers.
    pending: VecDeque<Pending>,
    barriers: Vec<Waiter>,
    /// When the pending changes go, if nobody asks for them sooner.
    due_at: Option<Instant>,
    gathered_bytes: u64,
    resting_until: Option<Instant>,
    /// Why a deferred change was given up, until a barrier has reported it.
    dropped: Option<Error>,
}

impl Worker {
    pub fn new(
        replica: Arc<Replica>,
        memory: Arc<Memory>,
        placement: Placement,
        journal: Option<Arc<Journal>>,
        Inheritance { changes, attempt }: Inheritance,
    ) -> Self {
        replica.count_pending(changes.len() as i64);
        Self {
            is_replay: !changes.is_empty(),
            backend: Backend::new(
                replica.clone(),
                memory.clone(),
                placement.clone(),
                journal.clone(),
                attempt,
            ),
            repacker: Repacker::new(replica.clone(), placement),
            pending: changes
                .into_iter()
                .map(|queued| Pending { queued, urgency: Urgency::Deferred, reply: None })
                .collect(),
            replica,
            memory,
            journal,
            barriers: Vec::new(),
            due_at: None,
            gathered_bytes: 0,
            resting_until: None,
            dropped: None,
        }
    }

    pub async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Message>) {
        let mut read = self.replica.read.subscribe();
        loop {
            while let Ok(message) = inbox.try_recv() {
                self.accept(message);
            }
            self.requeue_undone();
            self.pass_barriers().await;
            if self.is_due() {
                self.commit_some().await;
                self.keep_house(false).await;
                continue;
            }
            let chores =
                [self.backend.tidy_at(), self.repacker.due_at()].into_iter().flatten().min();
            let wake_at = chores
                .into_iter()
                .chain(self.due_at)
                .min()
                .map(|at| at.max(self.resting_until.unwrap_or(at)));
            let wake_at =
                self.barriers.iter().filter_map(|waiter| waiter.passes_at).chain(wake_at).min();
            tokio::select! {
                biased;
                message = inbox.recv() => match message {
                    Some(message) => self.accept(message),
                    None => break,
                },
                () = tokio::time::sleep_until(wake_at.unwrap_or_else(Instant::now).into()), if wake_at.is_some() => {
                    self.keep_house(true).await;
                }
                () = self.repacker.prepared() => self.keep_house(false).await,
                // The tree may show that another mount waits for our claim, or has died.
                _ = read.changed(), if self.backend.is_stock() => {}
            }
        }
        self.replica.count_pending(-(self.pending.len() as i64));
    }

    fn accept(&mut self, message: Message) {
        let now = Instant::now();
        match message {
            Message::Change(queued, urgency, reply) => {
                self.gathered_bytes +=
                    queued.change.content().map_or(0, |content| content.unstored_len());
                self.pending.push_back(Pending { queued, urgency, reply: Some(reply) });
                let is_enough = self.gathered_bytes >= ENOUGH_BYTES
                    || self.pending.len() >= self.backend.batch_limit();
                if urgency == Urgency::Awaited {
                    self.resting_until = None;
                }
                let due = if is_enough || urgency == Urgency::Awaited { now } else { now + LINGER };
                self.due_at = Some(self.due_at.map_or(due, |earlier| earlier.min(due)));
            }
            Message::Barrier(barrier, reply) => {
                let last = self.last_number();
                self.barriers.push(Waiter { barrier, reply, last, passes_at: None });
                self.resting_until = None;
                self.due_at = self.pending.front().map(|_| now);
            }
        }
    }

    /// Returns whether there were any.
    fn requeue_undone(&mut self) -> bool {
        let undone = self.backend.take_undone();
        if undone.is_empty() {
            return false;
        }
        tracing::warn!(
            "another client's update undid {} changes to {}; making them again",
            undone.len(),
            self.replica.id
        );
        self.replica.count_pending(undone.len() as i64);
        for queued in undone.into_iter().rev() {
            self.pending.push_front(Pending { queued, urgency: Urgency::Deferred, reply: None });
        }
        let last = self.last_number();
        for waiter in &mut self.barriers {
            (waiter.last, waiter.passes_at) = (last, None);
        }
        self.due_at = Some(Instant::now());
        true
    }

    fn first_number(&self) -> Option<u64> {
        self.pending.front().map(|first| first.queued.number)
    }

    fn last_number(&self) -> Option<u64> {
        self.pending.back().map(|last| last.queued.number)
    }

    fn is_due(&self) -> bool {
        self.due_at.is_some_and(|at| at.max(self.resting_until.unwrap_or(at)) <= Instant::now())
    }

    async fn pass_barriers(&mut self) {
        let (first, now) = (self.first_number(), Instant::now());
        for waiter in
            self.barriers.iter_mut().filter(|waiter| first.is_none() || waiter.last < first)
        {
            waiter.passes_at.get_or_insert(self.backend.watched_until().unwrap_or(now));
        }
        let passes = |waiter: &Waiter| waiter.passes_at.is_some_and(|at| at <= now);
        if !self.barriers.iter().any(passes) {
            return;
        }
        let tidied = self.tidy().await;
        if self.requeue_undone() {
            return;
        }
        let passed: Vec<_> = self.barriers.extract_if(.., |waiter| passes(waiter)).collect();
        let settles = passed.iter().any(|waiter| waiter.barrier == Barrier::Settled);
        if settles && tidied.is_ok() && !self.backend.has_doubt() {
            self.repacker.finish(&self.backend).await;
        }
        let dropped = self.dropped.take_if(|_| settles);
        for Waiter { barrier, reply, .. } in passed {
            let dropped = dropped.clone().filter(|_| barrier == Barrier::Settled);
            let _ = reply.send(dropped.map_or_else(|| tidied.clone(), Err));
        }
    }

    async fn tidy(&mut self) -> Result<(), Error> {
        let mut pauses = self.pauses();
        loop {
            let step = match self.backend.has_doubt() && self.backend.is_stock() {
                true => self.attempt(0).await.map(|_| false),
                false => self.backend.tidy().await.map(|()| true),
            };
            match step {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) => {
                    tokio::time::sleep(self.pause_after(&error, &mut pauses).ok_or(error)?).await
                }
            }
        }
    }

    async fn keep_house(&mut self, is_idle: bool) {
        if self.resting_until.is_some_and(|until| until > Instant::now()) {
            return;
        }
        if is_idle
            && !self.is_due()
            && self.backend.tidy_at().is_some_and(|at| at <= Instant::now())
            && let Err(error) = self.backend.tidy().await
        {
            tracing::warn!("cannot clean up in {} yet: {error}", self.replica.id);
            self.resting_until = Some(Instant::now() + REST);
        }
        self.repacker.step(&self.backend).await;
    }
}
