//! `keepfs run`: mounts, runs a job, stores what it wrote, and unmounts.

mod job;

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use futures::future::{join_all, try_join_all};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use self::job::{Ending, Job};
use super::connect::{Connect, Connection, Use};
use super::place::{NewCollections, collection_id, collection_uuid, new_name};
use super::{child, mounts, values};
use crate::commit::Collections;
use crate::fs::{Entry, Fs};
use crate::fuse;
use crate::manifest::now_nanos;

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

    /// How long the job may go on after SIGTERM or SIGHUP, or after the command has ended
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
    Ok((mounts::resolve(Path::new(dir))?, &id[1..]))
}

fn input(text: &str) -> anyhow::Result<Binding> {
    let (dir, id) = split(text)?;
    Ok(Binding { dir, wanted: Wanted::Input(collection_id(id)?) })
}

fn output(text: &str) -> anyhow::Result<Binding> {
    let (dir, id) = split(text)?;
    let wanted = match id.strip_prefix("new:") {
        Some(name) => Wanted::NewOutput(new_name(name)?),
        None => Wanted::Output(collection_uuid(id)?),
    };
    Ok(Binding { dir, wanted })
}

struct Staged {
    dir: PathBuf,
    /// The uuid, if it is an output.
    output: Option<String>,
    fs: Arc<Fs>,
}

#[derive(Serialize)]
struct Stored {
    dir: String,
    uuid: String,
    portable_data_hash: Option<String>,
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
        connect.check_not_hidden_by(dir)?;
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
    ensure!(mounts::vacate(dir)?, taken());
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
            Wanted::NewOutput(name) => {
                let uuid = args.new.make(all.api(), name).await?;
                tracing::info!("made the collection {uuid} for {dir:?}");
                uuid
            }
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
    let outputs = staged.iter().filter(|it| it.output.is_some()).map(|it| &*it.fs).collect();
    let ending = match mounted {
        Ok(()) => Job { outputs, grace: args.grace }.run(&args.command, &mut signals).await,
        Err(error) => Err(error.into()),
    };
    // Unmounting comes first, so that being killed while storing leaves no dead mount.
    for error in mounts.iter().filter_map(|mount| mount.unmount().err()) {
        tracing::error!("{error}");
    }
    let stored = with_reminder(staged, store(staged, connection)).await;
    let Ending { status, is_cut_short } = ending?;
    let failure = match stored {
        Ok(outputs) if !is_cut_short => {
            print(args, &outputs, status);
            return Ok(status);
        }
        Ok(_) => anyhow!(
            "a process that it left behind was still writing. What that had written is stored; \
             have the command wait for it, or raise --grace"
        ),
        Err(error) => error,
    };
    eprintln!(
        "keepfs: the command's status was {status}, but its output is not all stored: {failure:#}"
    );
    Ok(NOT_STORED)
}

async fn store(staged: &[Staged], connection: Connection) -> anyhow::Result<Vec<Stored>> {
    let finished = join_all(staged.iter().map(|staged| staged.fs.finish())).await;
    // After a failure, closing would only go through the retries again.
    finished.into_iter().collect::<Result<(), _>>()?;
    let mut outputs = Vec::new();
    for (uuid, dir) in staged.iter().filter_map(|it| Some((it.output.clone()?, &it.dir))) {
        let (path, select) =
            (format!("collections/{uuid}"), json!({ "select": ["portable_data_hash"] }));
        let record = connection.collections.api().get::<Value>(&path, select).await;
        let record = record.inspect_err(|error| {
            tracing::warn!("all is stored in {uuid}, but its hash is not known: {error}")
        });
        let portable_data_hash =
            record.ok().and_then(|it| Some(it["portable_data_hash"].as_str()?.into()));
        outputs.push(Stored { dir: dir.to_string_lossy().into_owned(), uuid, portable_data_hash });
    }
    connection.close().await?;
    Ok(outputs)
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
    let line = |it: &Stored| {
        format!("{} {} {}\n", it.uuid, it.portable_data_hash.as_deref().unwrap_or("-"), it.dir)
    };
    let text = match args.json {
        true => format!("{}\n", json!({ "status": status, "outputs": outputs })),
        false => outputs.iter().map(line).collect(),
    };
    // All is stored, whether or not anyone still reads this.
    let _ = std::io::stdout().write_all(text.as_bytes());
}
