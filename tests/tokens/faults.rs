//! A keepfs server behind a bad network.

use std::time::Duration;

use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use keepfs::arvados::{Api, Settings};
use keepfs::tokens::Mode::{Exclusive, Shared};
use keepfs::tokens::{Error, Options, Tokens, WHOLE, wire};
use serde_json::json;

use crate::support::proxy::Request;
use crate::support::{Fault, Flavor, Proxy, Server};
use crate::{connect, key, queue, soon, stand_in, until_busy_is};

fn is_claim(request: &Request) -> bool {
    request.path == wire::CLAIM
}

/// A client behind the proxy, and one that is not.
async fn clients(server: &Server, proxy: &Proxy, options: Options) -> (Tokens, Tokens) {
    let behind = Tokens::new(&connect(proxy).await, &options).unwrap();
    (behind, Tokens::new(&connect(server).await, &Options::default()).unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_do_not_grow_with_the_queue() {
    let server = Server::start(Flavor::Ours);
    let proxy = Proxy::start(&server);
    let (tokens, _) = clients(&server, &proxy, Options::default()).await;
    let made = || proxy.count(|request| is_claim(request) || request.path == wire::WAIT);
    tokens.acquire(&key("name", 0), WHOLE, Shared, true).await.unwrap();
    tokens.acquire(&key("name", 0), WHOLE, Exclusive, true).await.unwrap();
    tokens.acquire(&key("name", 0), 0..=0, Shared, true).await.unwrap();
    tokens.release(&key("name", 0), 1..=u64::MAX).await;
    assert_eq!(made(), 4);

    let mut waiters = Vec::new();
    for number in 1..=40 {
        waiters.push(queue(&tokens, &key("name", number), number).await);
    }
    let before = made();
    for (number, waiter) in (0..).zip(waiters) {
        tokens.release(&key("name", number), WHOLE).await;
        soon("the next is served", waiter).await.unwrap().unwrap();
    }
    assert!(made() - before <= 40 * 2, "{} requests", made() - before);
}

#[tokio::test]
async fn a_refusal_by_a_firewall_is_not_taken_for_a_read_only_collection() {
    let document = json!({"uuidPrefix": "zzzzz", "keepfs": {"version": 1}});
    let routes = Router::new().route("/discovery/v1/apis/arvados/v1/rest", get(Json(document)));
    let host = stand_in(routes.fallback((StatusCode::FORBIDDEN, "<h1>Blocked</h1>"))).await;
    let settings = Settings::new(format!("http://{host}").parse().unwrap(), "secret".into());
    let api = Api::connect(&settings, 0).await.unwrap();
    let tokens = Tokens::new(&api, &Options::default()).unwrap();
    let result = tokens.acquire(&key("name", 0), WHOLE, Exclusive, true).await;
    assert!(matches!(&result, Err(Error::Unavailable(why)) if why.contains("403")), "{result:?}");
}

/// These mostly wait for leases and timeouts, so they run side by side.
#[tokio::test(flavor = "multi_thread")]
async fn through_a_bad_network() {
    let cases = [
        tokio::spawn(lost_and_late_requests_neither_double_nor_leak_a_grant()),
        tokio::spawn(a_grant_that_the_client_never_heard_of_is_withdrawn()),
        tokio::spawn(a_holder_that_is_cut_off_knows_before_the_next_is_served()),
        tokio::spawn(a_waiter_outlasts_a_restart_and_gives_up_on_a_frozen_server()),
    ];
    futures::future::try_join_all(cases).await.unwrap();
}

async fn lost_and_late_requests_neither_double_nor_leak_a_grant() {
    let server = Server::start(Flavor::Ours);
    let proxy = Proxy::start(&server);
    let (tokens, witness) = clients(&server, &proxy, Options::default()).await;
    let (name, late) = (key("name", 0), Duration::from_millis(700));
    let is_held = async || witness.blocker(&name, WHOLE, Shared).await.unwrap().is_some();
    let faults =
        [Fault::DropReply, Fault::DropRequest, Fault::Status(503), Fault::DeliverLate(late)];
    for fault in faults {
        proxy.times(1, is_claim, fault);
        tokens.acquire(&name, WHOLE, Exclusive, false).await.unwrap();
        assert!(is_held().await);
        proxy.times(1, is_claim, fault);
        tokens.release(&name, WHOLE).await;
        assert!(!is_held().await);
    }
    // A late release must not undo what follows it, and a late acquire must not either.
    tokens.acquire(&name, WHOLE, Exclusive, false).await.unwrap();
    tokio::time::sleep(2 * late).await;
    assert!(is_held().await);
    tokens.release(&name, WHOLE).await;
    proxy.times(1, is_claim, Fault::DeliverLate(late));
    tokens.acquire(&name, WHOLE, Exclusive, false).await.unwrap();
    tokens.release(&name, WHOLE).await;
    tokio::time::sleep(2 * late).await;
    assert!(!is_held().await);
    assert_eq!(proxy.faults(), 9);
}

async fn a_grant_that_the_client_never_heard_of_is_withdrawn() {
    let server = Server::start(Flavor::Ours);
    let proxy = Proxy::start(&server);
    let (tokens, witness) = clients(&server, &proxy, Options::default()).await;
    let (name, kept) = (key("name", 0), key("kept", 0));
    tokens.acquire(&kept, WHOLE, Exclusive, false).await.unwrap();
    proxy.set(|request| match request.body.contains("\"locks\":[]") {
        true => Some(Fault::DropRequest),
        false => is_claim(request).then_some(Fault::DropReply),
    });
    let result = tokens.acquire(&name, WHOLE, Exclusive, true).await;
    assert!(matches!(result, Err(Error::Unavailable(_))), "{result:?}");
    until_busy_is(true, &witness, "name", 0).await;
    proxy.heal();
    until_busy_is(false, &witness, "name", 0).await;
    assert!(!tokens.is_lost(&kept));
}

async fn a_holder_that_is_cut_off_knows_before_the_next_is_served() {
    let server = Server::start(Flavor::Ours);
    let proxy = Proxy::start(&server);
    let (holder, next) =
        clients(&server, &proxy, Options { lease: Some(3), ..Options::default() }).await;
    let name = key("name", 0);
    holder.acquire(&name, 0..=0, Exclusive, false).await.unwrap();
    let waiter = queue(&next, &name, 1).await;
    tokio::time::sleep(Duration::from_secs(4)).await;
    assert!(!holder.is_lost(&name) && !waiter.is_finished(), "renewals did not keep the lease");

    proxy.always(|_| true, Fault::DelayRequest(Duration::from_secs(600)));
    soon("the next is served", waiter).await.unwrap().unwrap();
    assert!(holder.is_lost(&name));
    proxy.heal();
    assert_eq!(holder.acquire(&name, 0..=0, Exclusive, false).await, Err(Error::Lost));
    holder.release(&name, WHOLE).await;
    assert_eq!(holder.acquire(&name, 0..=0, Exclusive, false).await, Err(Error::Busy));
}

async fn a_waiter_outlasts_a_restart_and_gives_up_on_a_frozen_server() {
    let mut server = Server::start(Flavor::Ours);
    let api = connect(&server).await;
    let [holder, next] = [(); 2].map(|()| Tokens::new(&api, &Options::default()).unwrap());
    let name = key("name", 0);
    holder.acquire(&name, 0..=0, Exclusive, false).await.unwrap();
    let waiter = queue(&next, &name, 1).await;
    server.restart();
    assert_eq!(next.acquire(&key("name", 1), 0..=0, Shared, false).await, Err(Error::Busy));
    holder.release(&name, WHOLE).await;
    soon("the waiter is served", waiter).await.unwrap().unwrap();

    let waiter = queue(&holder, &name, 2).await;
    server.process.signal(crate::support::process::Signal::STOP);
    let result = soon("the waiter gives up", waiter).await.unwrap();
    assert!(matches!(result, Err(Error::Unavailable(_))), "{result:?}");
}
