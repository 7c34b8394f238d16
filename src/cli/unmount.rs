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
use super::{status, sync, values};

/// For the process to end once all is stored. One that runs a command outlives its mount.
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
        None if mounted.is_dead() => mounted.force_off()?,
        None => gently(&mounted)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn gently(mounted: &Mounted) -> anyhow::Result<()> {
    let process = MountProcess::of(&mounted.dir);
    let stored = process.as_ref().map_or(Ok(()), |_| sync::wait(&mounted.dir));
    if let Err(error) = mounted.take_off() {
        stored?;
        bail!("{error}. If a program is using it, end that program or pass --force");
    }
    process.map(|process| process.ends_by(Instant::now() + EXIT_PATIENCE));
    stored
}

/// Unmounts all that is on `dir`, or with `recursive` beneath it too. Nothing there is no failure.
pub fn clear(
    dir: &Path,
    recursive: bool,
    subtype: Option<&str>,
    patience: Duration,
) -> anyhow::Result<()> {
    let (dir, deadline) = (mounts::resolve(dir)?, Instant::now() + patience);
    let mut found = mounts::all()?;
    found.retain(|mounted| mounted.dir == dir || recursive && mounted.dir.starts_with(&dir));
    found.sort_by_key(|mounted| mounted.dir.components().count());
    let outcomes = found.iter().rev().map(|mounted| {
        check_kind(mounted, subtype)?;
        by_force(mounted, deadline)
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
    let (dir, halfway) = (mounted.dir.clone(), Instant::now() + time_until(deadline) / 2);
    let ((found, process), (synced, stored)) = (mpsc::channel(), mpsc::channel());
    // A hung mount holds this thread until the connection is cut.
    thread::spawn(move || {
        let process = MountProcess::of(&dir);
        let is_ours = process.is_some();
        found.send(process).ok();
        synced.send(if is_ours { sync::wait(&dir) } else { Ok(()) }).ok();
    });
    let stored = stored.recv_timeout(time_until(halfway));
    let process = process.try_recv().ok().flatten();
    mounted.force_off()?;
    match (stored, process.filter(|process| !process.ends_by(deadline))) {
        (Ok(stored), _) => stored,
        (Err(_), None) => Ok(()),
        (Err(_), Some(MountProcess { pid, .. })) => {
            bail!("unmounted, but process {pid} is still finishing its commits")
        }
    }
}

fn time_until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

/// The process behind a keepfs mount.
struct MountProcess {
    pid: u32,
    /// `None` if it is not ours to see, as in another container.
    handle: Option<OwnedFd>,
}

impl MountProcess {
    /// `None` if the mount is dead, or another program's.
    fn of(dir: &Path) -> Option<Self> {
        let pid = status::read(dir).ok()?.pid;
        Some(Self { pid, handle: pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok() })
    }

    fn ends_by(&self, deadline: Instant) -> bool {
        let Some(handle) = &self.handle else { return false };
        let timeout = time_until(deadline).as_millis().try_into().unwrap_or(i32::MAX);
        let mut exit = libc::pollfd { fd: handle.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: `exit` is one valid entry, and outlives the call.
        unsafe { libc::poll(&mut exit, 1, timeout) > 0 }
    }
}
