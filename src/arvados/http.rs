//! One HTTP exchange: the connection pool, the token, time limits, and failures as [`Error`]s.

use std::error::Error as StdError;
use std::time::{Duration, SystemTime};
use std::{fs, io, iter};

use bytes::Bytes;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Certificate, Client, Method, RequestBuilder, Response, redirect};
use serde::Deserialize;
use url::{Position, Url};

use super::settings::is_loopback;
use super::{Error, Secret, Settings};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Shorter than servers keep an idle connection, so that no update is sent on one that is closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(25);
/// Idle connections hold descriptors and buffers.
const IDLE_CONNECTIONS: usize = 16;
/// With probes 15 s apart, a peer that has vanished is given up after about two minutes.
const KEEPALIVE_PROBES: u32 = 8;
const ARVADOS_AUTHORITIES: &str = "/etc/arvados/ca-certificates.crt";
const LONGEST_ERROR_BODY: usize = 16 << 10;
/// The controller gives the cause last, after a URL with up to 1,000 bytes of query.
const LONGEST_MESSAGE: usize = 2000;

#[derive(Clone)]
pub(super) struct Http {
    pub client: Client,
    pub token: Secret,
}

/// A successful reply whose body is still to be read.
pub(super) struct Reply {
    pub response: Response,
    host: String,
    patience: Duration,
}

impl Http {
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        let unsendable = |error: reqwest::Error| Error::Unsendable(root_cause(&error));
        let mut builder = Client::builder()
            .user_agent(concat!("keepfs/", env!("CARGO_PKG_VERSION")))
            .http1_only()
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(IDLE_CONNECTIONS)
            .tcp_keepalive_retries(KEEPALIVE_PROBES)
            // The default would hang up on an update that a busy server is slow to read.
            .tcp_user_timeout(None);
        if is_loopback(&settings.base_url) {
            builder = builder.no_proxy();
        }
        // Loading the system's authorities takes longer than all the rest of starting.
        if settings.insecure {
            builder = builder.tls_danger_accept_invalid_certs(true);
        } else if settings.base_url.scheme() == "http" {
            builder = builder.tls_certs_only([]);
        } else if let Ok(pem) = fs::read(ARVADOS_AUTHORITIES) {
            let authorities = Certificate::from_pem_bundle(&pem).map_err(unsendable)?;
            builder = builder.tls_certs_merge(authorities);
        }
        Ok(Self { client: builder.build().map_err(unsendable)?, token: settings.token.clone() })
    }

    pub fn request(&self, method: Method, url: Url) -> RequestBuilder {
        self.client.request(method, url).bearer_auth(self.token.expose())
    }

    /// Sends a request, giving the server `patience` to answer and to send each part of the body.
    pub async fn send(&self, request: RequestBuilder, patience: Duration) -> Result<Reply, Error> {
        self.send_until(request, patience, tokio::time::sleep(patience)).await
    }

    /// As [`Http::send`], but the wait for the answer ends when `stalled` does.
    pub async fn send_until(
        &self,
        request: RequestBuilder,
        patience: Duration,
        stalled: impl Future<Output = ()>,
    ) -> Result<Reply, Error> {
        let request = request.build_split().1;
        let request = request.map_err(|error| Error::Unsendable(root_cause(&error)))?;
        let host = host_of(request.url());
        let response = tokio::select! {
            sent = self.client.execute(request) => sent.map_err(|error| failure(&host, &error))?,
            () = stalled => return Err(Error::Silent { host, waited: patience }),
        };
        let status = response.status();
        let mut reply = Reply { response, host, patience };
        if status.is_success() || status.is_informational() {
            return Ok(reply);
        }
        let retry_after = retry_after(reply.response.headers());
        // A body that broke off must not pass for an empty one, which says "never started".
        let body = reply.body_within(LONGEST_ERROR_BODY).await;
        let message = body.map_or_else(|error| error.to_string(), |body| self.message_in(&body));
        let host = reply.host;
        Err(match status.as_u16() {
            401 => Error::BadToken { host, message },
            status => Error::Status { host, status, message, retry_after },
        })
    }

    /// What an error's body says, without the secrets that servers like to quote.
    fn message_in(&self, body: &[u8]) -> String {
        #[derive(Deserialize)]
        struct Errors {
            errors: Vec<String>,
        }
        let text = match serde_json::from_slice::<Errors>(body) {
            Ok(parsed) => parsed.errors.join("; "),
            Err(_) => String::from_utf8_lossy(body).into_owned(),
        };
        self.redact(text.trim())
    }

    /// Replaces the token, and anything as long as a signature's 40 hex digits.
    pub fn redact(&self, text: &str) -> String {
        let token = self.token.expose();
        let secret = token.split('/').nth(2).filter(|secret| !secret.is_empty()).unwrap_or(token);
        text.split_inclusive(|letter: char| !letter.is_ascii_alphanumeric())
            .flat_map(|piece| {
                let word = piece.trim_end_matches(|letter: char| !letter.is_ascii_alphanumeric());
                let hex_digits = word.bytes().rev().take_while(u8::is_ascii_hexdigit).count();
                [if hex_digits >= 40 { "<hidden>" } else { word }, &piece[word.len()..]]
            })
            .collect::<String>()
            .replace(secret, "<hidden>")
            .chars()
            .take(LONGEST_MESSAGE)
            .collect()
    }
}

impl Reply {
    pub fn host(&self) -> String {
        self.host.clone()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        match tokio::time::timeout(self.patience, self.response.chunk()).await {
            Ok(chunk) => chunk.map_err(|error| failure(&self.host, &error)),
            Err(_) => Err(Error::Silent { host: self.host(), waited: self.patience }),
        }
    }

    /// The body, or its beginning if it is much longer than `limit`.
    pub async fn body_within(&mut self, limit: usize) -> Result<Vec<u8>, Error> {
        let mut body = Vec::new();
        while body.len() <= limit
            && let Some(chunk) = self.chunk().await?
        {
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    }
}

pub(super) fn host_of(url: &Url) -> String {
    url[Position::BeforeHost..Position::AfterPort].to_owned()
}

/// `base` with more path segments, each escaped as need be.
pub(super) fn join<'a>(base: &Url, segments: impl IntoIterator<Item = &'a str>) -> Url {
    let mut url = base.clone();
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(segments);
    }
    url
}

fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    // An `io::Error` skips the error that it wraps when asked for its source.
    iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

/// The innermost cause says what happened, and unlike the outermost it quotes no URL.
pub fn root_cause(error: &reqwest::Error) -> String {
    causes(error).skip(1).last().map_or_else(|| "the request failed".into(), ToString::to_string)
}

fn failure(host: &str, error: &reqwest::Error) -> Error {
    let (host, cause) = (host.to_owned(), root_cause(error));
    let is_untrusted = |cause: &(dyn StdError + 'static)| {
        matches!(cause.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
    };
    if causes(error).any(is_untrusted) {
        Error::Untrusted { host, cause }
    } else if error.is_connect() && error.is_timeout() {
        Error::Unreachable { host, cause: format!("no connection within {CONNECT_TIMEOUT:?}") }
    } else if error.is_connect() {
        Error::Unreachable { host, cause }
    } else {
        Error::Interrupted { host, cause }
    }
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    text.parse().map(Duration::from_secs).ok().or_else(|| {
        let then = httpdate::parse_http_date(text).ok()?;
        Some(then.duration_since(SystemTime::now()).unwrap_or_default())
    })
}
