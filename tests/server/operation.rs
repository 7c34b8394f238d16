//! Starting, watching and stopping a server.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use serde_json::json;

use crate::commits::inline_write;
use crate::rig::{Events, Rig, ask, status, update};
use crate::support::data::tree;
use crate::support::{
    Endpoint, Flavor, Process, Reply, Run, Server, Store, eventually, scratch, sh,
};

#[test]
fn it_announces_itself_privately_and_stops_cleanly() {
    let (store, dir) = (Store::default(), scratch());
    let manager = UnixDatagram::bind(dir.path().join("notify")).unwrap();
    manager.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let settings = dir.path().join("settings.conf");
    fs::write(&settings, "ARVADOS_API_TOKEN=for a real cluster").unwrap();
    let mut command = store.command(&["serve", "--listen", "localhost:0"]);
    command.arg("--settings").arg(&settings).env("NOTIFY_SOCKET", dir.path().join("notify"));
    let mut process = Process::spawn("the server", command);
    let mut message = [0; 64];
    let length = manager.recv(&mut message).unwrap();
    assert_eq!(message[..length].trim_ascii(), b"READY=1");

    assert_eq!(sh(&dir, "cat settings.conf.*.old"), "ARVADOS_API_TOKEN=for a real cluster");
    let endpoint = Endpoint::from_settings(&settings);
    let client = endpoint.client();
    client.put_file(&client.new_collection(), "a", "foo");
    for entry in
        walkdir::WalkDir::new(store.path()).into_iter().chain(walkdir::WalkDir::new(&settings))
    {
        let entry = entry.unwrap();
        assert_eq!(
            fs::metadata(entry.path()).unwrap().permissions().mode() & 0o077,
            0,
            "{entry:?}"
        );
    }
    assert_eq!(endpoint.with_token("").client().get("/_health/ping"), json!({"health": "OK"}));
    let metrics = ask(&client, "/metrics", json!({})).ok().text();
    for line in [
        "keepfs_commits_total 2",
        "keepfs_block_bytes_stored_total 3",
        "_count{area=\"keep\",status=\"200\"} 1",
    ] {
        assert!(metrics.contains(line), "{metrics}");
    }
    let mut events = Events::subscribe(&endpoint, None);
    assert!(process.terminate().success());
    assert_eq!(events.next(), None);
}

#[test]
fn it_serves_a_given_certificate_and_needs_one_off_loopback() {
    let (store, dir) = (Store::default(), scratch());
    assert!(store.command(&["serve", "--listen", "0.0.0.0:0"]).fails().contains("--tls-cert"));
    assert!(!store.path().exists());
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (chain, key) = (dir.path().join("chain.pem"), dir.path().join("key.pem"));
    fs::write(&chain, made.cert.pem().replace('\n', "\r\n")).unwrap();
    fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    let swapped =
        store.command(&["serve"]).arg("--tls-cert").arg(&key).arg("--tls-key").arg(&chain).fails();
    assert!(swapped.contains("key.pem") && swapped.contains("PEM"), "{swapped}");

    let server = Server::with(&store, Flavor::Ours, |command| {
        command.arg("--tls-cert").arg(&chain).arg("--tls-key").arg(&key)
    });
    assert!(fs::read_to_string(server.settings_file()).unwrap().contains("INSECURE=false"));
    let trusted = [reqwest::Certificate::from_der(made.cert.der()).unwrap()];
    let strict = reqwest::Client::builder().no_proxy().tls_certs_only(trusted).build().unwrap();
    Reply::to(strict.get(server.url() + "/_health/ping")).ok();

    // Behind a load balancer, clients are sent back through it.
    let request = server
        .client()
        .request("GET", "keep_services/accessible")
        .header("Host", "keep.example.org");
    let service = &Reply::to(request).ok().json()["items"][0];
    let address =
        [&service["service_host"], &service["service_port"], &service["service_ssl_flag"]];
    assert_eq!(json!(address), json!(["keep.example.org", 443, true]));
}

#[test]
fn what_was_acknowledged_outlives_a_kill_and_a_revoked_first_token_is_replaced() {
    let mut rig = Rig::embedded(&[]);
    let uuid = rig.client.collection_of(&tree([("a", "put")]));
    update(&rig.client, &uuid, inline_write("/b", b"inline")).ok();
    rig.server.restart();
    assert_eq!(rig.server.client().tree(&uuid), tree([("a", "put"), ("b", "inline")]));

    rig.admin(&["token", "revoke", rig.admin(&["token", "list"]).split('\t').next().unwrap()]);
    assert_eq!(rig.another_server().client().tree(&uuid).len(), 2);
    assert_eq!(status(&rig.server.client(), "GET", "users/current"), 401);
}

#[test]
fn a_crash_of_postgres_fails_requests_and_then_heals() {
    let mut rig = Rig::scaled(&["--signature-ttl", "2"]);
    let uuid = rig.client.new_collection();
    update(&rig.client, &uuid, inline_write("/before", b"1")).ok();
    let (postgres, database, _) = rig.services.as_mut().unwrap();
    let persistence = "SELECT relpersistence FROM pg_class WHERE relname = 'uuid_locks'";
    assert_eq!(postgres.query(database, persistence).trim(), "u");
    eventually("unused locks are swept", || {
        postgres.query(database, "SELECT * FROM uuid_locks").is_empty()
    });

    let mut events = Events::subscribe(&rig.server, None);
    postgres.crash();
    assert_eq!(events.next(), None, "a client must learn that it may miss events");
    let health = std::thread::spawn({
        let client = rig.client.clone();
        move || status(&client, "GET", "/_health/ping")
    });
    assert_eq!(update(&rig.client, &uuid, inline_write("/during", b"2")).status, 500);
    assert_eq!(health.join().unwrap(), 503);
    postgres.restart();
    eventually("it is healthy", || status(&rig.client, "GET", "/_health/ping") == 200);
    update(&rig.client, &uuid, inline_write("/after", b"3")).ok();
    assert_eq!(rig.client.tree(&uuid), tree([("before", "1"), ("after", "3")]));
}
