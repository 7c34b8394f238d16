//! What a mount says of itself: its counters, and the space in its store.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Fs;
use super::inodes::Body;
use crate::{blocks, commit};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub pid: u32,
    /// In seconds.
    pub uptime: f64,
    pub open_files: u64,
    /// Those of them that are open for writing.
    pub open_for_writing: u64,
    pub inodes: u64,
    pub commits: commit::Stats,
    pub blocks: blocks::Stats,
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// By the kernel's name for the call.
    pub calls: BTreeMap<String, Calls>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Calls {
    pub count: u64,
    pub seconds: f64,
}

/// In bytes.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Space {
    pub total: u64,
    pub free: u64,
}

pub(super) struct Counters {
    started: Instant,
    pub bytes_read: AtomicU64,
    pub bytes_written: AtomicU64,
    calls: Mutex<BTreeMap<&'static str, Calls>>,
    space: tokio::sync::Mutex<Option<(Instant, Space)>>,
}

impl Default for Counters {
    fn default() -> Self {
        let (bytes_read, bytes_written, calls, space) = Default::default();
        Self { started: Instant::now(), bytes_read, bytes_written, calls, space }
    }
}

impl Fs {
    pub fn count_call(&self, name: &'static str, took: Duration) {
        let mut calls = self.counters.calls.lock();
        let calls = calls.entry(name).or_default();
        calls.count += 1;
        calls.seconds += took.as_secs_f64();
    }

    pub fn status(&self) -> Status {
        let mut status = Status {
            pid: std::process::id(),
            uptime: self.counters.started.elapsed().as_secs_f64(),
            commits: self.collections.stats(),
            blocks: self.collections.blocks().stats(),
            bytes_read: self.counters.bytes_read.load(Relaxed),
            bytes_written: self.counters.bytes_written.load(Relaxed),
            calls: self
                .counters
                .calls
                .lock()
                .iter()
                .map(|(name, calls)| ((*name).to_owned(), *calls))
                .collect(),
            ..Status::default()
        };
        self.with(|inodes| {
            status.inodes = inodes.len() as u64;
            for id in &inodes.active {
                if let Body::Active(file) = &inodes[*id].body {
                    status.open_files += u64::from(!file.handles.is_empty());
                    status.open_for_writing += u64::from(file.has_writers());
                }
            }
        });
        status
    }

    /// Arvados does not tell, so there it is a figure that no program takes for a shortage.
    pub async fn space(&self) -> Space {
        const UNKNOWN: Space = Space { total: 1 << 50, free: 1 << 50 };
        const KEPT_FOR: Duration = Duration::from_secs(1);
        const PATIENCE: Duration = Duration::from_secs(1);
        let (api, mut last) = (self.collections.api(), self.counters.space.lock().await);
        if api.cluster().extensions && last.is_none_or(|(at, _)| at.elapsed() > KEPT_FOR) {
            let asked = tokio::time::timeout(
                PATIENCE,
                api.get("/keepfs/v1/space", serde_json::Value::Null),
            )
            .await;
            let space = asked.ok().and_then(Result::ok).or(last.map(|(_, space)| space));
            *last = Some((Instant::now(), space.unwrap_or(UNKNOWN)));
        }
        last.map_or(UNKNOWN, |(_, space)| space)
    }
}
