//! Sessions: the leases under which tokens are held.
//!
//! Only deleting a session's row ends it for others. The database orders that against a renewal,
//! so a renewal that was acknowledged is never overtaken by an expiry.

use std::time::Duration;

use axum::http::StatusCode;

use crate::server::db::{Db, Session, Sql, now, sql};
use crate::server::{Caller, Error, Result, ids};

/// The present by the one clock that all processes share: with SQLite they are on one host.
pub fn clock(session: &Session) -> Sql {
    match session.is_postgres() {
        true => sql!("CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS BIGINT)"),
        false => sql!("?", now()),
    }
}

/// Also for another user's session, so that the two cannot be told apart.
pub fn gone() -> Error {
    let message = "the session has ended, or has seen a later epoch than this request's";
    Error::Refused(StatusCode::GONE, message.into())
}

/// The API reaches only the sessions that it opened, not those of WebDAV locks.
pub fn check_id(id: &str) -> Result<()> {
    if id.bytes().all(|byte| byte.is_ascii_alphanumeric()) { Ok(()) } else { Err(gone()) }
}

/// The clause that picks a session, if it is the caller's and its lease has not run out.
pub fn live(session: &Session, caller: &Caller, id: &str) -> Sql {
    let clause = sql!(" WHERE id = ? AND user_uuid = ? AND expires_at > ", id, &caller.user_uuid);
    clause.append(clock(session))
}

fn micros(lease: Duration) -> i64 {
    lease.as_micros() as i64
}

pub fn new_id() -> String {
    ids::random_word(25)
}

/// One that [`check_id`] refuses.
pub fn new_inner_id() -> String {
    format!("{}-inner", new_id())
}

pub fn open(transaction: &mut Session, caller: &Caller, id: &str, lease: Duration) {
    let insert = sql!(
        "INSERT INTO token_sessions (id, user_uuid, epoch, lease, expires_at)
         VALUES (?, ?, 0, ?, ? + ",
        id,
        &caller.user_uuid,
        micros(lease),
        micros(lease)
    );
    transaction.defer(insert.append(clock(transaction)).push(")"));
}

/// Starts the lease again, with a new length if one is given. Returns the length.
pub async fn renew(
    db: &Db,
    caller: &Caller,
    id: &str,
    lease: Option<Duration>,
) -> Result<Duration> {
    let mut transaction = db.write().await?;
    let lease = lease.map(micros);
    let update = sql!(
        "UPDATE token_sessions SET lease = coalesce(?, lease), expires_at = coalesce(?, lease) + ",
        lease,
        lease
    );
    let update = update.append(clock(&transaction)).append(live(&transaction, caller, id));
    let row = transaction.fetch_optional(update.push(" RETURNING lease")).await?;
    let lease: i64 = row.ok_or_else(gone)?.get(0)?;
    transaction.commit().await?;
    Ok(Duration::from_micros(lease as u64))
}

/// Its claims stay until their tokens are next saved.
pub async fn end(db: &Db, id: &str) -> Result<()> {
    let mut transaction = db.write().await?;
    transaction.defer(sql!("DELETE FROM token_sessions WHERE id = ?", id));
    transaction.defer(sql!("DELETE FROM webdav_locks WHERE session = ?", id));
    transaction.commit().await
}

/// Ends the sessions whose leases have run out, and removes what ended sessions have left.
pub async fn reap(db: &Db) -> Result<()> {
    let mut query = db.query();
    let expired = sql!("SELECT id FROM token_sessions WHERE expires_at <= ").append(clock(&query));
    if query.fetch_optional(expired.push(" LIMIT 1")).await?.is_none() {
        return Ok(());
    }
    let mut transaction = db.write().await?;
    transaction.lock("token sessions");
    let delete = sql!("DELETE FROM token_sessions WHERE expires_at <= ");
    transaction.defer(delete.append(clock(&transaction)));
    for delete in ["DELETE FROM token_claims", "DELETE FROM webdav_locks"] {
        let is_orphan = " WHERE NOT EXISTS (SELECT 1 FROM token_sessions WHERE id = session)";
        transaction.defer(sql!(delete).push(is_orphan));
    }
    transaction.commit().await
}
