//! When a job is over: its command has ended, and so has all that the command started.

use std::ffi::OsString;
use std::process::ExitStatus;
use std::time::Duration;

use futures::StreamExt;
use rustix::process::Signal;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::cli::child::{Child, descendants, not_started, shell_status, stop_descendants};
use crate::cli::signals::Signals;
use crate::fs::Fs;

const POLL: Duration = Duration::from_millis(10);
/// A process that used an output this lately is taken to be between two files.
const LATELY: Duration = Duration::from_secs(1);

pub struct Job<'a> {
    pub outputs: Vec<&'a Fs>,
    pub grace: Duration,
}

pub struct Ending {
    pub status: u8,
    /// The command succeeded, and something that it left behind had not finished writing.
    pub is_cut_short: bool,
}

fn is_termination(signal: Signal) -> bool {
    [Signal::TERM, Signal::HUP].contains(&signal)
}

impl Job<'_> {
    pub async fn run(
        &self,
        command: &[OsString],
        signals: &mut impl Signals,
    ) -> anyhow::Result<Ending> {
        let mut child = match Child::start(command) {
            Ok(child) => child,
            Err(error) => return Ok(Ending { status: not_started(&error), is_cut_short: false }),
        };
        let (exit, deadline) = self.await_command(&mut child, signals).await;
        let status = shell_status(exit?);
        if self.outputs.is_empty() {
            return Ok(Ending { status, is_cut_short: false });
        }
        // What a terminated command did not pass the signal on to gets it now.
        let is_stopping = deadline.is_some() && status != 0;
        let end = deadline.unwrap_or_else(|| self.end_of_grace());
        let is_cut_short = !is_stopping && self.await_leftovers(end, signals).await && status == 0;
        stop_descendants((end - Instant::now()).max(POLL * 10)).await;
        // The kernel tells of a file's last close some time after it.
        let _ = timeout(LATELY, async {
            while self.has_open_files() {
                sleep(POLL).await;
            }
        })
        .await;
        Ok(Ending { status, is_cut_short })
    }

    /// Also returns the end of the grace period, if the command was told to terminate.
    async fn await_command(
        &self,
        child: &mut Child,
        signals: &mut impl Signals,
    ) -> (anyhow::Result<ExitStatus>, Option<Instant>) {
        let deadline = SetOnce::new();
        let mut signals = signals.inspect(|signal| {
            if is_termination(*signal) {
                let _ = deadline.set(self.end_of_grace());
            }
        });
        let exit = tokio::select! {
            exit = child.wait(&mut signals) => exit,
            () = async { sleep_until(*deadline.wait().await).await } => {
                tracing::warn!("the command is still running after its --grace, so it is killed");
                stop_descendants(Duration::ZERO).await;
                child.wait(&mut signals).await
            }
        };
        (exit, deadline.get().copied())
    }

    fn end_of_grace(&self) -> Instant {
        Instant::now() + self.grace
    }

    fn has_open_files(&self) -> bool {
        self.outputs.iter().any(|fs| fs.status().open_for_writing > 0)
    }

    /// Returns whether they were still writing when the wait ended.
    async fn await_leftovers(&self, end: Instant, signals: &mut impl Signals) -> bool {
        let calls = || -> u64 {
            self.outputs.iter().flat_map(|fs| fs.status().calls).map(|(_, it)| it.count).sum()
        };
        let (mut seen, mut busy_at) = (calls(), Instant::now());
        while self.has_open_files() || !descendants().is_empty() {
            let is_over = tokio::select! {
                () = sleep(POLL) => Instant::now() >= end,
                Some(signal) = signals.next() => is_termination(signal) || signal == Signal::INT,
            };
            if std::mem::replace(&mut seen, calls()) != seen {
                busy_at = Instant::now();
            }
            if is_over {
                tracing::warn!("stopping the processes that the command left behind");
                return self.has_open_files() || busy_at.elapsed() < LATELY;
            }
        }
        false
    }
}
