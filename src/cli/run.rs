//! `keepfs run`: mounts, runs a job, stores what it wrote, and unmounts.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::future::{join_all, try_join_all};
use futures::{Stream, StreamExt};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::child::{self, Child};
use super::connect::{Connect, Connection, Use};
use super::place::{NewCollections, collection_id, new_name};
use super::{mount, mounts, values};
use crate::commit::Collections;
use crate::fs::{Entry, Fs};
use crate::fuse;
use crate::manifest::{is_portable_data_hash, now_nanos};

/// `EX_IOERR` of sysexits.h.
const NOT_STORED: u8 = 74;

#[derive(clap::Args)]
#[command(after_help = "The exit status is the command's. It is 74 if anything was not stored.")]
pub struct Args {
    /// Mount a collection, by uuid or hash, read-only
    #[arg(long = "in", value_name = "DIR=ID", value_parser = input)]
    inputs: Vec<Binding>,

    /// Mount a collection for writing. DIR=new:NAME makes one
    #[arg(long = "out", value_name = "DIR=UUID", value_parser = output)]
    #[arg(required_unless_present = "inputs")]
    outputs: Vec<Binding>,

    /// Print the outputs and the command's status as one line of JSON
    #[arg(long)]
    json: bool,

    /// How long the job may go on after SIGTERM or SIGHUP, and how long processes that the command
    /// left behind may keep outputs open
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, default_value = "20")]
    grace: Duration,

    #[command(flatten)]
    new: NewCollections,

    /// The command and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,

    #[command(flatten)]
    connect: Connect,
}

#[derive(Clone)]
struct Binding {
    dir: PathBuf,
    wanted: Wanted,
}

#[derive(Clone)]
enum Wanted {
    Input(String),
    Output(String),
    NewOutput(String),
}

/// A directory may have `=` in its name, and so may a new collection.
fn split(text: &str) -> anyhow::Result<(PathBuf, &str)> {
    let at = text.find("=new:").or_else(|| text.rfind('=')).filter(|at| *at > 0);
    let (dir, id) = text.split_at(at.context("expected a directory, \"=\" and a collection")?);
    let id = id[1..].strip_prefix("keep:").unwrap_or(&id[1..]);
    Ok((mounts::resolve(Path::new(dir))?, id))
}

fn input(text: &str) -> anyhow::Result<Binding> {
    let (dir, id) = split(text)?;
    Ok(Binding { dir, wanted: Wanted::Input(collection_id(id)?) })
}

fn output(text: &str) -> anyhow::Result<Binding> {
    let (dir, id) = split(text)?;
    ensure!(!is_portable_data_hash(id), "a collection that is named by its hash cannot change");
    let wanted = match id.strip_prefix("new:") {
        Some(name) => Wanted::NewOutput(new_name(name)?),
        None => Wanted::Output(collection_id(id)?),
    };
    Ok(Binding { dir, wanted })
}

struct Staged {
    dir: PathBuf,
    /// The uuid, if it is an output.
    output: Option<String>,
    fs: Arc<Fs>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    #[serde(skip_deserializing)]
    dir: String,
    uuid: String,
    portable_data_hash: String,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let bindings: Vec<_> = args.inputs.iter().chain(&args.outputs).collect();
    args.new.check_used(bindings.iter().any(|it| matches!(it.wanted, Wanted::NewOutput(_))))?;
    check_dirs(&args.connect, &bindings)?;
    let _reservations: Vec<_> = bindings.iter().map(|it| reserve(it)).collect::<Result<_, _>>()?;
    let writable = !args.outputs.is_empty();
    let connection = args
        .connect
        .open(Use { writable, write_back: writable, events: true, one_pass: false })
        .await?;
    match stage(&args, &bindings, &connection.collections).await {
        Ok(staged) => run_staged(&args, &staged, connection).await.map(ExitCode::from),
        Err(error) => connection.close().await.and(Err(error)),
    }
}

fn check_dirs(connect: &Connect, bindings: &[&Binding]) -> anyhow::Result<()> {
    let here = std::env::current_dir()?;
    for (index, Binding { dir, .. }) in bindings.iter().enumerate() {
        // The command would stay in the local directory under the mount, and write there.
        ensure!(!here.starts_with(dir), "cannot mount on {dir:?}: the working directory is in it");
        mount::check_hides_nothing(connect, dir)?;
        for Binding { dir: other, .. } in &bindings[..index] {
            let overlap = dir.starts_with(other) || other.starts_with(dir);
            ensure!(!overlap, "cannot mount on both {other:?} and {dir:?}");
        }
    }
    Ok(())
}

/// Jobs that start together must not mount on top of each other, and see each other's outputs.
fn reserve(Binding { dir, wanted }: &Binding) -> anyhow::Result<File> {
    let taken = || format!("{dir:?} is in use: give each job a directory of its own");
    mount::vacate(dir).map_err(|_| anyhow::Error::msg(taken()))?;
    let reservation = fs::create_dir_all(dir).and_then(|()| File::open(dir));
    let reservation = reservation.with_context(|| format!("cannot make the directory {dir:?}"))?;
    let is_mounted = mounts::at(dir)?.is_some_and(|mounted| mounted.is_fuse());
    if is_mounted || matches!(reservation.try_lock(), Err(TryLockError::WouldBlock)) {
        bail!(taken());
    }
    // Such as the file that a shell made for `keepfs run ... > DIR/log`.
    let is_output = !matches!(wanted, Wanted::Input(_));
    ensure!(
        !is_output || fs::read_dir(dir)?.next().is_none(),
        "{dir:?} holds local files, which would be hidden and not stored"
    );
    Ok(reservation)
}

/// No collection is made unless all the others are in order.
async fn stage(
    args: &Args,
    bindings: &[&Binding],
    all: &Collections,
) -> anyhow::Result<Vec<Staged>> {
    let existing = bindings.iter().map(|binding| async {
        match &binding.wanted {
            Wanted::Input(id) => all.open(id).await.map(drop),
            Wanted::Output(uuid) => all.open(uuid).await?.check_permission().await,
            Wanted::NewOutput(_) => Ok(()),
        }
    });
    try_join_all(existing).await?;
    let mut staged = Vec::new();
    for Binding { dir, wanted } in bindings {
        let id = match wanted {
            Wanted::Input(id) | Wanted::Output(id) => id.clone(),
            Wanted::NewOutput(name) => args.new.make(all.api(), name).await?,
        };
        let root = Entry::Collection { collection: all.open(&id).await?, mtime: now_nanos() };
        let options = crate::fs::Options { symlinks: true, ..Default::default() };
        let output = Some(id).filter(|_| !matches!(wanted, Wanted::Input(_)));
        staged.push(Staged { dir: dir.clone(), output, fs: Fs::new(all.clone(), root, options) });
    }
    Ok(staged)
}

async fn run_staged(args: &Args, staged: &[Staged], connection: Connection) -> anyhow::Result<u8> {
    let mut signals = child::signals()?;
    let mut mounts = Vec::new();
    let mounted = staged.iter().try_for_each(|Staged { dir, output, fs }| {
        let subtype = Some("keepfs".to_owned());
        let options = fuse::Options { read_only: output.is_none(), subtype, ..Default::default() };
        fuse::mount(fs.clone(), dir, &options).map(|mount| mounts.push(mount))
    });
    let status = match mounted {
        Ok(()) => supervise(args, staged, &mut signals).await,
        Err(error) => Err(error.into()),
    };
    let closed = check_closed(staged);
    // Unmounting comes first, so that being killed while storing leaves no dead mount.
    let unmounted = mounts.iter().map(fuse::Mount::unmount).collect::<Vec<_>>();
    let stored = with_reminder(staged, store(staged, connection)).await;
    let status = status?;
    match stored.and_then(|stored| closed.map(|()| stored)) {
        Ok(outputs) => print(args, &outputs, status),
        Err(error) => {
            eprintln!(
                "keepfs: the command's status was {status}, but its output is not all stored: {error:#}"
            );
            return Ok(NOT_STORED);
        }
    }
    unmounted.into_iter().collect::<Result<(), _>>()?;
    Ok(status)
}

/// Returns the command's status, once the job is done with its outputs or its grace is over.
async fn supervise(
    args: &Args,
    staged: &[Staged],
    signals: &mut (impl Stream<Item = Signal> + Unpin),
) -> anyhow::Result<u8> {
    let mut child = match Child::start(&args.command) {
        Ok(child) => child,
        Err(status) => return Ok(status),
    };
    let (mut status, mut deadline, mut is_terminated) = (None, None, false);
    let after_grace = || Instant::now() + args.grace;
    loop {
        if let Some(status) = status.filter(|_| is_terminated || check_closed(staged).is_ok()) {
            if is_terminated {
                let left = deadline.unwrap_or_else(Instant::now) - Instant::now();
                child::stop_descendants(left).await;
                wait_for_releases(staged).await;
            }
            return Ok(status);
        }
        tokio::select! {
            ended = child.status(), if status.is_none() => {
                status = Some(ended?);
                deadline.get_or_insert_with(after_grace);
            }
            Some(signal) = signals.next() => {
                if status.is_none() {
                    child.pass_on(signal);
                }
                if [Signal::TERM, Signal::HUP].contains(&signal) || status.is_some() && signal == Signal::INT {
                    is_terminated = true;
                    deadline.get_or_insert_with(after_grace);
                }
            }
            () = sleep(POLL), if status.is_some() => {}
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => break,
        }
    }
    let status = match status {
        Some(status) => status,
        None => {
            tracing::warn!("the command is still running after its --grace, so it is killed");
            child::stop_descendants(Duration::ZERO).await;
            child.status().await?
        }
    };
    wait_for_releases(staged).await;
    Ok(status)
}

const POLL: Duration = Duration::from_millis(2);

/// The kernel tells of a file's last close some time after it.
async fn wait_for_releases(staged: &[Staged]) {
    let released = async {
        while check_closed(staged).is_err() {
            sleep(POLL).await;
        }
    };
    let _ = timeout(Duration::from_secs(1), released).await;
}

fn check_closed(staged: &[Staged]) -> anyhow::Result<()> {
    match staged.iter().find(|it| it.fs.status().open_for_writing > 0) {
        None => Ok(()),
        Some(Staged { dir, .. }) => bail!(
            "a process that it left behind was still writing in {dir:?}. What that had written is \
             stored; have the command wait for it, or raise --grace"
        ),
    }
}

async fn store(staged: &[Staged], connection: Connection) -> anyhow::Result<Vec<Stored>> {
    let api = connection.collections.api().clone();
    let finished = join_all(staged.iter().map(|staged| staged.fs.finish())).await;
    // After a failure, closing would only go through the retries again.
    finished.into_iter().collect::<Result<(), _>>()?;
    let outputs = async {
        let mut outputs = Vec::new();
        for (uuid, dir) in staged.iter().filter_map(|it| Some((it.output.as_ref()?, &it.dir))) {
            let select = json!({ "select": ["uuid", "portable_data_hash"] });
            let record: Stored = api.get(&format!("collections/{uuid}"), select).await?;
            outputs.push(Stored { dir: dir.to_string_lossy().into_owned(), ..record });
        }
        anyhow::Ok(outputs)
    };
    let outputs = outputs.await;
    let closed = connection.close().await;
    outputs.and_then(|outputs| closed.map(|()| outputs))
}

/// A scheduler may not wait for the last retry, so the job's log has to say early what to do then.
async fn with_reminder<T>(staged: &[Staged], storing: impl Future<Output = T>) -> T {
    let mut storing = pin!(storing);
    if let Ok(outcome) = timeout(Duration::from_secs(5), &mut storing).await {
        return outcome;
    }
    for uuid in staged.iter().filter_map(|staged| staged.output.as_ref()) {
        tracing::info!(
            "still storing. If this process is killed, `keepfs sync keep:{uuid}` on this host \
             sends the rest"
        );
    }
    storing.await
}

fn print(args: &Args, outputs: &[Stored], status: u8) {
    use std::io::Write;
    let line = |it: &Stored| format!("{} {} {}\n", it.uuid, it.portable_data_hash, it.dir);
    let text = match args.json {
        true => format!("{}\n", json!({ "status": status, "outputs": outputs })),
        false => outputs.iter().map(line).collect(),
    };
    // All is stored, whether or not anyone still reads this.
    let _ = std::io::stdout().write_all(text.as_bytes());
}
