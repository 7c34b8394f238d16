//! Requests to the API server.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, stream};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, RequestBuilder};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use url::Url;

use super::http::{Http, Reply, host_of, join};
use super::{Cluster, Error, Retry, Settings};

const DISCOVERY: &str = "/discovery/v1/apis/arvados/v1/rest";
/// Proxies limit a URL's length, so a longer query goes in the body.
const LONGEST_QUERY: usize = 1000;

/// When a failed request may be sent again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resend {
    /// After any transient failure: repeating it is harmless.
    Always,
    /// Only if it provably did not reach the application. Once sent it is never timed out or
    /// cancelled, because Arvados goes on with an abandoned update and no longer holds its lock.
    IfUnsent,
}

/// A client for one cluster and one token. Clones share their connections.
///
/// A path is relative to `/arvados/v1/` unless it starts with `/`.
#[derive(Clone)]
pub struct Api {
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) retry: Retry,
    cluster: Arc<Cluster>,
}

pub(super) struct Endpoint {
    pub http: Http,
    settings: Settings,
}

impl Api {
    pub async fn connect(settings: &Settings, retries: u32) -> Result<Self, Error> {
        Self::connect_with(settings, Retry::new(retries)).await
    }

    /// Reads the discovery document. A host that cannot be reached now is most likely mistyped,
    /// so that fails at once. A silent one may only have a long queue, as when many jobs start.
    pub async fn connect_with(settings: &Settings, retry: Retry) -> Result<Self, Error> {
        let endpoint = Endpoint { http: Http::new(settings)?, settings: settings.clone() };
        let attempt =
            |patience| endpoint.exchange(endpoint.read(DISCOVERY, &Value::Null), patience);
        let was_reached = |error: &Error| !matches!(error, Error::Unreachable { .. });
        let cluster = retry.run(attempt, was_reached).await.map_err(|error| match error {
            Error::BadReply { host, cause } => Error::NotArvados { host, cause },
            Error::Status { host, status: status @ (300..=400 | 404), .. } => {
                let cause = format!("it answered {status} for the discovery document");
                Error::NotArvados { host, cause }
            }
            other => other,
        })?;
        Ok(Self { endpoint: Arc::new(endpoint), retry, cluster: Arc::new(cluster) })
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub fn settings(&self) -> &Settings {
        &self.endpoint.settings
    }

    /// The connection pool, for other services that share the TLS settings. It adds no token.
    pub fn client(&self) -> &reqwest::Client {
        &self.endpoint.http.client
    }

    /// The same client, persisting for another number of retries.
    pub(super) fn with_retries(&self, retries: u32) -> Self {
        Self { retry: Retry { retries, ..self.retry }, ..self.clone() }
    }

    /// The pauses between attempts, for callers with a retry loop of their own.
    pub fn backoff(&self) -> impl Iterator<Item = Duration> + Send + use<> {
        self.retry.pauses()
    }

    /// Reads `path`. `params` is a JSON object.
    pub async fn get<T: DeserializeOwned>(&self, path: &str, params: Value) -> Result<T, Error> {
        let attempt =
            |patience| self.endpoint.exchange(self.endpoint.read(path, &params), patience);
        self.retry.run(attempt, |_| true).await
    }

    /// Reads `path` piece by piece. Nothing is retried once the body has begun.
    pub async fn get_stream(
        &self,
        path: &str,
        params: Value,
    ) -> Result<impl Stream<Item = Result<Bytes, Error>> + Send + Unpin + use<>, Error> {
        let attempt =
            |patience| self.endpoint.http.send(self.endpoint.read(path, &params), patience);
        let reply = self.retry.run(attempt, |_| true).await?;
        Ok(Box::pin(stream::try_unfold(reply, |mut reply: Reply| async {
            Ok(reply.chunk().await?.map(|chunk| (chunk, reply)))
        })))
    }

    /// Sends `body` as JSON.
    pub async fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
        resend: Resend,
    ) -> Result<T, Error> {
        let body =
            serde_json::to_vec(body).map_err(|error| Error::Unsendable(error.to_string()))?;
        if body.len() > self.cluster.max_request_size {
            return Err(Error::TooLarge { size: body.len(), limit: self.cluster.max_request_size });
        }
        let body = Bytes::from(body);
        let attempt = |patience| {
            let request = self.endpoint.http.request(method.clone(), self.endpoint.url(path));
            let request = request.header(CONTENT_TYPE, "application/json").body(body.clone());
            async move {
                match resend {
                    Resend::Always => self.endpoint.exchange(request, patience).await,
                    Resend::IfUnsent => self.endpoint.exchange_to_the_end(request).await,
                }
            }
        };
        let mut in_doubt = false;
        let may_resend = |error: &Error| {
            in_doubt |= error.may_have_applied();
            resend == Resend::Always || !in_doubt
        };
        match self.retry.run(attempt, may_resend).await {
            Err(last) if in_doubt && !last.may_have_applied() => Err(Error::InDoubt(last.into())),
            outcome => outcome,
        }
    }
}

impl Endpoint {
    fn url(&self, path: &str) -> Url {
        match path.strip_prefix('/') {
            Some(absolute) => join(&self.settings.base_url, absolute.split('/')),
            None => {
                join(&self.settings.base_url, ["arvados", "v1"].into_iter().chain(path.split('/')))
            }
        }
    }

    fn read(&self, path: &str, params: &Value) -> RequestBuilder {
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        for (name, value) in params.as_object().unwrap_or(&Map::new()) {
            match value {
                Value::Null => continue,
                Value::String(text) => query.append_pair(name, text),
                other => query.append_pair(name, &other.to_string()),
            };
        }
        let (query, mut url) = (query.finish(), self.url(path));
        if query.len() > LONGEST_QUERY {
            return (self.http.request(Method::POST, url))
                .header("X-Http-Method-Override", "GET")
                .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                .body(query);
        }
        url.set_query(Some(query.as_str()).filter(|query| !query.is_empty()));
        self.http.request(Method::GET, url)
    }

    async fn body_of(&self, request: RequestBuilder, patience: Duration) -> Result<Vec<u8>, Error> {
        self.http.send(request, patience).await?.body_within(usize::MAX).await
    }

    async fn exchange<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
        patience: Duration,
    ) -> Result<T, Error> {
        self.parse(&self.body_of(request, patience).await?)
    }

    /// Runs in a task of its own, which outlives a caller that gives up.
    async fn exchange_to_the_end<T: DeserializeOwned>(
        self: &Arc<Self>,
        request: RequestBuilder,
    ) -> Result<T, Error> {
        let endpoint = self.clone();
        let task = tokio::spawn(async move { endpoint.body_of(request, Duration::MAX).await });
        self.parse(&task.await.map_err(|stopped| self.bad_reply(&stopped.to_string()))??)
    }

    /// An empty body reads as `null`.
    fn parse<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T, Error> {
        serde_json::from_slice(if body.is_empty() { b"null" } else { body })
            .map_err(|error| self.bad_reply(&error.to_string()))
    }

    pub fn bad_reply(&self, cause: &str) -> Error {
        Error::BadReply { host: host_of(&self.settings.base_url), cause: self.http.redact(cause) }
    }
}
