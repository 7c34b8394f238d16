//! The write-back journal: changes that were accepted and are not stored yet, on the local disk.
//!
//! Each mount has its own file for each collection, and holds a lock on it. So a file that nobody
//! has locked is a dead mount's. It exists only while it holds something.

mod format;
mod hosts;
mod replay;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use self::format::Record;
pub use self::format::{JournalError, check_journal};
pub use self::hosts::Journals;
pub(super) use self::replay::replay_abandoned;
use super::Error;
use super::change::Queued;
use super::plan::Attempt;
use super::replica::Replica;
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
}

impl Open {
    /// The file gets its name only once it is locked, or another mount could take it for abandoned.
    fn create(dir: &Path) -> io::Result<Self> {
        private_dir::make(dir)?;
        let mut temporary = tempfile::Builder::new().append(true).tempfile_in(dir)?;
        temporary.as_file().lock()?;
        let header = format::header();
        temporary.as_file_mut().write_all(header.as_bytes())?;
        let path = dir.join(format!(
            "{}-{}.{EXTENSION}",
            crate::manifest::now_nanos(),
            std::process::id()
        ));
        let file = temporary.persist_noclobber(&path)?;
        Ok(Self { file, path, len: header.len() as u64, unfinished: HashSet::new() })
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
