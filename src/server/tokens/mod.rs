//! The token service. Its state is in the database, so a client may ask any process, and a waiter
//! is woken by the notice of the transaction that served it.

pub(super) mod sessions;
mod stored;

use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{post, put};
use axum::{Json, Router};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

pub(super) use self::stored::{Stored, Token};
use super::catalog::access::Level;
use super::db::{Db, Message, Session, sql};
use super::{Caller, Error, Result, Server, ids};
use crate::tokens::wire::{self, Ask, Blocker, Open, Opened, Statuses};
use crate::tokens::{OwnerId, Status};

/// Whoever meets an expired session reaps it at once. This is for those that nobody meets.
const REAP_INTERVAL: Duration = Duration::from_secs(60);

pub(super) fn routes(server: &Server) -> Router<Server> {
    let db = server.db.clone();
    server.spawn(async move {
        loop {
            sleep(REAP_INTERVAL).await;
            if let Err(error) = sessions::reap(&db).await {
                tracing::warn!("cannot clear expired token sessions: {error}");
            }
        }
    });
    Router::new()
        .route(wire::SESSIONS, post(open))
        .route(&format!("{}/{{id}}", wire::SESSIONS), put(renew).delete(close))
        .route(wire::CLAIM, post(claim))
        .route(wire::WAIT, post(wait))
        .route(wire::TEST, post(test))
}

/// Takes JSON whatever its content type says, as `curl -d` sends it.
fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(if body.is_empty() { b"{}" } else { body })
        .map_err(|error| Error::bad_request(format!("the body is not as expected: {error}")))
}

async fn open(State(server): State<Server>, caller: Caller, body: Bytes) -> Result<Json<Opened>> {
    let lease_seconds = parse::<Open>(&body)?.lease_seconds.unwrap_or(wire::DEFAULT_LEASE_SECONDS);
    if !wire::LEASE_SECONDS.contains(&lease_seconds) {
        let (least, most) = wire::LEASE_SECONDS.into_inner();
        return Err(Error::bad_request(format!("lease_seconds is from {least} to {most}")));
    }
    let mut transaction = server.db.write().await?;
    let session = sessions::new_id();
    sessions::open(&mut transaction, &caller, &session, Duration::from_secs(lease_seconds));
    transaction.commit().await?;
    Ok(Json(Opened { session, lease_seconds }))
}

async fn renew(
    State(server): State<Server>,
    caller: Caller,
    Path(session): Path<String>,
) -> Result<Json<Opened>> {
    sessions::check_id(&session)?;
    let lease_seconds = sessions::renew(&server.db, &caller, &session, None).await?.as_secs();
    // One who may no longer write to a collection must not keep its writers waiting.
    for token in Token::claimed_by(&server.db, &session).await? {
        match authorize(&server, &caller, &token).await {
            Err(Error::Refused(..)) => evict(&server.db, &token, &session).await?,
            result => result?,
        }
    }
    Ok(Json(Opened { session, lease_seconds }))
}

async fn close(
    State(server): State<Server>,
    caller: Caller,
    Path(session): Path<String>,
) -> Result<Json<Value>> {
    epoch(&mut server.db.query(), &caller, &session).await?;
    close_session(&server.db, &session).await.map(|()| Json(json!({})))
}

/// Ends a session, and serves those who waited for it.
pub(super) async fn close_session(db: &Db, session: &str) -> Result<()> {
    sessions::end(db, session).await?;
    for token in Token::claimed_by(db, session).await? {
        evict(db, &token, session).await?;
    }
    Ok(())
}

async fn evict(db: &Db, token: &Token, session: &str) -> Result<()> {
    let (mut transaction, mut stored) = begin(db, token).await?;
    stored.table.expire(|other| other == session);
    stored.save(&mut transaction)?;
    transaction.commit().await
}

/// Starts a transaction on a token in which no lease has run out.
pub(super) async fn begin<'a>(db: &Db, token: &'a Token) -> Result<(Session, Stored<'a>)> {
    loop {
        let mut transaction = db.write().await?;
        let stored = token.lock(&mut transaction).await?;
        if !stored.good_for.is_zero() {
            return Ok((transaction, stored));
        }
        drop(transaction);
        sessions::reap(db).await?;
    }
}

/// The token as it is now. It writes only if a session has ended since the last change.
async fn current<'a>(db: &Db, token: &'a Token) -> Result<Stored<'a>> {
    let stored = token.load(&mut db.query()).await?;
    if stored.is_saved() && !stored.good_for.is_zero() {
        return Ok(stored);
    }
    let (mut transaction, mut stored) = begin(db, token).await?;
    stored.save(&mut transaction)?;
    transaction.commit().await?;
    Ok(stored)
}

async fn authorize(server: &Server, caller: &Caller, token: &Token) -> Result<()> {
    let Some(uuid) = &token.collection else { return Ok(()) };
    let allowed = match ids::infix(uuid) {
        Some(ids::COLLECTION) => server.authorize(caller, uuid, Level::Write).await,
        _ => Err(Error::bad_request(format!("{uuid:?} is not the uuid of a collection"))),
    };
    allowed.map_err(|error| match error.status() {
        StatusCode::NOT_FOUND => Error::forbidden(format!("you can write to no collection {uuid}")),
        _ => error,
    })
}

/// The request, and the token and owner that it means.
fn understand(caller: &Caller, body: &[u8]) -> Result<(Ask, Token, OwnerId)> {
    let ask: Ask = parse(body)?;
    wire::check(&ask.name, &ask.locks).map_err(Error::bad_request)?;
    let token = Token::named(caller, ask.collection.as_deref(), &ask.name);
    let owner = OwnerId { session: ask.session.clone(), owner: ask.owner };
    Ok((ask, token, owner))
}

/// The highest epoch that the session has seen. Fails unless it lives and is the caller's.
async fn epoch(database: &mut Session, caller: &Caller, session: &str) -> Result<i64> {
    sessions::check_id(session)?;
    let select =
        sql!("SELECT epoch FROM token_sessions").append(sessions::live(database, caller, session));
    database.fetch_optional(select).await?.ok_or_else(sessions::gone)?.get(0)
}

async fn claim(
    State(server): State<Server>,
    caller: Caller,
    body: Bytes,
) -> Result<Json<Statuses>> {
    let (ask, token, owner) = understand(&caller, &body)?;
    // Letting go needs no permission, and tells nothing.
    if !ask.locks.is_empty() {
        authorize(&server, &caller, &token).await?;
    }
    let (mut transaction, mut stored) = begin(&server.db, &token).await?;
    let (seen, given) = (epoch(&mut transaction, &caller, &ask.session).await?, ask.epoch.into());
    if seen > given {
        return Err(sessions::gone());
    } else if seen < given {
        let raise = "UPDATE token_sessions SET epoch = ? WHERE id = ? AND epoch < ?";
        transaction.defer(sql!(raise, given, &ask.session, given));
    }
    let mut statuses = stored.table.declare(&owner, &ask.locks, ask.queue);
    stored.save(&mut transaction)?;
    transaction.commit().await?;
    for (status, lock) in statuses.iter_mut().zip(&ask.locks) {
        *status = stored.table.status(&owner, lock).unwrap_or(*status);
    }
    Ok(Json(Statuses { statuses }))
}

/// Answers once none of the locks is queued. One that was never claimed, or was dropped, is busy.
async fn wait(State(server): State<Server>, caller: Caller, body: Bytes) -> Result<Json<Statuses>> {
    let (ask, token, owner) = understand(&caller, &body)?;
    authorize(&server, &caller, &token).await?;
    epoch(&mut server.db.query(), &caller, &ask.session).await?;
    let deadline = Instant::now() + wire::LONG_POLL;
    let mut messages = server.db.subscribe();
    loop {
        let stored = current(&server.db, &token).await?;
        let status = |lock| stored.table.status(&owner, lock).unwrap_or(Status::Busy);
        let statuses = Vec::from_iter(ask.locks.iter().map(status));
        if !statuses.contains(&Status::Queued) || Instant::now() >= deadline {
            return Ok(Json(Statuses { statuses }));
        }
        let called = async {
            while let Ok(Message::Notice(notice)) = messages.recv().await
                && !token.is_called(&ask.session, &notice)
            {}
        };
        tokio::select! {
            () = called => {}
            () = sleep_until(deadline.min(Instant::now() + stored.good_for)) => {}
            () = server.stopping.cancelled() => {
                let message = "this server is stopping: ask again".into();
                return Err(Error::Refused(StatusCode::SERVICE_UNAVAILABLE, message));
            }
        }
    }
}

async fn test(State(server): State<Server>, caller: Caller, body: Bytes) -> Result<Json<Blocker>> {
    let (ask, token, owner) = understand(&caller, &body)?;
    authorize(&server, &caller, &token).await?;
    epoch(&mut server.db.query(), &caller, &ask.session).await?;
    let table = current(&server.db, &token).await?.table;
    Ok(Json(Blocker { blocker: ask.locks.iter().find_map(|lock| table.blocker(&owner, lock)) }))
}
