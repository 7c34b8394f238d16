//! Notices between the processes that share a database. A notice is a row, written by the
//! transaction that it tells of, so none is sent for work that was undone.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use sqlx::postgres::PgListener;
use sqlx::{Executor, PgPool};
use tokio::sync::broadcast;
use tokio::time::timeout;

use super::{Db, Row, Sql, now, sql};
use crate::server::Result;

/// SQLite cannot wake another process. One that has just spoken is likely to speak again soon.
const POLL_INTERVALS: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(50));
/// A connection that is silent for this long is asked whether it is alive.
const QUIET: Duration = Duration::from_secs(15);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub struct Notice {
    pub id: i64,
    pub created_at: i64,
    /// `create`, `update` and `delete` are the events that clients see. Other topics stay inside.
    pub topic: String,
    pub subject: String,
    pub owner_uuid: String,
    pub body: String,
}

#[derive(Clone, Debug)]
pub enum Message {
    Notice(Arc<Notice>),
    /// Notices may have been missed. A receiver that lags must assume the same.
    Gap,
}

impl Notice {
    pub const SELECT: &str = "SELECT id, created_at, topic, subject, owner_uuid, body FROM notices";

    pub fn new(topic: &str, subject: &str) -> Self {
        let (topic, subject) = (topic.to_owned(), subject.to_owned());
        let (owner_uuid, body) = Default::default();
        Self { id: 0, created_at: now(), topic, subject, owner_uuid, body }
    }

    pub fn from_row(row: &Row) -> Result<Self> {
        Ok(Self {
            id: row.get(0)?,
            created_at: row.get(1)?,
            topic: row.get(2)?,
            subject: row.get(3)?,
            owner_uuid: row.get(4)?,
            body: row.get(5)?,
        })
    }
}

#[derive(Clone)]
pub(super) struct Bus {
    /// Names this process, whose own notices need not come back from the database.
    origin: i64,
    sender: broadcast::Sender<Message>,
}

impl Bus {
    pub fn new() -> Self {
        Self { origin: rand::random(), sender: broadcast::Sender::new(4096) }
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Message> {
        self.sender.subscribe()
    }

    pub fn deliver(&self, notice: Notice) {
        let _ = self.sender.send(Message::Notice(Arc::new(notice)));
    }

    /// The statement that stores a notice and returns its id.
    pub fn insert(&self, notice: &Notice, postgres: bool) -> Sql {
        let insert = sql!(
            "INSERT INTO notices (origin, created_at, topic, subject, owner_uuid, body)
             VALUES (?, ?, ?, ?, ?, ?) RETURNING id",
            self.origin,
            notice.created_at,
            &notice.topic,
            &notice.subject,
            &notice.owner_uuid,
            &notice.body
        );
        if postgres { insert.push(", pg_notify('keepfs', origin || ' ' || id)") } else { insert }
    }

    /// Passes on the notices that other processes store in SQLite after the one numbered `last`.
    pub async fn poll(self, db: Db, mut last: i64) {
        let (shortest, longest) = POLL_INTERVALS;
        let mut interval = longest;
        loop {
            tokio::time::sleep(interval).await;
            interval = match self.forward_newer(&db, &mut last).await {
                Ok(true) => shortest,
                Ok(false) => longest.min(interval * 5 / 4),
                Err(error) => {
                    tracing::debug!("cannot hear other processes for now: {error}");
                    RETRY_INTERVAL
                }
            };
        }
    }

    async fn forward_newer(&self, db: &Db, last: &mut i64) -> Result<bool> {
        let newest = newest(db).await?;
        let any =
            newest > *last && self.forward(db, sql!("id > ? AND id <= ?", *last, newest)).await?;
        *last = newest;
        Ok(any)
    }

    /// Passes on the notices that other processes store in PostgreSQL.
    pub async fn listen(self, db: Db, pool: PgPool, mut listener: PgListener) {
        loop {
            let Err(error) = self.hear(&db, listener).await;
            tracing::warn!("cannot hear other processes for now: {error}");
            let _ = self.sender.send(Message::Gap);
            listener = loop {
                match new_listener(&pool).await {
                    Ok(listener) => break listener,
                    Err(_) => tokio::time::sleep(RETRY_INTERVAL).await,
                }
            };
            let _ = self.sender.send(Message::Gap);
        }
    }

    async fn hear(&self, db: &Db, mut listener: PgListener) -> Result<Infallible> {
        let origin = self.origin.to_string();
        let lost = || sqlx::Error::Io(std::io::ErrorKind::ConnectionReset.into());
        loop {
            let Ok(first) = timeout(QUIET, listener.try_recv()).await else {
                timeout(QUIET, listener.execute("SELECT 1")).await.map_err(|_| lost())??;
                continue;
            };
            let first = first?.ok_or_else(lost)?;
            let rest = std::iter::from_fn(|| listener.next_buffered()).take(super::CHUNK);
            let ids: Vec<i64> = std::iter::once(first)
                .chain(rest)
                .filter_map(|notification| {
                    let (sender, id) = notification.payload().split_once(' ')?;
                    id.parse().ok().filter(|_| sender != origin)
                })
                .collect();
            if !ids.is_empty() {
                self.forward(db, sql!("id IN ").append(Sql::tuple(ids))).await?;
            }
        }
    }

    /// Returns whether there was any.
    async fn forward(&self, db: &Db, which: Sql) -> Result<bool> {
        let select = sql!(Notice::SELECT).append(sql!(" WHERE origin != ? AND ", self.origin));
        let rows = db.query().fetch(select.append(which).push(" ORDER BY id")).await?;
        for row in &rows {
            self.deliver(Notice::from_row(row)?);
        }
        Ok(!rows.is_empty())
    }
}

pub(super) async fn newest(db: &Db) -> Result<i64> {
    db.query().fetch_one(sql!("SELECT coalesce(max(id), 0) FROM notices")).await?.get(0)
}

pub(super) async fn new_listener(pool: &PgPool) -> Result<PgListener> {
    let mut listener = PgListener::connect_with(pool).await?;
    listener.eager_reconnect(false);
    listener.listen("keepfs").await?;
    Ok(listener)
}
