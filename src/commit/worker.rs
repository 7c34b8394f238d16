//! The task behind a collection's queue: when a batch goes, and what a failure means for it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::backend::{Backend, Outcome};
use super::change::{Change, Queued};
use super::conflict::save_locally;
use super::journal::{Held, Journal};
use super::plan::{Attempt, Memory};
use super::queue::{Barrier, Message, Reply, Urgency};
use super::repack::Repacker;
use super::replica::Replica;
use super::{Error, Refusal, signatures};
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
                let last = self.pending.back().map(|last| last.queued.number);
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
        for waiter in &mut self.barriers {
            (waiter.last, waiter.passes_at) =
                (self.pending.back().map(|last| last.queued.number), None);
        }
        self.due_at = Some(Instant::now());
        true
    }

    fn is_due(&self) -> bool {
        self.due_at.is_some_and(|at| at.max(self.resting_until.unwrap_or(at)) <= Instant::now())
    }

    async fn pass_barriers(&mut self) {
        let (first, now) = (self.pending.front().map(|first| first.queued.number), Instant::now());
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

    /// The API client repeats what is safe to repeat. These pauses are for the rest, and end at the
    /// same time as its own would have.
    fn pauses(&self) -> impl Iterator<Item = Duration> + Send + use<> {
        let mut pauses = self.replica.context.api.backoff();
        std::iter::once(Duration::ZERO).chain(pauses.next()).chain(pauses)
    }

    /// None if the error is final. On stock a 400 says that the collection changed under the
    /// request: the claim or a source is gone.
    fn pause_after(
        &self,
        error: &Error,
        pauses: &mut impl Iterator<Item = Duration>,
    ) -> Option<Duration> {
        let may_pass =
            error.status() == Some(400) || error.may_have_applied() && error.is_transient();
        (self.backend.is_stock() && may_pass).then(|| pauses.next())?
    }

    /// Works until the first change is stored or has failed.
    async fn commit_some(&mut self) {
        /// So many failures in a row are no race.
        const SUSPECT_AFTER: u32 = 3;
        let (mut limit, mut failures, mut pauses) = (self.backend.batch_limit(), 0, self.pauses());
        let first = self.pending.front().map(|first| first.queued.number);
        let mut has_renewed = false;
        self.gathered_bytes = 0;
        while first.is_some() && self.pending.front().map(|first| first.queued.number) == first {
            let Err(error) = self.attempt(limit).await else { continue };
            tracing::debug!("an update of {} failed: {error}", self.replica.id);
            failures += 1;
            let pause = self.pause_after(&error, &mut pauses);
            if (pause.is_none() || failures >= SUSPECT_AFTER) && self.blames_a_change(&error).await
            {
                let sent = limit.min(self.pending.len());
                if error.status() == Some(403) && !std::mem::replace(&mut has_renewed, true) {
                    match self.renew_signatures().await {
                        Ok(()) => continue,
                        Err(error) => return self.fail_all(error),
                    }
                } else if sent > 1 {
                    (limit, pauses) = (sent / 2, self.pauses());
                    continue;
                } else if pause.is_none() {
                    self.give_up_first(error).await;
                    break;
                }
            }
            match pause {
                Some(pause) => tokio::time::sleep(pause).await,
                None => return self.fail_all(error),
            }
        }
        // What was deferred while this batch was on its way has not gathered for long.
        let is_wanted = !self.barriers.is_empty()
            || self.pending.len() >= self.backend.batch_limit() / 2
            || self.pending.iter().any(|pending| pending.urgency == Urgency::Awaited);
        let wait = if is_wanted { Duration::ZERO } else { LINGER / 10 };
        self.due_at = self.pending.front().map(|_| Instant::now() + wait);
    }

    async fn attempt(&mut self, limit: usize) -> Result<(), Error> {
        let batch: Vec<_> =
            self.pending.iter().take(limit).map(|pending| pending.queued.clone()).collect();
        let outcome = self.backend.attempt(&batch).await?;
        self.conclude(outcome).await;
        self.requeue_undone();
        Ok(())
    }

    /// Those of a journal may be old or another API token's, and a host may sleep through a renewal.
    async fn renew_signatures(&self) -> Result<(), Error> {
        let contents = self.pending.iter().filter_map(|pending| pending.queued.change.content());
        signatures::renew(&self.replica, contents.cloned().collect()).await.map(drop)
    }

    /// Whether the server objects to something in the batch, and not to us or to any update.
    async fn blames_a_change(&mut self, error: &Error) -> bool {
        match error {
            Error::Api(_) if error.status() == Some(500) && self.backend.is_stock() => {
                self.replica.check_permission().await.is_ok()
            }
            _ if self.backend.has_doubt() => false,
            Error::Api(_) if error.status() == Some(403) => {
                self.replica.check_permission().await.is_ok()
            }
            Error::Api(_) => matches!(error.status(), Some(400 | 413 | 422)),
            _ => false,
        }
    }

    async fn conclude(&mut self, Outcome { attempt, refused, edits, is_guess }: Outcome) {
        let context = self.replica.context.clone();
        let (mut finished, mut again) = (Vec::new(), Vec::new());
        for verdict in &attempt.verdicts {
            let pending = self.pending.pop_front_if(|first| first.queued.number == verdict.number);
            if refused.binary_search(&verdict.group).is_ok() {
                // Of all changes, only an append does harm if it is made twice.
                match pending {
                    Some(append)
                        if is_guess && matches!(append.queued.change, Change::Append { .. }) =>
                    {
                        finished.push((append, Err(Error::InDoubt(Error::Unanswered.into()))));
                    }
                    pending => again.extend(pending),
                }
                continue;
            }
            self.memory.learn(verdict);
            if let Some(diversion) = &verdict.diversion {
                context.note_conflict(&self.replica.id, &diversion.from, &diversion.to);
            }
            finished.extend(pending.map(|pending| {
                (pending, verdict.refusal.map_or(Ok(()), |refusal| Err(refusal.into())))
            }));
        }
        if let Some(edits) = edits {
            self.repacker.note(&edits);
        }
        for (pending, result) in &finished {
            match result {
                Err(Error::Refused(refusal)) if *refusal != Refusal::Clash => {}
                Err(error) if pending.urgency == Urgency::Deferred => {
                    drop(self.rescue(&pending.queued, error).await)
                }
                _ => {}
            }
        }
        again.into_iter().rev().for_each(|pending| self.pending.push_front(pending));
        {
            let mut stats = context.stats.lock();
            stats.batches += 1;
            stats.committed += finished.iter().filter(|(_, result)| result.is_ok()).count() as u64;
        }
        self.finish(finished);
    }

    /// Keeps the bytes of a deferred change that the collection will not take.
    async fn rescue(&mut self, queued: &Queued, cause: &Error) -> Result<(), Error> {
        let (path, content) = (queued.change.ends().0, queued.change.content());
        let saved = save_locally(&self.replica, path, content, cause).await;
        let report = saved.clone().unwrap_or_else(|report| report);
        self.replica.context.note_loss(report.clone());
        self.dropped = Some(report);
        saved.map(drop)
    }

    async fn give_up_first(&mut self, error: Error) {
        let number = self.pending.front().map(|first| first.queued.number);
        if self.backend.has_doubt() && self.attempt(0).await.is_err() {
            return self.fail_all(error);
        }
        let Some(first) = self.pending.pop_front_if(|first| Some(first.queued.number) == number)
        else {
            return;
        };
        if self.is_replay && error.status() == Some(403) {
            return self.leave_in_journal(&first.queued.change);
        }
        if first.urgency == Urgency::Deferred && self.rescue(&first.queued, &error).await.is_err() {
            self.pending.push_front(first);
            return self.fail_all(error);
        }
        self.finish(vec![(first, Err(error))]);
    }

    /// Goes on without a change whose signatures are refused.
    fn leave_in_journal(&mut self, refused: &Change) {
        let mut held = Held::behind(refused, self.replica.tree().unwrap_or_default());
        let before = 1 + self.pending.len();
        self.pending.retain(|pending| !held.takes(&pending.queued.change));
        self.replica.count_pending(self.pending.len() as i64 - before as i64);
        self.finish(Vec::new());
    }

    fn finish(&mut self, finished: Vec<(Pending, Result<(), Error>)>) {
        if let Some(journal) = &self.journal {
            journal
                .record_done(finished.iter().map(|(pending, _)| pending.queued.number).collect());
        }
        self.replica.count_pending(-(finished.len() as i64));
        for (pending, result) in finished {
            if let Some(reply) = pending.reply {
                let _ = reply.send(result);
            }
        }
    }

    /// Tells all who wait. Deferred changes stay, to be tried again.
    fn fail_all(&mut self, error: Error) {
        let error = match error.status() {
            Some(404) if matches!(error, Error::Api(_)) => {
                Error::NoCollection(self.replica.id.clone())
            }
            _ => error,
        };
        for Pending { queued, urgency, reply } in std::mem::take(&mut self.pending) {
            match (urgency, reply) {
                (Urgency::Awaited, Some(reply)) => {
                    let in_doubt = self.backend.is_in_doubt(queued.number);
                    self.replica.count_pending(-1);
                    let _ = reply.send(Err(if in_doubt {
                        Error::InDoubt(error.clone().into())
                    } else {
                        error.clone()
                    }));
                }
                (urgency, reply) => self.pending.push_back(Pending { queued, urgency, reply }),
            }
        }
        let error = match &self.journal {
            Some(journal) if !self.pending.is_empty() => Error::Unsent {
                journal: journal.dir().to_owned(),
                collection: self.replica.id.clone(),
                cause: error.into(),
            },
            _ => error,
        };
        if !self.pending.is_empty() {
            self.replica.context.note_error(error.to_string());
        }
        for Waiter { reply, .. } in self.barriers.drain(..) {
            let _ = reply.send(Err(error.clone()));
        }
        self.resting_until = Some(Instant::now() + REST);
        self.due_at = self.pending.front().map(|_| Instant::now());
    }
}
