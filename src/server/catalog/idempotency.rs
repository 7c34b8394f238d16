//! Idempotency keys, by which an update that is sent again applies only once. A request with a key
//! and no change is a fence: it learns the update's answer, or else keeps it from ever applying.

use axum::http::StatusCode;

use crate::server::db::{Row, Sql, now, sql};
use crate::server::{Error, Result};

pub fn select(collection: i64, key: &str) -> Sql {
    sql!("SELECT refused FROM idempotency_keys WHERE collection = ? AND name = ?", collection, key)
}

/// `refused` is the update's answer. A fence has none.
pub fn insert(collection: i64, key: &str, refused: Option<&[usize]>) -> Sql {
    sql!(
        "INSERT INTO idempotency_keys (collection, name, created_at, refused) VALUES (?, ?, ?, ?)",
        collection,
        key,
        now(),
        refused.map(|refused| serde_json::json!(refused).to_string())
    )
}

/// The answer in a row of [`select`], if the update was applied.
pub fn earlier_answer(row: &Row, is_fence: bool) -> Result<Option<Vec<usize>>> {
    match row.get::<Option<&str>>(0)? {
        Some(refused) => serde_json::from_str(refused)
            .map(Some)
            .map_err(|_| Error::Damaged("the answer to an idempotency key is unreadable".into())),
        None if is_fence => Ok(None),
        None => Err(Error::Refused(
            StatusCode::CONFLICT,
            "this idempotency key was fenced, so the request was not applied".into(),
        )),
    }
}
