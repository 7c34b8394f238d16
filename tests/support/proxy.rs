//! A proxy on loopback that counts requests and injects faults. It stands before the API, the event
//! stream and Keep, and can pose as several Keep servers.

use std::io;
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use axum::body::Body;
use bytes::Bytes;
use futures::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap};
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Endpoint;
use super::client::{http_client, service_url};
use super::wait::{RUNTIME, block_on};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Api,
    Events,
    /// With its number, from 0.
    Keep(usize),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub service: Service,
    pub method: String,
    /// With its query.
    pub path: String,
    /// Left empty for Keep.
    pub body: String,
    pub arrived: Instant,
}

impl Request {
    pub fn is_update(&self) -> bool {
        self.path.starts_with("/arvados/v1/collections/")
            && matches!(&*self.method, "PUT" | "PATCH")
    }

    pub fn is_for_events(&self) -> bool {
        self.service == Service::Events
    }

    pub fn is_block_read(&self) -> bool {
        matches!(self.service, Service::Keep(_)) && self.method == "GET"
    }

    pub fn is_block_write(&self) -> bool {
        matches!(self.service, Service::Keep(_)) && matches!(&*self.method, "PUT" | "POST")
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Closes the connection. The server never sees the request.
    DropRequest,
    /// Closes the connection once the server has answered.
    DropReply,
    /// As `DropReply`, with a TCP reset.
    Reset,
    /// Closes the connection at once, and delivers the request this much later.
    DeliverLate(Duration),
    DelayRequest(Duration),
    DelayReply(Duration),
    /// Answers in the server's place.
    Status(u16),
    /// The same with a `Retry-After` header, in seconds.
    RetryAfter(u16, u64),
    /// Announces the whole reply and sends half.
    Truncate,
    /// Changes one byte of the reply.
    Corrupt,
    /// Changes a reply that is JSON.
    Edit(fn(&mut Value)),
}

type Rule = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

/// It dereferences to the [`Endpoint`] that leads through it.
pub struct Proxy {
    endpoint: Endpoint,
    state: Arc<State>,
    _stop: DropGuard,
}

struct State {
    host: String,
    keep_ports: Vec<u16>,
    api_url: String,
    keep_url: Mutex<String>,
    http: reqwest::Client,
    rule: Mutex<Rule>,
    requests: Mutex<Vec<Request>>,
    abandoned: Mutex<Vec<Request>>,
    faults: AtomicUsize,
    cut_events: Notify,
}

impl Proxy {
    pub fn start(server: &Endpoint) -> Self {
        Self::with_keep_servers(server, 1)
    }

    /// All of them lead to the server's one.
    pub fn with_keep_servers(server: &Endpoint, count: usize) -> Self {
        let bind = |_| block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let listeners: Vec<_> = (0..=count).map(bind).collect();
        let ports: Vec<_> = listeners.iter().map(|l| l.local_addr().unwrap().port()).collect();
        let state = Arc::new(State {
            host: format!("127.0.0.1:{}", ports[0]),
            keep_ports: ports[1..].to_vec(),
            api_url: server.url(),
            keep_url: Mutex::new(server.client().keep_url().to_owned()),
            http: http_client().build().unwrap(),
            rule: Mutex::new(Box::new(|_| None)),
            requests: Mutex::default(),
            abandoned: Mutex::default(),
            faults: AtomicUsize::new(0),
            cut_events: Notify::new(),
        });
        let stop = CancellationToken::new();
        let services = [Service::Api].into_iter().chain((0..).map(Service::Keep));
        for (listener, service) in listeners.into_iter().zip(services) {
            let (state, stop) = (state.clone(), stop.clone());
            RUNTIME.spawn(async move {
                while let Some(Ok((socket, _))) = stop.run_until_cancelled(listener.accept()).await
                {
                    let connection = state.clone().serve(socket, service);
                    RUNTIME.spawn(stop.clone().run_until_cancelled_owned(connection));
                }
            });
        }
        let endpoint = Endpoint { host: state.host.clone(), token: server.token.clone() };
        Self { endpoint, state, _stop: stop.drop_guard() }
    }

    /// From now on, `rule` sees each request and picks its fault. It may block, for instance to let
    /// another client go first.
    pub fn set(&self, rule: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        *self.state.rule.lock() = Box::new(rule);
    }

    pub fn always(&self, matches: impl Fn(&Request) -> bool + Send + 'static, fault: Fault) {
        self.times(usize::MAX, matches, fault);
    }

    /// For the next `count` requests that match.
    pub fn times(
        &self,
        count: usize,
        matches: impl Fn(&Request) -> bool + Send + 'static,
        fault: Fault,
    ) {
        let mut faults = std::iter::repeat_n(fault, count);
        self.set(move |request| matches(request).then(|| faults.next())?);
    }

    /// Calls `act` when update number `nth` from now arrives, counting from 0, and before it goes on.
    pub fn at_update(&self, nth: usize, act: impl FnOnce() -> Option<Fault> + Send + 'static) {
        let (mut numbers, mut act) = (0.., Some(act));
        self.set(move |request| {
            act.take_if(|_| request.is_update() && numbers.next() == Some(nth))?()
        });
    }

    pub fn heal(&self) {
        self.set(|_| None);
    }

    /// Closes the event streams that are open now.
    pub fn cut_events(&self) {
        self.state.cut_events.notify_waiters();
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.requests.lock().clone()
    }

    pub fn count(&self, matches: impl Fn(&Request) -> bool) -> usize {
        self.state.requests.lock().iter().filter(|request| matches(request)).count()
    }

    /// The requests whose client hung up before it had an answer.
    pub fn abandoned(&self) -> Vec<Request> {
        self.state.abandoned.lock().clone()
    }

    /// How many requests have been given a fault.
    pub fn faults(&self) -> usize {
        self.state.faults.load(Ordering::SeqCst)
    }
}

impl Deref for Proxy {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

static TLS: LazyLock<TlsAcceptor> = LazyLock::new(|| {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = rustls::ServerConfig::builder_with_provider(provider);
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    Arc::new(config.with_single_cert(vec![made.cert.der().clone()], key.into()).unwrap()).into()
});

/// An error closes the connection without an answer.
type Answer = anyhow::Result<Response<Body>>;

/// Dropped with its request still in it only if the client hangs up.
struct Unanswered<'a>(&'a State, Option<Request>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        self.0.abandoned.lock().extend(self.1.take());
    }
}

impl State {
    async fn serve(self: Arc<Self>, socket: TcpStream, service: Service) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let twin = Arc::new(rustix::io::fcntl_dupfd_cloexec(&socket, 0)?);
        let handler = hyper::service::service_fn(move |request| {
            let (state, twin) = (self.clone(), twin.clone());
            async move { state.handle(service, request, twin).await }
        });
        let io = TokioIo::new(TLS.accept(socket).await?);
        let connection = hyper::server::conn::http1::Builder::new().serve_connection(io, handler);
        connection.with_upgrades().await.map_err(io::Error::other)
    }

    async fn handle(
        self: Arc<Self>,
        service: Service,
        mut incoming: hyper::Request<Incoming>,
        socket: Arc<std::os::fd::OwnedFd>,
    ) -> Answer {
        let upgrade = hyper::upgrade::on(&mut incoming);
        let (head, body) = incoming.into_parts();
        let body = body.collect().await?.to_bytes();
        let (base, text) = match service {
            Service::Keep(_) => (self.keep_url.lock().clone(), String::new()),
            _ => (self.api_url.clone(), String::from_utf8_lossy(&body).into_owned()),
        };
        let request = Request {
            service: if head.uri.path() == "/websocket" { Service::Events } else { service },
            method: head.method.to_string(),
            path: head.uri.to_string(),
            body: text,
            arrived: Instant::now(),
        };
        self.requests.lock().push(request.clone());
        let fault = tokio::task::block_in_place(|| self.rule.lock()(&request));
        self.faults.fetch_add(fault.is_some().into(), Ordering::SeqCst);
        if let Some(Fault::Reset) = fault {
            rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        }
        let onward = self.http.request(head.method, base + &request.path);
        let onward = onward.headers(without(head.headers, header::EXPECT)).body(body);

        let mut unanswered = Unanswered(&self, Some(request.clone()));
        let answer = self.answer(&request, onward, fault, upgrade).await;
        unanswered.1 = None;
        answer
    }

    async fn answer(
        self: &Arc<Self>,
        request: &Request,
        onward: reqwest::RequestBuilder,
        fault: Option<Fault>,
        upgrade: hyper::upgrade::OnUpgrade,
    ) -> Answer {
        let refusal = || Body::from(json!({"errors": ["refused by the test proxy"]}).to_string());
        match fault {
            Some(Fault::DropRequest) => anyhow::bail!("dropped"),
            Some(Fault::DeliverLate(delay)) => {
                RUNTIME.spawn(async move {
                    sleep(delay).await;
                    onward.send().await
                });
                anyhow::bail!("dropped");
            }
            Some(Fault::DelayRequest(delay)) => sleep(delay).await,
            Some(Fault::Status(status)) => {
                return Ok(Response::builder().status(status).body(refusal())?);
            }
            Some(Fault::RetryAfter(status, seconds)) => {
                let response = Response::builder().status(status);
                return Ok(response.header(header::RETRY_AFTER, seconds).body(refusal())?);
            }
            _ => {}
        }
        let reply = onward.send().await?;
        let mut response = Response::new(Body::empty());
        *response.status_mut() = reply.status();
        *response.headers_mut() = without(reply.headers().clone(), header::TRANSFER_ENCODING);
        let names_services = reply.status().is_success()
            && ["/discovery/", "/keep_services"].iter().any(|part| request.path.contains(part));
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
            RUNTIME.spawn(self.clone().relay_events(upgrade, reply));
        } else if fault.is_none() && !names_services {
            *response.body_mut() = Body::from_stream(reply.bytes_stream());
        } else {
            let mut body = reply.bytes().await?.to_vec();
            if names_services {
                body = edit(&body, |value| self.pose_as_services(value))?;
            }
            match fault {
                Some(Fault::DropReply | Fault::Reset) => anyhow::bail!("dropped"),
                Some(Fault::DelayReply(delay)) => sleep(delay).await,
                Some(Fault::Edit(change)) => body = edit(&body, change)?,
                Some(Fault::Corrupt) => body.iter_mut().rev().take(1).for_each(|byte| *byte ^= 1),
                _ => {}
            }
            if request.method != "HEAD" {
                response.headers_mut().insert(header::CONTENT_LENGTH, body.len().into());
            }
            *response.body_mut() = match fault {
                Some(Fault::Truncate) => first_half(body.into()),
                _ => body.into(),
            };
        }
        Ok(response)
    }

    async fn relay_events(
        self: Arc<Self>,
        client: hyper::upgrade::OnUpgrade,
        server: reqwest::Response,
    ) {
        let cut = self.cut_events.notified();
        if let (Ok(client), Ok(mut server)) = (client.await, server.upgrade().await) {
            let mut client = TokioIo::new(client);
            tokio::select! {
                _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                () = cut => {}
            }
        }
    }

    /// Points the discovery document, or the list of Keep services, at this proxy.
    fn pose_as_services(&self, reply: &mut Value) {
        if let Some(real) = reply["items"].get(0).cloned() {
            // The server builds its URLs from the Host header, which names this proxy.
            let url = service_url(&real);
            *self.keep_url.lock() = url.replace(&self.host, &self.api_url["https://".len()..]);
            let posed = self.keep_ports.iter().enumerate().map(|(number, port)| {
                let mut service = real.clone();
                let prefix = &real["uuid"].as_str().unwrap()[..12];
                service["uuid"] = json!(format!("{prefix}{number:015}"));
                service["service_host"] = json!("127.0.0.1");
                service["service_port"] = json!(port);
                service["service_ssl_flag"] = json!(true);
                service
            });
            reply["items"] = posed.collect();
            reply["items_available"] = json!(self.keep_ports.len());
        } else if reply.get("rootUrl").is_some() {
            reply["rootUrl"] = json!(format!("https://{}/", self.host));
            reply["baseUrl"] = json!(format!("https://{}/arvados/v1/", self.host));
            reply["websocketUrl"] = json!(format!("wss://{}/websocket", self.host));
        }
    }
}

fn without(mut headers: HeaderMap, name: header::HeaderName) -> HeaderMap {
    headers.remove(name);
    headers
}

fn edit(body: &[u8], change: impl FnOnce(&mut Value)) -> serde_json::Result<Vec<u8>> {
    let mut value = serde_json::from_slice(body)?;
    change(&mut value);
    serde_json::to_vec(&value)
}

fn first_half(body: Bytes) -> Body {
    // The pause lets the first half leave before the connection closes.
    let end = async {
        sleep(Duration::from_millis(20)).await;
        Err(io::Error::other("truncated"))
    };
    Body::from_stream(stream::iter([Ok(body.slice(..body.len() / 2))]).chain(stream::once(end)))
}
