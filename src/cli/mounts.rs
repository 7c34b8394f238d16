//! The kernel's table of mounts. Reading it never calls into a mount, which may hang.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};

/// The kernel's own limit.
const MAX_SYMLINKS: usize = 40;

pub struct Mounted {
    pub dir: PathBuf,
    /// Such as `fuse` or `fuse.keepfs`.
    pub kind: String,
    /// Whether keepfs serves it, to this user.
    pub is_ours: bool,
    /// The device's minor number, which names a FUSE connection.
    connection: String,
}

/// In the order in which they were mounted.
pub fn all() -> anyhow::Result<Vec<Mounted>> {
    let table = fs::read("/proc/self/mountinfo").context("cannot read /proc/self/mountinfo")?;
    Ok(table.split(|byte| *byte == b'\n').filter_map(Mounted::parse).collect())
}

/// The topmost mount on `dir`, which is [resolved](resolve).
pub fn at(dir: &Path) -> anyhow::Result<Option<Mounted>> {
    Ok(all()?.into_iter().rfind(|mounted| mounted.dir == dir))
}

/// The path as the table would spell it, whether or not it exists.
pub fn resolve(path: &Path) -> anyhow::Result<PathBuf> {
    let mounts = all()?;
    let (mut resolved, mut rest) = (PathBuf::new(), std::path::absolute(path)?);
    let mut links = 0..MAX_SYMLINKS;
    loop {
        let mut components = rest.components();
        match components.next() {
            None => return Ok(resolved),
            Some(Component::ParentDir) => drop(resolved.pop()),
            Some(component) => resolved.push(component),
        }
        rest = components.as_path().to_owned();
        if !mounts.iter().any(|mounted| mounted.dir == resolved)
            && let Ok(target) = fs::read_link(&resolved)
        {
            links.next().with_context(|| format!("{path:?}: too many levels of symbolic links"))?;
            resolved.pop();
            rest = target.join(rest).components().filter(|it| *it != Component::CurDir).collect();
        }
    }
}

/// Whether the process behind a mount has gone. This waits for the answer of a live one.
pub fn is_dead(dir: &Path) -> bool {
    matches!(rustix::fs::statfs(dir), Err(Errno::NOTCONN | Errno::CONNABORTED))
}

/// Takes off the FUSE mounts on `dir` whose processes have gone. Returns false if a live one is there.
pub fn vacate(dir: &Path) -> anyhow::Result<bool> {
    while let Some(mounted) = at(dir)?.filter(Mounted::is_fuse) {
        if !is_dead(dir) {
            return Ok(false);
        }
        mounted.force_off()?;
    }
    Ok(true)
}

impl Mounted {
    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
        let [_, kind, source, options] = fields.last_chunk()?;
        let user = format!("user_id={}", rustix::process::getuid().as_raw());
        let is_mine = options.split(|byte| *byte == b',').any(|option| option == user.as_bytes());
        Some(Self {
            dir: OsString::from_vec(unescape(fields.get(4)?)).into(),
            kind: String::from_utf8_lossy(&unescape(kind)).into_owned(),
            is_ours: is_mine && *source == crate::fuse::SOURCE.as_bytes(),
            connection: str::from_utf8(fields[2]).ok()?.split_once(':')?.1.to_owned(),
        })
    }

    pub fn is_fuse(&self) -> bool {
        self.kind == "fuse" || self.kind.starts_with("fuse.")
    }

    /// Fails while a program uses it.
    pub fn take_off(&self) -> anyhow::Result<()> {
        let taken_off = match unmount(&self.dir, UnmountFlags::NOFOLLOW) {
            Err(Errno::PERM) => self.fusermount("-u"),
            result => result.map_err(io::Error::from),
        };
        self.explain(taken_off)
    }

    /// Cuts the connection too, so that calls in progress fail, and the mount's process ends even
    /// if a container still holds a part of the mount.
    pub fn force_off(&self) -> anyhow::Result<()> {
        let flags = UnmountFlags::NOFOLLOW | UnmountFlags::FORCE | UnmountFlags::DETACH;
        let taken_off = match unmount(&self.dir, flags) {
            Err(Errno::PERM) => {
                // Without this control file, the process ends when the last user has left.
                let abort = format!("/sys/fs/fuse/connections/{}/abort", self.connection);
                fs::write(abort, "1").ok();
                self.fusermount("-uz")
            }
            result => result.map_err(io::Error::from),
        };
        self.explain(taken_off)
    }

    fn fusermount(&self, flags: &str) -> io::Result<()> {
        let output = Command::new("fusermount3").args([flags, "--"]).arg(&self.dir).output();
        let output = output.map_err(|error| match error.kind() {
            ErrorKind::NotFound => io::Error::other("fusermount3 is missing: install fuse3"),
            _ => error,
        })?;
        match output.status.success() {
            true => Ok(()),
            false => Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim())),
        }
    }

    /// It is no failure if the mount's own process was quicker.
    fn explain(&self, taken_off: io::Result<()>) -> anyhow::Result<()> {
        let is_this = |other: &Self| other.dir == self.dir && other.connection == self.connection;
        match taken_off {
            Err(error) if all()?.iter().any(is_this) => {
                bail!("cannot unmount {:?}: {error}", self.dir)
            }
            _ => Ok(()),
        }
    }
}

/// The table writes a space, tab, newline or backslash as `\` and three octal digits.
fn unescape(field: &[u8]) -> Vec<u8> {
    let mut pieces = field.split(|byte| *byte == b'\\');
    let mut text = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        text.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        text.extend(rest);
    }
    text
}
