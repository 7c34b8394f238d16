//! Going into the background once the mount is ready, so that the caller still sees a failure.

use std::fs::{self, File};
use std::io::{self, PipeWriter, Read, Write};
use std::process::ExitCode;

use anyhow::Context;
use rustix::process::{Pid, WaitOptions, setsid, waitpid};
use rustix::stdio;

use crate::cli::{connect, logging};
use crate::private_dir;

/// A longer log is set aside when a mount starts.
const LONGEST_LOG: u64 = 16 << 20;

pub enum Side {
    /// The mount is ready, or has failed with this status.
    Caller(ExitCode),
    Mount(Caller),
}

/// The process that waits to hear that the mount is ready.
pub struct Caller(PipeWriter);

/// # Safety
/// The process must have no other thread.
pub unsafe fn fork() -> anyhow::Result<Side> {
    let (mut ready, announce) = io::pipe()?;
    // SAFETY: with one thread, the child inherits no lock that another holds.
    let child = match unsafe { libc::fork() } {
        0 => return Ok(Side::Mount(Caller(announce))),
        -1 => return Err(io::Error::last_os_error()).context("cannot start a background process"),
        child => Pid::from_raw(child),
    };
    drop(announce);
    if ready.read_exact(&mut [0]).is_ok() {
        return Ok(Side::Caller(ExitCode::SUCCESS));
    }
    let status = waitpid(child, WaitOptions::empty())?.and_then(|(_, status)| status.exit_status());
    Ok(Side::Caller(status.filter(|code| *code != 0).map_or(1, |code| code as u8).into()))
}

impl Caller {
    /// Lets go of the terminal, the working directory and the caller's pipes.
    pub fn release(mut self) -> anyhow::Result<()> {
        let nothing = File::options().read(true).write(true).open("/dev/null")?;
        let log = log().inspect_err(|error| tracing::warn!("the log ends here: {error:#}"));
        setsid()?;
        std::env::set_current_dir("/")?;
        stdio::dup2_stdin(&nothing)?;
        stdio::dup2_stdout(&nothing)?;
        stdio::dup2_stderr(log.unwrap_or(nothing))?;
        Ok(self.0.write_all(&[1])?)
    }
}

/// Shared by all of this user's detached mounts.
fn log() -> anyhow::Result<File> {
    let dir = connect::state_dir()?;
    private_dir::make(&dir).with_context(|| format!("cannot make {dir:?}"))?;
    let path = dir.join("mount.log");
    if fs::metadata(&path).is_ok_and(|log| log.len() > LONGEST_LOG) {
        fs::rename(&path, dir.join("mount.log.old"))?;
    }
    logging::open(&path)
}
