//! What can go wrong in the server, and the status that each failure answers with.

use std::error::Error as _;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use object_store::RetryError;
use serde_json::json;

use super::ids;
use crate::manifest::{BlockId, UpdateError, is_portable_data_hash};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request is at fault.
    #[error("{1}")]
    Refused(StatusCode, String),
    #[error(transparent)]
    Update(#[from] UpdateError),
    /// The store or the options cannot be used as they are.
    #[error("{0}")]
    Setup(String),
    #[error("the store is damaged: {0}")]
    Damaged(String),
    #[error("the stored copy of block {0} is corrupt")]
    Corrupt(BlockId),
    /// Shared, since one failed commit fails every transaction of its group.
    #[error("database: {0}")]
    Database(Arc<sqlx::Error>),
    #[error("{path:?}: {cause}")]
    File { path: PathBuf, cause: io::Error },
    #[error("block storage: {0}")]
    Bucket(Box<object_store::Error>),
    #[error("the work was interrupted")]
    Interrupted,
}

impl Error {
    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::Refused(StatusCode::BAD_REQUEST, message.into())
    }

    pub fn unauthorized() -> Self {
        let message = "Not logged in: the API token is missing, wrong, expired or revoked";
        Self::Refused(StatusCode::UNAUTHORIZED, message.into())
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::Refused(StatusCode::FORBIDDEN, message.into())
    }

    /// Also for what the caller may not read, so that the two cannot be told apart.
    pub fn not_found(name: &str) -> Self {
        // What is no name may be a token or a signed locator, given by mistake.
        let is_name = ids::infix(name).is_some() || is_portable_data_hash(name);
        let name = if is_name { name } else { "that is neither a uuid nor a portable data hash" };
        Self::Refused(StatusCode::NOT_FOUND, format!("Path not found: {name}"))
    }

    pub fn too_large(what: &str, limit: usize) -> Self {
        Self::Refused(StatusCode::PAYLOAD_TOO_LARGE, format!("{what} is over {limit} bytes"))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Refused(StatusCode::UNPROCESSABLE_ENTITY, message.into())
    }

    /// For `map_err`.
    pub fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::File { path: path.to_owned(), cause }
    }

    pub fn status(&self) -> StatusCode {
        match self {
            Self::Refused(status, _) => *status,
            Self::Update(_) => StatusCode::BAD_REQUEST,
            Self::Corrupt(_) => StatusCode::BAD_GATEWAY,
            _ if self.is_full() => StatusCode::INSUFFICIENT_STORAGE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    fn is_full(&self) -> bool {
        match self {
            Self::File { cause, .. } => {
                matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
            }
            // SQLite's SQLITE_FULL and PostgreSQL's disk_full.
            Self::Database(error) => error
                .as_database_error()
                .and_then(|error| error.code())
                .is_some_and(|code| code == "13" || code == "53100"),
            Self::Bucket(error) => is_bucket_full(error),
            _ => false,
        }
    }

    /// What a client may be told. Paths, addresses and what a bucket says of its credentials go to
    /// the log instead.
    pub fn for_client(&self) -> Self {
        if !matches!(self, Self::Refused(..) | Self::Update(_)) {
            tracing::error!("a request failed: {self}");
        }
        let message = match self {
            _ if self.is_full() => "the store is full".into(),
            Self::Database(_) => "the database failed; the server's log has the cause".into(),
            Self::File { .. } | Self::Bucket(_) => {
                "block storage failed; the server's log has the cause".into()
            }
            _ => format!("{:.2000}", self.to_string()),
        };
        Self::Refused(self.status(), message)
    }
}

/// S3 has no code for this, so each server says it in its own way.
fn is_bucket_full(error: &object_store::Error) -> bool {
    const PHRASES: [&str; 2] = [
        // How the codes for a quota end, in MinIO's 400 and Ceph's 403.
        "QuotaExceeded</Code>",
        // In MinIO's 500, if the disk fills during the write. When it knows before, it sends 507.
        "no space left on device",
    ];
    let mut causes = std::iter::successors(error.source(), |cause| (*cause).source());
    causes.find_map(|cause| cause.downcast_ref::<RetryError>()).is_some_and(|answer| {
        let body = answer.body().unwrap_or_default();
        answer.status() == Some(StatusCode::INSUFFICIENT_STORAGE)
            || PHRASES.iter().any(|phrase| body.contains(phrase))
    })
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(Arc::new(error))
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        Self::Bucket(Box::new(error))
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(_: tokio::task::JoinError) -> Self {
        Self::Interrupted
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.status(), Json(json!({"errors": [self.for_client().to_string()]}))).into_response()
    }
}
