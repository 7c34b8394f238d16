//! The bodies of a keepfs server's token API, for its client and its routes alike.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Holder, MAX_CLAIMS, Status};

pub const SESSIONS: &str = "/keepfs/v1/tokens/sessions";
pub const CLAIM: &str = "/keepfs/v1/tokens/claim";
pub const WAIT: &str = "/keepfs/v1/tokens/wait";
pub const TEST: &str = "/keepfs/v1/tokens/test";

/// The leases that a session may ask for. etcd grants none shorter.
pub const LEASE_SECONDS: RangeInclusive<u64> = 2..=3600;
pub const DEFAULT_LEASE_SECONDS: u64 = 10;

/// Room for the longest path of a collection, and a prefix.
pub const MAX_NAME_BYTES: usize = 17 << 10;

/// A wait is answered after this long at the latest, before a proxy takes it for dead.
pub const LONG_POLL: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Open {
    pub lease_seconds: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Opened {
    pub session: String,
    pub lease_seconds: u64,
}

/// The body of a claim, a wait and a test.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ask {
    pub session: String,
    #[serde(default)]
    pub epoch: u32,
    pub collection: Option<String>,
    pub name: String,
    #[serde(default)]
    pub owner: u64,
    pub locks: Vec<Holder>,
    #[serde(default)]
    pub queue: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Statuses {
    pub statuses: Vec<Status>,
}

#[derive(Serialize, Deserialize)]
pub struct Blocker {
    pub blocker: Option<Holder>,
}

/// Says what is wrong with a request, if anything.
pub fn check(name: &str, locks: &[Holder]) -> Result<(), String> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES {
        Err(format!("a token's name has 1 to {MAX_NAME_BYTES} bytes"))
    } else if locks.len() > MAX_CLAIMS {
        Err(format!("an owner may lock {MAX_CLAIMS} ranges at most"))
    } else if locks.iter().any(|lock| lock.range.is_empty()) {
        Err("a range ends before it starts".into())
    } else {
        Ok(())
    }
}
