//! Running programs to their end: keepfs itself, and those that `scripts/install-tools` installs.

use std::env;
use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use tempfile::TempDir;

use super::wait::{hang_limit, holds_within};

pub const KEEPFS: &str = env!("CARGO_BIN_EXE_keepfs");

pub fn scratch() -> TempDir {
    tempfile::Builder::new().prefix("keepfs-test-").tempdir().unwrap()
}

fn installed_tools() -> PathBuf {
    let home = || env::home_dir().expect("no home directory").join(".cache");
    env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("keepfs-test/bin")
}

/// A command with an empty environment, so that no credentials or settings of the person who runs
/// the tests reach it. It has no home until it is given one.
pub fn tool(program: impl AsRef<OsStr>) -> Command {
    let inherited = env::var_os("PATH").unwrap_or_default();
    let ours = [installed_tools(), Path::new(KEEPFS).parent().unwrap().to_owned()];
    let path = env::join_paths(ours.into_iter().chain(env::split_paths(&inherited))).unwrap();
    let mut command = Command::new(program);
    command.env_clear().stdin(Stdio::null());
    command.env("PATH", path).env("LANG", "C.UTF-8").env("HOME", "/nonexistent");
    command.envs(env::var_os("KEEPFS_LOG").map(|filter| ("KEEPFS_LOG", filter)));
    command
}

pub fn keepfs() -> Command {
    tool(KEEPFS)
}

/// A bash script that stops at its first error. The shell itself enters `dir`, so that a hung mount
/// there cannot hold up the spawning thread.
pub fn shell(dir: impl AsRef<Path>, script: &str) -> Command {
    let mut command = tool("bash");
    command.args(["-euo", "pipefail", "-c", &format!("cd \"$0\"\n{script}")]).arg(dir.as_ref());
    command
}

/// Runs a script in `dir`, requires success, and returns its standard output.
#[track_caller]
pub fn sh(dir: impl AsRef<Path>, script: &str) -> String {
    shell(&dir, script).succeeds()
}

#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

pub trait Run {
    fn outcome(&mut self) -> Outcome;

    /// Requires success, and returns the standard output.
    #[track_caller]
    fn succeeds(&mut self) -> String {
        let Outcome { status, stdout, stderr } = self.outcome();
        assert!(status.success(), "{status}\n--- stdout\n{stdout}--- stderr\n{stderr}");
        stdout
    }

    /// Requires an exit with an error, not a crash, and returns the standard error.
    #[track_caller]
    fn fails(&mut self) -> String {
        let outcome = self.outcome();
        let refused = outcome.status.code().is_some_and(|code| code != 0);
        assert!(refused && !outcome.stderr.contains("panicked"), "{outcome:#?}");
        outcome.stderr
    }
}

impl Run for Command {
    /// Output goes to files: a pipe would stay open in a daemon that the program leaves behind.
    #[track_caller]
    fn outcome(&mut self) -> Outcome {
        let files = [(); 2].map(|()| tempfile::tempfile().unwrap());
        self.stdout(files[0].try_clone().unwrap()).stderr(files[1].try_clone().unwrap());
        let mut child = spawn(self);
        let ended = holds_within(hang_limit(), || child.try_wait().unwrap().is_some());
        child.kill().unwrap();
        let [stdout, stderr] = files.map(|mut file| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        });
        assert!(ended, "{:?} hung\n{stdout}{stderr}", self.get_program());
        Outcome { status: child.wait().unwrap(), stdout, stderr }
    }
}

#[track_caller]
pub(super) fn spawn(command: &mut Command) -> std::process::Child {
    match command.spawn() {
        Ok(child) => child,
        Err(error) => panic!(
            "cannot run {:?}: {error}; scripts/test installs what the tests need",
            command.get_program()
        ),
    }
}
