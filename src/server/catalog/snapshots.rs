//! Whole trees and their manifests, cached so that the next version's costs only its changes to load.

use std::fmt::Write;
use std::sync::{Arc, OnceLock};

use lru::LruCache;
use parking_lot::Mutex;

use super::changes::Changes;
use super::entry::load_tree;
use super::head::Head;
use crate::manifest::{Digest, Dir, print_with};
use crate::server::db::Session;
use crate::server::{Result, compute};

/// About how many files the cached trees may hold beside the latest one.
const CACHED_FILES: i64 = 300_000;

/// About how many bytes of manifest a file takes.
const BYTES_PER_FILE: usize = 64;

/// A committed version of a collection's whole tree.
pub struct Snapshot {
    pub version: i64,
    files: i64,
    tree: Dir,
    printed: OnceLock<Printed>,
}

#[derive(Clone)]
pub struct Printed {
    pub text: Arc<String>,
    pub hash: String,
}

pub fn print_unsigned(tree: &Dir) -> Printed {
    let text = print_with(tree, &mut |out, locator| {
        let _ = write!(out, "{}", locator.id());
    });
    Printed {
        hash: format!("{}+{}", Digest::of(text.as_bytes()), text.len()),
        text: Arc::new(text),
    }
}

impl Snapshot {
    /// The snapshot of `head`, made from an earlier one if possible.
    pub async fn of(
        session: &mut Session,
        head: &Head,
        known: Option<Arc<Self>>,
    ) -> Result<Arc<Self>> {
        match known.filter(|known| head.knows_changes_since(known.version)) {
            Some(known) if known.version == head.version => Ok(known),
            Some(known) => {
                known.after(&Changes::since(session, head.id, known.version).await?, head)
            }
            None => Ok(Self::new(load_tree(session, head.id, head.version).await?, head)),
        }
    }

    fn new(tree: Dir, head: &Head) -> Arc<Self> {
        Arc::new(Self {
            version: head.version,
            files: head.file_count,
            tree,
            printed: OnceLock::new(),
        })
    }

    pub fn after(&self, changes: &Changes, head: &Head) -> Result<Arc<Self>> {
        let mut tree = self.tree.clone();
        changes.apply(&mut tree)?;
        Ok(Self::new(tree, head))
    }

    pub async fn printed(self: &Arc<Self>) -> Result<Printed> {
        let this = self.clone();
        let size =
            if self.printed.get().is_some() { 0 } else { self.files as usize * BYTES_PER_FILE };
        compute(size, move || this.printed.get_or_init(|| print_unsigned(&this.tree)).clone()).await
    }
}

/// The trees of the collections whose manifests were last asked for.
pub struct Snapshots(Mutex<LruCache<i64, Arc<Snapshot>>>);

impl Snapshots {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::new(256.try_into().expect("not zero"))))
    }

    /// Call before the session that will use it starts, so that it is not the newer of the two.
    pub(super) fn get(&self, collection: i64) -> Option<Arc<Snapshot>> {
        self.0.lock().get(&collection).cloned()
    }

    /// Call only once the version is committed.
    pub(super) fn keep(&self, collection: i64, snapshot: Option<Arc<Snapshot>>) {
        let Some(snapshot) = snapshot else { return };
        let mut cache = self.0.lock();
        if cache.get(&collection).is_none_or(|known| known.version < snapshot.version) {
            cache.put(collection, snapshot);
        }
        while cache.iter().skip(1).map(|(_, known)| known.files).sum::<i64>() > CACHED_FILES {
            cache.pop_lru();
        }
    }
}
