//! `keepfs lock`: runs a command while it holds a token.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use futures::StreamExt;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::child::{Child, not_started, shell_status, signals, stop_descendants};
use super::control;
use super::mounts::{self, Mounted};
use super::place::collection_uuid;
use super::signals::killed_by;
use super::values::seconds;
use crate::arvados::{Api, Settings};
use crate::tokens::{self, Key, Mode, Tokens, WHOLE};

/// `EX_TEMPFAIL` of sysexits.h.
const TAKEN: u8 = 75;
const LOST: u8 = 76;
const RETRIES: u32 = 3;

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is the command's. It is 75 if the token was taken, and 76 \
                        if the token was lost and the command was stopped."
)]
pub struct Args {
    /// Hold the token together with other shared holders
    #[arg(short, long)]
    shared: bool,

    /// Fail at once if the token is taken
    #[arg(short, long, conflicts_with = "timeout")]
    no_wait: bool,

    /// Fail if the token is still taken after this long
    #[arg(short = 'w', long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,

    /// Share the token with all who can write to this collection, in place of keeping it to this user
    #[arg(long, value_name = "UUID", value_parser = collection_uuid)]
    collection: Option<String>,

    #[command(flatten)]
    tokens: tokens::Options,

    /// The token's name
    name: String,

    /// The command and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let api = Api::connect(&Settings::load()?, RETRIES).await?;
    let tokens = Tokens::new(&api, &args.tokens)?;
    if !tokens.is_shared() {
        bail!(
            "this cluster grants no tokens, so the lock would keep nobody out: give --token-service"
        );
    }
    let status = lock_and_run(&args, &tokens).await;
    tokens.close().await;
    status.map(ExitCode::from)
}

async fn lock_and_run(args: &Args, tokens: &Tokens) -> anyhow::Result<u8> {
    let key = Key { collection: args.collection.clone(), name: args.name.clone(), owner: 0 };
    let mut signals = signals()?;
    let acquire_and_refresh = async {
        acquire(args, tokens, &key).await?;
        refresh_mounts().await;
        Ok(())
    };
    let acquired = tokio::select! {
        acquired = acquire_and_refresh => acquired,
        Some(signal) = signals.next() => return Ok(killed_by(signal.as_raw())),
    };
    if acquired == Err(tokens::Error::Busy) {
        eprintln!("keepfs: the token {:?} is taken", args.name);
        return Ok(TAKEN);
    }
    acquired?;
    if tokens.is_lost(&key) {
        eprintln!("keepfs: the token {:?} was lost before the command could start", args.name);
        return Ok(LOST);
    }

    let mut child = match Child::start(&args.command) {
        Ok(child) => child,
        Err(error) => return Ok(not_started(&error)),
    };
    tokio::select! {
        biased;
        () = tokens.lost(&key) => {}
        exit = child.wait(&mut signals) => if !tokens.is_lost(&key) {
            return exit.map(shell_status);
        },
    }
    stop_descendants(tokens.grace() / 2).await;
    eprintln!("keepfs: the token {:?} was lost, so the command was stopped", args.name);
    Ok(LOST)
}

/// The command is to see what the last holder stored. A mount that fails may have nothing to do
/// with it, so that is no reason to keep it from running.
async fn refresh_mounts() {
    const PATIENCE: Duration = Duration::from_secs(10);
    let ours = mounts::all().into_iter().flatten().filter(|mounted| mounted.is_ours);
    let refreshes = ours.map(async |Mounted { dir, .. }| {
        let ((reply, outcome), asked) = (oneshot::channel(), dir.clone());
        // Not the runtime's thread, for which the exit would wait.
        std::thread::spawn(move || reply.send(control::refresh(&asked)));
        let cause = match timeout(PATIENCE, outcome).await {
            Ok(Ok(Some(cause))) => cause,
            Ok(_) => return,
            Err(_) => "it does not answer".into(),
        };
        eprintln!("keepfs: the mount at {dir:?} may be out of date: {cause}");
    });
    futures::future::join_all(refreshes).await;
}

async fn acquire(args: &Args, tokens: &Tokens, key: &Key) -> Result<(), tokens::Error> {
    let mode = if args.shared { Mode::Shared } else { Mode::Exclusive };
    let Some(patience) = args.timeout else {
        return tokens.acquire(key, WHOLE, mode, !args.no_wait).await;
    };
    // Asking first without waiting tells a slow or absent service from a token that is taken.
    let start = tokio::time::Instant::now();
    match tokens.acquire(key, WHOLE, mode, false).await {
        Err(tokens::Error::Busy) => {
            let queued = tokens.acquire(key, WHOLE, mode, true);
            let left = patience.saturating_sub(start.elapsed());
            timeout(left, queued).await.unwrap_or(Err(tokens::Error::Busy))
        }
        result => result,
    }
}
