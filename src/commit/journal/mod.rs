//! The write-back journal: changes that were accepted and are not stored yet, on the local disk.
//!
//! Each mount has its own file for each collection, and holds a lock on it. So a file that nobody
//! has locked is a dead mount's. It exists only while it holds something.

mod format;
mod held;
mod hosts;
mod replay;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use parking_lot::Mutex;
use tempfile::NamedTempFile;

pub use self::format::{JournalError, check_journal};
use self::format::{Record, Records};
pub(super) use self::held::Held;
pub use self::hosts::Journals;
pub(super) use self::replay::replay_abandoned;
use super::Error;
use super::change::Queued;
use super::plan::Attempt;
use super::replica::Replica;
use super::signatures::{Fresh, blocks_of};
use crate::private_dir;

/// Past either, a new change waits until the earlier ones are stored. Each also takes memory.
const MOST_BYTES: u64 = 256 << 20;
const MOST_CHANGES: usize = 100_000;
const EXTENSION: &str = "journal";

pub(super) struct Journal {
    dir: PathBuf,
    open: Mutex<Option<Open>>,
}

struct Open {
    /// Opened to append, and locked.
    file: File,
    path: PathBuf,
    len: u64,
    unfinished: HashSet<u64>,
}

fn directory(replica: &Replica) -> PathBuf {
    Journals { state_dir: &replica.context.options.state_dir, collection: &replica.id }.dir()
}

impl Journal {
    pub fn new(replica: &Replica) -> Self {
        Self { dir: directory(replica), open: Mutex::default() }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn is_full(&self) -> bool {
        self.open
            .lock()
            .as_ref()
            .is_some_and(|open| open.len >= MOST_BYTES || open.unfinished.len() >= MOST_CHANGES)
    }

    pub fn record_change(&self, queued: &Queued) -> Result<(), Error> {
        let mut slot = self.open.lock();
        let open = match &mut *slot {
            Some(open) => open,
            empty => empty.insert(Open::create(&self.dir).map_err(Error::local(&self.dir))?),
        };
        open.append(&Record::Change(queued.clone())).map_err(Error::local(&open.path))?;
        open.unfinished.insert(queued.number);
        Ok(())
    }

    pub fn record_attempt(&self, attempt: &Attempt) {
        if let Some(open) = &mut *self.open.lock() {
            open.note(&Record::Attempt(attempt.clone()));
        }
    }

    pub fn record_done(&self, numbers: Vec<u64>) {
        let mut slot = self.open.lock();
        let Some(open) = &mut *slot else { return };
        for number in &numbers {
            open.unfinished.remove(number);
        }
        if open.unfinished.is_empty() && std::fs::remove_file(&open.path).is_ok() {
            *slot = None;
        } else {
            open.note(&Record::Done(numbers));
        }
    }

    /// Keeps the file as fit to be sent as the queue is, however long that stays stuck.
    pub fn renew(&self, fresh: &Fresh) {
        if let Some(open) = &mut *self.open.lock()
            && let Err(error) = open.rewrite(&self.dir, fresh)
        {
            tracing::warn!("cannot renew the signatures in {:?}: {error}", open.path);
        }
    }
}

/// A file gets its name only once it is locked, or another mount could take it for abandoned.
fn begin_file(dir: &Path) -> io::Result<NamedTempFile> {
    private_dir::make(dir)?;
    let mut temporary = tempfile::Builder::new().append(true).tempfile_in(dir)?;
    temporary.as_file().lock()?;
    temporary.as_file_mut().write_all(format::header().as_bytes())?;
    Ok(temporary)
}

/// The caller holds the file's lock.
fn map(file: &File) -> io::Result<Bytes> {
    // SAFETY: the file is private to this user, and the lock keeps other mounts from changing it.
    // We cut off only what no record refers to.
    Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(file)? }))
}

impl Open {
    fn create(dir: &Path) -> io::Result<Self> {
        let path = dir.join(format!(
            "{}-{}.{EXTENSION}",
            crate::manifest::now_nanos(),
            std::process::id()
        ));
        let file = begin_file(dir)?.persist_noclobber(&path)?;
        Ok(Self { len: file.metadata()?.len(), file, path, unfinished: HashSet::new() })
    }

    fn rewrite(&mut self, dir: &Path, fresh: &Fresh) -> io::Result<()> {
        let mut records = Records::new(map(&self.file)?).map_err(io::Error::other)?;
        let mut copy = begin_file(dir)?;
        while let Some(record) = records.read().map_err(io::Error::other)? {
            if let Record::Change(Queued { change, .. }) = &record {
                change.content().into_iter().flat_map(blocks_of).for_each(|it| fresh.renew(&it));
            }
            format::encode(&record).iter().try_for_each(|chunk| copy.write_all(chunk))?;
        }
        copy.as_file().sync_data()?;
        let len = copy.as_file().metadata()?.len();
        (self.file, self.len) = (copy.persist(&self.path)?, len);
        Ok(())
    }

    fn append(&mut self, record: &Record) -> io::Result<()> {
        let chunks = format::encode(record);
        let mut slices: Vec<_> = chunks.iter().map(|chunk| IoSlice::new(chunk)).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            match self.file.write_vectored(rest) {
                Ok(written) => IoSlice::advance_slices(&mut rest, written),
                Err(error) => return self.file.set_len(self.len).and(Err(error)),
            }
        }
        self.len += chunks.iter().map(|chunk| chunk.len() as u64).sum::<u64>();
        Ok(())
    }

    /// Progress is recorded if it can be. On a full disk, only going on frees space.
    fn note(&mut self, record: &Record) {
        if let Err(error) = self.append(record) {
            tracing::warn!("cannot record progress in {:?}: {error}", self.path);
        }
    }
}
