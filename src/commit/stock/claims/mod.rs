//! One mount's side of claim, look, publish.

mod clean;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use super::exchange;
use super::traces::{self, Traces, claim_name, marker_name, mount_of, receipt_name};
use super::watch::Watch;
use crate::commit::Error;
use crate::commit::change::{Base, Change, Queued};
use crate::commit::conditional::Request;
use crate::commit::context::PutMode;
use crate::commit::plan::{Memory, Plan};
use crate::commit::replica::Replica;
use crate::manifest::{Dir, Extents, Update, path};

fn setting(variable: &str, default: Duration) -> Duration {
    std::env::var(variable)
        .ok()
        .and_then(|text| text.parse().ok())
        .map_or(default, Duration::from_millis)
}

/// How long a claim may stand before anyone deletes it, unless requests are slow.
static CLAIM_LEASE: LazyLock<Duration> =
    LazyLock::new(|| setting("KEEPFS_CLAIM_LEASE_MS", Duration::from_secs(10)));
static RECEIPT_LEASE: LazyLock<Duration> =
    LazyLock::new(|| setting("KEEPFS_RECEIPT_LEASE_MS", Duration::from_secs(3600)));

/// How long the clean-up waits to share a request with the next commit. Commits closer together
/// than this count as consecutive.
const LINGER: Duration = Duration::from_millis(50);

/// A mount keeps its claim between commits only if it has seen no other's for this long.
const ALONE_AFTER: Duration = Duration::from_secs(2);

/// Whether others may have cleared this receipt by now, so that its absence proves nothing.
pub(in crate::commit) fn may_have_lost_receipt(id: &str) -> bool {
    traces::age_of(id).is_some_and(|age| age >= *RECEIPT_LEASE)
}

struct Claim {
    id: String,
    /// The overlapping claims that were there first.
    ahead: Vec<String>,
}

pub(in crate::commit) struct Claims {
    replica: Arc<Replica>,
    memory: Arc<Memory>,
    /// This mount's name first, then those of dead mounts whose journals it took over.
    own_names: Vec<String>,
    counter: u32,
    /// Between commits, this is a claim on the whole collection.
    held: Option<Claim>,
    /// A request of ours failed, so the collection may hold traces that we have not seen.
    may_have_strays: bool,
    /// For each of our receipts, the tree that we had looked at.
    looks: HashMap<String, Dir>,
    published_at: Option<Instant>,
    is_consecutive: bool,
    company_at: Option<Instant>,
    watch: Watch,
    is_only_reader: bool,
}

/// One request in the making.
#[derive(Default)]
struct Outgoing {
    update: Update,
    supplied: Dir,
    /// Displaced files that it moves to conflict names.
    rescued: Vec<(String, String)>,
}

impl Outgoing {
    fn set(&mut self, path: &str, source: String) {
        self.update.replace_files.insert(path::absolute(path), source);
    }

    fn touch(&mut self, path: &str) {
        self.supplied.insert("empty", Extents::default().into()).expect("the root is a directory");
        self.set(path, "manifest_text/empty".into());
    }
}

impl Claims {
    pub fn new(replica: Arc<Replica>, memory: Arc<Memory>) -> Self {
        Self {
            replica,
            memory,
            own_names: vec![traces::new_mount_name()],
            counter: 0,
            held: None,
            may_have_strays: false,
            looks: HashMap::new(),
            published_at: None,
            is_consecutive: false,
            company_at: None,
            watch: Watch::default(),
            is_only_reader: false,
        }
    }

    fn new_id(&mut self) -> String {
        self.counter += 1;
        traces::new_id(&self.own_names[0], self.counter)
    }

    fn is_own(&self, id: &str) -> bool {
        self.own_names.iter().any(|name| name == mount_of(id))
    }

    fn traces(&self) -> Traces {
        self.replica.known.lock().stock.traces.clone()
    }

    /// Whether this receipt shows another mount at work. A dead one's receipt stays for an hour.
    fn is_recent_other(&self, id: &str) -> bool {
        !self.is_own(id) && traces::age_of(id).is_none_or(|age| age < self.lease() + ALONE_AFTER)
    }

    fn is_alone(&self) -> bool {
        self.company_at.is_none_or(|at| at.elapsed() > ALONE_AFTER)
    }

    fn review_watch(&mut self) {
        let known = self.replica.known.lock();
        self.watch.review(&known.stock.traces, known.current_at);
    }

    /// Whether the collection has lost changes again that were acknowledged.
    pub fn has_undone(&mut self) -> bool {
        self.review_watch();
        !self.watch.undone.is_empty()
    }

    pub fn take_undone(&mut self) -> Vec<Queued> {
        self.review_watch();
        std::mem::take(&mut self.watch.undone)
    }

    fn lease(&self) -> Duration {
        CLAIM_LEASE.max(self.replica.known.lock().stock.update_time * 8)
    }

    /// Whether the tree was read so long ago that another client's new file could go unnoticed for
    /// more than a request's time.
    pub fn is_look_old(&self) -> bool {
        let known = self.replica.known.lock();
        known
            .current_at
            .is_none_or(|at| at.elapsed() > known.stock.update_time * 2 + Duration::from_millis(5))
    }

    /// Whether our last reply is as fresh a look as the reply to a new claim would be.
    fn has_just_looked(&self) -> bool {
        const LONGEST: Duration = Duration::from_millis(5);
        let moment = LONGEST.min(self.replica.known.lock().stock.update_time / 4);
        self.published_at.is_some_and(|at| at.elapsed() < moment)
            && self.replica.knows_no_other_writer()
    }

    /// Makes the batch's paths ours, and the replica's tree current. Returns the id to publish under.
    pub async fn claim(&mut self, batch: &[Queued]) -> Result<String, Error> {
        self.is_consecutive = self.published_at.is_some_and(|at| at.elapsed() < LINGER);
        if self.replica.context.options.put_mode == PutMode::ApiOnly {
            self.replica.refresh().await?;
            return Ok(self.new_id());
        }
        if self.held.is_some() && !self.has_just_looked() {
            self.replica.refresh().await?;
        }
        loop {
            let claim = match self.held.take() {
                Some(claim) => claim,
                None => self.make_claim(batch).await?,
            };
            if self.wait_turn(&claim).await? {
                return Ok(self.held.insert(claim).id.clone());
            }
        }
    }

    async fn make_claim(&mut self, batch: &[Queued]) -> Result<Claim, Error> {
        let changes =
            batch.iter().filter(|queued| !matches!(queued.change, Change::SetMeta { .. }));
        let mut touched: BTreeSet<String> = BTreeSet::new();
        for Queued { change, lineage, .. } in changes {
            touched.extend(change.paths().map(str::to_owned));
            touched.extend(self.memory.diversion(*lineage).map(|diversion| diversion.to));
        }
        // Another client may have made a path that is too long for a claim. Its parent's covers it.
        let claimable = |mut path: &str| {
            while !path::leaves_room(path) {
                path = path::split(path).0;
            }
            path.to_owned()
        };
        let touched: BTreeSet<String> = touched.iter().map(|path| claimable(path)).collect();
        let outermost =
            touched.iter().filter(|path| !path::ancestors(path).any(|dir| touched.contains(dir)));
        let paths: Vec<String> = outermost.cloned().collect();
        let id = self.new_id();
        let mut outgoing = self.clean_up(Outgoing::default()).await?;
        for path in &paths {
            outgoing.touch(&path::join(&claim_name(&id), path));
        }
        let traces = self.send(outgoing, |_| None).await?;
        Ok(self.claim_in(&traces, id, &paths))
    }

    fn claim_in(&self, traces: &Traces, id: String, paths: &[String]) -> Claim {
        let others = traces.claims.iter().filter(|(other, _)| !self.is_own(other));
        let ahead = others.filter(|(_, claim)| traces::overlap(&claim.value, paths));
        Claim { id, ahead: ahead.map(|(other, _)| other.clone()).collect() }
    }

    /// False if someone took the claim for dead and deleted it.
    async fn wait_turn(&mut self, claim: &Claim) -> Result<bool, Error> {
        const SLOWEST_POLL: Duration = Duration::from_millis(250);
        let mut read = self.replica.read.subscribe();
        let mut poll = if self.replica.context.events_flow() {
            SLOWEST_POLL
        } else {
            Duration::from_millis(2)
        };
        loop {
            read.mark_unchanged();
            let traces = self.traces();
            if !traces.claims.contains_key(&claim.id) {
                return Ok(false);
            }
            let ahead: Vec<_> =
                claim.ahead.iter().filter_map(|id| traces.claims.get_key_value(id)).collect();
            if ahead.is_empty() {
                return Ok(true);
            }
            let mut outgoing = Outgoing::default();
            for (dead, _) in
                ahead.into_iter().filter(|(_, claim)| claim.since.elapsed() >= self.lease())
            {
                tracing::warn!(
                    "clearing claim {dead:?} in {}: its mount has gone quiet",
                    self.replica.id
                );
                outgoing.set(&claim_name(dead), String::new());
            }
            if !outgoing.update.is_empty() {
                self.send(outgoing, |_| None).await?;
            } else if tokio::time::timeout(poll, read.changed()).await.is_err() {
                self.replica.refresh().await?;
                poll = SLOWEST_POLL.min(poll * 2);
            }
        }
    }

    /// Makes the planned changes in one request, which fails if the claim is gone and leaves a
    /// receipt if it is not.
    pub async fn publish(&mut self, id: &str, plan: &Plan, batch: &[Queued]) -> Result<(), Error> {
        let edits = &plan.edits;
        let (update, supplied) = edits.to_update();
        let only_files = Update { replace_files: update.replace_files, ..Update::default() };
        let mut outgoing = Outgoing { update: only_files, supplied, rescued: Vec::new() };
        for dir in &update.make_directories {
            outgoing.touch(&path::join(&dir[1..], &marker_name(id)));
        }
        let receipt = receipt_name(id);
        for path in edits.by_path.keys().filter(|path| edits.destroys(path)) {
            let name = edits.before.get(path).map(|seen| traces::displaced_name(path, &seen));
            outgoing
                .set(&path::join(&receipt, &name.unwrap_or_default()), format!("current/{path}"));
        }
        let is_repeatable =
            |queued: &Queued| matches!(queued.change, Change::Write { base: Base::Absent, .. });
        let mut next = None;
        if self.held.take().is_some() {
            outgoing.set(&path::join(&receipt, "claim"), format!("current/{}", claim_name(id)));
            outgoing.set(&claim_name(id), String::new());
            if self.is_consecutive && self.is_alone() {
                outgoing.touch(&claim_name(next.insert(self.new_id())));
            }
        } else if !batch.iter().all(is_repeatable) {
            outgoing.touch(&path::join(&receipt, "claim"));
        }
        let outgoing = self.clean_up(outgoing).await?;
        self.looks.insert(id.to_owned(), edits.before.clone());
        self.replica.known.lock().stock.has_attributes = true;
        let traces = self.send(outgoing, |_| Some(edits.after.clone())).await?;
        self.held = next.map(|id| self.claim_in(&traces, id, &[String::new()]));
        self.published_at = Some(Instant::now());
        if !self.is_alone() && traces.receipts.contains_key(id) {
            let update_time = self.replica.known.lock().stock.update_time;
            let made =
                batch.iter().zip(&plan.verdicts).filter(|(_, verdict)| verdict.refusal.is_none());
            self.watch.add(id, made.map(|(queued, _)| queued.clone()).collect(), update_time);
        }
        Ok(())
    }

    /// Finds out whether a publish whose reply was lost took effect, and keeps it from landing later.
    pub async fn resolve(&mut self, id: &str, after: Option<Dir>) -> Result<bool, Error> {
        self.held = None;
        if !self.is_own(id) {
            self.own_names.push(mount_of(id).to_owned());
        }
        let mut outgoing = Outgoing::default();
        outgoing.set(&claim_name(id), String::new());
        let traces = self
            .send(outgoing, |traces| after.filter(|_| traces.receipts.contains_key(id)))
            .await?;
        Ok(traces.receipts.contains_key(id))
    }

    /// Forgets the claim after a failure. The next request deletes it.
    pub fn abandon(&mut self) {
        self.held = None;
    }

    async fn send(
        &mut self,
        outgoing: Outgoing,
        expected: impl FnOnce(&Traces) -> Option<Dir>,
    ) -> Result<Traces, Error> {
        let request = Request::editing(outgoing.update, &outgoing.supplied);
        let result = exchange::update(&self.replica, request, expected).await;
        self.may_have_strays = result.is_err();
        let traces = result?;
        self.is_only_reader = false;
        for (path, kept_as) in &outgoing.rescued {
            self.replica.context.note_conflict(&self.replica.id, path, kept_as);
        }
        self.looks.retain(|id, _| traces.receipts.contains_key(id));
        let has_company = traces.claims.keys().any(|id| !self.is_own(id))
            || traces.receipts.keys().any(|id| self.is_recent_other(id));
        if has_company {
            self.company_at = Some(Instant::now());
            self.replica.known.lock().other_writer_at = self.company_at;
        }
        Ok(traces)
    }
}
