//! Locks on byte ranges, and what POSIX does with the ranges of one owner.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// Every byte: the range of a token that is not about ranges.
pub const WHOLE: RangeInclusive<u64> = 0..=u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Shared,
    Exclusive,
}

/// A range in a mode, held or asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Holder {
    #[serde(default = "whole")]
    pub range: RangeInclusive<u64>,
    pub mode: Mode,
}

fn whole() -> RangeInclusive<u64> {
    WHOLE
}

impl Holder {
    fn overlaps(&self, range: &RangeInclusive<u64>) -> bool {
        self.range.start() <= range.end() && range.start() <= self.range.end()
    }

    /// Whether two owners could not hold these at once.
    pub fn conflicts_with(&self, other: &Holder) -> bool {
        self.overlaps(&other.range) && self.mode.max(other.mode) == Mode::Exclusive
    }

    /// Whether `held` has every byte of this range, in this mode or a stronger one.
    pub fn is_covered_by<'a>(&self, held: impl IntoIterator<Item = &'a Holder>) -> bool {
        let mut parts: Vec<_> = held
            .into_iter()
            .filter(|part| part.mode >= self.mode && part.overlaps(&self.range))
            .collect();
        parts.sort_by_key(|part| part.range.start());
        let mut next = *self.range.start();
        for part in parts {
            if *part.range.start() > next {
                return false;
            } else if part.range.end() >= self.range.end() {
                return true;
            }
            next = next.max(part.range.end() + 1);
        }
        false
    }
}

/// What one owner holds: in order, disjoint, and with neighbours of one mode merged.
#[derive(Clone, Debug, Default)]
pub(super) struct Ranges(Vec<Holder>);

impl Ranges {
    pub fn parts(&self) -> &[Holder] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether inserting `lock` would turn an exclusive byte into a shared one.
    pub fn is_weakened_by(&self, lock: &Holder) -> bool {
        self.0.iter().any(|part| part.mode > lock.mode && part.overlaps(&lock.range))
    }

    pub fn insert(&mut self, lock: Holder) {
        self.remove(&lock.range);
        let at = self.0.partition_point(|part| part.range.start() < lock.range.start());
        self.0.insert(at, lock);
        self.0.dedup_by(|next, before| {
            let joins = before.mode == next.mode && before.range.end() + 1 == *next.range.start();
            if joins {
                before.range = *before.range.start()..=*next.range.end();
            }
            joins
        });
    }

    /// Returns whether any byte of `range` was held.
    pub fn remove(&mut self, range: &RangeInclusive<u64>) -> bool {
        let mut found = false;
        for part in std::mem::take(&mut self.0) {
            if range.is_empty() || !part.overlaps(range) {
                self.0.push(part);
                continue;
            }
            found = true;
            let (start, end, mode) = (*part.range.start(), *part.range.end(), part.mode);
            if start < *range.start() {
                self.0.push(Holder { range: start..=range.start() - 1, mode });
            }
            if end > *range.end() {
                self.0.push(Holder { range: range.end() + 1..=end, mode });
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// The model is one mode for each byte, at the top of the range where sums overflow.
        #[test]
        fn ranges_agree_with_a_mode_for_each_byte(
            steps in prop::collection::vec((0..12usize, 0..12usize, 0..3usize), 1..30),
        ) {
            let at = |byte: usize| u64::MAX - 11 + byte as u64;
            let (mut ranges, mut model) = (Ranges::default(), [None; 12]);
            for (one, other, mode) in steps {
                let bytes = one.min(other)..=one.max(other);
                let range = at(*bytes.start())..=at(*bytes.end());
                let mode = [None, Some(Mode::Shared), Some(Mode::Exclusive)][mode];
                let before = &model[bytes.clone()];
                if let Some(mode) = mode {
                    let lock = Holder { range, mode };
                    let covered = before.iter().all(|held| *held >= Some(mode));
                    prop_assert_eq!(lock.is_covered_by(ranges.parts()), covered);
                    let weakened = before.iter().any(|held| *held > Some(mode));
                    prop_assert_eq!(ranges.is_weakened_by(&lock), weakened);
                    ranges.insert(lock);
                } else {
                    prop_assert_eq!(ranges.remove(&range), before.iter().any(Option::is_some));
                }
                model[bytes].fill(mode);

                let (mut runs, mut start) = (Vec::new(), 0);
                for run in model.chunk_by(|one, other| one == other) {
                    let range = at(start)..=at(start + run.len() - 1);
                    runs.extend(run[0].map(|mode| Holder { range, mode }));
                    start += run.len();
                }
                prop_assert_eq!(ranges.parts(), runs);
            }
        }
    }
}
