//! This process's copy of one collection's tree, and who is told when it changes.

mod eviction;
mod refresh;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::{OnceCell, watch};

pub(super) use self::eviction::evict_idle;
pub(super) use self::refresh::Notice;
use super::Error;
use super::clock::now_seconds;
use super::context::Context;
use super::stock;
use crate::arvados::{Method, Placement, Resend};
use crate::blocks::Content;
use crate::manifest::{self, Difference, Dir};

/// Whoever shows a collection to programs.
pub trait Observer: Send + Sync {
    /// The tree has changed, by our own commit or another's.
    fn changed(&self, differences: &[Difference]);

    /// The contents of open files. Their signatures are renewed with the tree's.
    fn open_contents(&self) -> Vec<Content>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Named by uuid.
    Mutable,
    /// Named by hash.
    Immutable,
    /// Exists in this process alone.
    Scratch,
}

pub(super) struct Replica {
    pub context: Arc<Context>,
    pub id: String,
    pub kind: Kind,
    pub known: Mutex<Known>,
    /// Held around each refresh. Stock replies carry no version, so there it is held around updates
    /// too, and replies are taken in the order in which they were made.
    pub exchange: tokio::sync::Mutex<()>,
    /// Held while an update is on its way to a keepfs server, whose event may overtake the reply.
    pub updating: tokio::sync::Mutex<()>,
    /// Ticks whenever the server's state has been read.
    pub read: watch::Sender<()>,
    /// Held from a change of the tree until the observers have heard of it.
    telling: Mutex<()>,
    observers: Mutex<Vec<Weak<dyn Observer>>>,
    placement: OnceCell<Placement>,
}

#[derive(Default)]
pub(super) struct Known {
    /// None until it is needed, and after eviction.
    pub tree: Option<Dir>,
    /// A keepfs server's version of the tree.
    pub version: u64,
    pub stock: stock::Known,
    /// The time of entries that have none of their own.
    pub default_mtime: i64,
    /// The tree has every change made before this.
    pub current_at: Option<Instant>,
    used_at: Option<Instant>,
    /// About how much memory the tree took when it was last measured, and whether it has changed since.
    bytes: usize,
    is_measured: bool,
    measured_at: Option<Instant>,
    /// Changes that are queued or on their way.
    pending: u64,
    pub other_writer_at: Option<Instant>,
    /// When half the life of the tree's signatures is over, in Unix seconds.
    renew_at: Option<i64>,
    /// Events that are not yet known to be in the tree.
    notices: Vec<Notice>,
    catching_up: Option<Instant>,
}

fn half_life_from_now(context: &Context) -> i64 {
    now_seconds() + context.api.cluster().signature_ttl.as_secs() as i64 / 2
}

impl Replica {
    pub fn new(
        context: Arc<Context>,
        id: String,
        kind: Kind,
        placement: Option<Placement>,
    ) -> Arc<Self> {
        let mut known = Known::default();
        if kind == Kind::Scratch {
            known.tree = Some(Dir::default());
            known.default_mtime = manifest::now_nanos();
            known.renew_at = Some(half_life_from_now(&context));
        }
        Arc::new(Self {
            context,
            id,
            kind,
            known: Mutex::new(known),
            exchange: tokio::sync::Mutex::default(),
            updating: tokio::sync::Mutex::default(),
            read: watch::Sender::default(),
            telling: Mutex::default(),
            observers: Mutex::default(),
            placement: OnceCell::new_with(placement),
        })
    }

    pub fn observe(&self, observer: Weak<dyn Observer>) {
        let mut observers = self.observers.lock();
        observers.retain(|observer| observer.strong_count() > 0);
        observers.push(observer);
    }

    fn observers(&self) -> Vec<Arc<dyn Observer>> {
        self.observers.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn api_path(&self) -> String {
        format!("collections/{}", self.id)
    }

    pub async fn placement(&self) -> Result<Placement, Error> {
        #[derive(Deserialize)]
        struct Record {
            replication_desired: Option<u32>,
            storage_classes_desired: Option<Vec<String>>,
        }
        let ask = || async {
            let select = json!({ "select": ["replication_desired", "storage_classes_desired"] });
            let record: Record = self.context.api.get(&self.api_path(), select).await?;
            let storage_classes = record.storage_classes_desired.unwrap_or_default();
            Ok(Placement { replicas: record.replication_desired, storage_classes })
        };
        self.placement.get_or_try_init(ask).await.cloned()
    }

    /// Asks whether we may write, by an update that changes nothing.
    pub async fn check_permission(&self) -> Result<(), Error> {
        if self.kind == Kind::Mutable {
            let nothing = json!({ "collection": {}, "select": ["uuid"] });
            self.context
                .api
                .send::<IgnoredAny>(Method::PUT, &self.api_path(), &nothing, Resend::IfUnsent)
                .await?;
        }
        Ok(())
    }

    pub fn count_pending(&self, more: i64) {
        let add = |count: &mut u64| *count = count.saturating_add_signed(more);
        add(&mut self.known.lock().pending);
        add(&mut self.context.stats.lock().pending);
        self.note_use();
    }

    pub fn is_loaded(&self) -> bool {
        self.known.lock().tree.is_some()
    }

    pub fn open_contents(&self) -> Vec<Content> {
        self.observers().iter().flat_map(|observer| observer.open_contents()).collect()
    }

    pub fn tree(&self) -> Option<Dir> {
        self.known.lock().tree.clone()
    }

    /// Keeps the tree from eviction for a while. Following other writers is no use of it.
    pub fn note_use(&self) {
        self.known.lock().used_at = Some(Instant::now());
    }

    /// The tree, however old.
    pub async fn loaded(&self) -> Result<Dir, Error> {
        loop {
            self.note_use();
            match self.tree() {
                Some(tree) => return Ok(tree),
                None => self.fetch(Instant::now(), false).await?,
            }
        }
    }

    /// How much longer the tree may be used unchecked.
    pub fn time_to_live(&self) -> Duration {
        const FOR_GOOD: Duration = Duration::from_secs(24 * 3600);
        match (self.kind, self.known.lock().current_at) {
            (Kind::Mutable, None) => Duration::ZERO,
            (Kind::Mutable, Some(at)) => {
                self.context.options.refresh_time.saturating_sub(at.elapsed())
            }
            _ => FOR_GOOD,
        }
    }

    pub fn versioned(&self) -> (u64, Option<Dir>) {
        let known = self.known.lock();
        (known.version, known.tree.clone())
    }

    /// Takes a tree that was made from version `since`, unless a later one came in meanwhile.
    pub fn install_version(&self, asked: Instant, since: u64, version: u64, tree: Dir) {
        self.install(asked, |known| {
            let is_latest = version > known.version || since == known.version;
            is_latest.then(|| {
                known.version = version;
                tree
            })
        });
    }

    /// Takes a tree whose changes no server holds.
    pub fn install_local(&self, tree: Dir) {
        self.replace_tree(|known| {
            known.stock.has_attributes = true;
            Some(tree)
        });
    }

    /// Records that the server answered a request made at `asked`, and takes the tree that `update`
    /// returns.
    pub fn install(&self, asked: Instant, update: impl FnOnce(&mut Known) -> Option<Dir>) {
        self.replace_tree(|known| {
            known.current_at = known.current_at.max(Some(asked));
            update(known)
        });
    }

    fn replace_tree(&self, update: impl FnOnce(&mut Known) -> Option<Dir>) {
        let _telling = self.telling.lock();
        let replaced = {
            let mut known = self.known.lock();
            update(&mut known).map(|new| {
                (known.is_measured, known.stock.shelved) = (false, None);
                (known.tree.replace(new.clone()), new)
            })
        };
        let observers = self.observers();
        if let Some((old, new)) = replaced.filter(|_| !observers.is_empty()) {
            let differences = match old {
                Some(old) => old.diff(&new),
                None => vec![Difference { path: String::new(), old: None, new: Some(new.into()) }],
            };
            if !differences.is_empty() {
                observers.iter().for_each(|observer| observer.changed(&differences));
            }
        }
        self.read.send_replace(());
    }
}
