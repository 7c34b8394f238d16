//! A mount as a child process.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};

use rustix::mount::UnmountFlags;
use serde_json::Value;
use tempfile::TempDir;

use super::process::Signal;
use super::wait::hang_limit;
use super::{Endpoint, Process, Run, keepfs, scratch, tool};

/// A directory to mount on. Whatever is mounted there is forced off when it is dropped, and also
/// after [`hang_limit`], which frees the calls that are stuck in it and fails the test.
pub struct MountPoint {
    dir: TempDir,
    watchdog: Option<(mpsc::Sender<()>, JoinHandle<bool>)>,
}

impl Default for MountPoint {
    fn default() -> Self {
        let dir = scratch();
        let path = dir.path().canonicalize().unwrap();
        let (done, is_done) = mpsc::channel();
        let watchdog = thread::spawn(move || {
            let hung = is_done.recv_timeout(hang_limit()) == Err(RecvTimeoutError::Timeout);
            if hung {
                eprintln!("the test counts as hung, so {path:?} is forced off");
            }
            force_unmount(&path);
            hung
        });
        Self { dir, watchdog: Some((done, watchdog)) }
    }
}

impl MountPoint {
    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    pub fn is_mounted(&self) -> bool {
        connection(self.path()).is_some()
    }
}

impl Drop for MountPoint {
    fn drop(&mut self) {
        let (done, watchdog) = self.watchdog.take().unwrap();
        drop(done);
        let hung = watchdog.join().unwrap();
        assert!(!hung || thread::panicking(), "the test hung");
    }
}

/// The number of the FUSE connection that is mounted on `dir`. Asking the mount itself could hang.
fn connection(dir: &Path) -> Option<String> {
    let dir = dir.parent()?.canonicalize().ok()?.join(dir.file_name()?);
    fs::read_to_string("/proc/self/mountinfo").unwrap().lines().find_map(|line| {
        let fields: Vec<_> = line.split(' ').collect();
        Some(fields[2].strip_prefix("0:").filter(|_| Path::new(fields[4]) == dir)?.to_owned())
    })
}

/// Root aborts a connection by force, and any other user through its control file.
fn force_unmount(dir: &Path) {
    let Some(number) = connection(dir) else { return };
    if rustix::mount::unmount(dir, UnmountFlags::FORCE | UnmountFlags::DETACH).is_err() {
        fs::write(format!("/sys/fs/fuse/connections/{number}/abort"), "1").ok();
        tool("fusermount3").arg("-uz").arg(dir).outcome();
    }
}

/// A mount with a home directory of its own, and so with its own cache and journal.
pub struct Mount {
    // Dropped in this order: the process may be unable to die while its connection is up.
    point: MountPoint,
    pub process: Process,
    home: TempDir,
}

impl Mount {
    /// One collection, read-write, with default settings.
    pub fn collection(endpoint: &Endpoint, id: &str) -> Self {
        Self::collection_with(endpoint, id, &[])
    }

    pub fn collection_with(endpoint: &Endpoint, id: &str, flags: &[&str]) -> Self {
        Self::start(endpoint, &[&["--read-write", "--collection", id], flags].concat())
    }

    /// `keepfs mount` with just these flags.
    pub fn start(endpoint: &Endpoint, flags: &[&str]) -> Self {
        let mut command = endpoint.keepfs();
        command.arg("mount").args(flags);
        Self::run(command)
    }

    pub fn local(store: impl AsRef<OsStr>) -> Self {
        let mut command = keepfs();
        command.args(["mount", "--local"]).arg(store);
        Self::run(command)
    }

    /// Any command that mounts when it is given `--foreground DIR`.
    pub fn run(mut command: Command) -> Self {
        let (point, home) = (MountPoint::default(), scratch());
        command.env("HOME", home.path()).arg("--foreground").arg(point.path());
        let mut process = Process::spawn(&format!("the mount on {:?}", point.path()), command);
        process.wait_until_ready(|| point.is_mounted());
        Self { point, process, home }
    }

    pub fn path(&self) -> &Path {
        self.point.path()
    }

    pub fn join(&self, path: impl AsRef<Path>) -> PathBuf {
        self.path().join(path)
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn is_mounted(&self) -> bool {
        self.point.is_mounted()
    }

    /// `keepfs SUBCOMMAND DIR`, as the user of this mount.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = keepfs();
        command.env("HOME", self.home()).arg(subcommand).arg(self.path());
        command
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.command("status").arg("--json").succeeds()).unwrap()
    }

    #[track_caller]
    pub fn sync(&self) {
        self.command("sync").succeeds();
    }

    /// Requires `keepfs unmount` and the mount's process to succeed.
    #[track_caller]
    pub fn unmount(&mut self) {
        self.command("unmount").succeeds();
        let status = self.process.wait();
        assert!(status.success() && !self.is_mounted(), "the mount ended with {status}");
    }

    /// As `kill -9` does. The dead mount stays in place, so that calls on it fail.
    pub fn kill(&mut self) {
        self.process.signal(Signal::KILL);
    }

    /// Kills it if it still runs, and mounts again with the same directory and home.
    pub fn restart(&mut self) {
        self.kill();
        force_unmount(self.path());
        self.process.respawn();
        self.process.wait_until_ready(|| self.point.is_mounted());
    }
}

impl AsRef<Path> for Mount {
    fn as_ref(&self) -> &Path {
        self.path()
    }
}
