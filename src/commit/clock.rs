//! Wall-clock time, for what outlives the process: signatures, and the keys of updates.

use std::time::{Duration, SystemTime};

use crate::manifest;

pub(super) fn now_seconds() -> i64 {
    manifest::now_nanos() / 1_000_000_000
}

/// The start of a new key: the time, in eight hex digits.
pub(super) fn stamp() -> String {
    format!("{:08x}", now_seconds() as u32)
}

/// By the clock of the mount that made it. None if it has no stamp, or one from the future.
pub(super) fn age_of(key: &str) -> Option<Duration> {
    let made = u32::from_str_radix(key.get(..8)?, 16).ok()?;
    (SystemTime::UNIX_EPOCH + Duration::from_secs(made.into())).elapsed().ok()
}
