//! `keepfs status`: what a mount is doing.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use bytesize::ByteSize;

use super::control;
use crate::fs::Status;

const WATCH_EVERY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// Show it again every second, with the rates over that second
    #[arg(short, long)]
    watch: bool,

    /// Print every counter as one line of JSON
    #[arg(long)]
    json: bool,

    /// Any directory in the mount
    dir: PathBuf,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let clears = args.watch && !args.json && io::stdout().is_terminal();
    let mut earlier: Option<(Instant, Status)> = None;
    loop {
        let status = control::status(&args.dir)?;
        let text = if args.json {
            serde_json::to_string(&status)? + "\n"
        } else {
            describe(&status, earlier.as_ref().map(|(at, status)| (at.elapsed(), status)))
        };
        match write!(io::stdout(), "{}{text}", if clears { "\x1b[H\x1b[J" } else { "" }) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => return Err(error.into()),
            Ok(()) if args.watch => earlier = Some((Instant::now(), status)),
            _ => return Ok(ExitCode::SUCCESS),
        }
        tokio::time::sleep(WATCH_EVERY).await;
    }
}

/// The rates are since `earlier`, or else since the mount started.
fn describe(now: &Status, earlier: Option<(Duration, &Status)>) -> String {
    let seconds = earlier.map_or(now.uptime, |(elapsed, _)| elapsed.as_secs_f64());
    let rate = |total: fn(&Status) -> u64| {
        let before = earlier.map_or(0, |(_, status)| total(status));
        (total(now).saturating_sub(before) as f64 / seconds) as u64
    };
    let flow = |total: fn(&Status) -> u64| {
        format!("{} ({}/s)", ByteSize(total(now)), ByteSize(rate(total)))
    };
    let with_last = |count: u64, last: &Option<String>| match last {
        Some(last) => format!("{count}, the last: {last}"),
        None => count.to_string(),
    };
    let calls: fn(&Status) -> u64 = |it| it.calls.values().map(|calls| calls.count).sum();
    let Status { commits, blocks, .. } = now;
    let uptime = jiff::SignedDuration::from_secs(now.uptime as i64);
    let rows = [
        ("Process", format!("{}, up {uptime:#}", now.pid)),
        ("Pending", format!("{} changes, {} open files", commits.pending, now.open_files)),
        ("Committed", format!("{} changes in {} batches", commits.committed, commits.batches)),
        ("Calls", format!("{} ({}/s)", calls(now), rate(calls))),
        ("Read", flow(|it| it.bytes_read)),
        ("Written", flow(|it| it.bytes_written)),
        ("From Keep", flow(|it| it.blocks.bytes_received)),
        ("To Keep", flow(|it| it.blocks.bytes_sent)),
        ("Cache", format!("{} hits, {} misses", blocks.cache_hits, blocks.cache_misses)),
        (
            "Memory",
            format!(
                "{} unstored, {} cached, of {}",
                ByteSize(blocks.dirty_bytes),
                ByteSize(blocks.cached_bytes),
                ByteSize(blocks.memory_budget)
            ),
        ),
        ("Conflicts", with_last(commits.conflicts, &commits.last_conflict)),
        ("Errors", with_last(commits.errors, &commits.last_error)),
    ];
    rows.map(|(label, text)| format!("{label:<11}{text}\n")).concat()
}
