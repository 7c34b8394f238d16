//! `keepfs unmount`, and arv-mount's `--unmount`, `--unmount-all` and `--replace`.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::mounts::{self, Mounted};
use super::{control, values};

/// For the process to end once all is stored.
const EXIT_PATIENCE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    /// Unmount even if programs are using the mount, or its commits take longer than this
    #[arg(
        short, long, value_name = "SECONDS", value_parser = values::seconds,
        num_args = 0..=1, require_equals = true, default_missing_value = "2",
    )]
    force: Option<Duration>,

    /// The mount point
    dir: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let dir = mounts::resolve(&args.dir)?;
    let mounted = mounts::at(&dir)?.with_context(|| format!("nothing is mounted on {dir:?}"))?;
    check_kind(&mounted, None)?;
    match args.force {
        Some(patience) => by_force(&mounted, Instant::now() + patience)?,
        None if mounts::is_dead(&dir) => by_force(&mounted, Instant::now() + EXIT_PATIENCE)?,
        None => gently(&mounted)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn gently(mounted: &Mounted) -> anyhow::Result<()> {
    let (process, stored) = finish(&mounted.dir);
    if let Err(error) = mounted.take_off() {
        stored?;
        bail!("{error}. If a program is using it, end that program or pass --force");
    }
    process.inspect(|process| wait_for_exit(process, Instant::now() + EXIT_PATIENCE));
    stored
}

/// Unmounts all that is on `dir`, or with `recursive` beneath it too. Nothing there is no failure.
pub fn clear(
    dir: &Path,
    recursive: bool,
    subtype: Option<&str>,
    patience: Duration,
) -> anyhow::Result<()> {
    let dir = mounts::resolve(dir)?;
    let mut found = mounts::all()?;
    found.retain(|mounted| mounted.dir == dir || recursive && mounted.dir.starts_with(&dir));
    found.sort_by_key(|mounted| mounted.dir.components().count());
    let outcomes = found.iter().rev().map(|mounted| {
        check_kind(mounted, subtype)?;
        by_force(mounted, Instant::now() + patience)
    });
    // One failure does not spare the others.
    outcomes.collect::<Vec<_>>().into_iter().collect()
}

fn check_kind(mounted: &Mounted, subtype: Option<&str>) -> anyhow::Result<()> {
    let Mounted { dir, kind, .. } = mounted;
    ensure!(mounted.is_fuse(), "{dir:?} is of type {kind}, not a FUSE mount");
    let is_wanted = subtype.is_none_or(|it| kind.strip_prefix("fuse.").unwrap_or_default() == it);
    ensure!(is_wanted, "{dir:?} is of type {kind}, which --subtype rules out");
    Ok(())
}

/// The mount's process finishes its commits even when its connection is cut.
fn by_force(mounted: &Mounted, deadline: Instant) -> anyhow::Result<()> {
    let (dir, (sender, answer)) = (mounted.dir.clone(), mpsc::channel());
    // A hung mount holds this thread until the connection is cut.
    thread::spawn(move || sender.send(finish(&dir)).ok());
    let answer = answer.recv_timeout(time_until(deadline));
    mounted.force_off()?;
    let Ok((process, stored)) = answer else {
        bail!(
            "unmounted {:?}, but its process is still finishing its commits, or hangs",
            mounted.dir
        )
    };
    process.inspect(|process| wait_for_exit(process, deadline));
    stored
}

/// Waits until a keepfs mount has stored all that it holds. Also returns its process, if we can see it.
fn finish(dir: &Path) -> (Option<OwnedFd>, anyhow::Result<()>) {
    if mounts::is_dead(dir) {
        tracing::warn!(
            "the mount on {dir:?} had died. If it used --write-back, the next mount of its \
             collections, or `keepfs sync keep:UUID`, sends what its journal holds"
        );
    }
    let Ok(status) = control::status(dir) else { return (None, Ok(())) };
    let pid = Pid::from_raw(status.pid as i32);
    (pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()), control::sync(dir))
}

fn time_until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

/// One that runs a command outlives its mount, so this gives up soon.
fn wait_for_exit(process: &OwnedFd, deadline: Instant) {
    let timeout = time_until(deadline).min(EXIT_PATIENCE).as_millis() as i32;
    let mut exit = libc::pollfd { fd: process.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: `exit` is one valid entry, and outlives the call.
    unsafe { libc::poll(&mut exit, 1, timeout) };
}
