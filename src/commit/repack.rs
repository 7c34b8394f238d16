//! Gathering the small blocks that one-by-one commits leave, so that readers need few requests.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::task::AbortOnDropHandle;

use super::backend::Backend;
use super::plan::{Edit, Edits, beneath};
use super::replica::Replica;
use crate::arvados::Placement;
use crate::manifest::{BlockId, Extent, MAX_BLOCK_SIZE, Repack, path};

const SMALL: u32 = 1 << 20;
/// So many small blocks are worth a repack once the writer pauses.
const WORTHWHILE: usize = 32;
const PAUSE: Duration = Duration::from_secs(1);
/// So many are repacked even if it does not, since each lengthens the manifest.
const OVERDUE: usize = 256;
/// Keeps the request short.
const MOST_EXTENTS: usize = 4096;

type Segments = BTreeMap<String, String>;

pub(super) struct Repacker {
    replica: Arc<Replica>,
    placement: Placement,
    /// The files that we wrote with small blocks, and those blocks.
    paths: BTreeSet<String>,
    blocks: HashSet<BlockId>,
    noted_at: Instant,
    preparing: Option<AbortOnDropHandle<Option<(usize, Segments)>>>,
    prepared: Option<(usize, Segments)>,
}

fn is_small(extent: &&Extent) -> bool {
    extent.block.id().size < SMALL
}

impl Repacker {
    pub fn new(replica: Arc<Replica>, placement: Placement) -> Self {
        let (paths, blocks) = Default::default();
        Self {
            replica,
            placement,
            paths,
            blocks,
            noted_at: Instant::now(),
            preparing: None,
            prepared: None,
        }
    }

    pub fn note(&mut self, edits: &Edits) {
        if !self.replica.context.api.cluster().replace_segments {
            return;
        }
        self.noted_at = Instant::now();
        let mut written = BTreeSet::new();
        for (target, edit) in &edits.by_path {
            match edit {
                Edit::Put(extents) if extents.iter().any(|extent| is_small(&extent)) => {
                    self.blocks
                        .extend(extents.iter().filter(is_small).map(|extent| extent.block.id()));
                    written.insert(target.clone());
                }
                Edit::Move(from) => {
                    let moved = self.paths.range(beneath(from)).chain(self.paths.get(from));
                    written.extend(
                        moved.filter_map(|old| Some(path::join(target, path::beneath(old, from)?))),
                    );
                }
                _ => {}
            }
        }
        self.paths.extend(written);
    }

    pub fn due_at(&self) -> Option<Instant> {
        match self.blocks.len() {
            _ if self.preparing.is_some() => None,
            OVERDUE.. => Some(self.noted_at),
            WORTHWHILE.. => Some(self.noted_at + PAUSE),
            _ => None,
        }
    }

    /// Returns when new blocks are uploaded, and never if none are on their way.
    pub async fn prepared(&mut self) {
        let Some(task) = &mut self.preparing else { return std::future::pending().await };
        self.prepared = task.await.ok().flatten();
        self.preparing = None;
    }

    /// Does what is due, and waits for no upload.
    pub async fn step(&mut self, backend: &Backend) {
        if self.preparing.as_ref().is_some_and(AbortOnDropHandle::is_finished) {
            self.prepared().await;
        }
        if let Some((blocks, segments)) = self.prepared.take() {
            match backend.replace_segments(segments).await {
                Ok(()) => self.replica.context.stats.lock().repacked_blocks += blocks as u64,
                Err(error) => tracing::warn!("cannot repack {}: {error}", self.replica.id),
            }
        }
        if self.due_at().is_some_and(|at| at <= Instant::now()) {
            self.prepare();
        }
    }

    /// Does all that is worthwhile, so that nothing changes the collection afterwards.
    pub async fn finish(&mut self, backend: &Backend) {
        self.noted_at -= PAUSE;
        self.step(backend).await;
        while self.preparing.is_some() {
            self.prepared().await;
            self.step(backend).await;
        }
    }

    fn prepare(&mut self) {
        let tree = self.replica.tree().unwrap_or_default();
        let (mut extents, mut seen, mut bytes) = (Vec::new(), HashSet::new(), 0);
        while bytes < MAX_BLOCK_SIZE
            && extents.len() < MOST_EXTENTS
            && let Some(path) = self.paths.pop_first()
        {
            for extent in
                tree.file(&path).iter().flat_map(|file| file.extents.iter()).filter(is_small)
            {
                if seen.insert((extent.block.id(), extent.offset, extent.len)) {
                    bytes += extent.len as usize;
                    extents.push(extent.clone());
                }
            }
        }
        if self.paths.is_empty() {
            self.blocks.clear();
        }
        let blocks = seen.iter().map(|(id, ..)| id).collect::<HashSet<_>>().len();
        // Writers that overwrite one file leave many blocks, few of which are still in use.
        if blocks < WORTHWHILE / 2 {
            return;
        }
        let (replica, placement) = (self.replica.clone(), self.placement.clone());
        self.preparing = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let packed = replica.context.blocks.rewrite(&extents, &placement).await;
            let packed = packed
                .inspect_err(|error| tracing::warn!("cannot repack {}: {error}", replica.id))
                .ok()?;
            Some((
                blocks,
                extents.iter().zip(&packed).map(|(old, new)| Repack::entry(old, new)).collect(),
            ))
        })));
    }
}
