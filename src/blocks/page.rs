//! Reused buffers for large data. Fresh memory costs as much as MD5 does, and so does a trip
//! through the system's page cache, which these are aligned to avoid.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{io, thread};

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::fs::{OFlags, fcntl_setfl};

use super::mapping::Mapping;

pub const PAGE: usize = 1 << 20;
/// Pages that nobody wanted for this long go back to the system.
const IDLE_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Spare {
    pages: Vec<Mapping>,
    /// The fewest that there were since the last look.
    unwanted: usize,
}

static SPARE: LazyLock<Mutex<Spare>> = LazyLock::new(|| {
    thread::spawn(|| {
        loop {
            thread::sleep(IDLE_TIME);
            let Spare { pages, unwanted } = &mut *SPARE.lock();
            pages.drain(..pages.len().min(*unwanted));
            *unwanted = pages.len();
        }
    });
    Mutex::default()
});

pub(super) fn limit_spare(bytes: usize) {
    SPARE.lock().pages.truncate(bytes / PAGE);
}

/// Up to [`PAGE`] bytes.
pub struct Page {
    /// Absent only while it is dropped.
    memory: Option<Mapping>,
    len: usize,
}

impl Default for Page {
    fn default() -> Self {
        let mut spare = SPARE.lock();
        let reused = spare.pages.pop();
        spare.unwanted = spare.unwanted.min(spare.pages.len());
        drop(spare);
        let fresh = || {
            let [ours, next] = Mapping::pair();
            SPARE.lock().pages.push(next);
            ours
        };
        Self { memory: Some(reused.unwrap_or_else(fresh)), len: 0 }
    }
}

impl Page {
    /// Appends what fits, and returns the rest.
    pub fn fill<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let start = self.len;
        let (now, later) = bytes.split_at(bytes.len().min(PAGE - start));
        self.len += now.len();
        self.as_mut()[start..].copy_from_slice(now);
        later
    }

    /// What it grows by is left over from earlier uses, and must be overwritten.
    pub(super) fn set_len(&mut self, len: usize) {
        self.len = len;
    }

    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Page {
    fn as_ref(&self) -> &[u8] {
        &self.memory.as_deref().unwrap_or_default()[..self.len]
    }
}

impl AsMut<[u8]> for Page {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.memory.as_deref_mut().unwrap_or_default()[..self.len]
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        SPARE.lock().pages.extend(self.memory.take());
    }
}

/// Writes a full page straight to the disk if the filesystem can, and anything else as usual.
pub fn write_uncached(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let is_aligned = bytes.len() == PAGE
        && offset.is_multiple_of(PAGE as u64)
        && bytes.as_ptr().addr().is_multiple_of(rustix::param::page_size());
    let write = || file.write_all_at(bytes, offset);
    if is_aligned { uncached(file, write) } else { write() }
}

/// Writes past the page cache until the disk proves so slow that a download needs the system to buffer.
#[derive(Clone, Copy, Default)]
pub struct DiskWriter {
    is_slow: bool,
}

impl DiskWriter {
    pub fn write(&mut self, file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        const SLOW: Duration = Duration::from_millis(20);
        if self.is_slow {
            return file.write_all_at(bytes, offset);
        }
        let started = Instant::now();
        write_uncached(file, bytes, offset)?;
        self.is_slow = started.elapsed() > SLOW;
        Ok(())
    }
}

/// The page of `file` at `offset`, or as much as there is.
pub fn read_uncached(file: &File, offset: u64) -> io::Result<Bytes> {
    let mut page = Page::default();
    page.set_len(PAGE);
    let len = uncached(file, || file.read_at(page.as_mut(), offset))?;
    page.set_len(len);
    Ok(page.freeze())
}

/// Nothing else may use the file meanwhile.
fn uncached<T>(file: &File, mut transfer: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    if fcntl_setfl(file, OFlags::DIRECT).is_ok() {
        let outcome = transfer();
        fcntl_setfl(file, OFlags::empty())?;
        if !outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput) {
            return outcome;
        }
    }
    transfer()
}
