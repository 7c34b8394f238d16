//! Reading and writing whole blocks, on whichever servers will do it.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, FuturesUnordered, StreamExt};
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, Method};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::http::{Http, Reply, join};
use super::retry::Attempts;
use super::services::{Service, Services};
use super::{Api, Error, Retry, Settings, md5};
use crate::manifest::{BlockId, Digest, Locator};

/// A server that sends the same wrong bytes this often has them on its disk.
const SAME_DAMAGE: u32 = 3;
const LONGEST_LOCATOR: usize = 4096;
/// Stands for the MD5 when a keepfs server is to compute that.
pub const CRC_HEADER: &str = "X-Keepfs-Crc32";
/// Leaving a smaller block's MD5 to the server would save little.
const LARGEST_ALWAYS_HASHED: usize = 4 << 20;

/// What tells a server that a block has arrived intact.
#[derive(Clone, Copy)]
pub enum Sum {
    Md5(Digest),
    Crc(u32),
}

/// How many copies of a block to store, and where. The default is the cluster's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Placement {
    pub replicas: Option<u32>,
    pub storage_classes: Vec<String>,
}

/// Where a block goes as it arrives. Its bytes are unverified until [`Keep::get`] returns `Ok`.
pub trait Sink: Send {
    /// Discards what an earlier attempt wrote.
    fn restart(&mut self);
    /// Takes the next bytes, which never run past the block's size.
    fn write(&mut self, bytes: &[u8]) -> impl Future<Output = ()> + Send;
    /// The MD5 of what it has taken.
    fn digest(&mut self) -> impl Future<Output = Digest> + Send;
}

/// Totals since the start, failed attempts included.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub gets: u64,
    pub puts: u64,
    pub bytes_received: u64,
    pub bytes_sent: u64,
}

/// A client for a cluster's Keep servers. Cheap to clone.
#[derive(Clone)]
pub struct Keep(Arc<Inner>);

struct Inner {
    http: Http,
    retry: Retry,
    default_replicas: u32,
    /// There is one server, so no MD5 is needed to choose it, and it computes one anyway.
    server_hashes: bool,
    services: Services,
    cluster_audience: u128,
    token_audience: u128,
    gets: AtomicU64,
    puts: AtomicU64,
    bytes_received: AtomicU64,
    bytes_sent: AtomicU64,
}

impl Keep {
    /// Makes no request: the servers are looked up when the first block moves.
    pub fn new(api: &Api, settings: &Settings) -> Self {
        let store = settings.store.as_ref().map(|store| store.to_string_lossy());
        let place = store.as_deref().unwrap_or(settings.base_url.as_str());
        let audience = |token: &str| {
            let names = [place, &api.cluster().uuid_prefix, token];
            let hash = Sha256::digest(names.join("\n"));
            u128::from_be_bytes(std::array::from_fn(|index| hash[index]))
        };
        Self(Arc::new(Inner {
            cluster_audience: audience(""),
            token_audience: audience(settings.token.expose()),
            http: api.endpoint.http.clone(),
            retry: api.retry,
            default_replicas: api.cluster().default_replication,
            server_hashes: api.cluster().hashes_blocks && settings.keep_services.is_empty(),
            services: Services::new(api, &settings.keep_services),
            gets: AtomicU64::new(0),
            puts: AtomicU64::new(0),
            bytes_received: AtomicU64::new(0),
            bytes_sent: AtomicU64::new(0),
        }))
    }

    pub fn traffic(&self) -> Traffic {
        Traffic {
            gets: self.0.gets.load(Relaxed),
            puts: self.0.puts.load(Relaxed),
            bytes_received: self.0.bytes_received.load(Relaxed),
            bytes_sent: self.0.bytes_sent.load(Relaxed),
        }
    }

    /// Names those who may share a cached copy of the block, since knowing its MD5 is no permission.
    ///
    /// The cluster hands out a signature only to those who may read the block, so all who hold a
    /// live one from this cluster share. Otherwise only Keep can tell, for each token.
    pub fn audience(&self, locator: &Locator) -> u128 {
        let now = jiff::Timestamp::now().as_second();
        match locator.signature() {
            Some(signature) if i64::from(signature.expires) > now => self.0.cluster_audience,
            _ => self.0.token_audience,
        }
    }

    /// Fetches a block into `sink` from the first server that has it intact.
    pub async fn get(&self, locator: &Locator, sink: &mut impl Sink) -> Result<(), Error> {
        if locator.id() == BlockId::EMPTY {
            return Ok(());
        }
        let mut probe = Probe::new(&self.0);
        loop {
            let order = self.0.services.order(locator.id().md5, &locator.other_hints()).await;
            for service in probe.candidates(order) {
                let outcome = self.0.get_from(&service, locator, sink, probe.patience()).await;
                if probe.record(&service, outcome).is_some() {
                    return Ok(());
                }
            }
            if !probe.next_round().await {
                return Err(probe.verdict().unwrap_or(Error::NoServices("read from")));
            }
        }
    }

    /// The cheapest sum that this cluster takes for the block that `chunks` make up.
    pub async fn sum(&self, chunks: &[Bytes]) -> Sum {
        if !self.0.server_hashes || total_len(chunks) <= LARGEST_ALWAYS_HASHED {
            return Sum::Md5(md5::digest(chunks.to_vec()).await);
        }
        let mut crc = crc32fast::Hasher::new();
        for chunk in chunks {
            crc.update(chunk);
            tokio::task::yield_now().await;
        }
        Sum::Crc(crc.finalize())
    }

    /// Stores the block that `chunks` make up, and returns its signed locator.
    pub async fn put(
        &self,
        sum: Sum,
        chunks: &[Bytes],
        placement: &Placement,
    ) -> Result<Locator, Error> {
        let md5 = if let Sum::Md5(md5) = sum { md5 } else { BlockId::EMPTY.md5 };
        let wanted = placement.replicas.unwrap_or(self.0.default_replicas).max(1);
        let mut probe = Probe::new(&self.0);
        let mut copies = Copies { wanted, ..Copies::default() };
        loop {
            let classes = async {
                match placement.storage_classes.as_slice() {
                    [] => self.0.services.default_classes().await,
                    named => Ok(named),
                }
            };
            let order = futures::try_join!(self.0.services.order(md5, ""), classes);
            let order = order.map(|(order, classes)| {
                copies.classes = classes.to_vec();
                order
            });
            let mut servers = probe.candidates(order).into_iter().filter(|it| it.is_writable());
            let mut running = FuturesUnordered::new();
            let mut expected = 0;
            loop {
                while expected < copies.missing()
                    && let Some(service) = servers.next()
                {
                    let share = if service.is_disk() { 1 } else { copies.missing() };
                    expected += share;
                    let (order, patience) = (copies.order(), probe.patience());
                    running.push(async move {
                        let outcome = self.0.put_to(&service, sum, chunks, order, patience).await;
                        (service, share, outcome)
                    });
                }
                let Some((service, share, outcome)) = running.next().await else { break };
                expected -= share;
                if let Some((locator, receipt)) = probe.record(&service, outcome) {
                    copies.receipts.push(receipt);
                    if copies.missing() == 0 {
                        return Ok(locator);
                    }
                }
            }
            if !probe.next_round().await {
                return Err(copies.shortfall(probe.verdict()));
            }
        }
    }
}

impl Inner {
    async fn get_from(
        &self,
        service: &Service,
        locator: &Locator,
        sink: &mut impl Sink,
        patience: Duration,
    ) -> Result<(), Error> {
        self.gets.fetch_add(1, Relaxed);
        // The text is made anew for each attempt, as the signature may have been renewed.
        let url = join(&service.url, [locator.to_string().as_str()]);
        let reply = self.http.send(self.http.request(Method::GET, url), patience).await;
        let mut reply = reply.map_err(|error| match error {
            // Keepstore says 400 of a signature by an earlier key, and a proxy says 422 of any.
            Error::BadToken { host, message }
            | Error::Status { host, status: 400 | 422, message, .. } => {
                Error::BadSignature { host, message }
            }
            other => other,
        })?;
        let (host, BlockId { md5, size }) = (reply.host(), locator.id());
        let corrupt = |cause: String| Error::Corrupt { host: host.clone(), cause };
        sink.restart();
        let mut received = 0;
        loop {
            let chunk = match reply.chunk().await {
                Ok(Some(chunk)) => chunk,
                // Keepstore reports a block that fails its own check by ending the body early.
                Err(Error::Interrupted { .. }) if received > 0 => break,
                Ok(None) => break,
                Err(error) => return Err(error),
            };
            self.bytes_received.fetch_add(chunk.len() as u64, Relaxed);
            received += chunk.len();
            if received > size as usize {
                return Err(corrupt(format!("it has more than {size} bytes")));
            }
            sink.write(&chunk).await;
        }
        if received < size as usize {
            return Err(corrupt(format!("it ended after {received} of {size} bytes")));
        }
        match sink.digest().await {
            digest if digest == md5 => Ok(()),
            digest => Err(corrupt(format!("its MD5 is {digest}"))),
        }
    }

    async fn put_to(
        &self,
        service: &Service,
        sum: Sum,
        chunks: &[Bytes],
        order: Placement,
        patience: Duration,
    ) -> Result<(Locator, Receipt), Error> {
        self.puts.fetch_add(1, Relaxed);
        let size = total_len(chunks) as u32;
        self.bytes_sent.fetch_add(size.into(), Relaxed);
        // An upload may take any time as long as it moves.
        let progress = Arc::new(Notify::new());
        let stalled = async { while timeout(patience, progress.notified()).await.is_ok() {} };
        let moved = progress.clone();
        let body = stream::iter(chunks.to_owned()).map(move |chunk| {
            moved.notify_one();
            Ok::<_, Infallible>(chunk)
        });
        let request = match sum {
            Sum::Md5(md5) => {
                self.http.request(Method::PUT, join(&service.url, [&*md5.to_string()]))
            }
            Sum::Crc(crc) => {
                self.http.request(Method::POST, service.url.clone()).header(CRC_HEADER, crc)
            }
        };
        let mut request = request
            .header(CONTENT_TYPE, "application/octet-stream")
            .header(CONTENT_LENGTH, size)
            .header("X-Keep-Desired-Replicas", order.replicas.unwrap_or(1))
            .body(Body::wrap_stream(body));
        if !order.storage_classes.is_empty() {
            request = request.header("X-Keep-Storage-Classes", order.storage_classes.join(", "));
        }
        let mut reply = self.http.send_until(request, patience, stalled).await?;
        let body = reply.body_within(LONGEST_LOCATOR).await?;
        let is_ours =
            |id: BlockId| id.size == size && !matches!(sum, Sum::Md5(md5) if md5 != id.md5);
        match String::from_utf8_lossy(&body).trim().parse::<Locator>() {
            Ok(locator) if is_ours(locator.id()) => Ok((locator, Receipt::of(&reply))),
            _ => {
                let cause = "it is not a locator for the block".to_owned();
                Err(Error::BadReply { host: reply.host(), cause })
            }
        }
    }
}

fn total_len(chunks: &[Bytes]) -> usize {
    chunks.iter().map(Bytes::len).sum()
}

/// What one server says that it stored.
struct Receipt {
    replicas: u32,
    /// Absent if the server knows nothing of storage classes.
    by_class: Option<HashMap<String, u32>>,
}

impl Receipt {
    fn of(reply: &Reply) -> Self {
        let count = |pair: &str| {
            let (class, count) = pair.split_once('=')?;
            Some((class.trim().to_owned(), count.trim().parse().ok()?))
        };
        let replicas = reply.header("X-Keep-Replicas-Stored").and_then(|text| text.parse().ok());
        let classes =
            reply.header("X-Keep-Storage-Classes-Confirmed").filter(|text| !text.is_empty());
        Self {
            replicas: replicas.unwrap_or(1),
            by_class: classes.map(|text| text.split(',').filter_map(count).collect()),
        }
    }
}

/// The copies of a block that are wanted, and those stored so far.
#[derive(Default)]
struct Copies {
    wanted: u32,
    classes: Vec<String>,
    receipts: Vec<Receipt>,
}

impl Copies {
    fn stored_in(&self, class: Option<&String>) -> u32 {
        let count = |receipt: &Receipt| match (&receipt.by_class, class) {
            (Some(by_class), Some(class)) => by_class.get(class).copied().unwrap_or(0),
            _ => receipt.replicas,
        };
        self.receipts.iter().map(count).fold(0, u32::saturating_add)
    }

    fn stored(&self) -> u32 {
        let by_class = self.classes.iter().map(|class| self.stored_in(Some(class)));
        by_class.fold(self.stored_in(None), u32::min)
    }

    fn missing(&self) -> u32 {
        self.wanted.saturating_sub(self.stored())
    }

    /// What to ask of the next server.
    fn order(&self) -> Placement {
        let short = self.classes.iter().filter(|class| self.stored_in(Some(class)) < self.wanted);
        Placement { replicas: Some(self.missing()), storage_classes: short.cloned().collect() }
    }

    fn shortfall(self, cause: Option<Error>) -> Error {
        if self.receipts.is_empty() {
            return cause.unwrap_or(Error::NoServices("write to"));
        }
        let (stored, cause) = (self.stored(), cause.map(Box::new));
        Error::TooFewCopies { stored, wanted: self.wanted, classes: self.classes, cause }
    }
}

/// One block's rounds over the servers: which are still worth asking, and why the others are not.
struct Probe<'a> {
    keep: &'a Inner,
    attempts: Attempts,
    /// The servers, by uuid, that have said their last word.
    settled: HashSet<String>,
    /// How often each kind of damage was seen, by its description, which names the server.
    damage: HashMap<String, u32>,
    /// This round's failures that another round may cure.
    passing: Vec<Error>,
    lasting: Vec<Error>,
}

impl<'a> Probe<'a> {
    fn new(keep: &'a Inner) -> Self {
        Self {
            keep,
            attempts: Attempts::new(keep.retry),
            settled: HashSet::new(),
            damage: HashMap::new(),
            passing: Vec::new(),
            lasting: Vec::new(),
        }
    }

    fn patience(&self) -> Duration {
        self.attempts.patience
    }

    fn candidates(&mut self, order: Result<Vec<Arc<Service>>, Error>) -> Vec<Arc<Service>> {
        let mut order = order.unwrap_or_else(|error| {
            self.passing.push(error);
            Vec::new()
        });
        order.retain(|service| !self.settled.contains(&service.uuid));
        order
    }

    fn record<T>(&mut self, service: &Service, outcome: Result<T, Error>) -> Option<T> {
        service.note(&outcome);
        match outcome {
            Err(error) if self.may_pass(&error) => self.passing.push(error),
            settled => {
                self.settled.insert(service.uuid.clone());
                return settled.map_err(|error| self.lasting.push(error)).ok();
            }
        }
        None
    }

    fn may_pass(&mut self, error: &Error) -> bool {
        if !matches!(error, Error::Corrupt { .. }) {
            return error.is_transient();
        }
        tracing::warn!("{error}");
        let seen = self.damage.entry(error.to_string()).or_default();
        *seen += 1;
        *seen < SAME_DAMAGE
    }

    /// Pauses for another round, unless that is pointless or the retries are used up.
    async fn next_round(&mut self) -> bool {
        let slowest = |error: &&Error| (error.retry_after(), matches!(error, Error::Silent { .. }));
        let Some(error) = self.passing.iter().max_by_key(slowest) else { return false };
        // The other servers would refuse the signature too, and only the caller can renew it.
        let is_refused = self.lasting.iter().any(|error| error.status() == Some(401));
        if is_refused || !self.attempts.pause_after(error).await {
            return false;
        }
        self.passing.clear();
        self.keep.services.reload().await;
        true
    }

    /// The failure that says most. "Not found" says least, as most servers never had the block.
    fn verdict(self) -> Option<Error> {
        self.lasting.into_iter().chain(self.passing).max_by_key(|error| match error.status() {
            Some(401) => 2,
            Some(404) => 0,
            _ => 1,
        })
    }
}
