//! Tokens: named locks on byte ranges, shared or exclusive, granted in turn and held under a lease.
//!
//! [`Table`] decides who holds and who waits. A back end keeps the tables: this process, a keepfs
//! server, or etcd. [`Tokens`] is the client of all three.

mod etcd;
mod http;
mod local;
mod lock;
mod options;
mod owner;
mod remote;
mod service;
mod session;
mod table;
pub mod wire;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use lock::{Holder, Mode, WHOLE};
pub use options::{Options, RequestMode};
use owner::{Holders, Owner};
use service::Service;
use session::Session;
pub use table::{Claim, MAX_CLAIMS, OwnerId, Status, Table};

use crate::arvados::Api;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the token is taken")]
    Busy,
    #[error("waiting would deadlock: a holder of the token is waiting for this one")]
    Deadlock,
    /// The key stays lost until all that it held is released.
    #[error("the token's lease ran out")]
    Lost,
    #[error("no token without write access to the collection: {0}")]
    Denied(String),
    /// It does not answer, or refuses us.
    #[error("cannot use the token service: {0}")]
    Unavailable(String),
    /// Flags that contradict each other, or a request past a limit.
    #[error("{0}")]
    Invalid(String),
}

/// A token, and one of its owners in this process.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    /// The uuid of the collection whose writers share the token. Without one it is the user's own.
    pub collection: Option<String>,
    pub name: String,
    pub owner: u64,
}

impl Key {
    /// The token behind `flock` on a file, and a WebDAV `LOCK` of it.
    pub fn flock(collection: &str, path: &str, owner: u64) -> Self {
        Self { collection: Some(collection.to_owned()), name: format!("flock:{path}"), owner }
    }
}

/// The client. Cheap to clone.
#[derive(Clone)]
pub struct Tokens {
    /// In order of preference. Only `basic_consensus` has more than one.
    authorities: Arc<[Authority]>,
    holders: Arc<Holders>,
    lease: Duration,
    shared: bool,
}

struct Authority {
    service: Arc<dyn Service>,
    session: Mutex<Option<Arc<Session>>>,
    /// Held while a session is opened. It keeps the last failure and its time, so that callers who
    /// waited for one attempt do not each make their own in turn.
    opening: tokio::sync::Mutex<Option<(Instant, Error)>>,
    /// Until then the next authority is asked at once.
    shunned_until: Mutex<Instant>,
}

impl Authority {
    fn new(service: Arc<dyn Service>) -> Self {
        let shunned_until = Instant::now().into();
        Self { service, session: None.into(), opening: None.into(), shunned_until }
    }

    async fn session(&self, lease: Duration) -> Result<Arc<Session>, Error> {
        let asked = Instant::now();
        let mut failure = self.opening.lock().await;
        if let Some(session) = self.session.lock().as_ref().filter(|session| session.resume()) {
            return Ok(session.clone());
        } else if let Some((_, error)) = failure.as_ref().filter(|(when, _)| *when > asked) {
            return Err(error.clone());
        }
        let opened = Session::open(&self.service, lease).await;
        *failure = opened.as_ref().err().map(|error| (Instant::now(), error.clone()));
        *self.session.lock() = opened.clone().ok();
        opened
    }
}

impl Drop for Authority {
    fn drop(&mut self) {
        self.session.get_mut().iter().for_each(|session| session.abandon());
    }
}

impl Tokens {
    /// Makes no request: a session starts with the first use, and ends when idle.
    pub fn new(api: &Api, options: &Options) -> Result<Self, Error> {
        let mut services = options.connect(api)?;
        let shared = !services.is_empty();
        if !shared {
            services.push(Arc::new(local::Local::default()));
        }
        Ok(Self {
            authorities: services.into_iter().map(Authority::new).collect(),
            holders: Arc::default(),
            lease: Duration::from_secs(options.lease.unwrap_or(wire::DEFAULT_LEASE_SECONDS)),
            shared,
        })
    }

    /// Whether tokens hold beyond this process.
    pub fn is_shared(&self) -> bool {
        self.shared
    }

    /// How long a holder has to stop between losing a token and its going to another.
    pub fn grace(&self) -> Duration {
        self.lease / session::STEPS
    }

    /// Locks a range. As in POSIX it converts, splits and merges the owner's other ranges, and a
    /// failure leaves them as they were.
    ///
    /// Dropping the future withdraws the request, but may not undo a change from exclusive to shared.
    pub async fn acquire(
        &self,
        key: &Key,
        range: RangeInclusive<u64>,
        mode: Mode,
        wait: bool,
    ) -> Result<(), Error> {
        let lock = &Holder { range, mode };
        self.ask(key, lock, |owner| async move { owner.acquire(lock, wait).await }).await
    }

    /// Unlocks a range. If the service does not answer, it is told when it does.
    pub async fn release(&self, key: &Key, range: RangeInclusive<u64>) {
        if let Some(owner) = self.holder(key) {
            owner.release(&range).await;
        }
    }

    /// A lock of another owner that is in the way of this one.
    pub async fn blocker(
        &self,
        key: &Key,
        range: RangeInclusive<u64>,
        mode: Mode,
    ) -> Result<Option<Holder>, Error> {
        let lock = &Holder { range, mode };
        self.ask(key, lock, |owner| async move { owner.blocker(lock).await }).await
    }

    /// Whether the key was granted something that it has not released.
    pub fn holds(&self, key: &Key) -> bool {
        self.holder(key).is_some()
    }

    /// Whether the key was granted something that it has not released, and the lease has run out.
    /// Our clock says so before the service's does.
    pub fn is_lost(&self, key: &Key) -> bool {
        self.holder(key).is_some_and(|owner| owner.session.is_over())
    }

    /// Returns once a key that holds something now is lost, and never if it is released first.
    pub async fn lost(&self, key: &Key) {
        while let Some(session) = self.holder(key).map(|owner| owner.session.clone()) {
            session.over().await;
            if self.is_lost(key) {
                return;
            }
        }
        std::future::pending().await
    }

    /// Gives all back at once. Keys that held something count as lost.
    pub async fn close(&self) {
        let sessions = self.authorities.iter().filter_map(|it| it.session.lock().take());
        let open = sessions.filter(|session| !session.is_over());
        futures::future::join_all(open.map(|session| async move { session.close().await })).await;
    }

    fn holder(&self, key: &Key) -> Option<Arc<Owner>> {
        self.holders.lock().get(key).cloned()
    }

    /// Puts a question to the service that granted what the key holds, or else to the first that
    /// answers.
    async fn ask<T, F>(
        &self,
        key: &Key,
        lock: &Holder,
        question: impl Fn(Arc<Owner>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        wire::check(&key.name, std::slice::from_ref(lock)).map_err(Error::Invalid)?;
        // One who held nothing when the session ended has lost only a place in the queue.
        for _ in 0..3 {
            let result = match self.holder(key) {
                Some(owner) => question(owner).await,
                None => self.ask_in_turn(key, &question).await,
            };
            if !matches!(result, Err(Error::Lost)) || self.is_lost(key) {
                return result;
            }
        }
        Err(Error::Unavailable("it ends each session that it starts".into()))
    }

    async fn ask_in_turn<T, F>(
        &self,
        key: &Key,
        question: &impl Fn(Arc<Owner>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let ask = |authority| async move {
            let session = Authority::session(authority, self.lease).await?;
            question(Owner::of(&session, key, &self.holders)).await
        };
        let (preferred, last) = self.authorities.split_at(self.authorities.len() - 1);
        for authority in preferred.iter().filter(|it| *it.shunned_until.lock() <= Instant::now()) {
            match ask(authority).await {
                Err(error @ Error::Unavailable(_)) => {
                    tracing::warn!("{error}; asking the next, so a token may get two holders");
                    *authority.shunned_until.lock() = Instant::now() + self.lease;
                }
                result => return result,
            }
        }
        ask(&last[0]).await
    }
}
