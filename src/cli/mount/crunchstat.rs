//! The statistics lines that crunch-run collects and crunchstat-summary reads.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{MissedTickBehavior, interval};

use crate::fs::{Fs, Status};

/// The calls that arv-mount reports.
const CALLS: &str = "read write destroy on_event getattr setattr lookup forget open release \
                     opendir readdir statfs create mkdir unlink rmdir rename flush";

/// Counts are exact in an `f64` up to 2⁵³.
struct Line {
    name: String,
    figures: [(&'static str, f64); 2],
}

pub async fn report(fs: Arc<Fs>, every: Duration) {
    let mut ticks = interval(every);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks.tick().await;
    let mut earlier = lines(&fs.status());
    loop {
        ticks.tick().await;
        let now = lines(&fs.status());
        let text: String =
            now.iter().zip(&earlier).map(|(now, then)| now.print(then, every)).collect();
        // A reader that stalls must not hold up the mount.
        let written = tokio::task::spawn_blocking(move || io::stderr().write_all(text.as_bytes()));
        written.await.ok();
        earlier = now;
    }
}

fn lines(status: &Status) -> Vec<Line> {
    let counts = |name: &str, figures: [(&'static str, u64); 2]| Line {
        name: name.to_owned(),
        figures: figures.map(|(unit, count)| (unit, count as f64)),
    };
    let calls = |name| status.calls.get(name).map_or((0, 0.0), |it| (it.count, it.seconds));
    let blocks = &status.blocks;
    let mut lines = vec![
        counts("keepcalls", [("put", blocks.puts), ("get", blocks.gets)]),
        counts("net:keep0", [("tx", blocks.bytes_sent), ("rx", blocks.bytes_received)]),
        counts("keepcache", [("hit", blocks.cache_hits), ("miss", blocks.cache_misses)]),
        counts("blkio:0:0", [("write", status.bytes_written), ("read", status.bytes_read)]),
        counts("fuseops", [("write", calls("write").0), ("read", calls("read").0)]),
    ];
    lines.extend(CALLS.split(' ').map(|name| {
        let (count, seconds) = calls(name);
        Line {
            name: format!("fuseop:{name}"),
            figures: [("count", count as f64), ("time", seconds)],
        }
    }));
    lines
}

impl Line {
    fn print(&self, earlier: &Self, interval: Duration) -> String {
        let (mut totals, mut changes) = (String::new(), String::new());
        for ((unit, now), (_, then)) in self.figures.iter().zip(earlier.figures) {
            let decimals = if *unit == "time" { 6 } else { 0 };
            write!(totals, " {now:.decimals$} {unit}").ok();
            write!(changes, " {:.decimals$} {unit}", now - then).ok();
        }
        let seconds = interval.as_secs_f64();
        format!("crunchstat: {}{totals} -- interval {seconds:.4} seconds{changes}\n", self.name)
    }
}
