//! Listening: connections, TLS, and the address under which a client knows the server.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, BodyDataStream};
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Request, StatusCode, header};
use bytes::Bytes;
use futures::{StreamExt, TryFutureExt};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::monitoring::area_of;
use super::{Error, Result, Server};

/// How long a client may be silent in a handshake, a request, or between requests.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long a stopping server waits for the requests that are under way.
const DRAINING: Duration = Duration::from_secs(10);
/// The first byte of a TLS connection.
const TLS_HANDSHAKE: u8 = 0x16;

/// Files in PEM format.
pub struct Certificate {
    pub chain: PathBuf,
    pub key: PathBuf,
}

pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
}

/// What a request's connection is like.
#[derive(Clone, Copy)]
struct Link {
    /// The server's end, if the client is on this host.
    loopback: Option<SocketAddr>,
    encrypted: bool,
}

impl Listener {
    /// With no `certificate` it makes one, which will do on loopback only.
    pub async fn bind(address: SocketAddr, certificate: Option<&Certificate>) -> Result<Self> {
        let (chain, key) = match certificate {
            Some(certificate) => certificate.load()?,
            None if address.ip().is_loopback() => {
                let names = ["localhost".to_owned(), address.ip().to_string()];
                let made = rcgen::generate_simple_self_signed(names)
                    .map_err(|error| Error::Setup(format!("cannot make a certificate: {error}")))?;
                (vec![made.cert.der().clone()], made.signing_key.into())
            }
            None => {
                return Err(Error::Setup(format!(
                    "{address} is not a loopback address, so it needs --tls-cert and --tls-key"
                )));
            }
        };
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config = rustls::ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|config| config.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|error| Error::Setup(format!("cannot use the TLS key: {error}")))?;
        Ok(Self { tls: Some(Arc::new(config).into()), ..Self::plain(address).await? })
    }

    pub(super) async fn plain(address: SocketAddr) -> Result<Self> {
        let failed = |error| Error::Setup(format!("cannot listen on {address}: {error}"));
        let socket = TcpListener::bind(address).await.map_err(failed)?;
        Ok(Self { address: socket.local_addr().map_err(failed)?, socket, tls: None })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub(super) async fn serve(mut self, server: Server, router: Router, stop: CancellationToken) {
        let mut connections = JoinSet::new();
        // This `accept` outlasts errors, such as a lack of descriptors.
        while let Some((stream, _)) =
            stop.run_until_cancelled(axum::serve::Listener::accept(&mut self.socket)).await
        {
            while connections.try_join_next().is_some() {}
            let connection =
                Connection { server: server.clone(), router: router.clone(), stop: stop.clone() };
            connections.spawn(connection.greet(stream, self.tls.clone()));
        }
        drop(self.socket);
        let _ = timeout(DRAINING, async { while connections.join_next().await.is_some() {} }).await;
    }
}

impl Certificate {
    fn load(&self) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let unreadable = |path: &PathBuf, error| match error {
            pem::Error::Io(cause) => Error::at(path)(cause),
            _ => Error::Setup(format!("{path:?} does not hold what it should, in PEM format")),
        };
        let chain = CertificateDer::pem_file_iter(&self.chain)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .and_then(|chain| {
                chain.first().ok_or(pem::Error::NoItemsFound).map(drop).and(Ok(chain))
            })
            .map_err(|error| unreadable(&self.chain, error))?;
        let key = PrivateKeyDer::from_pem_file(&self.key);
        Ok((chain, key.map_err(|error| unreadable(&self.key, error))?))
    }
}

struct Connection {
    server: Server,
    router: Router,
    stop: CancellationToken,
}

impl Connection {
    /// Arvados's clients insist on TLS for the API. Blocks that never leave the host do without it,
    /// on the same port, which saves both ends a pass over each byte.
    async fn greet(self, stream: TcpStream, tls: Option<TlsAcceptor>) -> Option<()> {
        stream.set_nodelay(true).ok()?;
        let is_local = stream.peer_addr().ok()?.ip().to_canonical().is_loopback();
        let loopback = stream.local_addr().ok().filter(|_| is_local);
        let mut first = [0];
        let peek = timeout(PATIENCE, stream.peek(&mut first));
        self.stop.run_until_cancelled(peek).await?.ok()?.ok()?;
        if is_local && first != [TLS_HANDSHAKE] {
            self.serve(stream, Link { loopback, encrypted: false }).await;
        } else {
            let stream = timeout(PATIENCE, tls?.accept(stream)).await.ok()?.ok()?;
            self.serve(stream, Link { loopback, encrypted: true }).await;
        }
        Some(())
    }

    async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, link: Link) {
        let Self { server, router, stop } = self;
        let service = hyper::service::service_fn(move |mut request: Request<_>| {
            request.extensions_mut().insert(link);
            let (server, area, started) =
                (server.clone(), area_of(request.uri().path()), Instant::now());
            router.clone().oneshot(request).inspect_ok(move |response| {
                server.metrics.answered(area, response.status(), started.elapsed());
            })
        });
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(PATIENCE)
                .serve_connection(TokioIo::new(stream), service)
                .with_upgrades()
        );
        if stop.run_until_cancelled(&mut connection).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}

/// The server's address as the client spells it, which may be that of a load balancer.
pub struct Origin {
    pub authority: Authority,
    /// The client is on this host with nothing in between, so plain HTTP will reach the server.
    pub is_direct: bool,
    pub encrypted: bool,
}

impl Origin {
    pub fn of(parts: &Parts) -> Result<Self> {
        let authority = (parts.headers.get(header::HOST))
            .and_then(|host| Authority::try_from(host.as_bytes()).ok())
            .ok_or_else(|| Error::bad_request("the Host header is missing or malformed"))?;
        let link = parts.extensions.get::<Link>().ok_or(Error::Interrupted)?;
        let is_direct = link.loopback.is_some_and(|own| {
            authority == own.to_string() || authority == format!("localhost:{}", own.port())
        });
        Ok(Self { authority, is_direct, encrypted: link.encrypted || !is_direct })
    }
}

impl FromRequestParts<Server> for Origin {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &Server) -> Result<Self> {
        Self::of(parts)
    }
}

/// A request's body, which must keep coming and stay within a limit.
pub struct Incoming {
    chunks: BodyDataStream,
    what: &'static str,
    limit: usize,
    received: usize,
    /// The most that can come.
    pub expected: usize,
}

impl Incoming {
    pub fn new(headers: &HeaderMap, body: Body, what: &'static str, limit: usize) -> Result<Self> {
        let stated =
            headers.get(header::CONTENT_LENGTH).and_then(|n| n.to_str().ok()?.parse().ok());
        let expected =
            if http_body::Body::is_end_stream(&body) { 0 } else { stated.unwrap_or(limit) };
        if expected > limit {
            return Err(Error::too_large(what, limit));
        }
        Ok(Self { chunks: body.into_data_stream(), what, limit, received: 0, expected })
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let chunk = timeout(PATIENCE, self.chunks.next())
            .await
            .map_err(|_| Error::Refused(StatusCode::REQUEST_TIMEOUT, "the request stalled".into()))?
            .transpose()
            .map_err(|_| Error::bad_request("the request's body ended early"))?;
        self.received += chunk.as_ref().map_or(0, Bytes::len);
        if self.received > self.limit {
            Err(Error::too_large(self.what, self.limit))
        } else {
            Ok(chunk)
        }
    }

    /// A client that is cut off while it sends would see a broken connection, and not the answer.
    pub async fn discard(&mut self) {
        while let Ok(Some(_)) = self.next().await {}
    }
}
