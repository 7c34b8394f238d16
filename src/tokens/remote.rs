//! Tokens from a keepfs server.

use std::time::Duration;

use async_trait::async_trait;
use reqwest::{Client, Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use url::Url;

use super::http::unanswered;
use super::service::{Caller, Declaration, Fault, Request, Service, Turn, Verdict};
use super::wire::{self, Ask, Blocker, Open, Opened, Statuses};
use super::{Holder, Status};

/// The variable that holds an API token of a server that is not the cluster.
pub(super) const CREDENTIAL: &str = "KEEPFS_TOKEN_SERVICE_TOKEN";

/// Half the patience of a session, which leaves time to try a new connection.
const ATTEMPT: Duration = Duration::from_millis(2500);

pub(super) struct Remote {
    pub client: Client,
    pub base_url: Url,
    pub credential: String,
    /// Our cluster's id, if the server is not that cluster and so knows none of its collections.
    pub foreign_to: Option<String>,
}

#[derive(Deserialize)]
struct Errors {
    errors: Vec<String>,
}

impl Remote {
    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let mut url = self.base_url.clone();
        url.set_path(path);
        self.client.request(method, url).bearer_auth(&self.credential).timeout(ATTEMPT)
    }

    fn ask(&self, path: &str, caller: Caller, locks: Vec<Holder>, queue: bool) -> RequestBuilder {
        let key = caller.key;
        let (collection, name) = match (&self.foreign_to, &key.collection) {
            (None, collection) => (collection.clone(), key.name.clone()),
            (Some(scope), None) | (_, Some(scope)) => (None, format!("{scope}/{}", key.name)),
        };
        let (session, epoch, owner) = (caller.session.to_owned(), caller.epoch, key.owner);
        let ask = Ask { session, epoch, collection, name, owner, locks, queue };
        self.request(Method::POST, path).json(&ask)
    }

    async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, Fault> {
        let failed = |error| unanswered(&self.base_url, error);
        let response = request.send().await.map_err(failed)?;
        let status = response.status();
        if status.is_success() {
            return response.json().await.map_err(failed);
        }
        let errors = response.json().await.map_or(Vec::new(), |it: Errors| it.errors);
        let host = self.base_url.authority();
        let why = format!("{host} answered {status}: {:?}", errors.join("; "));
        let is_cluster = self.foreign_to.is_none();
        Err(match status {
            StatusCode::GONE => Fault::Fenced,
            // Denied locks succeed and keep nobody out, so a proxy's refusal must not pass for one.
            StatusCode::FORBIDDEN if is_cluster && !errors.is_empty() => Fault::Denied(why),
            StatusCode::UNAUTHORIZED => {
                let variable = if is_cluster { "ARVADOS_API_TOKEN" } else { CREDENTIAL };
                Fault::Refused(format!("{why}. Check that {variable} is right and has not expired"))
            }
            StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => Fault::Unanswered(why),
            _ if status.is_server_error() => Fault::Unanswered(why),
            _ => Fault::Refused(why),
        })
    }

    async fn on_session(&self, method: Method, session: &str) -> Result<(), Fault> {
        let request = self.request(method, &format!("{}/{session}", wire::SESSIONS));
        self.send(request).await.map(|IgnoredAny| ())
    }
}

#[async_trait]
impl Service for Remote {
    async fn open(&self, lease: Duration) -> Result<(String, Duration), Fault> {
        let open = Open { lease_seconds: Some(lease.as_secs()) };
        let opened: Opened =
            self.send(self.request(Method::POST, wire::SESSIONS).json(&open)).await?;
        Ok((opened.session, lease.min(Duration::from_secs(opened.lease_seconds))))
    }

    async fn renew(&self, session: &str) -> Result<(), Fault> {
        self.on_session(Method::PUT, session).await
    }

    async fn close(&self, session: &str) -> Result<(), Fault> {
        self.on_session(Method::DELETE, session).await
    }

    async fn declare(&self, caller: Caller<'_>, claims: &Declaration) -> Result<Verdict, Fault> {
        let request = self.ask(wire::CLAIM, caller, claims.locks(), claims.may_queue());
        Verdict::of(claims, &self.send::<Statuses>(request).await?.statuses)
    }

    async fn wait(&self, caller: Caller<'_>, request: &Request) -> Result<Turn, Fault> {
        loop {
            let poll = self.ask(wire::WAIT, caller, vec![request.lock.clone()], false);
            match self.send::<Statuses>(poll.timeout(wire::LONG_POLL + ATTEMPT)).await?.statuses[..]
            {
                [Status::Granted] => return Ok(Turn::Granted),
                [Status::Queued] => {}
                _ => return Ok(Turn::TryAgain),
            }
        }
    }

    async fn blocker(&self, caller: Caller<'_>, lock: &Holder) -> Result<Option<Holder>, Fault> {
        let request = self.ask(wire::TEST, caller, vec![lock.clone()], false);
        Ok(self.send::<Blocker>(request).await?.blocker)
    }
}
