//! Requests past a limit, malformed ones, and a full disk.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::{Arc, OnceLock};

use axum::http::{Method, StatusCode, Uri};
use axum::response::Response;
use keepfs::manifest::{BlockId, Digest};
use serde_json::{Map, Value, json};

use crate::commits::inline_write;
use crate::rig::{Rig, ask, update};
use crate::support::data::tree;
use crate::support::wait::RUNTIME;
use crate::support::{Flavor, Reply, Run, Server, Store, Tmpfs, random_bytes};

#[test]
fn an_oversized_body_is_refused_before_it_is_sent() {
    let server = Server::start(Flavor::Ours);
    for (target, size) in
        [("arvados/v1/collections".to_owned(), 128 << 20), (Digest::of(b"").to_string(), 64 << 20)]
    {
        let mut stream = TcpStream::connect(&server.host).unwrap();
        let headers = format!(
            "Host: x\r\nAuthorization: Bearer {}\r\nContent-Length: {}",
            server.token,
            size + 1
        );
        write!(stream, "PUT /{target} HTTP/1.1\r\n{headers}\r\n\r\n").unwrap();
        let answer = BufReader::new(stream).lines().next().unwrap().unwrap();
        assert_eq!(answer, "HTTP/1.1 413 Payload Too Large");
    }
}

#[test]
fn what_is_past_a_limit_is_refused_in_little_memory() {
    let rig = Rig::embedded(&[]);
    let client = &rig.client;
    let files = |count| {
        let tokens: String = (0..count).map(|index| format!(" 0:0:{index}")).collect();
        json!({"collection": {"manifest_text": format!(". {}{tokens}\n", BlockId::EMPTY)}})
    };
    let uuid = client.call("POST", "collections", &files(5000)).ok().json()["uuid"]
        .as_str()
        .unwrap()
        .to_owned();
    let hash = client.portable_data_hash(&uuid);
    let many = |count, path: &dyn Fn(usize) -> String, source: &str| {
        let map: Map<_, _> = (0..count).map(|index| (path(index), Value::from(source))).collect();
        json!({"replace_files": map})
    };
    let nested = |index| format!("/d{index}{}", "/a".repeat(500));
    let streams: String =
        (0..9000).map(|index| format!(".{} {} 0:0:f\n", nested(index), BlockId::EMPTY)).collect();
    for (what, request, status, words) in [
        ("files", files(2_000_001), 413, "2000000 files"),
        ("copies", many(5000, &|index| format!("/copy{index}"), "current/"), 413, "2000000 files"),
        ("new parents", many(2000, &nested, "current/0"), 413, "directories"),
        ("directories", json!({"collection": {"manifest_text": streams}}), 413, "directories"),
        ("depth", json!({"replace_files": {"/a".repeat(513): "current/0"}}), 400, "target"),
        (
            "length",
            json!({"replace_files": {format!("/{}", "a".repeat(17_000)): "current/0"}}),
            400,
            "target",
        ),
        ("inline", inline_write("/a", &[0; (256 << 10) + 1]), 413, "262144"),
        ("key", json!({"idempotency_key": "k".repeat(129)}), 413, "128"),
        (
            "properties",
            json!({"collection": {"properties": {"a": vec![0; 600_000]}}}),
            413,
            "1048576",
        ),
    ] {
        let reply = update(client, &uuid, request);
        assert!(
            reply.status == status && reply.text().contains(words),
            "{what}: {} {:.300}",
            reply.status,
            reply.text()
        );
    }
    assert_eq!(
        ask(client, "collections", json!({"filters": vec![json!(["name", "=", ""]); 201]})).status,
        422
    );
    assert!(
        rig.server.process.memory("VmHWM") < 300 << 20,
        "{}",
        rig.server.process.memory("VmHWM")
    );
    assert_eq!(client.portable_data_hash(&uuid), hash);
    update(
        client,
        &uuid,
        inline_write(&"/abcdefghijklmnopqrstuvwxyz01234".repeat(512), b"deepest"),
    )
    .ok();
    assert_eq!(client.tree(&uuid).len(), 5000 + 512);
}

#[test]
fn errors_and_logs_quote_no_secret() {
    let server =
        Server::with(&Store::default(), Flavor::Ours, |command| command.env("KEEPFS_LOG", "debug"));
    let client = server.client();
    let (uuid, locator) = (client.new_collection(), client.put_block(b"foo"));
    let signature = &locator[locator.find("+A").unwrap() + 2..][..40];
    let raw = |body: &str| {
        Reply::to(client.request("PUT", &format!("collections/{uuid}")).body(body.to_owned()))
    };
    let replies = [
        raw(&format!("{{\"collection\": \"{locator}")),
        update(&client, &uuid, json!({"replace_files": [locator]})),
        update(&client, &uuid, json!({"replace_segments": {&locator: locator}})),
        update(&client, &uuid, json!({"manifest_text": format!(". {locator} 0:9:past\n")})),
        update(&client, &uuid, json!({"manifest_text": format!(". {locator}+bad 0:3:f\n")})),
        ask(&client, &format!("collections/{locator}"), json!({})),
        ask(&client, &format!("api_client_authorizations/{}", server.token), json!({})),
        ask(&client, &format!("/{locator}/more"), json!({"api_token": server.token})),
        ask(
            &server.with_token(&format!("v2/x/{}", server.token)).client(),
            "users/current",
            json!({}),
        ),
    ];
    assert!(replies.iter().all(|reply| (400..500).contains(&reply.status)), "{replies:?}");
    let metrics = ask(&client, "/metrics", json!({})).ok().text();
    for text in replies.iter().map(Reply::text).chain([server.process.log(), metrics]) {
        assert!(!text.contains(signature) && !text.contains(&server.token), "{text}");
    }
}

#[test]
fn a_full_disk_gives_507_and_harms_nothing() {
    let disk = Tmpfs::new(16);
    let store = Store::at(disk.path().join("store"));
    let server = Server::on(&store, Flavor::Ours);
    let client = server.client();
    let uuid = client.collection_of(&tree([("before", "kept")]));
    update(&client, &uuid, inline_write("/inline", b"too")).ok();
    disk.fill();
    assert_eq!(client.get("/keepfs/v1/space"), json!({"total": 16 << 20, "free": 0}));
    let block = random_bytes(1, 8 << 20);
    assert_eq!(
        Reply::to(client.request("PUT", &format!("/{}", Digest::of(&block))).body(block)).status,
        507
    );
    assert_eq!(
        update(&client, &uuid, inline_write("/during", &random_bytes(2, 200_000))).status,
        507
    );
    assert_eq!(client.tree(&uuid), tree([("before", "kept"), ("inline", "too")]));
    disk.free();
    client.put_file(&uuid, "after", "new");
    assert_eq!(client.tree(&uuid), tree([("before", "kept"), ("inline", "too"), ("after", "new")]));
    store.command(&["admin", "check"]).succeeds();
}

/// A bucket that keeps the store's claim, and refuses each block as the block's content says.
async fn refusing_bucket(listener: tokio::net::TcpListener) {
    let claim = Arc::new(OnceLock::<String>::new());
    let answer = async move |method: Method, url: Uri, body: String| match body.split_once(' ') {
        _ if method == Method::GET => match claim.get() {
            Some(claim) => (StatusCode::OK, claim.clone()),
            None => (StatusCode::NOT_FOUND, String::new()),
        },
        Some((status, cause)) => {
            let error = format!("<Error>{cause}<Resource>{url}</Resource></Error>");
            (status.parse().unwrap(), error)
        }
        None => (StatusCode::OK, claim.get_or_init(|| body).clone()),
    };
    let tagged = axum::middleware::map_response(async |answer: Response| ([("etag", "1")], answer));
    axum::serve(listener, axum::Router::new().fallback(answer).layer(tagged)).await.unwrap();
}

#[test]
fn a_full_bucket_gives_507() {
    let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let bucket = RUNTIME.spawn(refusing_bucket(listener));
    let server = Server::with(&Store::default(), Flavor::Ours, |command| {
        command.args(["--blocks", "s3://private-name"]).envs([
            ("AWS_ENDPOINT", &*endpoint),
            ("AWS_ALLOW_HTTP", "true"),
            ("AWS_ACCESS_KEY_ID", "any"),
            ("AWS_SECRET_ACCESS_KEY", "any"),
        ])
    });
    for (refusal, expected) in [
        ("507 <Code>XMinioStorageFull</Code>", 507),
        ("500 <Code>InternalError</Code><Message>cause(no space left on device)</Message>", 507),
        ("400 <Code>XMinioAdminBucketQuotaExceeded</Code>", 507),
        ("403 <Code>QuotaExceeded</Code>", 507),
        ("403 <Code>AccessDenied</Code>", 500),
    ] {
        let path = format!("/{}", Digest::of(refusal.as_bytes()));
        let reply = Reply::to(server.client().request("PUT", &path).body(refusal));
        assert!(reply.status == expected && !reply.text().contains("private-name"), "{reply:?}");
    }
    bucket.abort();
}
