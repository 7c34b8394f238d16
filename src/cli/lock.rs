//! `keepfs lock`: runs a command while it holds a token.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, bail};
use futures::stream::{self, Stream, StreamExt};
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::signal::unix::SignalKind;
use tokio::time::{sleep, timeout};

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
    #[arg(long, value_name = "UUID")]
    collection: Option<String>,

    #[command(flatten)]
    tokens: tokens::Options,

    /// The token's name
    name: String,

    /// The command and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

fn seconds(text: &str) -> anyhow::Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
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
    let acquired = tokio::select! {
        acquired = acquire(args, tokens, &key) => acquired,
        Some(signal) = signals.next() => return Ok(killed_by(signal.as_raw())),
    };
    if acquired == Err(tokens::Error::Busy) {
        eprintln!("keepfs: the token {:?} is taken", args.name);
        return Ok(TAKEN);
    }
    acquired?;

    let child = match spawn(&args.command) {
        Ok(child) => child,
        Err(error) => {
            eprintln!("keepfs: cannot run {:?}: {error}", args.command[0]);
            return Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 });
        }
    };
    let mut exit = tokio::task::spawn_blocking(move || reap_until(child));
    loop {
        tokio::select! {
            biased;
            () = tokens.lost(&key) => break,
            status = &mut exit => match tokens.is_lost(&key) {
                true => break,
                false => return status?.context("cannot wait for the command"),
            },
            Some(signal) = signals.next() => {
                if !is_from_terminal(signal) {
                    let _ = process::kill_process(child, signal);
                }
            }
        }
    }
    stop_descendants(tokens.grace() / 2).await;
    eprintln!("keepfs: the token {:?} was lost, so the command was stopped", args.name);
    Ok(LOST)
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

/// The signals to pass on. One that is ignored, as under `nohup`, stays so for the command.
fn signals() -> io::Result<impl Stream<Item = Signal> + Unpin> {
    let mut streams = Vec::new();
    for signal in [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2]
    {
        // SAFETY: ignoring a signal runs no code, and nothing has set a handler for these.
        if unsafe { libc::signal(signal.as_raw(), libc::SIG_IGN) } != libc::SIG_IGN {
            let mut arrivals = tokio::signal::unix::signal(SignalKind::from_raw(signal.as_raw()))?;
            streams
                .push(stream::poll_fn(move |task| arrivals.poll_recv(task)).map(move |()| signal));
        }
    }
    Ok(stream::select_all(streams))
}

/// A terminal signals the whole job, and a second interrupt makes many programs skip their clean-up.
fn is_from_terminal(signal: Signal) -> bool {
    let is_foreground = |terminal: fs::File| {
        // SAFETY: the descriptor is open, and the call only reads.
        unsafe { libc::tcgetpgrp(terminal.as_raw_fd()) == libc::getpgrp() }
    };
    [Signal::INT, Signal::QUIT].contains(&signal)
        && fs::File::open("/dev/tty").is_ok_and(is_foreground)
}

fn killed_by(signal: i32) -> u8 {
    128 + signal as u8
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

/// Reaps orphans until `child` ends, and returns its status as a shell would.
fn reap_until(child: Pid) -> io::Result<u8> {
    loop {
        if let Some((pid, status)) =
            rustix::io::retry_on_intr(|| process::wait(WaitOptions::empty()))?
            && pid == child
        {
            let signalled = status.terminating_signal().map(killed_by);
            return Ok(signalled.or(status.exit_status().map(|code| code as u8)).unwrap_or(1));
        }
    }
}

async fn stop_descendants(patience: Duration) {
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
fn descendants() -> Vec<Pid> {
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
