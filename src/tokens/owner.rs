//! One owner's claims on one token, and keeping the service told of them.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::lock::Ranges;
use super::service::{Caller, Declaration, Fault, Request, Turn, Verdict};
use super::session::{PAUSE, Session};
use super::{Error, Holder, Key, MAX_CLAIMS, Status};

/// The owners that hold something.
pub(super) type Holders = Mutex<HashMap<Key, Arc<Owner>>>;

pub(super) struct Owner {
    key: Key,
    pub session: Arc<Session>,
    holders: Weak<Holders>,
    claims: Mutex<Claims>,
    /// Held while a declaration is made and sent, so that they reach the service in order.
    declaring: tokio::sync::Mutex<()>,
    gained: Notify,
}

#[derive(Default)]
struct Claims {
    held: Ranges,
    /// Several threads of one process may each wait for a range.
    waiting: BTreeMap<u64, Request>,
    last_request: u64,
}

/// Withdraws a request when dropped, unless the service and we agree on how it ended.
struct Pending<'a> {
    owner: &'a Arc<Owner>,
    number: u64,
    in_doubt: bool,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.owner.claims.lock().waiting.remove(&self.number);
        if self.in_doubt {
            self.owner.tell_service();
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let mut owners = self.session.owners.lock();
        if owners.get(&self.key).is_some_and(|owner| owner.strong_count() == 0) {
            owners.remove(&self.key);
        }
    }
}

impl Owner {
    pub fn of(session: &Arc<Session>, key: &Key, holders: &Arc<Holders>) -> Arc<Self> {
        let mut owners = session.owners.lock();
        owners.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let owner = Arc::new(Self {
                key: key.clone(),
                session: session.clone(),
                holders: Arc::downgrade(holders),
                claims: Mutex::default(),
                declaring: tokio::sync::Mutex::default(),
                gained: Notify::new(),
            });
            owners.insert(key.clone(), Arc::downgrade(&owner));
            owner
        })
    }

    pub async fn acquire(self: &Arc<Self>, lock: &Holder, queue: bool) -> Result<(), Error> {
        let (number, downgrade) = {
            let mut claims = self.claims.lock();
            if self.session.is_over() {
                return Err(Error::Lost);
            } else if claims.held.parts().len() + claims.waiting.len() + 2 > MAX_CLAIMS {
                return Err(Error::Invalid(format!(
                    "an owner may lock {MAX_CLAIMS} ranges at most"
                )));
            }
            claims.last_request += 1;
            let covered = lock.is_covered_by(claims.held.parts());
            (claims.last_request, covered.then(|| self.hold(&mut claims, lock)))
        };
        let weakened = match downgrade {
            Some(result) => result?,
            None => {
                self.obtain(number, Request { lock: lock.clone(), ticket: None, queue }).await?
            }
        };
        if weakened {
            let _ = self.tell_service().await;
        }
        if self.session.is_over() { Err(Error::Lost) } else { Ok(()) }
    }

    pub async fn release(self: &Arc<Self>, range: &RangeInclusive<u64>) {
        {
            let mut claims = self.claims.lock();
            if !claims.held.remove(range) {
                return;
            }
            if let Some(holders) = self.holders.upgrade().filter(|_| claims.held.is_empty()) {
                holders.lock().remove(&self.key);
            }
        }
        let _ = self.tell_service().await;
    }

    pub async fn blocker(&self, lock: &Holder) -> Result<Option<Holder>, Error> {
        self.session.call(|epoch| self.session.service.blocker(self.caller(epoch), lock)).await
    }

    /// Returns what [`Owner::hold`] does.
    async fn obtain(self: &Arc<Self>, number: u64, mut request: Request) -> Result<bool, Error> {
        let mut pending = Pending { owner: self, number, in_doubt: true };
        let mut declaring;
        let status = loop {
            let gained = self.gained.notified();
            declaring = Some(self.declaring.lock().await);
            let verdict = self.declare(Some((number, &request))).await?;
            if verdict.status != Status::Queued {
                break verdict.status;
            }
            request.ticket = verdict.ticket;
            self.claims.lock().waiting.insert(number, request.clone());
            drop(declaring.take());
            tokio::select! {
                turn = self.session.service.wait(self.caller(0), &request) => match turn {
                    Ok(Turn::Granted) => break Status::Granted,
                    Ok(Turn::TryAgain) => {}
                    Err(Fault::Refused(why)) => return Err(Error::Unavailable(why)),
                    Err(_) => tokio::time::sleep(PAUSE).await,
                },
                // A holder may pass the queue.
                () = gained => {}
                () = self.session.over() => return Err(Error::Lost),
                error = self.session.unanswered() => return Err(error),
            }
        };
        let mut claims = self.claims.lock();
        claims.waiting.remove(&number);
        let result = match status {
            Status::Granted => Ok(self.hold(&mut claims, &request.lock)?),
            Status::Deadlock => Err(Error::Deadlock),
            _ => Err(Error::Busy),
        };
        pending.in_doubt = false;
        result
    }

    /// Takes a grant into what we hold. Returns whether that made an exclusive range shared, which
    /// the service does only when told, so that a request can be withdrawn up to this moment.
    fn hold(self: &Arc<Self>, claims: &mut Claims, lock: &Holder) -> Result<bool, Error> {
        let holders = self.holders.upgrade().filter(|_| !self.session.is_over());
        let holders = holders.ok_or(Error::Lost)?;
        if !Arc::ptr_eq(holders.lock().entry(self.key.clone()).or_insert(self.clone()), self) {
            // Meanwhile the key came to hold something in another session.
            return Err(Error::Lost);
        }
        let weakened = claims.held.is_weakened_by(lock);
        claims.held.insert(lock.clone());
        self.gained.notify_waiters();
        Ok(weakened)
    }

    async fn declare(&self, attempt: Option<(u64, &Request)>) -> Result<Verdict, Error> {
        let declaration = {
            let claims = self.claims.lock();
            let others = claims.waiting.iter().filter(|it| attempt.is_none_or(|at| at.0 != *it.0));
            Declaration {
                held: claims.held.parts().to_vec(),
                waiting: others.map(|(_, request)| request.clone()).collect(),
                attempt: attempt.map(|(_, request)| request.clone()),
            }
        };
        let service = &self.session.service;
        self.session.call(|epoch| service.declare(self.caller(epoch), &declaration)).await
    }

    /// Declares what we claim now. The task ends after the first try; if that fails, another goes on
    /// whenever the service is back, for as long as the session lives.
    fn tell_service(self: &Arc<Self>) -> JoinHandle<()> {
        let owner = self.clone();
        self.session.runtime.spawn(async move {
            let declaring = owner.declaring.lock().await;
            let result = owner.declare(None).await;
            drop(declaring);
            if let Err(Error::Unavailable(_)) = result {
                tokio::spawn(async move {
                    tokio::select! {
                        () = owner.session.renewed() => drop(owner.tell_service()),
                        () = owner.session.over() => {}
                    }
                });
            }
        })
    }

    fn caller(&self, epoch: u32) -> Caller<'_> {
        Caller { session: &self.session.id, epoch, key: &self.key }
    }
}
