//! The local side of a download. Every call is relative to an open directory and follows no
//! symlink, so nothing is written outside the destination, whatever it or the collection holds.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{IntoRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{anyhow, bail};
use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;
use rustix::fs::{self as at, AtFlags, FileType, Mode, OFlags, Stat, Timespec, Timestamps};
use rustix::io::Errno;

use super::entries::mtime_of;
use crate::blocks::page::DiskWriter;
use crate::manifest::{Digest, Meta, path};

const PARTIAL: &str = ".partial-keepfs-";
const SAFELY: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC).union(OFlags::NONBLOCK);
const PASS_THROUGH: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub fn is_partial_name(name: &str) -> bool {
    name.starts_with(PARTIAL)
}

fn partial_name(name: &str) -> String {
    format!("{PARTIAL}{}", Digest::of(name.as_bytes()))
}

pub struct Root {
    pub path: PathBuf,
    dir: Arc<OwnedFd>,
}

/// The directory that a thread used last, and its path.
pub type LastDir = Option<(String, Arc<OwnedFd>)>;

impl Root {
    pub fn make(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        let dir = at::open(Path::new(".").join(path), PASS_THROUGH, Mode::empty())?;
        Ok(Self { path: path.to_owned(), dir: dir.into() })
    }

    pub fn slot<'a>(&self, path: &'a str, last: &mut LastDir) -> anyhow::Result<Slot<'a>> {
        let (parent, name) = path::split(path);
        let dir = match last {
            Some((known, dir)) if known == parent => dir,
            _ => &last.insert((parent.to_owned(), self.descend(parent)?)).1,
        };
        Ok(Slot { dir: dir.clone(), name })
    }

    fn descend(&self, path: &str) -> anyhow::Result<Arc<OwnedFd>> {
        path::components(path).try_fold(self.dir.clone(), |dir, name| {
            match at::openat(&dir, name, PASS_THROUGH | OFlags::NOFOLLOW, Mode::empty()) {
                Err(Errno::NOTDIR | Errno::LOOP) => Err(anyhow!("{name:?} is not a directory")),
                opened => Ok(opened?.into()),
            }
        })
    }
}

/// A name in a directory.
pub struct Slot<'a> {
    dir: Arc<OwnedFd>,
    name: &'a str,
}

/// Set-user-ID and the like are not taken from a collection, which others may have written.
fn permissions(meta: &Meta) -> Option<u32> {
    meta.mode.map(|mode| u32::from(mode) & 0o777)
}

fn times(mtime: i64) -> Timestamps {
    let (tv_sec, tv_nsec) = (mtime.div_euclid(1_000_000_000), mtime.rem_euclid(1_000_000_000));
    let last_access = Timespec { tv_sec: 0, tv_nsec: at::UTIME_OMIT };
    Timestamps { last_access, last_modification: Timespec { tv_sec, tv_nsec } }
}

/// Changes only what differs, so that finding another user's file in order is no error.
pub fn set_meta(file: &File, meta: &Meta) -> io::Result<()> {
    let found = file.metadata()?;
    if let Some(mode) = permissions(meta).filter(|mode| *mode != found.mode() & 0o777) {
        // A directory keeps the set-group-ID bit that it inherited.
        let kept = if found.is_dir() { found.mode() & 0o7000 } else { 0 };
        file.set_permissions(Permissions::from_mode(mode | kept))?;
    }
    if let Some(mtime) = meta.mtime.filter(|mtime| *mtime != mtime_of(&found)) {
        at::futimens(file, &times(mtime))?;
    }
    Ok(())
}

impl<'a> Slot<'a> {
    fn stat(&self, name: &str) -> io::Result<Option<Stat>> {
        match at::statat(&self.dir, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    /// What is here, which must be something that a file may replace.
    fn replaceable(&self) -> anyhow::Result<Option<(FileType, u64)>> {
        let Some(found) = self.stat(self.name)? else { return Ok(None) };
        match FileType::from_raw_mode(found.st_mode) {
            kind @ (FileType::RegularFile | FileType::Symlink) => {
                Ok(Some((kind, found.st_size as u64)))
            }
            FileType::Directory => bail!("a directory is in the way"),
            _ => bail!("a device, a socket or a pipe is in the way"),
        }
    }

    pub fn open(&self) -> io::Result<File> {
        Ok(at::openat(&self.dir, self.name, SAFELY | OFlags::RDONLY, Mode::empty())?.into())
    }

    /// The file that is here, if it has this length and can be read.
    pub fn existing(&self, len: u64) -> anyhow::Result<Option<File>> {
        let is_candidate = self.replaceable()? == Some((FileType::RegularFile, len));
        Ok(is_candidate.then(|| self.open().ok()).flatten())
    }

    /// Its owner can write to it until it gets its final mode.
    pub fn make_dir(&self, meta: &Meta) -> anyhow::Result<()> {
        let mode = Mode::from_raw_mode(permissions(meta).unwrap_or(0o777)) | Mode::RWXU;
        match at::mkdirat(&self.dir, self.name, mode) {
            Err(Errno::EXIST) => {}
            made => return Ok(made?),
        }
        let found = self.stat(self.name)?.ok_or(Errno::NOENT)?;
        match FileType::from_raw_mode(found.st_mode) {
            FileType::Directory if meta.mode.is_some() && found.st_mode & 0o200 == 0 => {
                Ok(at::fchmod(self.open()?, mode)?)
            }
            FileType::Directory => Ok(()),
            FileType::Symlink => bail!("a symlink is in the way, and is not followed"),
            _ => bail!("a file is in the way"),
        }
    }

    /// Returns whether it had to be made.
    pub fn make_link(&self, target: &[u8], meta: &Meta) -> anyhow::Result<bool> {
        let found = at::readlinkat(&self.dir, self.name, Vec::new());
        if found.is_ok_and(|found| found.as_bytes() == target) {
            return Ok(false);
        }
        if self.replaceable()?.is_some() {
            at::unlinkat(&self.dir, self.name, AtFlags::empty())?;
        }
        match at::symlinkat(target, &self.dir, self.name) {
            // Another copy may be making the same link.
            Err(Errno::EXIST) => return self.make_link(target, meta),
            made => made?,
        }
        if let Some(mtime) = meta.mtime {
            at::utimensat(&self.dir, self.name, &times(mtime), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        Ok(true)
    }

    /// Opens the file that will take this name when it is whole, with what an earlier copy put in
    /// it. Waits if another copy is writing it now.
    pub fn partial(self, meta: &Meta) -> anyhow::Result<Partial<'a>> {
        let name = partial_name(self.name);
        let mode = Mode::from_raw_mode(permissions(meta).unwrap_or(0o666) | 0o600);
        loop {
            let open = |flags| at::openat(&self.dir, &name, SAFELY | OFlags::RDWR | flags, mode);
            let (file, is_new) = match open(OFlags::CREATE | OFlags::EXCL) {
                Err(Errno::EXIST) => match open(OFlags::empty()) {
                    Err(Errno::NOENT) => continue,
                    earlier => (File::from(earlier?), false),
                },
                new => (File::from(new?), true),
            };
            match file.lock() {
                // Lustre, for one, may be mounted without locks.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::ENOLCK)) => {
                }
                locked => locked?,
            }
            let opened = file.metadata()?;
            if self.stat(&name)?.is_none_or(|named| named.st_ino != opened.ino()) {
                continue;
            }
            // Another user's file could be read by them, and another link to it may be anywhere.
            let is_ours = opened.is_file()
                && opened.nlink() == 1
                && opened.uid() == rustix::process::geteuid().as_raw();
            if is_new || is_ours {
                return Ok(Partial {
                    slot: self,
                    name,
                    file,
                    inherited: opened.len(),
                    writer: Mutex::default(),
                });
            }
            at::unlinkat(&self.dir, &name, AtFlags::empty())?;
        }
    }
}

pub struct Partial<'a> {
    slot: Slot<'a>,
    name: String,
    pub file: File,
    /// Its length when it was opened.
    pub inherited: u64,
    writer: Mutex<DiskWriter>,
}

impl Partial<'_> {
    pub fn write(&self, mut offset: u64, chunks: &[Bytes]) -> io::Result<()> {
        for chunk in chunks {
            // Other threads may be reading what was inherited, which a write past the cache would upset.
            match self.inherited {
                0 => self.writer.lock().write(&self.file, chunk, offset)?,
                _ => self.file.write_all_at(chunk, offset)?,
            }
            offset += chunk.len() as u64;
        }
        Ok(())
    }

    pub fn finish(&self, len: u64, meta: &Meta) -> io::Result<()> {
        if self.inherited > len {
            self.file.set_len(len)?;
        }
        // A network filesystem reports a failed write at the next close.
        // SAFETY: the duplicate gives up its descriptor, so nothing else closes it.
        if unsafe { libc::close(self.file.try_clone()?.into_raw_fd()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        set_meta(&self.file, meta)?;
        Ok(at::renameat(&self.slot.dir, &self.name, &self.slot.dir, self.slot.name)?)
    }
}

/// Reads up to `len` bytes into `buffer`, whose memory is used again once they are dropped.
pub fn read_at(file: &File, offset: u64, len: usize, buffer: &mut BytesMut) -> io::Result<Bytes> {
    buffer.clear();
    buffer.reserve(len);
    while buffer.len() < len {
        let filled = buffer.len();
        let spare = &mut buffer.spare_capacity_mut()[..len - filled];
        let count = match rustix::io::pread(file, spare, offset + filled as u64) {
            Err(Errno::INTR) => continue,
            Ok(([], _)) => break,
            read => read?.0.len(),
        };
        // SAFETY: the call has initialised that many bytes.
        unsafe { buffer.set_len(filled + count) };
    }
    Ok(buffer.split().freeze())
}
