//! A command that runs on behalf of keepfs: its signals, its exit status and its descendants.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::signals::{Signals, catch, is_from_terminal, killed_by};

pub struct Child {
    pid: Pid,
    exit: JoinHandle<io::Result<ExitStatus>>,
}

impl Child {
    /// If it cannot, this also says why.
    pub fn start(words: &[OsString]) -> io::Result<Self> {
        let pid = spawn(words)
            .inspect_err(|error| eprintln!("keepfs: cannot run {:?}: {error}", words[0]))?;
        Ok(Self { pid, exit: tokio::task::spawn_blocking(move || reap_until(pid)) })
    }

    /// Passes `signals` on until the command ends. May be cancelled and called again until then.
    pub async fn wait(&mut self, signals: &mut impl Signals) -> anyhow::Result<ExitStatus> {
        loop {
            tokio::select! {
                exit = &mut self.exit => return exit?.context("cannot wait for the command"),
                Some(signal) = signals.next() => if !is_from_terminal(signal) {
                    let _ = process::kill_process(self.pid, signal);
                },
            }
        }
    }
}

/// The signals to pass on.
pub fn signals() -> io::Result<impl Signals> {
    catch(&[Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2])
}

/// The status that a shell gives a command that has ended.
pub fn shell_status(exit: ExitStatus) -> u8 {
    exit.signal().map_or(exit.code().unwrap_or(1) as u8, killed_by)
}

/// The status that a shell gives a command that it cannot start.
pub fn not_started(error: &io::Error) -> u8 {
    if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
}

/// The command stays in our process group, so that job control works. Its orphans become our
/// children, so that all it starts can be found.
fn spawn(words: &[OsString]) -> io::Result<Pid> {
    process::set_child_subreaper(Some(process::getpid()))?;
    let mut command = Command::new(&words[0]);
    let die_with_us = || Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.args(&words[1..]).pre_exec(die_with_us) };
    Ok(Pid::from_child(&command.spawn()?))
}

/// Reaps orphans until `child` ends.
fn reap_until(child: Pid) -> io::Result<ExitStatus> {
    loop {
        if let Some((pid, status)) =
            rustix::io::retry_on_intr(|| process::wait(WaitOptions::empty()))?
            && pid == child
        {
            return Ok(ExitStatus::from_raw(status.as_raw()));
        }
    }
}

/// Sends SIGTERM, and SIGKILL to those that still run after `patience`.
pub async fn stop_descendants(patience: Duration) {
    let send = |signal| {
        let pids = descendants();
        pids.iter().filter(|pid| process::kill_process(**pid, signal).is_ok()).count()
    };
    let tick = || sleep(Duration::from_millis(10));
    send(Signal::TERM);
    let ended = async {
        while !descendants().is_empty() {
            tick().await;
        }
    };
    let _ = timeout(patience, ended).await;
    while send(Signal::KILL) > 0 {
        tick().await;
    }
}

/// Those that still run.
pub fn descendants() -> Vec<Pid> {
    let parent_of = |pid: i32| {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The state and the parent follow the name, which is in parentheses and may hold anything.
        let rest = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
        let mut fields = rest.split_whitespace();
        fields.next().filter(|state| *state != "Z")?;
        fields.next()?.parse::<i32>().ok()
    };
    let mut children = HashMap::<_, Vec<_>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) {
            children.entry(parent_of(pid)).or_default().push(pid);
        }
    }
    let (mut found, mut parents) = (Vec::new(), vec![process::getpid().as_raw_pid()]);
    while let Some(parent) = parents.pop() {
        let pids = children.remove(&Some(parent)).unwrap_or_default();
        found.extend(pids.iter().copied().filter_map(Pid::from_raw));
        parents.extend(pids);
    }
    found
}
