//! The state of one token: who holds which ranges, and who waits. Pure, and the same for every
//! back end.
//!
//! An owner does not send changes. It declares all that it claims, so a request that is repeated
//! after a lost reply does nothing new.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::Holder;

/// The most ranges that one owner may claim of one token.
pub const MAX_CLAIMS: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OwnerId {
    pub session: String,
    pub owner: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub owner: OwnerId,
    pub lock: Holder,
    /// The place in the queue: lower came first.
    pub ticket: u64,
    pub granted: bool,
}

/// What became of a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Granted,
    Queued,
    /// It would have had to wait, and was dropped.
    Busy,
    /// It would have waited for an owner that waits for this one, and was dropped.
    Deadlock,
}

/// The claims on one token, in the order of their tickets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Table(Vec<Claim>);

impl FromIterator<Claim> for Table {
    fn from_iter<I: IntoIterator<Item = Claim>>(claims: I) -> Self {
        let mut claims = Vec::from_iter(claims);
        claims.sort_by_key(|claim| claim.ticket);
        Self(claims)
    }
}

impl Table {
    pub fn claims(&self) -> &[Claim] {
        &self.0
    }

    /// Makes `locks` all that `owner` claims. One that it holds already, in that mode or a stronger
    /// one, stays granted, and one that is queued keeps its place. Any other is granted if it can
    /// be; if not, it joins the queue where `queue` allows.
    ///
    /// Call [`Table::advance`] afterwards: a claim that was left out may have been in others' way.
    pub fn declare(&mut self, owner: &OwnerId, locks: &[Holder], queue: bool) -> Vec<Status> {
        let mut ticket = self.0.last().map_or(0, |claim| claim.ticket);
        let old: Vec<_> = self.0.extract_if(.., |claim| claim.owner == *owner).collect();
        let held = || old.iter().filter(|claim| claim.granted).map(|claim| &claim.lock);
        let mut statuses = Vec::with_capacity(locks.len());
        let mut new = Vec::new();
        for lock in locks {
            let known = old.iter().find(|claim| claim.lock == *lock);
            let granted = known.is_some_and(|claim| claim.granted) || lock.is_covered_by(held());
            let ticket = known.map(|claim| claim.ticket).unwrap_or_else(|| {
                ticket += 1;
                ticket
            });
            let claim = Claim { owner: owner.clone(), lock: lock.clone(), ticket, granted };
            if granted || known.is_some() {
                self.0.push(claim);
            } else {
                new.push((statuses.len(), claim));
            }
            statuses.push(if granted { Status::Granted } else { Status::Queued });
        }
        for (index, mut claim) in new {
            statuses[index] = self.admit(&claim, queue);
            claim.granted = statuses[index] == Status::Granted;
            if matches!(statuses[index], Status::Granted | Status::Queued) {
                self.0.push(claim);
            }
        }
        self.0.sort_by_key(|claim| claim.ticket);
        statuses
    }

    /// What would become of `claim` now.
    pub fn admit(&self, claim: &Claim, queue: bool) -> Status {
        match self.obstacles(claim).next() {
            None => Status::Granted,
            Some(_) if !queue => Status::Busy,
            Some(_) if self.waits_for_itself(claim) => Status::Deadlock,
            Some(_) => Status::Queued,
        }
    }

    /// Grants all that can be granted, and returns to whom.
    pub fn advance(&mut self) -> Vec<OwnerId> {
        let mut owners = Vec::new();
        // A grant makes a holder, whose earlier claims may then pass the queue: so start over.
        while let Some(index) =
            self.0.iter().position(|claim| !claim.granted && self.obstacles(claim).next().is_none())
        {
            self.0[index].granted = true;
            owners.push(self.0[index].owner.clone());
        }
        owners
    }

    /// Drops the claims of sessions that have ended.
    pub fn expire(&mut self, has_ended: impl Fn(&str) -> bool) {
        self.0.retain(|claim| !has_ended(&claim.owner.session));
    }

    /// The claims that keep `claim` waiting, earliest first.
    ///
    /// An owner that holds part of the token waits only for other holders. Those in the queue may
    /// be waiting for it, so behind them it could wait for ever.
    pub fn obstacles<'a>(&'a self, claim: &'a Claim) -> impl Iterator<Item = &'a Claim> {
        let holds = std::cell::LazyCell::new(|| self.is_held_by(&claim.owner));
        self.0.iter().filter(move |other| {
            other.lock.conflicts_with(&claim.lock)
                && other.owner != claim.owner
                && (other.granted || other.ticket < claim.ticket && !*holds)
        })
    }

    /// A lock of another owner that conflicts with `lock`, as `F_GETLK` reports it.
    pub fn blocker(&self, owner: &OwnerId, lock: &Holder) -> Option<Holder> {
        let mut held = self.0.iter().filter(|claim| claim.granted && claim.owner != *owner);
        held.find(|claim| claim.lock.conflicts_with(lock)).map(|claim| claim.lock.clone())
    }

    /// The status of a claim that was declared, unless it is gone.
    pub fn status(&self, owner: &OwnerId, lock: &Holder) -> Option<Status> {
        let claim = self.0.iter().find(|claim| claim.owner == *owner && claim.lock == *lock)?;
        Some(if claim.granted { Status::Granted } else { Status::Queued })
    }

    fn is_held_by(&self, owner: &OwnerId) -> bool {
        self.0.iter().any(|claim| claim.granted && claim.owner == *owner)
    }

    fn waits_for_itself(&self, claim: &Claim) -> bool {
        if !self.is_held_by(&claim.owner) {
            return false;
        }
        let (mut reached, mut waiting) = (HashSet::new(), vec![claim]);
        while let Some(next) = waiting.pop() {
            for Claim { owner, .. } in self.obstacles(next) {
                if reached.insert(owner) {
                    waiting.extend(self.0.iter().filter(|it| !it.granted && it.owner == *owner));
                }
            }
        }
        reached.contains(&claim.owner)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Status::*;
    use super::*;
    use crate::tokens::Mode::{self, Exclusive, Shared};

    fn owner(number: u64) -> OwnerId {
        OwnerId { session: format!("s{number}"), owner: 0 }
    }

    fn lock(start: u64, end: u64, mode: Mode) -> Holder {
        Holder { range: start..=end, mode }
    }

    #[test]
    fn readers_do_not_pass_a_waiting_writer() {
        let mut table = Table::default();
        assert_eq!(table.declare(&owner(1), &[lock(0, 9, Shared)], true), [Granted]);
        assert_eq!(table.declare(&owner(2), &[lock(0, 9, Exclusive)], true), [Queued]);
        assert_eq!(table.declare(&owner(3), &[lock(0, 9, Shared)], true), [Queued]);
        assert_eq!(table.declare(&owner(4), &[lock(0, 9, Shared)], true), [Queued]);
        assert_eq!(table.declare(&owner(5), &[lock(0, 9, Shared)], false), [Busy]);
        assert_eq!(table.declare(&owner(2), &[lock(0, 9, Exclusive)], true), [Queued]);
        table.expire(|session| session == "s1");
        assert_eq!(table.advance(), [owner(2)]);
        table.declare(&owner(2), &[], true);
        assert_eq!(table.advance(), [owner(3), owner(4)]);
    }

    #[test]
    fn a_holder_passes_all_who_wait_for_it() {
        let mut table = Table::default();
        table.declare(&owner(1), &[lock(0, 0, Shared)], true);
        table.declare(&owner(2), &[lock(0, 9, Exclusive)], true);
        table.declare(&owner(3), &[lock(5, 5, Shared)], true);
        let locks = [lock(0, 0, Shared), lock(0, 5, Exclusive)];
        assert_eq!(table.declare(&owner(1), &locks, true), [Granted, Granted]);
    }

    #[test]
    fn the_second_of_two_upgrades_is_a_deadlock() {
        let mut table = Table::default();
        let locks = [lock(0, 9, Shared), lock(0, 9, Exclusive)];
        table.declare(&owner(1), &locks[..1], true);
        table.declare(&owner(2), &locks[..1], true);
        assert_eq!(table.declare(&owner(1), &locks, true), [Granted, Queued]);
        assert_eq!(table.declare(&owner(2), &locks, true), [Granted, Deadlock]);
        table.declare(&owner(2), &[], true);
        assert_eq!(table.advance(), [owner(1)]);
    }

    proptest! {
        #[test]
        fn grants_never_conflict_and_repeats_change_nothing(
            steps in prop::collection::vec(
                (0..4u64, prop::collection::vec((0..4u64, 0..3u64, any::<bool>()), 0..3)),
                1..40,
            ),
        ) {
            let mut table = Table::default();
            for (number, ranges) in steps {
                let locks = Vec::from_iter(ranges.into_iter().map(|(start, len, shared)| {
                    lock(start, start + len, if shared { Shared } else { Exclusive })
                }));
                let statuses = table.declare(&owner(number), &locks, true);
                table.advance();
                let held = Vec::from_iter(table.claims().iter().filter(|claim| claim.granted));
                prop_assert_eq!(held.is_empty(), table.claims().is_empty());
                for claim in held {
                    prop_assert_eq!(table.blocker(&claim.owner, &claim.lock), None);
                }
                if !statuses.contains(&Deadlock) {
                    let mut again = table.clone();
                    again.declare(&owner(number), &locks, true);
                    prop_assert!(again.advance().is_empty());
                    let outline = |table: &Table| Vec::from_iter(locks.iter().map(|lock| {
                        table.status(&owner(number), lock)
                    }));
                    prop_assert_eq!(outline(&again), outline(&table));
                    prop_assert_eq!(again.claims().len(), table.claims().len());
                }
            }
        }
    }
}
