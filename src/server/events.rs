//! The websocket on which clients hear of changes to what they may read.

use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::extract::ws::{self, WebSocket, WebSocketUpgrade};
use axum::response::Response;
use axum::routing::get;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, interval_at, timeout};

use super::catalog::access::{Level, Standing};
use super::catalog::kinds::{Kind, format_time};
use super::db::{Message, Notice, SECOND, now, sql};
use super::{Caller, Error, Result, Server, ids};

/// How far back a client can ask for the events that it missed.
pub const REPLAYED_FOR: i64 = 600 * SECOND;
const KEEPALIVE: Duration = Duration::from_secs(30);
const MAX_MESSAGE: usize = 64 << 10;
const MAX_SUBSCRIPTIONS: usize = 100;
const EVENT_TYPES: [&str; 3] = ["create", "update", "delete"];

pub fn routes() -> Router<Server> {
    Router::new().route("/websocket", get(connect))
}

async fn connect(
    State(server): State<Server>,
    caller: Result<Caller>,
    upgrade: WebSocketUpgrade,
) -> Result<Response> {
    let caller = match caller {
        // Arvados lets anybody connect, and tells them nothing.
        Err(Error::Refused(..)) if server.stock => None,
        caller => Some(caller?),
    };
    let upgrade = upgrade.read_buffer_size(4096).max_frame_size(MAX_MESSAGE);
    Ok(upgrade.max_message_size(MAX_MESSAGE).on_upgrade(async move |socket| {
        let stopping = server.stopping.clone();
        let client = Client { server, caller, socket, subscriptions: Vec::new(), sent: 0 };
        if let Some(Err(error)) = stopping.run_until_cancelled(client.run()).await {
            tracing::debug!("an event stream ended: {error}");
        }
    }))
}

#[derive(Deserialize)]
struct Request {
    method: String,
    filters: Option<Vec<(String, String, Value)>>,
    last_log_id: Option<i64>,
}

struct Client {
    server: Server,
    caller: Option<Caller>,
    socket: WebSocket,
    /// The filters of each.
    subscriptions: Vec<Vec<(String, String, Value)>>,
    sent: u64,
}

impl Client {
    /// A client that may have missed an event is hung up on, which tells it so.
    async fn run(mut self) -> Result<()> {
        let mut notices = self.server.db.subscribe();
        let mut keepalive = interval_at(Instant::now() + KEEPALIVE, KEEPALIVE);
        loop {
            tokio::select! {
                notice = notices.recv() => match notice {
                    Ok(Message::Notice(notice)) => self.offer(&notice).await?,
                    Ok(Message::Gap) | Err(_) => return Ok(()),
                },
                message = self.socket.recv() => match message {
                    Some(Ok(ws::Message::Ping(_) | ws::Message::Pong(_) | ws::Message::Close(_))) => {}
                    Some(Ok(message)) => self.obey(&message.into_data()).await?,
                    _ => return Ok(()),
                },
                _ = keepalive.tick() => self.send(json!({})).await?,
            }
        }
    }

    async fn obey(&mut self, message: &[u8]) -> Result<()> {
        let Ok(Request { method, filters, last_log_id }) = serde_json::from_slice(message) else {
            return self.send(json!({"status": 400})).await;
        };
        let filters = filters.unwrap_or_default();
        match (method.as_str(), self.subscriptions.iter().position(|known| *known == filters)) {
            ("subscribe", _) if self.subscriptions.len() < MAX_SUBSCRIPTIONS => {
                self.subscriptions.push(filters);
            }
            ("unsubscribe", Some(index)) => drop(self.subscriptions.remove(index)),
            _ => return self.send(json!({"status": 400})).await,
        }
        self.send(json!({"status": 200})).await?;
        let Some(mut last) = last_log_id.filter(|last| *last > 0) else { return Ok(()) };
        loop {
            let missed = sql!(Notice::SELECT).append(sql!(
                " WHERE id > ? AND created_at > ? ORDER BY id LIMIT 1000",
                last,
                now() - REPLAYED_FOR
            ));
            let rows = self.server.db.query().fetch(missed).await?;
            if rows.is_empty() {
                return Ok(());
            }
            for notice in rows.iter().map(Notice::from_row).collect::<Result<Vec<_>>>()? {
                self.offer(&notice).await?;
                last = notice.id;
            }
        }
    }

    /// As in Arvados, only a filter on the event's type counts.
    fn wants(&self, topic: &str) -> bool {
        let admits = |(attribute, operator, types): &(String, String, Value)| {
            (attribute.as_str(), operator.as_str()) != ("event_type", "in")
                || types.as_array().is_none_or(|types| types.iter().any(|each| each == topic))
        };
        EVENT_TYPES.contains(&topic)
            && self.subscriptions.iter().any(|filters| filters.iter().all(admits))
    }

    async fn offer(&mut self, notice: &Notice) -> Result<()> {
        let Some(caller) = self.caller.as_ref().filter(|_| self.wants(&notice.topic)) else {
            return Ok(());
        };
        let (mut session, user) = (self.server.db.query(), &caller.user_uuid);
        let standing =
            Standing::of(&mut session, user, &notice.subject, &notice.owner_uuid).await?;
        if !standing.allows(Level::Read) {
            return Ok(());
        }
        self.sent += 1;
        let event = json!({
            "msgID": self.sent,
            "id": notice.id,
            "uuid": format!("{}-{}-{:015}", self.server.facts.cluster_id, ids::LOG, notice.id),
            "event_type": notice.topic,
            "event_at": format_time(notice.created_at),
            "object_uuid": notice.subject,
            "object_owner_uuid": notice.owner_uuid,
            "object_kind": Kind::of_uuid(&notice.subject).map(Kind::label),
            "properties": notice.body.parse::<Value>().ok(),
        });
        self.send(event).await
    }

    async fn send(&mut self, message: Value) -> Result<()> {
        if let Some(caller) = &self.caller {
            self.server.reauthenticate(caller).await?;
        }
        let sent = timeout(KEEPALIVE, self.socket.send(ws::Message::text(message.to_string())));
        sent.await.ok().and_then(Result::ok).ok_or(Error::Interrupted)
    }
}
