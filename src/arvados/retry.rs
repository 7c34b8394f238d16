//! The one schedule on which every request is tried again.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};

use super::Error;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Jitter lengthens each pause by up to as much again.
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// Attempts that are slow to fail use up the retries too, at this rate.
const TIME_PER_RETRY: Duration = Duration::from_secs(6);
/// A server cannot ask for a longer pause than this.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

/// How long to persist with a server that fails.
#[derive(Clone, Copy, Debug)]
pub struct Retry {
    pub retries: u32,
    /// How long a server may be silent in a first attempt.
    pub patience: Duration,
}

impl Retry {
    pub fn new(retries: u32) -> Self {
        Self { retries, patience: Duration::from_secs(20) }
    }

    /// Makes attempts, each with its patience, while they fail in passing and `may_resend` agrees.
    pub(super) async fn run<T, F: Future<Output = Result<T, Error>>>(
        self,
        attempt: impl Fn(Duration) -> F,
        mut may_resend: impl FnMut(&Error) -> bool,
    ) -> Result<T, Error> {
        let mut attempts = Attempts::new(self);
        loop {
            let error = match attempt(attempts.patience).await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            if !may_resend(&error) || !attempts.pause_after(&error).await {
                return Err(error);
            }
        }
    }

    /// The pauses between attempts. The clock starts at the first failure.
    pub(super) fn pauses(self) -> impl Iterator<Item = Duration> + Send + use<> {
        let mut first_failure = None;
        ExponentialBuilder::new()
            .with_min_delay(FIRST_PAUSE)
            .with_max_delay(LONGEST_PAUSE)
            .with_max_times(self.retries as usize)
            .with_jitter()
            .build()
            .map_while(move |pause| {
                let spent = first_failure.get_or_insert_with(Instant::now).elapsed();
                (TIME_PER_RETRY * self.retries).checked_sub(spent).map(|left| pause.min(left))
            })
    }
}

/// One request's progress through the schedule.
pub(super) struct Attempts {
    pauses: Box<dyn Iterator<Item = Duration> + Send>,
    pub patience: Duration,
}

impl Attempts {
    pub fn new(retry: Retry) -> Self {
        Self { pauses: Box::new(retry.pauses()), patience: retry.patience }
    }

    /// Waits until the next attempt is due, or returns false if there is to be none.
    pub async fn pause_after(&mut self, error: &Error) -> bool {
        let Some(pause) = self.pauses.next().filter(|_| error.is_transient()) else { return false };
        if matches!(error, Error::Silent { .. }) {
            // The server may only be slow, as it is with a very large manifest.
            self.patience *= 2;
        }
        let pause = pause.max(error.retry_after().unwrap_or_default().min(LONGEST_RETRY_AFTER));
        tracing::debug!("trying again in {pause:.1?}: {error}");
        tokio::time::sleep(pause).await;
        true
    }
}
