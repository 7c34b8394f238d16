//! Holding the disk cache to its size, by removing the files that were used longest ago.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::PARTIAL;

/// A file counts as no smaller than this, which bounds their number and so the time of a survey.
const LEAST_COST: u64 = 32 << 10;
/// A process surveys the folder each time that it has added this fraction of the capacity. That is
/// also how far each further process can overfill it.
const SURVEYS_PER_FILL: u64 = 32;

pub(super) struct Space {
    dir: PathBuf,
    size: u64,
    /// The size, or less if the disk has no room for that.
    capacity: AtomicU64,
    /// How much this process may add before its next survey.
    allowance: Mutex<u64>,
    /// The last survey found more being written than fits.
    is_overfull: AtomicBool,
}

fn is_being_written(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == PARTIAL)
        && File::open(path).is_ok_and(|file| file.try_lock().is_err())
}

impl Space {
    pub fn new(dir: PathBuf, size: u64) -> Self {
        Self {
            dir,
            size,
            capacity: size.into(),
            allowance: Mutex::new(0),
            is_overfull: false.into(),
        }
    }

    pub fn capacity(&self) -> u64 {
        self.capacity.load(Relaxed)
    }

    pub fn note_failure(&self) {
        self.capacity.store(0, Relaxed);
    }

    /// Takes the space now, so that surveys count it and a full disk shows before the download.
    pub fn allocate(&self, file: &File, len: u64) -> io::Result<()> {
        let cost = len.max(LEAST_COST);
        let mut allowance = self.allowance.lock();
        if *allowance < cost || self.capacity() == 0 {
            *allowance = self.survey(cost)?;
        }
        *allowance -= cost;
        match fallocate(file, FallocateFlags::KEEP_SIZE, 0, len) {
            Ok(()) | Err(Errno::NOTSUP) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// To be called when a file is finished, and so can be evicted.
    pub fn trim(&self) {
        let _no_other_survey = self.allowance.lock();
        if self.is_overfull.load(Relaxed) {
            self.survey(0).ok();
        }
    }

    /// Evicts until there is room for at least `wanted` bytes, and returns for how many.
    pub fn survey(&self, wanted: u64) -> io::Result<u64> {
        let (mut files, mut used, mut on_disk) = (Vec::new(), 0, 0);
        for entry in fs::read_dir(&self.dir)? {
            // Other processes evict too.
            let Ok((found, path)) = entry.and_then(|it| Ok((it.metadata()?, it.path()))) else {
                continue;
            };
            let taken = found.blocks() * 512;
            (used, on_disk) = (used + taken.max(LEAST_COST), on_disk + taken);
            files.push((found.modified()?, taken.max(LEAST_COST), path));
        }
        // A job's own files need the disk more than the cache does.
        let disk = rustix::fs::statvfs(&self.dir)?;
        let capacity = self.size.min((disk.f_bavail * disk.f_frsize + on_disk) / 4 * 3);
        self.capacity.store(capacity, Relaxed);
        let allowance = wanted.max(capacity / SURVEYS_PER_FILL);
        let Some(target) = capacity.checked_sub(allowance) else {
            return Err(io::Error::new(ErrorKind::StorageFull, "it has no room for a block"));
        };
        files.sort_unstable();
        for (_, cost, path) in files {
            if used <= target {
                break;
            } else if !is_being_written(&path) && fs::remove_file(path).is_ok() {
                used -= cost;
            }
        }
        self.is_overfull.store(used > target, Relaxed);
        Ok(allowance)
    }
}
