//! A small disk that a test can fill.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::{Run, scratch, tool};

pub struct Tmpfs(TempDir);

impl Tmpfs {
    pub fn new(mebibytes: u64) -> Self {
        let dir = scratch();
        let user = rustix::process::geteuid().as_raw();
        let options = format!("size={mebibytes}m,mode=0700,uid={user}");
        as_root("mount").args(["-t", "tmpfs", "-o", &options, "tmpfs"]).arg(dir.path()).succeeds();
        Self(dir)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Takes all the space that is left.
    pub fn fill(&self) {
        let mut filler = File::create(self.path().join("filler")).unwrap();
        let error = io::copy(&mut io::repeat(1), &mut filler).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    }

    /// Undoes [`Tmpfs::fill`].
    pub fn free(&self) {
        fs::remove_file(self.path().join("filler")).unwrap();
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        as_root("umount").arg("--lazy").arg(self.path()).outcome();
    }
}

pub fn as_root(program: &str) -> Command {
    if rustix::process::geteuid().is_root() {
        return tool(program);
    }
    let mut command = tool("sudo");
    command.arg(program);
    command
}
