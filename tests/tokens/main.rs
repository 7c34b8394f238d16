//! Tokens, on every back end: the library, the HTTP API, mounts and `keepfs lock`.

#[path = "../support/mod.rs"]
pub mod support;

mod api;
mod command;
mod crowd;
mod etcd;
mod faults;
mod mounts;
mod semantics;

use std::net::SocketAddr;
use std::time::Duration;

use keepfs::arvados::{Api, Settings};
use keepfs::tokens::Mode::Exclusive;
use keepfs::tokens::{Error, Key, Options, Tokens, WHOLE};
use support::{Endpoint, Etcd};
use tokio::task::JoinHandle;

async fn connect(endpoint: &Endpoint) -> Api {
    let mut settings = Settings::new(endpoint.url().parse().unwrap(), endpoint.token.clone());
    settings.insecure = true;
    Api::connect(&settings, 0).await.unwrap()
}

/// Serves these routes until the test ends.
async fn stand_in(routes: axum::Router) -> SocketAddr {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, routes).into_future());
    address
}

fn on_etcd(etcd: &Etcd) -> Options {
    let services = etcd.urls().into_iter().map(|url| url.replace("http", "etcd").parse().unwrap());
    Options { services: services.collect(), ..Options::default() }
}

fn key(name: &str, owner: u64) -> Key {
    Key { collection: None, name: name.to_owned(), owner }
}

async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(Duration::from_secs(60), future).await;
    outcome.unwrap_or_else(|_| panic!("waited in vain until {what}"))
}

/// Waits until a request for this byte alone is refused, or until it is not.
async fn until_busy_is(busy: bool, tokens: &Tokens, name: &str, byte: u64) {
    let probe = key(name, u64::MAX);
    soon("the queue changes", async {
        loop {
            let result = tokens.acquire(&probe, byte..=byte, Exclusive, false).await;
            tokens.release(&probe, WHOLE).await;
            assert!(matches!(result, Ok(()) | Err(Error::Busy)), "{result:?}");
            if result.is_err() == busy {
                return;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}

/// Queues for the bytes up to `last`, and returns once the request has its place. Nobody else may
/// claim the last byte.
async fn queue(tokens: &Tokens, key: &Key, last: u64) -> JoinHandle<Result<(), Error>> {
    let (waiter, wanted) = (tokens.clone(), key.clone());
    let task =
        tokio::spawn(async move { waiter.acquire(&wanted, 0..=last, Exclusive, true).await });
    until_busy_is(true, tokens, &key.name, last).await;
    task
}
