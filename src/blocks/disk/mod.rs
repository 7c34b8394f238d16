//! The cache on disk. Processes share it through the filesystem alone, so any may die at any time.

mod entry;
mod space;

use std::fs::{self, File, Metadata, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::num::NonZero;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;
use rustix::process::geteuid;

pub(super) use self::entry::{Entry, Partial};
use self::space::Space;
use super::{DiskCache, Error};
use crate::manifest::BlockId;
use crate::private_dir;

const OPEN_FILES: NonZero<usize> = NonZero::new(32).unwrap();
const POLL_EVERY: Duration = Duration::from_millis(10);
/// Another process's download that stands still for this long is no longer waited for.
const PATIENCE: Duration = Duration::from_secs(5);
const COMPLAIN_EVERY: Duration = Duration::from_secs(600);
const PARTIAL: &str = "part";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub id: BlockId,
    /// See [`crate::arvados::Keep::audience`].
    pub audience: u128,
}

pub(super) enum Claim {
    Cached(Arc<Entry>),
    Ours(Partial),
}

pub(super) struct Disk {
    pub dir: PathBuf,
    space: Space,
    open: Mutex<LruCache<Key, Arc<Entry>>>,
    complained: Mutex<Option<Instant>>,
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

fn is_private(found: &Metadata) -> bool {
    found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0
}

fn require_private(found: &Metadata) -> io::Result<()> {
    let refusal = || io::Error::new(ErrorKind::PermissionDenied, "other users have access to it");
    is_private(found).then_some(()).ok_or_else(refusal)
}

fn open_private(path: &Path, create: bool) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).write(create).create(create).mode(0o600);
    let file = options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
    require_private(&file.metadata()?).map(|()| file)
}

fn is_same(path: &Path, file: &File) -> bool {
    let inode = |found: io::Result<Metadata>| found.ok().map(|found| found.ino());
    inode(fs::symlink_metadata(path)) == inode(file.metadata())
}

fn remove_if_same(path: &Path, file: &File) {
    if is_same(path, file) {
        fs::remove_file(path).ok();
    }
}

impl Disk {
    pub fn new(DiskCache { dir, size }: DiskCache) -> Self {
        // The name holds the version of the files' format.
        let dir = std::path::absolute(&dir)
            .unwrap_or(dir)
            .join(format!("keepfs-blocks-v1-{}", geteuid().as_raw()));
        let open = Mutex::new(LruCache::new(OPEN_FILES));
        Self { space: Space::new(dir.clone(), size), dir, open, complained: Mutex::default() }
    }

    /// Nothing while the disk is failing.
    pub fn capacity(&self) -> u64 {
        self.space.capacity()
    }

    /// The capacity after a look at the disk. Any failure is left for the first download to report.
    pub fn measure(&self) -> u64 {
        self.make_dir().and_then(|()| self.space.survey(0)).ok();
        self.capacity()
    }

    pub fn find(&self, key: Key) -> Option<Arc<Entry>> {
        let open = self.open.lock().get(&key).cloned();
        let entry = open.or_else(|| {
            let entry = Entry::load(key, open_private(&self.path(key), false).ok()?).ok()?;
            Some(self.keep_open(entry))
        })?;
        entry.touch();
        Some(entry)
    }

    /// Waits while another process downloads the block.
    pub async fn claim(self: &Arc<Self>, key: Key) -> io::Result<Claim> {
        let (mut progress, mut progressed) = (0, Instant::now());
        loop {
            let disk = self.clone();
            match blocking(move || disk.try_claim(key))
                .await
                .inspect_err(|_| self.space.note_failure())?
            {
                Ok(claim) => return Ok(claim),
                Err(len) if len != progress => (progress, progressed) = (len, Instant::now()),
                // Its owner is frozen, and keeps a file that has no name any more.
                Err(_) if progressed.elapsed() > PATIENCE => {
                    fs::remove_file(self.path(key).with_extension(PARTIAL)).ok();
                    progressed = Instant::now();
                }
                Err(_) => {}
            }
            tokio::time::sleep(POLL_EVERY).await;
        }
    }

    pub async fn publish(self: &Arc<Self>, partial: Partial) -> io::Result<Arc<Entry>> {
        let name = self.path(partial.key());
        let disk = self.clone();
        let finish = move || partial.finish(&name).inspect(|_| disk.space.trim());
        Ok(self.keep_open(blocking(finish).await?))
    }

    pub fn discard(&self, entry: &Entry, cause: &io::Error) {
        tracing::warn!("discarding the cached copy of block {}: {cause}", entry.key.id);
        remove_if_same(&self.path(entry.key), &entry.file);
        self.open.lock().pop(&entry.key);
    }

    pub fn complain(&self, error: &Error) {
        let mut complained = self.complained.lock();
        if complained.is_none_or(|at| at.elapsed() > COMPLAIN_EVERY) {
            *complained = Some(Instant::now());
            tracing::warn!("{error}; caching in memory instead");
        }
    }

    fn path(&self, Key { id, audience }: Key) -> PathBuf {
        self.dir.join(format!("{id}-{audience:032x}"))
    }

    fn make_dir(&self) -> io::Result<()> {
        private_dir::make(&self.dir)?;
        require_private(&fs::symlink_metadata(&self.dir)?)
    }

    fn keep_open(&self, entry: Entry) -> Arc<Entry> {
        let entry = Arc::new(entry);
        // Closing an evicted file takes long, so it happens outside the lock.
        let _closed = self.open.lock().push(entry.key, entry.clone());
        entry
    }

    /// The inner error is how far another process has come with the block.
    fn try_claim(&self, key: Key) -> io::Result<Result<Claim, u64>> {
        if let Some(entry) = self.find(key) {
            return Ok(Ok(Claim::Cached(entry)));
        }
        self.make_dir()?;
        let path = self.path(key).with_extension(PARTIAL);
        let file = open_private(&path, true)?;
        match file.try_lock() {
            Err(TryLockError::Error(error)) => return Err(error),
            Ok(()) if is_same(&path, &file) => {}
            _ => return Ok(Err(file.metadata()?.len())),
        }
        let partial = Partial::new(key, file, path);
        if let Some(entry) = self.find(key) {
            return Ok(Ok(Claim::Cached(entry)));
        }
        self.space.allocate(partial.file(), entry::file_len(key.id))?;
        Ok(Ok(Claim::Ours(partial)))
    }
}
