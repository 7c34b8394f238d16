//! WebDAV at keep-web's `/c=ID/path`.
//!
//! dav-server judges each request against a [`View`], and what a write does to that view is
//! committed as one `replace_files` update, on the precondition that the view still holds. If it
//! does not, the request is judged again. So every method is atomic, and no lock is held while
//! data uploads.

mod batch;
mod data;
mod locks;
mod properties;
mod request;
mod view;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use bytes::Bytes;
use dav_server::DavHandler;
use futures::TryStreamExt;

use self::batch::{Batches, Write};
use self::data::{Data, Upload};
use self::request::{MAX_XML_BYTES, Request};
use self::view::{Intent, View};
use super::blocks::MAX_INLINE_BYTES;
use super::catalog::entry;
use super::catalog::head::collection_id;
use super::db::Sql;
use super::http::Incoming;
use super::tokens::{self, sessions};
use super::{Caller, Error, Result, Server, WEBDAV_PREFIXES};
use crate::blocks::{Blocks, MAX_FILE_SIZE};
use crate::manifest::{File, Meta, Update};

const READ_SIZE: usize = 1 << 20;

/// How long the body of a refused upload is still read, so that its sender hears the answer.
const DISCARDING: Duration = Duration::from_secs(5);

/// Whatever a stored file holds, a browser runs none of it as a page of this server.
const INERT: [(&str, &str); 3] = [
    ("content-security-policy", "sandbox; default-src 'none'; style-src 'unsafe-inline'"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
];

pub(super) fn routes() -> Router<Server> {
    let (data, batches) = (Data::default(), Batches::default());
    let handler = any(async move |State(server), caller: Result<Caller>, request| {
        let mut response =
            (INERT, answer(server, &data, batches, caller, request).await).into_response();
        if response.status() == StatusCode::UNAUTHORIZED {
            let challenge = HeaderValue::from_static("Basic realm=\"keepfs\"");
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        }
        response
    });
    let paths = WEBDAV_PREFIXES
        .iter()
        .flat_map(|prefix| ["", "/", "/{*path}"].map(|rest| [prefix, "{id}", rest].concat()));
    paths.fold(Router::new(), |router, path| router.route(&path, handler.clone()))
}

async fn answer(
    server: Server,
    data: &Data,
    batches: Batches,
    caller: Result<Caller>,
    request: axum::extract::Request,
) -> Result<Response> {
    let (head, body) = request.into_parts();
    let (is_put, awaits_leave) =
        (head.method == Method::PUT, head.headers.contains_key(header::EXPECT));
    let limit = if is_put { MAX_FILE_SIZE as usize } else { MAX_XML_BYTES };
    let mut body = Incoming::new(&head.headers, body, "the body", limit)?;
    let answer = async {
        let (caller, mut xml) = (caller?, Vec::new());
        while !is_put && let Some(piece) = body.next().await? {
            xml.extend_from_slice(&piece);
        }
        let request = Request::new(head, xml.into())?;
        let blocks = data.blocks(&server).await?.clone();
        let exchange = Arc::new(Exchange { server, blocks, batches, caller, request });
        match exchange.request.is_write() {
            true => exchange.write(is_put.then_some(&mut body)).await,
            false => exchange.judge(&View::to_read(&exchange).await?).await,
        }
    };
    let answer = answer.await;
    if !awaits_leave {
        let _ = tokio::time::timeout(DISCARDING, body.discard()).await;
    }
    answer
}

/// Clients look for the path that they asked for, so the sign in `/c=` must not be encoded.
/// dav-server sends whole elements.
fn plain_links(xml: Bytes) -> String {
    String::from_utf8_lossy(&xml).replace("<D:href>/c%3D", "<D:href>/c=")
}

pub struct Exchange {
    server: Server,
    blocks: Blocks,
    batches: Batches,
    caller: Caller,
    request: Request,
}

impl Exchange {
    async fn judge(&self, view: &View) -> Result<Response> {
        let request = &self.request;
        let is_dir = view.is_dir(&request.path);
        if is_dir && request.is("PUT") {
            return Err(request::not_allowed("a directory has that name"));
        } else if is_dir && request.is("DELETE") && request.is_shallow() {
            return Err(Error::bad_request("a directory is deleted with Depth: infinity"));
        }
        let handler = DavHandler::builder()
            .strip_prefix(&request.prefix)
            .filesystem(Box::new(view.clone()))
            .locksystem(Box::new(view.clone()))
            .autoindex(true)
            .read_buf_size(READ_SIZE)
            .build_handler();
        let body = (!request.xml.is_empty()).then(|| Body::from(request.xml.clone()));
        let asked = axum::http::Request::from_parts(request.head.clone(), body.unwrap_or_default());
        let response = handler.handle(asked).await;
        let mut response = match request.head.method.as_str() {
            "PROPFIND" | "PROPPATCH" | "LOCK" => {
                response.map(|xml| Body::from_stream(xml.map_ok(plain_links)))
            }
            _ => response.map(Body::new),
        };
        let headers = response.headers_mut();
        if request.is("OPTIONS") {
            // It would also offer partial updates.
            headers.insert("dav", HeaderValue::from_static("1,2,3"));
        } else if !is_dir && (request.is("GET") || request.is("HEAD")) {
            headers.insert(header::CONTENT_DISPOSITION, HeaderValue::from_static("attachment"));
        }
        Ok(response)
    }

    async fn write(self: &Arc<Self>, mut content: Option<&mut Incoming>) -> Result<Response> {
        let (server, caller, uuid) = (&self.server, &self.caller, &self.request.id);
        let mut upload = Upload::default();
        // The commit checks all that a view holds, so a guess saves a trip to the database. Only a
        // small body is taken on that ground.
        let is_small = content.as_ref().is_some_and(|body| body.expected <= MAX_INLINE_BYTES);
        let mut may_guess = is_small && self.request.may_create();
        loop {
            let is_guess = std::mem::take(&mut may_guess);
            let view = if is_guess { View::guess(self) } else { View::to_write(self).await? };
            let mut response = self.judge(&view).await?;
            match response.status().is_success() {
                true => {}
                false if is_guess => continue,
                false => return Ok(response),
            }
            if let Some(body) = content.take() {
                upload = data::receive(&self.blocks, body).await?;
                server.reauthenticate(caller).await?;
            }
            let intent = view.take_intent();
            if let Some(lock) = &intent.take {
                lock.take(&server.db, caller, uuid).await?;
            }
            let committed = self.commit(&view, &intent, &upload).await;
            if let Some(lock) = intent.take.as_ref().filter(|_| !matches!(committed, Ok(true))) {
                tokens::close_session(&server.db, &lock.session).await?;
            }
            if committed? {
                self.change_locks(intent).await?;
                if self.request.is("PUT") {
                    let tag = format!("\"{}\"", data::entity_tag(&upload.extents));
                    response = ([(header::ETAG, tag)], response).into_response();
                }
                return Ok(response);
            }
        }
    }

    /// Returns false, with nothing changed, if the view no longer holds.
    async fn commit(&self, view: &View, intent: &Intent, upload: &Upload) -> Result<bool> {
        if intent.update.is_empty() && !intent.writes_file {
            return Ok(true);
        }
        upload.check_fresh()?;
        let Request { id, path, destination, .. } = &self.request;
        let changed =
            || entry::select_since(collection_id(id), view.version).append(entry::exactly(path));
        let write = Write {
            scope: if destination.is_some() { String::new() } else { path.clone() },
            update: Update { preconditions: vec![view.preconditions()], ..intent.update.clone() },
            file: intent
                .writes_file
                .then(|| File { extents: upload.extents.clone(), meta: Meta::default() }),
            block: upload.inline.clone(),
            unseen_lock: self.unseen_lock(view, intent),
            unseen_attributes: self.request.is("PROPPATCH").then(changed),
        };
        self.batches.commit(&self.server, &self.caller, id, write).await
    }

    /// The condition for a lock on the request's paths that is newer than the view.
    fn unseen_lock(&self, view: &View, intent: &Intent) -> Sql {
        let overlapping = locks::overlapping(self.request.paths());
        let mut seen = view.sessions_of_locks();
        seen.extend(intent.take.as_ref().map(|lock| &*lock.session));
        if seen.is_empty() {
            return overlapping;
        }
        overlapping.push(" AND session NOT IN ").append(Sql::tuple(seen))
    }

    async fn change_locks(&self, intent: Intent) -> Result<()> {
        let db = &self.server.db;
        for lock in intent.release {
            tokens::close_session(db, &lock.session).await?;
        }
        if let Some(lock) = intent.refresh {
            let renewed =
                sessions::renew(db, &self.caller, &lock.session, Some(lock.time_left)).await;
            renewed.map_err(|error| match error.status() {
                StatusCode::GONE => {
                    Error::Refused(StatusCode::PRECONDITION_FAILED, "the lock has timed out".into())
                }
                _ => error,
            })?;
        }
        Ok(())
    }
}
