//! `keepfs mount`, which is also `arv-mount`.

mod args;
mod crunchstat;
mod detach;
mod layout;

use std::ffi::OsString;
use std::fs;
use std::net::TcpListener;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::{Stream, StreamExt, future};
use rustix::process::{Pid, Signal, kill_process};
use sd_notify::NotifyState;
use tokio::time::timeout;

pub use args::Args;
use detach::{Caller, Side};

use super::connect::{self, Connect, Connection, Use};
use super::{child, logging, mounts, signals, status, unmount};
use crate::fs::Fs;
use crate::fs::views::{self, Views};
use crate::fuse;

/// How long calls that were waiting for the last commits get to hear their results.
const LAST_ANSWERS: Duration = Duration::from_millis(500);

/// The name by which the program was called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Name {
    Keepfs,
    /// Scripts that were written for it count on there being no symlinks.
    ArvMount,
}

/// To be called before any thread is started.
pub fn run(args: &Args, name: Name) -> anyhow::Result<ExitCode> {
    let (dir, command) = args.dir_and_command().unwrap_or_else(|error| error.exit());
    let (dir, life) = (mounts::resolve(&dir)?, &args.life);
    logging::start(args.reports.debug, args.reports.logfile.as_deref())?;
    if life.unmount || life.unmount_all {
        unmount::clear(&dir, life.unmount_all, args.subtype.as_deref(), life.unmount_timeout)?;
        return Ok(ExitCode::SUCCESS);
    }
    args.layout.check()?;
    ensure!(args.is_writable() || !args.write_back, "--write-back needs --read-write");
    check_hides_nothing(&args.connect, &dir)?;
    let caller = match life.foreground || !command.is_empty() {
        true => None,
        // SAFETY: no thread has been started yet.
        false => match unsafe { detach::fork()? } {
            Side::Caller(status) => return Ok(status),
            Side::Mount(caller) => Some(caller),
        },
    };
    super::block_on(async {
        let purpose = Use {
            writable: args.is_writable(),
            write_back: args.write_back,
            events: !args.disable_event_listening,
            one_pass: false,
        };
        let connection = args.connect.open(purpose).await?;
        let served = serve(args, name, &connection, &dir, command, caller).await;
        let closed = connection.close().await;
        served.and_then(|status| closed.map(|()| status))
    })
}

/// A mount that needs a file beneath itself would wait for itself.
pub fn check_hides_nothing(connect: &Connect, dir: &Path) -> anyhow::Result<()> {
    let own_dirs = [
        ("store", connect.local.clone()),
        ("disk cache", connect.cache_dir()?),
        ("state directory", Some(connect::state_dir()?)),
    ];
    for (what, own) in own_dirs.into_iter().filter_map(|(what, own)| Some((what, own?))) {
        let is_hidden = mounts::resolve(&own)?.starts_with(dir);
        ensure!(!is_hidden, "a mount on {dir:?} would hide its own {what}, {own:?}");
    }
    Ok(())
}

/// Takes off a mount whose process has gone, and refuses to cover a live one.
pub fn vacate(dir: &Path) -> anyhow::Result<()> {
    while let Some(mounted) = mounts::at(dir)?.filter(mounts::Mounted::is_fuse) {
        ensure!(mounts::is_dead(dir), "{dir:?} is mounted already: unmount it, or pass --replace");
        mounted.force_off()?;
    }
    Ok(())
}

async fn serve(
    args: &Args,
    name: Name,
    connection: &Connection,
    dir: &Path,
    command: &[OsString],
    caller: Option<Caller>,
) -> anyhow::Result<ExitCode> {
    let fs = filesystem(args, name, connection).await?;
    if args.life.replace
        && mounts::at(dir)?.is_some_and(|mounted| mounted.is_fuse())
        && let Err(error) = unmount::clear(dir, false, None, args.life.unmount_timeout)
    {
        tracing::warn!("{error:#}");
    }
    vacate(dir)?;
    if connection.embedded.is_some() {
        fs::create_dir_all(dir).with_context(|| format!("cannot make {dir:?}"))?;
    }
    start_reports(args, &fs)?;

    let signals = child::signals()?;
    let options = fuse::Options {
        allow_other: args.allow_other,
        subtype: args.subtype.clone(),
        read_only: !args.is_writable(),
    };
    let mount = fuse::mount(fs.clone(), dir, &options)?;
    tracing::debug!("mounted on {dir:?}");
    sd_notify::notify(&[NotifyState::Ready]).ok();
    let status = match caller.map_or(Ok(()), Caller::release) {
        Err(error) => Err(error.context("cannot detach")),
        Ok(()) if command.is_empty() => {
            let is_final = |signal: &Signal| ![Signal::USR1, Signal::USR2].contains(signal);
            let mut signals = signals.filter(|signal| future::ready(is_final(signal)));
            tokio::select! {
                () = mount.ended() => {}
                Some(_) = signals.next() => {}
            }
            Ok(0)
        }
        Ok(()) => execute(command, signals).await,
    };
    sd_notify::notify(&[NotifyState::Stopping]).ok();
    let unmounted = mount.unmount();
    let finished = fs.finish().await;
    timeout(LAST_ANSWERS, mount.ended()).await.ok();
    finished?;
    unmounted.with_context(|| format!("cannot unmount {dir:?}"))?;
    status.map(ExitCode::from)
}

async fn filesystem(args: &Args, name: Name, connection: &Connection) -> anyhow::Result<Arc<Fs>> {
    let classes = args.storage_classes.iter().map(|class| class.trim().to_owned());
    let options = views::Options {
        filters: args.filters.clone().unwrap_or_default(),
        storage_classes: classes.filter(|class| !class.is_empty()).collect(),
        slash: args.fsns.clone(),
    };
    let views = Views::new(connection.collections.clone(), options);
    let default = connection.embedded.as_ref().map(|store| store.default_collection());
    let root = args.layout.root(&views, default).await?;
    let options = crate::fs::Options {
        allow_other: args.allow_other,
        symlinks: name == Name::Keepfs,
        encoding: Some(args.encoding).filter(|encoding| *encoding != encoding_rs::UTF_8),
    };
    Ok(Fs::new(connection.collections.clone(), root, options))
}

fn start_reports(args: &Args, fs: &Arc<Fs>) -> anyhow::Result<()> {
    if let Some(address) = args.reports.metrics {
        let listener = TcpListener::bind(address);
        let listener = listener.with_context(|| format!("--metrics cannot listen on {address}"))?;
        status::metrics::serve(listener, fs.clone())?;
    }
    if let Some(every) = args.reports.crunchstat_interval.filter(|every| !every.is_zero()) {
        tokio::spawn(crunchstat::report(fs.clone(), every));
    }
    Ok(())
}

/// Returns the status that arv-mount would: 256 − N for signal N, or the errno if it cannot start.
async fn execute(
    command: &[OsString],
    mut signals: impl Stream<Item = Signal> + Unpin,
) -> anyhow::Result<u8> {
    let mut child = match tokio::process::Command::new(&command[0]).args(&command[1..]).spawn() {
        Ok(child) => child,
        Err(error) => {
            eprintln!("keepfs: cannot run {:?}: {error}", command[0]);
            return Ok(error.raw_os_error().unwrap_or(1) as u8);
        }
    };
    loop {
        tokio::select! {
            status = child.wait() => {
                let status = status.context("cannot wait for the command")?;
                return Ok(status.signal().map_or(status.code().unwrap_or(1), |it| -it) as u8);
            }
            Some(signal) = signals.next() => {
                let pid = child.id().and_then(|pid| Pid::from_raw(pid as i32));
                if let Some(pid) = pid.filter(|_| !signals::is_from_terminal(signal)) {
                    kill_process(pid, signal).ok();
                }
            }
        }
    }
}
