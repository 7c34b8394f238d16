//! One block's file: its bytes, then a checksum for each stretch of them.
//!
//! The checksums are taken from the download and written once its MD5 has matched. Every read
//! checks them, so a file that is damaged at any time is found out without hashing it all again.

use std::fs::{self, File};
use std::io::{self, ErrorKind, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::io::{Errno, ReadWriteFlags, preadv2};
use tokio::runtime::Handle;

use super::{Key, blocking};
use crate::blocks::memory::Buffer;
use crate::blocks::page::{DiskWriter, PAGE};
use crate::manifest::BlockId;

const STRETCH: usize = 16 << 10;
/// Eviction goes by modification time, which a block in use renews this often.
const TOUCH_EVERY: Duration = Duration::from_secs(1);

type Sum = [u8; 4];

/// It also covers which stretch of which block this is, so misplaced bytes do not pass.
fn sums(id: BlockId, offset: usize, bytes: &[u8]) -> impl Iterator<Item = Sum> {
    let seed = crc32fast::hash(&id.md5.0);
    bytes.chunks(STRETCH).zip((offset / STRETCH) as u32..).map(move |(stretch, index)| {
        let mut hasher = crc32fast::Hasher::new_with_initial(seed ^ index);
        hasher.update(stretch);
        hasher.finalize().to_le_bytes()
    })
}

pub(super) fn file_len(id: BlockId) -> u64 {
    u64::from(id.size) + (size_of::<Sum>() * (id.size as usize).div_ceil(STRETCH)) as u64
}

/// A cached block, open. It stays readable when its file is evicted.
pub(in crate::blocks) struct Entry {
    pub(super) key: Key,
    pub(super) file: Arc<File>,
    sums: Vec<Sum>,
    touched: Mutex<Option<Instant>>,
}

impl Entry {
    pub(super) fn load(key: Key, file: File) -> io::Result<Self> {
        let mut sums = vec![Sum::default(); (key.id.size as usize).div_ceil(STRETCH)];
        file.read_exact_at(sums.as_flattened_mut(), key.id.size.into())?;
        Ok(Self { key, file: Arc::new(file), sums, touched: Mutex::default() })
    }

    pub(super) fn touch(&self) {
        let mut touched = self.touched.lock();
        if touched.is_none_or(|at| at.elapsed() > TOUCH_EVERY) {
            *touched = Some(Instant::now());
            self.file.set_modified(SystemTime::now()).ok();
        }
    }

    /// Does not suspend if the system has the bytes in memory.
    pub async fn read(&self, range: Range<usize>, runtime: &Handle) -> io::Result<Vec<Bytes>> {
        let end = range.end.next_multiple_of(STRETCH).min(self.key.id.size as usize);
        let mut chunks = Vec::new();
        for start in (range.start / STRETCH * STRETCH..end).step_by(PAGE) {
            let len = PAGE.min(end - start);
            let mut buffer = Buffer::of_len(len);
            let slices = &mut [IoSliceMut::new(buffer.as_mut())];
            match preadv2(&self.file, slices, start as u64, ReadWriteFlags::NOWAIT) {
                Ok(read) if read == len => {}
                // So says tmpfs, which never waits.
                Err(Errno::NOTSUP) => self.file.read_exact_at(buffer.as_mut(), start as u64)?,
                _ => {
                    let file = self.file.clone();
                    let read =
                        move || file.read_exact_at(buffer.as_mut(), start as u64).map(|()| buffer);
                    buffer = runtime.spawn_blocking(read).await??;
                }
            }
            let mut pairs =
                sums(self.key.id, start, buffer.as_ref()).zip(&self.sums[start / STRETCH..]);
            if !pairs.all(|(found, expected)| found == *expected) {
                return Err(io::Error::new(ErrorKind::InvalidData, "its checksum is wrong"));
            }
            drop(pairs);
            chunks.push(
                buffer
                    .freeze()
                    .slice(range.start.saturating_sub(start)..len.min(range.end - start)),
            );
        }
        Ok(chunks)
    }
}

/// A block's file while it is downloaded. Its lock tells other processes to wait.
pub(in crate::blocks) struct Partial {
    key: Key,
    file: Arc<File>,
    /// Absent once the file has its final name.
    path: Option<PathBuf>,
    len: usize,
    writer: DiskWriter,
    sums: Vec<Sum>,
}

impl Partial {
    pub(super) fn new(key: Key, locked: File, path: PathBuf) -> Self {
        Self {
            key,
            file: Arc::new(locked),
            path: Some(path),
            len: 0,
            writer: DiskWriter::default(),
            sums: Vec::new(),
        }
    }

    pub(super) fn key(&self) -> Key {
        self.key
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    pub fn restart(&mut self) {
        self.len = 0;
        self.sums.clear();
    }

    pub async fn append(&mut self, page: Bytes) -> io::Result<()> {
        let (file, offset) = (self.file.clone(), self.len);
        self.sums.extend(sums(self.key.id, offset, &page));
        self.len += page.len();
        let mut writer = self.writer;
        self.writer =
            blocking(move || writer.write(&file, &page, offset as u64).map(|()| writer)).await?;
        Ok(())
    }

    /// Nothing is synced: what a power cut spoils fails its checksums.
    pub(super) fn finish(mut self, name: &Path) -> io::Result<Entry> {
        self.file.write_all_at(self.sums.as_flattened(), self.len as u64)?;
        match self.path.take().map(|path| fs::rename(path, name)) {
            // Someone cleared the cache meanwhile, which the open file survives.
            Some(Err(error)) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => self.file.unlock()?,
        }
        let sums = std::mem::take(&mut self.sums);
        Ok(Entry {
            key: self.key,
            file: self.file.clone(),
            sums,
            touched: Mutex::new(Some(Instant::now())),
        })
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            super::remove_if_same(path, &self.file);
        }
    }
}
