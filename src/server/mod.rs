//! The Arvados-compatible server. A process holds no state of its own, so any number of them can
//! serve one store.

mod admin;
mod api;
mod auth;
mod blocks;
mod catalog;
mod db;
mod embedded;
mod error;
mod events;
mod gc;
mod http;
mod ids;
mod keep;
mod monitoring;
mod signing;
mod store;
mod tokens;
mod upkeep;
mod webdav;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use axum::Router;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::admin::{Checked, TokenInfo, UserInfo};
pub use self::auth::Caller;
use self::auth::KnownTokens;
use self::blocks::Volume;
use self::catalog::changes::FullListTurns;
use self::catalog::snapshots::Snapshots;
use self::db::Db;
pub use self::embedded::Embedded;
pub use self::error::{Error, Result};
pub use self::gc::Collected;
pub use self::http::{Certificate, Listener};
use self::monitoring::Metrics;
pub use self::store::{Location, Store};
use crate::arvados::Settings;

/// Two weeks, as in Arvados.
pub const DEFAULT_SIGNATURE_TTL: u32 = 14 * 24 * 3600;

/// dav-server's pages and redirects have the sign encoded.
const WEBDAV_PREFIXES: [&str; 3] = ["/c=", "/c%3D", "/c%3d"];

pub struct Options {
    /// Turns every extension off.
    pub stock: bool,
    /// How many seconds a block's signature lasts.
    pub signature_ttl: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self { stock: false, signature_ttl: DEFAULT_SIGNATURE_TTL }
    }
}

/// One server process. Clones are the same server.
#[derive(Clone)]
pub struct Server(Arc<State>);

pub struct State {
    store: Store,
    stock: bool,
    signature_ttl: u32,
    /// Cancelled when the server takes no more requests. Whatever waits should answer now.
    stopping: CancellationToken,
    /// Cancelled once the requests from outside are answered.
    stopped: CancellationToken,
    /// The listeners for outside, and all else that runs.
    listeners: TaskTracker,
    tasks: TaskTracker,
    local_address: SocketAddr,
    known_tokens: KnownTokens,
    snapshots: Snapshots,
    full_list_turns: FullListTurns,
    bodies: api::BodyBudget,
    metrics: Metrics,
}

impl std::ops::Deref for Server {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0
    }
}

impl std::ops::Deref for State {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}

impl Server {
    /// Opens or makes the store, and serves it to this process and on `listener`.
    pub async fn start(
        location: &Location,
        options: Options,
        listener: Option<Listener>,
    ) -> Result<Self> {
        let store = Store::open_for_serving(location, options.signature_ttl).await?;
        let local = Listener::plain((Ipv4Addr::LOCALHOST, 0).into()).await?;
        let relay = store.db.relay().await?;
        let server = Self(Arc::new(State {
            store,
            stock: options.stock,
            signature_ttl: options.signature_ttl,
            stopping: CancellationToken::new(),
            stopped: CancellationToken::new(),
            listeners: TaskTracker::new(),
            tasks: TaskTracker::new(),
            local_address: local.address(),
            known_tokens: KnownTokens::new(),
            snapshots: Snapshots::new(),
            full_list_turns: FullListTurns::default(),
            bodies: api::BodyBudget::default(),
            metrics: Metrics::new(),
        }));
        server.spawn(relay);
        server.spawn(upkeep::run(server.clone()));
        let router = server.router();
        server.tasks.spawn(local.serve(server.clone(), router.clone(), server.stopped.clone()));
        if let Some(listener) = listener {
            server.listeners.spawn(listener.serve(server.clone(), router, server.stopping.clone()));
        }
        Ok(server)
    }

    /// Answers the requests that are under way, and closes the store.
    pub async fn stop(&self) {
        for (signal, tasks) in [(&self.stopping, &self.listeners), (&self.stopped, &self.tasks)] {
            signal.cancel();
            tasks.close();
            tasks.wait().await;
        }
        self.store.close().await;
    }

    /// How this process reaches its own Keep, as [`Server::own_caller`].
    fn own_settings(&self) -> Settings {
        self.local_settings(&self.known_tokens.own_secret)
    }

    fn local_settings(&self, token: &str) -> Settings {
        let url = format!("http://{}", self.local_address);
        Settings::new(url.parse().expect("an address makes a URL"), token.to_owned())
    }

    /// Runs `work` until it ends or the server has stopped.
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stopped.clone().run_until_cancelled_owned(work));
    }

    fn router(&self) -> Router {
        let mut router = Router::new()
            .merge(api::routes(self))
            .merge(events::routes())
            .merge(monitoring::routes())
            .merge(webdav::routes());
        if !self.stock {
            router = router.merge(tokens::routes(self));
        }
        router.fallback(keep::handle).with_state(self.clone())
    }
}

fn is_webdav(path: &str) -> bool {
    WEBDAV_PREFIXES.iter().any(|prefix| path.starts_with(prefix))
}

/// Runs `work` on about `bytes` bytes, off the runtime's threads if that would hold up others.
async fn compute<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    if bytes < 256 << 10 { Ok(work()) } else { Ok(tokio::task::spawn_blocking(work).await?) }
}
