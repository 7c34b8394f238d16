//! One try at committing a batch, in the way that the collection's server allows.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::change::{Change, Queued};
use super::context::PutMode;
use super::journal::Journal;
use super::plan::{Attempt, Edits, Memory, Plan, plan};
use super::replica::{Kind, Replica};
use super::stock::{self, Claims};
use super::{Error, conditional, turn};
use crate::arvados::Placement;
use crate::blocks::Content;
use crate::manifest::Dir;

/// After a refusal, batches wait for their token for this long.
const CONTENDED_FOR: Duration = Duration::from_secs(1);

/// An attempt whose fate is known.
#[derive(Default)]
pub(super) struct Outcome {
    pub attempt: Attempt,
    /// The groups that did not take effect.
    pub refused: Vec<usize>,
    pub edits: Option<Edits>,
    /// It is too late to find out, so the groups that count as refused may have taken effect.
    pub is_guess: bool,
}

/// An attempt that was sent and not answered, with its edits unless an earlier process made it.
struct Doubt(Attempt, Option<Edits>);

pub(super) struct Backend {
    replica: Arc<Replica>,
    memory: Arc<Memory>,
    placement: Placement,
    journal: Option<Arc<Journal>>,
    /// Only on stock.
    claims: Option<Claims>,
    doubt: Option<Doubt>,
    refused_at: Option<Instant>,
}

fn contents(batch: &[Queued]) -> Vec<&Content> {
    batch.iter().filter_map(|queued| queued.change.content()).collect()
}

impl Backend {
    pub fn new(
        replica: Arc<Replica>,
        memory: Arc<Memory>,
        placement: Placement,
        journal: Option<Arc<Journal>>,
        unanswered: Option<Attempt>,
    ) -> Self {
        let is_stock = replica.kind == Kind::Mutable && !replica.context.api.cluster().extensions;
        let claims = is_stock.then(|| Claims::new(replica.clone(), memory.clone()));
        let doubt = unanswered.map(|attempt| Doubt(attempt, None));
        Self { replica, memory, placement, journal, claims, doubt, refused_at: None }
    }

    pub fn is_stock(&self) -> bool {
        self.claims.is_some()
    }

    /// The most changes for one update. On stock, a hang-up during a larger one harms other writers.
    pub fn batch_limit(&self) -> usize {
        if self.is_stock() { 200 } else { 5000 }
    }

    /// Whether this change is in an update that may or may not have taken effect.
    pub fn is_in_doubt(&self, number: u64) -> bool {
        self.doubt.as_ref().is_some_and(|Doubt(attempt, _)| {
            attempt.verdicts.binary_search_by_key(&number, |it| it.number).is_ok()
        })
    }

    pub fn has_doubt(&self) -> bool {
        self.doubt.is_some()
    }

    /// Commits some first changes of the batch. After an unanswered update it finds out about that
    /// one instead.
    pub async fn attempt(&mut self, batch: &[Queued]) -> Result<Outcome, Error> {
        if self.doubt.is_some() {
            return self.resolve().await;
        }
        let only_attributes =
            batch.iter().all(|queued| matches!(queued.change, Change::SetMeta { .. }));
        if self.replica.kind == Kind::Scratch || (self.is_stock() && only_attributes) {
            return self.apply_here(batch).await;
        } else if !self.is_stock() {
            return self.commit_conditionally(batch).await;
        }
        let outcome = self.commit_by_claim(batch).await;
        if let (Err(_), Some(claims)) = (&outcome, &mut self.claims) {
            claims.abandon();
        }
        outcome
    }

    async fn apply_here(&mut self, batch: &[Queued]) -> Result<Outcome, Error> {
        let replica = &self.replica;
        replica.context.blocks.store(&contents(batch), &self.placement).await?;
        replica.loaded().await?;
        let _no_refresh = replica.exchange.lock().await;
        let look = replica.tree().ok_or(Error::Closed)?;
        let Plan { edits, verdicts, .. } =
            plan(&replica.context, &self.memory, look, batch, None).await?;
        replica.install_local(edits.after);
        Ok(Outcome { attempt: Attempt { key: String::new(), verdicts }, ..Outcome::default() })
    }

    async fn commit_conditionally(&mut self, batch: &[Queued]) -> Result<Outcome, Error> {
        let replica = self.replica.clone();
        let (context, contents) = (&replica.context, contents(batch));
        // A second change to a path may need the first one's bytes from Keep.
        let mut paths = HashSet::new();
        let are_apart =
            batch.iter().flat_map(|queued| queued.change.paths()).all(|path| paths.insert(path));
        let packed = are_apart
            .then(|| context.blocks.pack_small(&contents, conditional::INLINE_LIMIT))
            .flatten();
        if packed.is_none() {
            context.blocks.store(&contents, &self.placement).await?;
        }
        let wants_turn = match context.options.put_mode {
            PutMode::ApiOnly => false,
            PutMode::PreferToken => self.refused_at.is_some_and(|at| at.elapsed() < CONTENDED_FOR),
            PutMode::MandateToken => true,
        };
        let turn = if wants_turn { turn::take(&replica, batch).await? } else { None };
        if turn.is_some() {
            replica.refresh().await?;
        }
        let plan =
            plan(context, &self.memory, replica.loaded().await?, batch, packed.as_ref()).await?;
        let attempt = self.announce(conditional::new_key(), &plan);
        let result = conditional::commit(&replica, &attempt.key, &plan, packed.as_ref()).await;
        if result.as_ref().is_ok_and(|refused| !refused.is_empty()) {
            self.refused_at = Some(Instant::now());
        }
        self.conclude(attempt, plan, result)
    }

    async fn commit_by_claim(&mut self, batch: &[Queued]) -> Result<Outcome, Error> {
        /// Uploading this much takes no longer than claiming, so a claim does not wait on it.
        const UPLOADED_MEANWHILE: u64 = 1 << 20;
        let (replica, placement) = (self.replica.clone(), self.placement.clone());
        let (context, contents) = (&replica.context, contents(batch));
        if contents.iter().map(|content| content.unstored_len()).sum::<u64>() > UPLOADED_MEANWHILE {
            context.blocks.store(&contents, &placement).await?;
        }
        let needs_turn =
            context.options.put_mode == PutMode::MandateToken && context.tokens.is_shared();
        let _turn = if needs_turn { turn::take(&replica, batch).await? } else { None };
        let claims = self.claims.as_mut().ok_or(Error::Closed)?;
        let (stored, id) =
            tokio::join!(context.blocks.store(&contents, &placement), claims.claim(batch));
        let id = stored.map_err(Error::from).and(id)?;
        if claims.is_look_old() {
            replica.refresh().await?;
        }
        if claims.has_undone() {
            claims.abandon();
            return Ok(Outcome::default());
        }
        let plan = plan(context, &self.memory, replica.loaded().await?, batch, None).await?;
        let attempt = self.announce(id, &plan);
        let claims = self.claims.as_mut().ok_or(Error::Closed)?;
        let result = claims.publish(&attempt.key, &plan, batch).await.map(|()| Vec::new());
        self.conclude(attempt, plan, result)
    }

    fn announce(&self, key: String, plan: &Plan) -> Attempt {
        let attempt = Attempt { key, verdicts: plan.verdicts.clone() };
        if let Some(journal) = &self.journal {
            journal.record_attempt(&attempt);
        }
        attempt
    }

    fn conclude(
        &mut self,
        attempt: Attempt,
        plan: Plan,
        result: Result<Vec<usize>, Error>,
    ) -> Result<Outcome, Error> {
        match result {
            Ok(refused) => {
                Ok(Outcome { attempt, refused, edits: Some(plan.edits), is_guess: false })
            }
            Err(error) => {
                self.doubt = error.may_have_applied().then(|| Doubt(attempt, Some(plan.edits)));
                Err(error)
            }
        }
    }

    async fn resolve(&mut self) -> Result<Outcome, Error> {
        let Doubt(attempt, edits) = self.doubt.as_ref().ok_or(Error::Closed)?;
        let groups = attempt.verdicts.iter().map(|verdict| verdict.group + 1).max().unwrap_or(0);
        let (refused, is_guess) = match &mut self.claims {
            None => (
                conditional::resolve(&self.replica, &attempt.key, groups).await?,
                conditional::may_be_forgotten(&attempt.key),
            ),
            Some(claims) => {
                let after: Option<Dir> = edits.as_ref().map(|edits| edits.after.clone());
                match claims.resolve(&attempt.key, after).await? {
                    true => (Vec::new(), false),
                    false => ((0..groups).collect(), stock::may_have_lost_receipt(&attempt.key)),
                }
            }
        };
        let Doubt(attempt, edits) = self.doubt.take().ok_or(Error::Closed)?;
        Ok(Outcome { attempt, refused, edits, is_guess })
    }

    /// Stored changes that have to be made again, before any others.
    pub fn take_undone(&mut self) -> Vec<Queued> {
        let claims = self.claims.as_mut().filter(|_| self.doubt.is_none());
        claims.map(Claims::take_undone).unwrap_or_default()
    }

    /// Until then, what is stored may yet turn out to be undone.
    pub fn watched_until(&self) -> Option<Instant> {
        self.claims.as_ref()?.watched_until()
    }

    /// When [`Self::tidy`] will have something to do. A receipt stays while we need to see it.
    pub fn tidy_at(&self) -> Option<Instant> {
        self.claims.as_ref().filter(|_| self.doubt.is_none())?.tidy_at()
    }

    /// Removes our claims and receipts, and those of dead mounts.
    pub async fn tidy(&mut self) -> Result<(), Error> {
        match &mut self.claims {
            Some(claims) if self.doubt.is_none() => claims.tidy().await,
            _ => Ok(()),
        }
    }

    pub async fn replace_segments(&self, segments: BTreeMap<String, String>) -> Result<(), Error> {
        if self.is_stock() {
            stock::replace_segments(&self.replica, segments).await
        } else {
            conditional::replace_segments(&self.replica, segments).await
        }
    }
}
