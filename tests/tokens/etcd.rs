//! etcd's own concerns: the requests that a token costs, errors on the way, and TLS.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use keepfs::tokens::Mode::Exclusive;
use keepfs::tokens::{Options, Tokens, WHOLE};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::json;

use crate::support::{
    Etcd, Flavor, Process, Reply, Run, Server, eventually, free_port, scratch, tool,
};
use crate::{connect, key, on_etcd, queue, soon, stand_in};

/// The calls that etcd has had about keys: transactions, reads and watches.
fn calls(etcd: &Etcd) -> u64 {
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let metrics = Reply::to(http.get(format!("{}/metrics", etcd.urls()[0]))).ok().text();
    let counters = metrics.lines().filter(|line| {
        line.starts_with("grpc_server_started_total")
            && (line.contains("etcdserverpb.KV") || line.contains("etcdserverpb.Watch"))
    });
    counters.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_do_not_grow_with_the_queue() {
    let (server, etcd) = (Server::start(Flavor::Stock), Etcd::start(1));
    let tokens = Tokens::new(&connect(&server).await, &on_etcd(&etcd)).unwrap();
    let before = calls(&etcd);
    tokens.acquire(&key("name", 0), WHOLE, Exclusive, true).await.unwrap();
    tokens.release(&key("name", 0), 1..=u64::MAX).await;
    assert_eq!(calls(&etcd) - before, 2);

    let mut waiters = Vec::new();
    for number in 1..=40 {
        waiters.push(queue(&tokens, &key("name", number), number).await);
    }
    let before = calls(&etcd);
    for (number, waiter) in (0..).zip(waiters) {
        tokens.release(&key("name", number), WHOLE).await;
        soon("the next is served", waiter).await.unwrap().unwrap();
    }
    let made = calls(&etcd) - before;
    assert!(made <= 40 * 4, "{made} calls");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_error_of_a_load_balancer_is_not_taken_for_a_free_token() {
    let (server, asked) = (Server::start(Flavor::Stock), Arc::new(AtomicUsize::new(0)));
    let range = post(async move || match asked.fetch_add(1, SeqCst) {
        0 => (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"message": "no upstream"}))),
        _ => (StatusCode::FORBIDDEN, Json(json!({"code": 7, "message": "etcd's own answer"}))),
    });
    let lease = post(Json(json!({"ID": "1", "TTL": "10"})));
    let routes = Router::new().route("/v3/kv/range", range).route("/v3/lease/{call}", lease);
    let services = vec![format!("etcd://{}", stand_in(routes).await).parse().unwrap()];

    let options = Options { services, ..Options::default() };
    let tokens = Tokens::new(&connect(&server).await, &options).unwrap();
    let error = tokens.blocker(&key("name", 0), WHOLE, Exclusive).await.unwrap_err();
    assert!(error.to_string().contains("etcd's own answer"), "{error}");
}

#[test]
fn a_client_certificate_opens_an_etcd_that_demands_one() {
    let (server, dir) = (Server::start(Flavor::Stock), scratch());
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let mut leaf = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    leaf.distinguished_name = rcgen::DistinguishedName::new();
    leaf.distinguished_name.push(rcgen::DnType::OrganizationName, "test");
    let secret = KeyPair::generate().unwrap();
    let (ca, identity) = (dir.path().join("ca.pem"), dir.path().join("identity.pem"));
    fs::write(&ca, authority.pem()).unwrap();
    let pem = leaf.signed_by(&secret, &authority).unwrap().pem() + &secret.serialize_pem();
    fs::write(&identity, pem).unwrap();

    let url = format!("https://127.0.0.1:{}", free_port());
    let mut command = tool("etcd");
    command.current_dir(&dir).args(["--listen-client-urls", &url, "--advertise-client-urls", &url]);
    let peer = format!("http://127.0.0.1:{}", free_port());
    command.args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer]);
    command.args(["--initial-cluster", &format!("default={peer}"), "--client-cert-auth"]);
    command.args(["--cert-file", "identity.pem", "--key-file", "identity.pem"]);
    let _etcd = Process::spawn("etcd", {
        command.args(["--trusted-ca-file", "ca.pem"]);
        command
    });
    let mut lock = server.keepfs();
    lock.args(["lock", "--token-service", &format!("etcd+{url}"), "name", "--", "true"]);
    lock.env("KEEPFS_TOKEN_SERVICE_CA", &ca).env("KEEPFS_TOKEN_SERVICE_IDENTITY", &identity);
    eventually("etcd grants a token", || lock.outcome().status.success());
    let error = lock.env("KEEPFS_TOKEN_SERVICE_IDENTITY", dir.path().join("absent")).fails();
    assert!(error.contains("KEEPFS_TOKEN_SERVICE_IDENTITY: cannot use"), "{error}");
}
