//! The cluster's stream of changes, kept connected for as long as anyone holds it.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures::{SinkExt, StreamExt};
use reqwest::Upgraded;
use reqwest::header::{CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE};
use serde_json::{Value, json};
use tokio::sync::broadcast;
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use super::http::{host_of, root_cause};
use super::{Api, Error};

/// A subscriber that falls further behind is told that it lagged, which amounts to a gap.
const BACKLOG: usize = 4096;
/// A connection that lasted this long starts the pauses between reconnections afresh.
const SETTLED: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Changed {
        uuid: String,
        /// The object's owner, and its former one if it moved.
        owners: Vec<String>,
        /// Whether the listings of its owners may have changed.
        moved: bool,
        portable_data_hash: Option<String>,
        /// The collection's version on a keepfs server.
        version: Option<u64>,
    },
    /// Events flow from now on, and earlier ones may have been missed.
    Gap,
}

#[derive(Clone)]
pub struct Events {
    shared: Arc<Shared>,
    listener: Option<Arc<AbortOnDropHandle<()>>>,
}

struct Shared {
    sender: broadcast::Sender<Event>,
    flowing: AtomicBool,
}

impl Events {
    /// Connects in the background. On a cluster with no websocket, events never flow.
    pub fn start(api: &Api) -> Self {
        let sender = broadcast::Sender::new(BACKLOG);
        let shared = Arc::new(Shared { sender, flowing: AtomicBool::new(false) });
        let listener = api.cluster().websocket_url.as_ref().and_then(http_url).map(|url| {
            let listener = Listener { api: api.clone(), url, shared: shared.clone() };
            Arc::new(AbortOnDropHandle::new(tokio::spawn(listener.run())))
        });
        Self { shared, listener }
    }

    /// Stops listening, for all clones.
    pub fn stop(&self) {
        self.listener.iter().for_each(|listener| listener.abort());
        self.shared.flowing.store(false, Ordering::Release);
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.shared.sender.subscribe()
    }

    /// Whether a change would be announced now. If not, the caller has to poll.
    pub fn is_flowing(&self) -> bool {
        self.shared.flowing.load(Ordering::Acquire)
    }
}

/// The handshake is an HTTP request, so it can share the API's TLS and proxy settings.
fn http_url(websocket: &Url) -> Option<Url> {
    let mut url = websocket.clone();
    url.set_scheme(if matches!(url.scheme(), "ws" | "http") { "http" } else { "https" }).ok()?;
    Some(url)
}

struct Listener {
    api: Api,
    url: Url,
    shared: Arc<Shared>,
}

impl Listener {
    async fn run(self) {
        let endless = self.api.with_retries(u32::MAX);
        let mut pauses = endless.backoff();
        let mut is_news = true;
        loop {
            let started = Instant::now();
            let Err(error) = self.listen().await;
            // The first request reports a wrong token.
            is_news &= !matches!(error, Error::BadToken { .. });
            if self.shared.flowing.swap(false, Ordering::AcqRel) || is_news {
                tracing::info!("no events, so polling for changes until they are back: {error}");
                is_news = false;
                if started.elapsed() > SETTLED {
                    pauses = endless.backoff();
                }
            }
            tokio::time::sleep(pauses.next().unwrap_or(SETTLED)).await;
        }
    }

    async fn connect(&self) -> Result<WebSocketStream<Upgraded>, Error> {
        let http = &self.api.endpoint.http;
        let request = (http.client.get(self.url.clone()))
            .query(&[("api_token", http.token.expose())])
            .header(CONNECTION, "Upgrade")
            .header(UPGRADE, "websocket")
            .header(SEC_WEBSOCKET_VERSION, "13")
            .header(SEC_WEBSOCKET_KEY, generate_key());
        let reply = http.send(request, self.api.retry.patience).await?;
        let stream =
            reply.response.upgrade().await.map_err(|error| self.lost(root_cause(&error)))?;
        Ok(WebSocketStream::from_raw_socket(stream, Role::Client, None).await)
    }

    async fn listen(&self) -> Result<Infallible, Error> {
        let mut socket = self.connect().await?;
        let filters = json!([["event_type", "in", ["create", "update", "delete"]]]);
        // No `last_log_id`: the gap makes everyone catch up anyway. Arvados would replay ten minutes
        // of the whole cluster's log, answering no ping meanwhile, and not say what it left out.
        let subscribe = json!({"method": "subscribe", "filters": filters});
        socket
            .send(Message::text(subscribe.to_string()))
            .await
            .map_err(|error| self.lost(error))?;
        // The server's own keepalive comes once a minute, too seldom to notice a dead stream
        // before a poll would be due.
        let quiet = self.api.retry.patience / 4;
        loop {
            let received = match timeout(quiet, socket.next()).await {
                Ok(received) => received,
                Err(_) => {
                    let ping = Message::Ping(Default::default());
                    socket.send(ping).await.map_err(|error| self.lost(error))?;
                    let silent = Error::Silent { host: host_of(&self.url), waited: quiet * 2 };
                    timeout(quiet, socket.next()).await.map_err(|_| silent)?
                }
            };
            let message = received.ok_or_else(|| self.lost("the server closed the stream"))?;
            let data = message.map_err(|error| self.lost(error))?.into_data();
            self.hear(&serde_json::from_slice(&data).unwrap_or_default())?;
        }
    }

    fn hear(&self, message: &Value) -> Result<(), Error> {
        let event = match (message["status"].as_u64(), message["object_uuid"].as_str()) {
            (Some(200), _) => {
                self.shared.flowing.store(true, Ordering::Release);
                Event::Gap
            }
            (Some(status), _) => return Err(self.lost(format!("subscribing gave {status}"))),
            (None, Some(uuid)) => change(uuid, message),
            (None, None) => return Ok(()),
        };
        // Having no subscriber yet is no failure.
        self.shared.sender.send(event).ok();
        Ok(())
    }

    fn lost(&self, cause: impl ToString) -> Error {
        Error::Interrupted { host: host_of(&self.url), cause: cause.to_string() }
    }
}

fn change(uuid: &str, message: &Value) -> Event {
    let text = |value: &Value| value.as_str().map(str::to_owned);
    let old = &message["properties"]["old_attributes"];
    let new = &message["properties"]["new_attributes"];
    let owners = [&message["object_owner_uuid"], &new["owner_uuid"], &old["owner_uuid"]];
    let mut owners: Vec<_> = owners.into_iter().filter_map(text).collect();
    owners.dedup();
    Event::Changed {
        uuid: uuid.to_owned(),
        owners,
        moved: !(old.is_object() && new.is_object())
            || ["name", "owner_uuid", "is_trashed"].iter().any(|key| old[key] != new[key]),
        portable_data_hash: text(&new["portable_data_hash"]),
        version: new["keepfs_version"].as_u64(),
    }
}
