//! WebDAV at keep-web's `/c=ID/path`.
//!
//! dav-server judges each request against a [`View`], and what a write does to that view is
//! committed as one `replace_files` update, on the precondition that the view still holds. If it
//! does not, the request is judged again. So every method is atomic, and no lock is held while
//! data uploads.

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

use self::data::{Data, Upload};
use self::request::{MAX_XML_BYTES, Request};
use self::view::{Intent, View};
use super::catalog::access::Level;
use super::catalog::edit::Edit;
use super::catalog::entry;
use super::catalog::head::Head;
use super::db::{Sql, sql};
use super::http::Incoming;
use super::tokens::{self, sessions};
use super::{Caller, Error, Result, Server};
use crate::blocks::MAX_FILE_SIZE;
use crate::manifest::{Dir, File, Meta, Node, path};

const READ_SIZE: usize = 1 << 20;

/// How long the body of a refused upload is still read, so that its sender hears the answer.
const DISCARDING: Duration = Duration::from_secs(5);

/// Whatever a stored file holds, a browser runs none of it as a page of this server.
const INERT: [(&str, &str); 3] = [
    ("content-security-policy", "sandbox; default-src 'none'; style-src 'unsafe-inline'"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
];

pub(super) fn routes(_: &Server) -> Router<Server> {
    let data = Data::default();
    let handler = any(async move |State(server), caller: Result<Caller>, request| {
        let mut response = (INERT, answer(server, &data, caller, request).await).into_response();
        if response.status() == StatusCode::UNAUTHORIZED {
            let challenge = HeaderValue::from_static("Basic realm=\"keepfs\"");
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        }
        response
    });
    // dav-server's pages and redirects have the sign encoded.
    let prefixes = ["/c={id}", "/c%3D{id}", "/c%3d{id}"];
    let paths = prefixes
        .iter()
        .flat_map(|prefix| ["", "/", "/{*path}"].map(|rest| [prefix, rest].concat()));
    paths.fold(Router::new(), |router, path| router.route(&path, handler.clone()))
}

async fn answer(
    server: Server,
    data: &Data,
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
        let request = Arc::new(Request::new(head, xml.into())?);
        let exchange = Exchange { server, data, caller, request };
        match exchange.request.is_write() {
            true => exchange.write(is_put.then_some(&mut body)).await,
            false => Ok(exchange.judge().await?.1),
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

struct Exchange<'a> {
    server: Server,
    data: &'a Data,
    caller: Caller,
    request: Arc<Request>,
}

impl Exchange<'_> {
    async fn judge(&self) -> Result<(View, Response)> {
        let request = &self.request;
        let blocks = self.data.blocks(&self.server).await?;
        let view = View::load(&self.server, blocks, &self.caller, request).await?;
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
        Ok((view, response))
    }

    async fn write(&self, mut content: Option<&mut Incoming>) -> Result<Response> {
        let (server, caller, uuid) = (&self.server, &self.caller, &self.request.id);
        let mut upload = Upload::default();
        loop {
            let mut session = server.db.query();
            let head = Head::load(&mut session, uuid).await?;
            head.require(&mut session, caller, Level::Write, false).await?;
            let (view, mut response) = self.judge().await?;
            if !response.status().is_success() {
                return Ok(response);
            }
            if let Some(body) = content.take() {
                upload = self.data.receive(server, body).await?;
                server.reauthenticate(caller).await?;
            }
            let intent = std::mem::take(&mut *view.intent.lock());
            if self.commit(&head, &view, &intent, &upload).await? {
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
    async fn commit(
        &self,
        head: &Head,
        view: &View,
        intent: &Intent,
        upload: &Upload,
    ) -> Result<bool> {
        let mut edit = Edit { update: intent.update.clone(), ..Edit::default() };
        if intent.writes_file {
            let old = view.entry(&self.request.path).map(|entry| entry.meta.clone());
            let meta = Meta { mtime: None, ..old.unwrap_or_default() };
            let file = Node::File(File { extents: upload.extents.clone(), meta });
            edit.supplied
                .insert(Dir::default())
                .insert("file", file)
                .expect("the root is a directory");
            let target = path::absolute(&self.request.path);
            edit.update.replace_files.insert(target, "manifest_text/file".into());
            edit.blocks.extend(upload.inline.clone());
        } else if edit.update.is_empty() {
            return Ok(true);
        }
        edit.update.preconditions.push(view.preconditions());
        edit.guard = Some(self.unseen(head, view));
        match self.server.edit_collection(&self.caller, &head.uuid, edit).await {
            Err(error) if error.status() == StatusCode::LOCKED => Ok(false),
            outcome => Ok(outcome?.refused.is_empty()),
        }
    }

    /// Finds what preconditions cannot: a lock, or attributes, newer than the view.
    fn unseen(&self, head: &Head, view: &View) -> Sql {
        let mut newer = locks::select(&self.server.db.query(), &head.uuid, self.request.paths());
        if !view.locks.is_empty() {
            let seen = Sql::tuple(view.locks.iter().map(|lock| &lock.session));
            newer = newer.push(" AND session NOT IN ").append(seen);
        }
        if self.request.is("PROPPATCH") {
            let changed = entry::select_since(head.id, head.version)
                .append(entry::exactly(&self.request.path));
            newer = newer.push(") OR EXISTS (").append(changed);
        }
        sql!("SELECT 1 WHERE EXISTS (").append(newer).push(")")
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
        match intent.take {
            Some(lock) => lock.take(db, &self.caller, &self.request.id).await,
            None => Ok(()),
        }
    }
}
