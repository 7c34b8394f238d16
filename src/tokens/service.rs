//! What a back end does. Each call is one attempt; the session repeats those that fail.

use std::time::Duration;

use async_trait::async_trait;

use super::{Holder, Key, OwnerId, Status};

#[derive(Debug)]
pub(super) enum Fault {
    /// Worth another attempt. The request may have taken effect, or may yet.
    Unanswered(String),
    /// The session is over, or its epoch has moved past this request's.
    Fenced,
    /// The user may not write to the collection.
    Denied(String),
    /// Another attempt would fare no better.
    Refused(String),
}

/// Who asks, about which token.
#[derive(Clone, Copy)]
pub(super) struct Caller<'a> {
    pub session: &'a str,
    /// Rises whenever a request is given up. Once a service has seen an epoch it refuses lower
    /// ones, so a request that arrives late cannot undo its successor.
    pub epoch: u32,
    pub key: &'a Key,
}

impl Caller<'_> {
    pub fn id(&self) -> OwnerId {
        OwnerId { session: self.session.to_owned(), owner: self.key.owner }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub lock: Holder,
    /// The place in the queue, for a service that does not remember it.
    pub ticket: Option<u64>,
    /// Whether to queue if need be.
    pub queue: bool,
}

/// All that one owner claims.
#[derive(Debug, Default)]
pub(super) struct Declaration {
    pub held: Vec<Holder>,
    pub waiting: Vec<Request>,
    /// The request to decide now.
    pub attempt: Option<Request>,
}

impl Declaration {
    /// With the attempt last.
    pub fn locks(&self) -> Vec<Holder> {
        let requests = self.waiting.iter().chain(&self.attempt);
        self.held.iter().chain(requests.map(|request| &request.lock)).cloned().collect()
    }

    pub fn may_queue(&self) -> bool {
        self.attempt.as_ref().is_none_or(|attempt| attempt.queue)
    }
}

/// The fate of a declaration's attempt.
#[derive(Clone, Copy, Debug)]
pub(super) struct Verdict {
    pub status: Status,
    pub ticket: Option<u64>,
}

impl Verdict {
    /// From the statuses of [`Declaration::locks`].
    pub fn of(declaration: &Declaration, statuses: &[Status]) -> Result<Self, Fault> {
        let granted = statuses.iter().take_while(|status| **status == Status::Granted).count();
        if granted < declaration.held.len() || statuses.len() != declaration.locks().len() {
            return Err(Fault::Fenced);
        }
        Ok(Self { status: statuses.last().copied().unwrap_or(Status::Granted), ticket: None })
    }
}

pub(super) enum Turn {
    Granted,
    /// Declare the request again to learn how it stands.
    TryAgain,
}

#[async_trait]
pub(super) trait Service: Send + Sync {
    /// Starts a session, and returns its id and how long it lasts without renewal.
    async fn open(&self, lease: Duration) -> Result<(String, Duration), Fault>;

    async fn renew(&self, session: &str) -> Result<(), Fault>;

    /// Ends a session with all its claims.
    async fn close(&self, session: &str) -> Result<(), Fault>;

    async fn declare(&self, caller: Caller<'_>, claims: &Declaration) -> Result<Verdict, Fault>;

    /// Blocks until something comes of a queued request. It changes nothing.
    async fn wait(&self, caller: Caller<'_>, request: &Request) -> Result<Turn, Fault>;

    async fn blocker(&self, caller: Caller<'_>, lock: &Holder) -> Result<Option<Holder>, Fault>;
}
