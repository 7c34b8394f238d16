//! A lease with one service: keeping it, and knowing by our own clock when it is gone.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::owner::Owner;
use super::service::{Fault, Service};
use super::{Error, Key};

/// How long a service may go unanswering before it counts as unavailable. It spans an election in
/// etcd, or the restart of a server.
const PATIENCE: Duration = Duration::from_secs(5);

/// The pause after an attempt that failed, so that a refused connection makes no busy loop.
pub(super) const PAUSE: Duration = Duration::from_millis(100);

/// A lease is renewed this many times in its length, and given up one such step before the service
/// would end it. That step is the holder's time to stop.
pub(super) const STEPS: u32 = 5;

/// A session that nothing has used for this long ends, so that an idle client costs nothing.
const IDLE_STEPS: u32 = 3 * STEPS;

pub(super) struct Session {
    pub id: String,
    pub service: Arc<dyn Service>,
    /// Those that claim something, or have yet to tell the service that they do not.
    pub owners: Mutex<HashMap<Key, Weak<Owner>>>,
    pub runtime: Handle,
    step: Duration,
    idle_steps: Mutex<u32>,
    epoch: AtomicU32,
    /// When the last renewal that succeeded was sent, by [`now`].
    renewed_at: Mutex<Duration>,
    ended: CancellationToken,
    renewed: Notify,
    unanswered: Notify,
}

/// The time since boot. Unlike `Instant`, it goes on while the machine is suspended.
fn now() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the result, and every Linux has this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Repeats `attempt` until it is answered, for at most [`PATIENCE`].
async fn persist<T, F>(mut attempt: impl FnMut() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Fault>>,
{
    let mut cause = format!("no answer within {} seconds", PATIENCE.as_secs());
    let attempts = async {
        loop {
            match attempt().await {
                Ok(answer) => return Ok(answer),
                Err(Fault::Unanswered(why)) => cause = why,
                Err(Fault::Fenced) => return Err(Error::Lost),
                Err(Fault::Denied(why)) => return Err(Error::Denied(why)),
                Err(Fault::Refused(why)) => return Err(Error::Unavailable(why)),
            }
            sleep(PAUSE).await;
        }
    };
    timeout(PATIENCE, attempts).await.unwrap_or(Err(Error::Unavailable(cause)))
}

/// Raises the epoch when dropped, unless the request that it watches was answered.
struct InFlight<'a>(Option<&'a AtomicU32>);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        if let Some(epoch) = self.0 {
            epoch.fetch_add(1, Ordering::SeqCst);
        }
    }
}

impl Session {
    pub async fn open(service: &Arc<dyn Service>, lease: Duration) -> Result<Arc<Self>, Error> {
        let (sent, (id, lease)) =
            persist(|| async { Ok((now(), service.open(lease).await?)) }).await?;
        let session = Arc::new(Self {
            id,
            service: service.clone(),
            owners: Mutex::default(),
            runtime: Handle::current(),
            step: lease / STEPS,
            idle_steps: Mutex::default(),
            epoch: AtomicU32::new(0),
            renewed_at: sent.into(),
            ended: CancellationToken::new(),
            renewed: Notify::new(),
            unanswered: Notify::new(),
        });
        tokio::spawn(session.clone().keep_alive());
        Ok(session)
    }

    /// Whether the session goes on. If so, it will not end as idle for a while.
    pub fn resume(&self) -> bool {
        *self.idle_steps.lock() = 0;
        !self.is_over()
    }

    /// Once true, always true: a renewal that is answered late revives nothing.
    pub fn is_over(&self) -> bool {
        if self.time_left().is_zero() {
            self.ended.cancel();
        }
        self.ended.is_cancelled()
    }

    pub async fn over(&self) {
        self.ended.cancelled().await;
    }

    /// Returns when the service has next answered a renewal.
    pub async fn renewed(&self) {
        self.renewed.notified().await;
    }

    /// Returns when the service has next failed to answer a renewal.
    pub async fn unanswered(&self) -> Error {
        self.unanswered.notified().await;
        Error::Unavailable("it stopped answering, or etcd has lost its majority".into())
    }

    /// Stops renewing, and leaves the lease to run out.
    pub fn abandon(&self) {
        self.ended.cancel();
    }

    /// Also asks the service to free all claims now.
    pub async fn close(&self) {
        self.abandon();
        if let Err(Error::Unavailable(why)) = persist(|| self.service.close(&self.id)).await {
            tracing::warn!("tokens were not given back, and will lapse with their lease: {why}");
        }
    }

    /// Makes a request, which is given the epoch to carry. An answer that comes when the session is
    /// over counts for nothing.
    pub async fn call<T, F>(&self, request: impl Fn(u32) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        let attempts = persist(|| async {
            let epoch = self.epoch.load(Ordering::SeqCst);
            let mut in_flight = InFlight(Some(&self.epoch));
            let result = request(epoch).await;
            if !matches!(result, Err(Fault::Unanswered(_))) {
                in_flight.0 = None;
            }
            match result {
                Err(Fault::Fenced) if self.epoch.load(Ordering::SeqCst) != epoch => {
                    Err(Fault::Unanswered("requests keep going unanswered".into()))
                }
                result => result,
            }
        });
        let result = self.ended.run_until_cancelled(attempts).await.unwrap_or(Err(Error::Lost));
        if matches!(result, Err(Error::Lost)) {
            self.ended.cancel();
        }
        if self.is_over() { Err(Error::Lost) } else { result }
    }

    fn time_left(&self) -> Duration {
        (*self.renewed_at.lock() + self.step * (STEPS - 1)).saturating_sub(now())
    }

    async fn keep_alive(self: Arc<Self>) {
        while !self.is_over() {
            let renewal = timeout(self.time_left(), self.renew());
            if let Some(Ok(Ok(sent))) = self.ended.run_until_cancelled(renewal).await
                && !self.is_over()
            {
                *self.renewed_at.lock() = sent;
                self.renewed.notify_waiters();
            } else {
                return self.abandon();
            }
            if self.end_if_idle() {
                self.close().await;
            }
        }
    }

    fn end_if_idle(&self) -> bool {
        let mut idle_steps = self.idle_steps.lock();
        *idle_steps = if self.owners.lock().is_empty() { *idle_steps + 1 } else { 0 };
        if *idle_steps > IDLE_STEPS {
            self.ended.cancel();
        }
        *idle_steps > IDLE_STEPS
    }

    /// Renews when it is next due, and returns when the request was sent.
    async fn renew(&self) -> Result<Duration, Error> {
        let due = *self.renewed_at.lock() + self.step;
        sleep(due.saturating_sub(now())).await;
        loop {
            let attempt = || async {
                let sent = now();
                self.service.renew(&self.id).await.map(|()| sent)
            };
            match persist(attempt).await {
                Err(Error::Unavailable(_)) => self.unanswered.notify_waiters(),
                result => return result,
            }
            sleep(self.step / 2).await;
        }
    }
}
