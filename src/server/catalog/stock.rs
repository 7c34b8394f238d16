//! The statuses and phrases with which Arvados refuses a `replace_files`, for `--stock`. It answers
//! some permanent faults with 500, which clients have to cope with.

use axum::http::StatusCode;

use crate::manifest::{Dir, RECORD_FILE, Source, Update, UpdateError, path};
use crate::server::Error;

pub fn update_error(error: UpdateError, update: &Update, tree: &Dir) -> Error {
    let (bad_request, internal) = (StatusCode::BAD_REQUEST, StatusCode::INTERNAL_SERVER_ERROR);
    let (status, phrase) = match &error {
        UpdateError::ThroughFile(target) => {
            let parent = path::split(target.trim_start_matches('/')).0;
            if update.replace_files.get(target).is_some_and(String::is_empty) {
                (internal, "RemoveAll(...)")
            } else if target == "/" || tree.file(parent).is_some() {
                (internal, "error splicing snapshot")
            } else {
                (bad_request, "error creating parent dirs")
            }
        }
        UpdateError::BadTarget(target) if *target == path::absolute(RECORD_FILE) => {
            (internal, "error splicing snapshot")
        }
        UpdateError::MissingSource(source) => match Source::parse(source) {
            Ok(Source::Current(path)) if tree.find(path).is_err() => (internal, "not a directory"),
            Ok(Source::Current(_)) => return error.into(),
            _ => (bad_request, "error getting snapshot"),
        },
        _ => return error.into(),
    };
    let detail = match error {
        // Clients take the usual words to mean that something under current/ is gone.
        UpdateError::MissingSource(source) => format!("{source:?}"),
        error => error.to_string(),
    };
    Error::Refused(status, format!("{phrase}: {detail}"))
}
