//! The last answer to a request, and the one that is on its way.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use crate::fs::Error;

/// How long a lookup waits for the server before it makes do with an old answer.
const PATIENCE: Duration = Duration::from_secs(2);

/// What makes an answer too old.
#[derive(Clone, Copy)]
pub(super) struct Freshness {
    pub changed: Option<Instant>,
    pub max_age: Duration,
}

impl Freshness {
    fn is_after_change(&self, asked: Instant) -> bool {
        Some(asked) > self.changed
    }
}

pub(super) trait Fetch<T>: Future<Output = Result<T, Error>> + Send + 'static {}

impl<T, F: Future<Output = Result<T, Error>> + Send + 'static> Fetch<T> for F {}

type Request<T> = Shared<BoxFuture<'static, Result<T, Error>>>;

pub(super) struct Cached<T>(Arc<Mutex<State<T>>>);

struct State<T> {
    answer: Option<Answer<T>>,
    /// With the time at which it was made.
    request: Option<(Instant, Request<T>)>,
}

struct Answer<T> {
    value: T,
    asked: Instant,
    /// Age counts from here, or a listing that takes long would never be fresh.
    received: Instant,
}

impl<T> Default for Cached<T> {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(State { answer: None, request: None })))
    }
}

impl<T> Clone for Cached<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Clone + Send + Sync + 'static> Cached<T> {
    /// However old.
    pub fn last(&self) -> Option<T> {
        self.0.lock().answer.as_ref().map(|answer| answer.value.clone())
    }

    pub fn fresh(&self, freshness: Freshness) -> Option<T> {
        let state = self.0.lock();
        let answer = state.answer.as_ref()?;
        let is_young = answer.received.elapsed() < freshness.max_age;
        (is_young && freshness.is_after_change(answer.asked)).then(|| answer.value.clone())
    }

    /// Callers share one request, which goes on if they give up.
    pub async fn get<F: Fetch<T>>(
        &self,
        freshness: Freshness,
        fetch: impl FnOnce() -> F,
    ) -> Result<T, Error> {
        match self.fresh(freshness) {
            Some(value) => Ok(value),
            None => self.request(freshness, fetch).1.await,
        }
    }

    /// Fetches in the background.
    pub fn prepare<F: Fetch<T>>(&self, freshness: Freshness, fetch: impl FnOnce() -> F) {
        drop(self.request(freshness, fetch));
    }

    fn request<F: Fetch<T>>(
        &self,
        freshness: Freshness,
        fetch: impl FnOnce() -> F,
    ) -> (Instant, Request<T>) {
        let mut state = self.0.lock();
        if let Some(request) = state.request.clone().filter(|it| freshness.is_after_change(it.0)) {
            return request;
        }
        let (asked, fetch, this) = (Instant::now(), fetch(), self.clone());
        let request = async move {
            let result = fetch.await;
            let mut state = this.0.lock();
            state.request.take_if(|request| request.0 == asked);
            if let Ok(value) = &result
                && state.answer.as_ref().is_none_or(|answer| answer.asked < asked)
            {
                let value = T::clone(value);
                state.answer = Some(Answer { value, asked, received: Instant::now() });
            }
            result
        };
        let request = request.boxed().shared();
        tokio::spawn(request.clone());
        state.request.insert((asked, request)).clone()
    }
}

impl<T: Clone + Send + Sync + 'static> Cached<Option<T>> {
    /// Looks a name up. One that was absent is always asked for again, as it may just have been made.
    /// For one that was there, `old` has to do while the server does not answer, so that a job can go
    /// on reading cached data and journaling.
    pub async fn present<F: Fetch<Option<T>>>(
        &self,
        old: Option<T>,
        freshness: Freshness,
        fetch: impl FnOnce() -> F,
    ) -> Result<Option<T>, Error> {
        if let Some(value) = self.fresh(freshness).flatten() {
            return Ok(Some(value));
        }
        let (asked, request) = self.request(freshness, fetch);
        if old.is_none() {
            return request.await;
        }
        match tokio::time::timeout_at((asked + PATIENCE).into(), request).await {
            Ok(Err(Error::Store(error))) if error.status().is_none_or(|it| it >= 500) => Ok(old),
            Ok(answer) => answer,
            Err(_) => Ok(old),
        }
    }
}
