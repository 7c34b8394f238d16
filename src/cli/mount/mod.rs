//! `keepfs mount`, which is also `arv-mount`.

mod args;
mod crunchstat;
mod detach;
mod layout;
mod metrics;

use std::ffi::OsString;
use std::fs;
use std::net::TcpListener;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::{StreamExt, future};
use rustix::process::Signal;
use sd_notify::NotifyState;
use tokio::time::timeout;

pub use args::Args;
use detach::{Caller, Side};

use super::child::{self, Child};
use super::connect::{Connection, Use};
use super::signals::Signals;
use super::{logging, mounts, unmount, values};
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
    args.connect.check_not_hidden_by(&dir)?;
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
    ensure!(mounts::vacate(dir)?, "{dir:?} is mounted already: unmount it, or pass --replace");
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
    let options = views::Options {
        filters: args.filters.clone().unwrap_or_default(),
        storage_classes: values::tidy_list(&args.storage_classes),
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
        metrics::serve(listener, fs.clone())?;
    }
    if let Some(every) = args.reports.crunchstat_interval.filter(|every| !every.is_zero()) {
        tokio::spawn(crunchstat::report(fs.clone(), every));
    }
    Ok(())
}

/// Returns the status that arv-mount would: 256 − N for signal N, or the errno if it cannot start.
async fn execute(command: &[OsString], mut signals: impl Signals) -> anyhow::Result<u8> {
    let status = match Child::start(command) {
        Ok(mut child) => {
            let exit = child.wait(&mut signals).await?;
            exit.signal().map_or(exit.code(), |signal| Some(-signal))
        }
        Err(error) => error.raw_os_error(),
    };
    Ok(status.unwrap_or(1) as u8)
}
