//! The Keep protocol: storing and fetching whole blocks.

use axum::body::Body;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, TryStreamExt, stream};

use super::blocks::Check;
use super::http::Incoming;
use super::signing::BadSignature;
use super::{Caller, Error, Result, Server};
use crate::arvados::CRC_HEADER;
use crate::manifest::{Digest, Locator, MAX_BLOCK_SIZE};

/// Takes every path that no other route has. It never quotes one, which may hold a signature.
pub async fn handle(State(server): State<Server>, request: Request) -> Result<Response> {
    let (mut parts, body) = request.into_parts();
    let path = parts.uri.path().trim_start_matches('/');
    let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy().into_owned();
    if parts.method == Method::POST && path.is_empty() && !server.stock {
        let crc = parts.headers.get(CRC_HEADER).and_then(|it| it.to_str().ok()?.parse().ok());
        let missing = || Error::bad_request(format!("{CRC_HEADER} must be a decimal number"));
        return receive(&server, &mut parts, body, crc.map(Check::Crc).ok_or_else(missing)).await;
    }
    let Some(Ok(md5)) = path.split('+').next().map(str::parse::<Digest>) else {
        return Err(Error::Refused(StatusCode::NOT_FOUND, "Path not found".into()));
    };
    match (&parts.method, path.parse::<Locator>()) {
        (&Method::PUT, locator) => {
            let size = locator.ok().map(|locator| locator.id().size);
            receive(&server, &mut parts, body, Ok(Check::Hash { md5, size })).await
        }
        (&Method::GET | &Method::HEAD, Ok(locator)) => get(&server, &mut parts, &locator).await,
        _ => {
            let message = "Keep takes PUT /<md5>, and GET or HEAD /<md5>+<size>+<signature>";
            Err(Error::Refused(StatusCode::METHOD_NOT_ALLOWED, message.into()))
        }
    }
}

/// Reads the whole body even to refuse it.
async fn receive(
    server: &Server,
    parts: &mut Parts,
    body: Body,
    check: Result<Check>,
) -> Result<Response> {
    let mut body = Incoming::new(&parts.headers, body, "a block", MAX_BLOCK_SIZE)?;
    let answer = put(server, parts, &mut body, check).await;
    body.discard().await;
    answer
}

async fn put(
    server: &Server,
    parts: &mut Parts,
    body: &mut Incoming,
    check: Result<Check>,
) -> Result<Response> {
    let caller = Caller::from_request_parts(parts, server).await?;
    let classes = parts.headers.get("X-Keep-Storage-Classes").and_then(|value| value.to_str().ok());
    if classes.is_some_and(|classes| classes.split(',').all(|class| class.trim() != "default")) {
        return Err(Error::invalid("\"default\" is the one storage class of this server"));
    }
    let (id, signer) = server.put_block(check?, body, || server.signer(&caller)).await?;
    server.metrics.bytes_stored.inc_by(id.size.into());
    let headers =
        [("X-Keep-Replicas-Stored", "1"), ("X-Keep-Storage-Classes-Confirmed", "default=1")];
    Ok((headers, format!("{}\n", signer.sign(id))).into_response())
}

async fn get(server: &Server, parts: &mut Parts, locator: &Locator) -> Result<Response> {
    let caller = Caller::from_request_parts(parts, server).await?;
    let id = locator.id();
    caller.key.verify(locator).map_err(|fault| {
        let status = match fault {
            BadSignature::Invalid => StatusCode::BAD_REQUEST,
            BadSignature::Expired => StatusCode::UNAUTHORIZED,
        };
        Error::Refused(status, format!("block {id} {fault}"))
    })?;
    let mut chunks = server.read_block(id).await?;
    // Damage that shows before the answer begins gets a status. Later it ends the body early.
    let first = chunks.try_next().await?;
    let body = if parts.method == Method::HEAD {
        while chunks.try_next().await?.is_some() {}
        Body::empty()
    } else {
        server.metrics.bytes_served.inc_by(id.size.into());
        let chunks = chunks.inspect_err(|error| tracing::error!("a request failed: {error}"));
        Body::from_stream(stream::iter(first.map(Ok)).chain(chunks))
    };
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".to_owned()),
        (header::CONTENT_LENGTH, id.size.to_string()),
    ];
    Ok((headers, body).into_response())
}
