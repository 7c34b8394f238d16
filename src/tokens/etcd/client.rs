//! etcd's JSON API, over whichever member answers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use reqwest::StatusCode;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;
use url::Url;

use crate::tokens::http::{is_this_host, unanswered};
use crate::tokens::service::Fault;

/// A member that is frozen, or whose leader has died, says nothing for seconds. This leaves time to
/// try several others.
const ATTEMPT: Duration = Duration::from_millis(1250);

/// How long the list of members is trusted while the one in use answers.
const MEMBERS_AGE: Duration = Duration::from_secs(30);

/// etcd refuses values over 1.5 MiB, and ours are far smaller.
const MAX_EVENT_BYTES: usize = 4 << 20;

/// The fields that we read of any reply. etcd leaves out those that are zero or empty.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Reply {
    pub header: Header,
    #[serde(rename = "ID", deserialize_with = "number")]
    pub id: u64,
    #[serde(rename = "TTL", deserialize_with = "number")]
    pub ttl: u64,
    pub succeeded: bool,
    pub responses: Vec<Reply>,
    pub response_range: Option<Box<Reply>>,
    pub kvs: Vec<KeyValue>,
    pub events: Vec<Event>,
    canceled: bool,
    members: Vec<Member>,
    /// Calls that stream wrap each reply in this.
    result: Option<Box<Reply>>,
    error: Value,
    code: u8,
    message: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Header {
    #[serde(deserialize_with = "number")]
    pub revision: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct KeyValue {
    #[serde(deserialize_with = "text")]
    pub key: String,
    /// Empty in the event of a deletion.
    #[serde(deserialize_with = "text")]
    pub value: String,
    #[serde(deserialize_with = "number")]
    pub mod_revision: u64,
}

#[derive(Deserialize)]
pub struct Event {
    pub kv: KeyValue,
}

#[derive(Deserialize)]
struct Member {
    #[serde(default, rename = "clientURLs")]
    client_urls: Vec<String>,
}

fn number<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
}

fn text<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let bytes = BASE64_STANDARD.decode(String::deserialize(from)?);
    String::from_utf8(bytes.map_err(serde::de::Error::custom)?).map_err(serde::de::Error::custom)
}

pub fn encode(text: &str) -> String {
    BASE64_STANDARD.encode(text)
}

fn decode(member: &Url, status: StatusCode, body: &[u8]) -> Result<Reply, Fault> {
    let host = member.authority();
    let strange =
        || Fault::Unanswered(format!("{host} does not answer as etcd's gateway does ({status})"));
    let mut reply: Reply = serde_json::from_slice(body).map_err(|_| strange())?;
    let why = |message| format!("etcd at {host} says {message:?}");
    // The codes are gRPC's: 3 is a bad argument, 5 not found, 7 and 16 no permission.
    match reply.code {
        0 if !reply.error.is_null() => {
            Err(Fault::Unanswered(why(reply.error["message"].as_str().unwrap_or_default())))
        }
        // Every field is optional, so a load balancer's error would read as an empty answer.
        0 if !status.is_success() => Err(strange()),
        0 => Ok(reply.result.take().map_or(reply, |result| *result)),
        5 if reply.message.contains("lease not found") => Err(Fault::Fenced),
        3 | 7 | 16 => Err(Fault::Refused(why(&reply.message))),
        _ => Err(Fault::Unanswered(why(&reply.message))),
    }
}

pub struct Client {
    http: reqwest::Client,
    given: Vec<Url>,
    /// Those given, then those that the cluster has named.
    members: Mutex<Vec<Url>>,
    learned_at: Mutex<Option<Instant>>,
    current: watch::Sender<Url>,
}

impl Client {
    /// `given` is not empty.
    pub fn new(http: reqwest::Client, given: Vec<Url>) -> Self {
        let current = watch::Sender::new(given[0].clone());
        Self { http, members: given.clone().into(), given, learned_at: None.into(), current }
    }

    /// One attempt. If it goes unanswered, the next goes to another member.
    pub async fn call(&self, method: &str, body: &Value) -> Result<Reply, Fault> {
        let member = self.current.borrow().clone();
        let request = self.request(&member, method, body).timeout(ATTEMPT);
        let exchange = async {
            let response = request.send().await?;
            let (status, body) = (response.status(), response.bytes().await?);
            // A call that streams may follow its reply with a line that says it has ended.
            let first_line = body.split(|byte| *byte == b'\n').next().unwrap_or_default();
            Ok(decode(&member, status, first_line))
        };
        let reply = exchange.await.unwrap_or_else(|error| Err(unanswered(&member, error)));
        if let Err(Fault::Unanswered(_)) = reply {
            self.leave(&member);
        }
        reply
    }

    /// The changes to `key` from now on. The stream ends if the watch breaks, or if any call finds
    /// its member unanswering: a frozen member looks like a quiet one.
    pub async fn watch(
        &self,
        key: &str,
    ) -> Result<impl Stream<Item = Event> + Send + Unpin + use<>, Fault> {
        let mut current = self.current.subscribe();
        let member = current.borrow_and_update().clone();
        let request =
            self.request(&member, "watch", &json!({"create_request": {"key": encode(key)}}));
        let created = async {
            let response = request.send().await.ok()?;
            let (from, status) = (member.clone(), response.status());
            let bytes = response.bytes_stream().map_err(std::io::Error::other);
            let codec = LinesCodec::new_with_max_length(MAX_EVENT_BYTES);
            let replies =
                FramedRead::new(StreamReader::new(bytes), codec).scan((), move |(), line| {
                    let reply = line.ok().and_then(|it| decode(&from, status, it.as_bytes()).ok());
                    std::future::ready(reply.filter(|reply| !reply.canceled))
                });
            let mut replies = Box::pin(replies);
            replies.next().await.map(|_| replies)
        };
        let Ok(Some(replies)) = tokio::time::timeout(ATTEMPT, created).await else {
            self.leave(&member);
            return Err(Fault::Unanswered(format!("{} starts no watch", member.authority())));
        };
        let events = replies.flat_map(|reply| futures::stream::iter(reply.events));
        Ok(events.take_until(Box::pin(async move { current.changed().await })))
    }

    /// Learns, in the background, of members that have joined and forgets those that have left.
    pub fn learn_members(self: &Arc<Self>) {
        let mut learned_at = self.learned_at.lock();
        if learned_at.is_some_and(|then| then.elapsed() < MEMBERS_AGE) {
            return;
        }
        *learned_at = Some(Instant::now());
        let client = self.clone();
        tokio::spawn(async move {
            let Ok(reply) = client.call("cluster/member/list", &json!({})).await else { return };
            let mut members = client.given.clone();
            for url in reply.members.iter().flat_map(|member| &member.client_urls) {
                // By default a member calls itself localhost, which from afar is someone else.
                let is_like = |url: &Url, given: &Url| {
                    url.scheme() == given.scheme() && (is_this_host(given) || !is_this_host(url))
                };
                if let Ok(url) = Url::parse(url)
                    && client.given.iter().all(|given| is_like(&url, given))
                    && !members.contains(&url)
                {
                    members.push(url);
                }
            }
            *client.members.lock() = members;
        });
    }

    fn request(&self, member: &Url, method: &str, body: &Value) -> reqwest::RequestBuilder {
        let mut url = member.clone();
        url.set_path(&format!("/v3/{method}"));
        // With this header a member that has no leader refuses at once, and ends its watches.
        self.http.post(url).header("Grpc-Metadata-Hasleader", "true").json(body)
    }

    fn leave(&self, failed: &Url) {
        *self.learned_at.lock() = None;
        let members = self.members.lock();
        self.current.send_if_modified(|current| {
            let next = members.iter().skip_while(|member| *member != failed).nth(1);
            let next = next.unwrap_or(&members[0]);
            current == failed && std::mem::replace(current, next.clone()) != *next
        });
    }
}
