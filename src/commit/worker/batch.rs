//! Seeing a batch through: retries, the search for a change that the server objects to, and who is
//! told what.

use std::time::{Duration, Instant};

use super::{LINGER, Pending, REST, Waiter, Worker};
use crate::commit::backend::Outcome;
use crate::commit::change::{Change, Queued};
use crate::commit::conflict::save_locally;
use crate::commit::journal::Held;
use crate::commit::queue::Urgency;
use crate::commit::{Error, Refusal, signatures};

impl Worker {
    /// The API client repeats what is safe to repeat. These pauses are for the rest, and end at the
    /// same time as its own would have.
    pub(super) fn pauses(&self) -> impl Iterator<Item = Duration> + Send + use<> {
        let mut pauses = self.replica.context.api.backoff();
        std::iter::once(Duration::ZERO).chain(pauses.next()).chain(pauses)
    }

    /// None if the error is final. On stock a 400 says that the collection changed under the
    /// request: the claim or a source is gone.
    pub(super) fn pause_after(
        &self,
        error: &Error,
        pauses: &mut impl Iterator<Item = Duration>,
    ) -> Option<Duration> {
        let may_pass =
            error.status() == Some(400) || error.may_have_applied() && error.is_transient();
        (self.backend.is_stock() && may_pass).then(|| pauses.next())?
    }

    /// Works until the first change is stored or has failed.
    pub(super) async fn commit_some(&mut self) {
        /// So many failures in a row are no race.
        const SUSPECT_AFTER: u32 = 3;
        let (mut limit, mut failures, mut pauses) = (self.backend.batch_limit(), 0, self.pauses());
        let first = self.first_number();
        let mut has_renewed = false;
        self.gathered_bytes = 0;
        while first.is_some() && self.first_number() == first {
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

    pub(super) async fn attempt(&mut self, limit: usize) -> Result<(), Error> {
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
        let mut finished = Vec::new();
        for verdict in &attempt.verdicts {
            // In a replay, changes that were held back may come before those of the attempt.
            let place = self.pending.iter().position(|it| it.queued.number == verdict.number);
            if refused.binary_search(&verdict.group).is_ok() {
                // Of all changes, only an append does harm if it is made twice.
                let is_append =
                    |at: &usize| matches!(self.pending[*at].queued.change, Change::Append { .. });
                let in_doubt = place.filter(|at| is_guess && is_append(at));
                finished.extend(
                    in_doubt
                        .and_then(|at| self.pending.remove(at))
                        .map(|append| (append, Err(Error::InDoubt(Error::Unanswered.into())))),
                );
                continue;
            }
            let pending = place.and_then(|at| self.pending.remove(at));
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
        let number = self.first_number();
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
