//! Removing claims, receipts and markers, ours and dead mounts', without losing what they hold.

use std::time::{Duration, Instant};

use super::{Claims, LINGER, Outgoing, RECEIPT_LEASE};
use crate::blocks::Content;
use crate::commit::Error;
use crate::commit::conflict::conflict_path;
use crate::commit::stock::traces::{self, Traces, claim_name, receipt_name};
use crate::manifest::{Dir, Node, path};

/// A displaced file that its replacer had not seen.
struct Rescue {
    /// Its path in the receipt.
    source: String,
    from: String,
    to: String,
}

impl Claims {
    /// When each trace is ours to remove: our own at once, others' when their lease is over.
    fn removal_times(&self, traces: &Traces) -> Vec<(String, Instant)> {
        let lease = self.lease();
        let due = |id: &str, since: Instant, wait: Duration| {
            if self.is_own(id) { since } else { since + wait }
        };
        let claims =
            traces.claims.iter().map(|(id, claim)| (claim_name(id), due(id, claim.since, lease)));
        let markers =
            traces.markers.iter().map(|(path, id)| (path.clone(), due(&id.value, id.since, lease)));
        let receipts = traces.receipts.iter().map(|(id, receipt)| {
            // Few mounts live for an hour, so the receipt's own date counts too.
            let before_watching =
                traces::age_of(id).unwrap_or_default().saturating_sub(receipt.since.elapsed());
            let wait = RECEIPT_LEASE.saturating_sub(before_watching).max(lease);
            (receipt_name(id), self.watch.until(id).unwrap_or(due(id, receipt.since, wait)))
        });
        claims.chain(markers).chain(receipts).filter(|_| !self.is_only_reader).collect()
    }

    /// Adds to a request the removal of all traces that are due, keeping what their receipts hold
    /// that nobody had seen.
    pub(super) async fn clean_up(&mut self, mut outgoing: Outgoing) -> Result<Outgoing, Error> {
        if self.may_have_strays {
            self.replica.refresh().await?;
        }
        self.review_watch();
        let (traces, now) = (self.traces(), Instant::now());
        let targets = outgoing.update.replace_files.clone();
        let is_spoken_for = |path: &str| {
            path::ancestors(path).any(|dir| targets.contains_key(&path::absolute(dir)))
        };
        let mut due = self.removal_times(&traces);
        due.retain(|(path, at)| *at <= now && !is_spoken_for(path));
        for (path, _) in &due {
            let receipt = traces.receipts.iter().find(|(id, _)| receipt_name(id) == *path);
            if let Some((id, receipt)) = receipt {
                if self.watch.until(id).is_some() {
                    continue;
                }
                let rescues = self.rescues(id, &receipt.value).await?;
                // A rescue beside the request's own changes could collide with them.
                if !rescues.is_empty()
                    && targets.keys().any(|target| !traces::is_reserved_name(&target[1..]))
                {
                    continue;
                }
                for Rescue { source, from, to } in rescues {
                    outgoing.set(&to, format!("current/{path}/{source}"));
                    outgoing.rescued.push((from, to));
                }
            }
            outgoing.set(path, String::new());
        }
        Ok(outgoing)
    }

    async fn rescues(&self, id: &str, receipt: &Dir) -> Result<Vec<Rescue>, Error> {
        let tree = self.replica.loaded().await?;
        let mut rescues = Vec::new();
        for (name, displaced) in receipt.entries() {
            let Some((_, origin)) =
                traces::displaced_from(name).filter(|(seen, _)| *seen != displaced.tag())
            else {
                continue;
            };
            let mut files = Vec::new();
            displaced.walk("", &mut |inner, node| {
                if let Node::File(file) = node {
                    files.push((inner.to_owned(), Content::from(&file.extents)));
                }
            });
            let conflict = conflict_path(&tree, &origin);
            for (inner, content) in files {
                let from = path::join(&origin, &inner);
                if let Some(seen) = self.looks.get(id).and_then(|look| look.file(&from))
                    && self
                        .memory
                        .same_bytes(&self.replica.context, &content, &seen.extents)
                        .await?
                {
                    continue;
                }
                rescues.push(Rescue {
                    source: path::join(name, &inner),
                    from,
                    to: path::join(&conflict, &inner),
                });
            }
        }
        Ok(rescues)
    }

    /// When all our present receipts may go.
    pub fn watched_until(&self) -> Option<Instant> {
        self.watch.ends().max()
    }

    /// When [`Self::tidy`] will have something to do.
    pub fn tidy_at(&self) -> Option<Instant> {
        let first = self.removal_times(&self.traces()).into_iter().map(|(_, due)| due).min();
        let first = first.or(self.may_have_strays.then(Instant::now))?;
        let in_the_way = self
            .held
            .as_ref()
            .is_some_and(|held| self.traces().claims.keys().any(|id| *id != held.id));
        Some(self.published_at.filter(|_| !in_the_way).map_or(first, |at| first.max(at + LINGER)))
    }

    /// Gives up the claim and removes all that is due.
    pub async fn tidy(&mut self) -> Result<(), Error> {
        self.held = None;
        if self.watch.ends().any(|end| end <= Instant::now()) {
            self.replica.refresh().await?;
        }
        let traces = self.traces();
        // Without events, what we think is another's leftover may long be gone.
        if traces.claims.keys().chain(traces.receipts.keys()).any(|id| !self.is_own(id))
            && self.is_look_old()
        {
            self.replica.refresh().await?;
        }
        loop {
            let outgoing = self.clean_up(Outgoing::default()).await?;
            self.may_have_strays = false;
            if outgoing.update.is_empty() {
                return Ok(());
            }
            match self.send(outgoing, |_| None).await {
                // Whoever may not write here is not the one to clean up.
                Err(error) if error.status() == Some(403) && self.published_at.is_none() => {
                    (self.is_only_reader, self.may_have_strays) = (true, false);
                    return Ok(());
                }
                result => result?,
            };
        }
    }
}
