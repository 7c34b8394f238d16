//! A store's format, its pairing with its blocks, and moving it.

use std::fs;
use std::path::Path;

use keepfs::manifest::Digest;
use serde_json::{Value, json};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection};

use crate::commits::inline_write;
use crate::rig::{Place, Rig, ask, project, share, update};
use crate::support::data::tree;
use crate::support::wait::RUNTIME;
use crate::support::{
    Client, Flavor, Postgres, Reply, Run, S3, Server, Store, in_parallel, read_tree,
};

const NEWER: &str =
    "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time)
    SELECT 9999, 'newer', success, checksum, 0 FROM _sqlx_migrations WHERE version = 1";

fn on_sqlite(store: &Path, statements: &str) {
    let options =
        SqliteConnectOptions::new().filename(store.join("catalog.sqlite")).create_if_missing(true);
    RUNTIME.block_on(async {
        let mut connection = options.connect().await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(statements)).execute(&mut connection).await.unwrap();
        connection.close().await.unwrap();
    });
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let mut rig = Rig::embedded(&[]);
    rig.client.collection_of(&tree([("a", "foo")]));
    assert!(rig.server.process.terminate().success());
    let store = &rig.server.store;
    on_sqlite(&store.path(), NEWER);
    let before = read_tree(store.path());
    for words in [&["serve", "--listen", "127.0.0.1:0"][..], &["admin", "gc"]] {
        assert!(store.command(words).fails().contains("format version 9999, which is newer"));
    }
    crate::support::assert_same_tree(&read_tree(store.path()), &before);

    let rig = Rig::scaled(&[]);
    let (postgres, database, _) = rig.services.as_ref().unwrap();
    postgres.query(database, NEWER);
    assert!(rig.place.command(&["admin", "gc"]).fails().contains("9999, which is newer"));
}

#[test]
fn a_store_is_used_only_with_its_own_blocks() {
    let rig = Rig::embedded(&[]);
    let (store, other) = (&rig.server.store, Store::default());
    let blocks_of = |store: &Store| format!("file://{}/blocks", store.path().display());
    let serve = |store: &Store, blocks: &str| {
        store.command(&["serve", "--listen", "127.0.0.1:0", "--blocks", blocks]).fails()
    };
    assert!(other.command(&["admin", "check"]).fails().contains("there is no store"));
    assert!(serve(store, &blocks_of(&other)).contains("does not hold this store's blocks"));
    assert!(serve(&other, &blocks_of(store)).contains("a store with another database"));
    let file = Store::at(store.path().join("catalog.sqlite"));
    assert!(serve(&file, &blocks_of(&other)).contains("is a file"));
    let diverted = store.command(&["admin", "gc"]).env("KEEPFS_DATABASE", "another").fails();
    assert!(diverted.contains("KEEPFS_DATABASE"));
    assert!(serve(&other, "blocks").contains("file:///PATH"));
    store.command(&["admin", "check", "--blocks", &blocks_of(store)]).succeeds();
}

#[test]
fn processes_that_start_together_make_one_store() {
    let (postgres, s3) = (Postgres::start(), S3::start());
    for store in [Store::default(), Store::default().on_postgres(&postgres).on_s3(&s3)] {
        let servers = in_parallel(4, |_| Server::on(&store, Flavor::Ours));
        assert!(servers.iter().all(|server| server.token == servers[0].token));
        assert_eq!(servers[3].client().get("collections")["items_available"], 1);
    }
}

fn records(client: &Client) -> Value {
    let list = |kind| ask(client, kind, json!({"include_trash": true})).ok().json();
    json!(["collections", "groups", "links", "users", "api_client_authorizations"].map(list))
}

#[test]
fn a_store_moves_to_postgres_and_s3_whole() {
    let mut rig = Rig::embedded(&[]);
    let (guest_uuid, guest) = rig.new_user("guest");
    let client = &rig.client;
    let group = project(client, "lab", None);
    share(client, &group, &guest_uuid, "can_read");
    let files = (0..1200).map(|index| (format!("f{index}"), vec![index as u8; 9])).collect();
    let uuid = client.collection_of(&files);
    let first_hash = client.portable_data_hash(&uuid);
    let mut request = inline_write("/f0", b"inline");
    request["attributes"] = json!({"/f0": {"mode": 0o755}});
    request["collection"]["owner_uuid"] = group.into();
    update(client, &uuid, request).ok();
    let unnamed = client.put_block(b"signed, and in no collection");
    let (before, changed) = (records(client), client.tree(&uuid));

    let (postgres, s3) = (Postgres::start(), S3::start());
    let (database, bucket) = (postgres.new_database(), s3.new_bucket());
    let mut command =
        rig.place.command(&["admin", "move", "--to-database", &database, "--to-blocks", &bucket]);
    command.envs(s3.env());
    assert!(command.fails().contains("in use"));
    rig.server.process.kill();
    command.succeeds();
    assert!(command.fails().contains("already holds a store"));

    let moved = Place::remote(&database, &s3, &bucket);
    let server = moved.serve(&[]);
    let client = server.client();
    assert_eq!((&server.token, records(&client)), (&rig.server.token, before));
    assert_eq!(server.with_token(&guest.token).client().tree(&uuid), changed);
    assert_eq!(client.tree(&first_hash), files);
    assert!(
        ask(&client, &format!("collections/{uuid}/changes"), json!({"since": 1}))
            .text()
            .contains(" 755 ")
    );
    client.get_block(&unnamed).ok();
    client.put_file(&uuid, "later", "x");
    moved.command(&["admin", "check"]).succeeds();
    assert!(!moved.store.path().exists());
}

/// Each file in `formats/` is a dump of a store as that format version wrote it, and never changes.
#[test]
fn a_store_of_each_format_opens_whole() {
    let dumps = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/server/formats")).unwrap();
    let dumps: Vec<_> = dumps.map(|entry| entry.unwrap().path()).collect();
    let formats = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/migrations/sqlite")).unwrap();
    let latest = format!("{}.sql", formats.count());
    assert!(dumps.iter().any(|dump| dump.ends_with(&latest)), "add formats/{latest}");
    for dump in dumps {
        let (store, dump) = (Store::default(), fs::read_to_string(dump).unwrap());
        for line in dump.lines().filter_map(|line| line.strip_prefix("-- file ")) {
            let (path, content) = line.split_once(' ').unwrap();
            fs::create_dir_all(store.path().join(path).parent().unwrap()).unwrap();
            fs::write(store.path().join(path), content).unwrap();
        }
        on_sqlite(&store.path(), &dump);
        let server = Server::on(&store, Flavor::Ours);
        let client = server.client();
        let list = ask(&client, "collections", json!({"where": {"name": "results"}})).ok().json();
        let uuid = list["items"][0]["uuid"].as_str().unwrap();
        assert_eq!(list["items"][0]["properties"], json!({"run": 7}));
        let long = "n".repeat(1100);
        let files = [("a b/", ""), ("a b/é", "inline"), ("empty/", ""), (&long, "foo")];
        assert_eq!(client.tree(uuid), tree(files));
        assert_eq!(client.tree("1f4b0bc7583c2a7f9102c395f4ffc5e3+45"), tree([("foo", "foo")]));
        let changes =
            ask(&client, &format!("collections/{uuid}/changes"), json!({"since": 1})).text();
        for expected in ["x /foo\n", r#"f /a\040b/é 5 755 {"user.k"\072[1]} "#] {
            assert!(changes.contains(expected), "{changes}");
        }
        assert_eq!(client.get("groups")["items"][0]["name"], "lab");
        assert_eq!(client.get("links")["items"][0]["name"], "tagged");
        client.put_file(uuid, "new", "x");
        store.command(&["admin", "check"]).succeeds();
    }
}

#[test]
fn damaged_rows_are_named_and_a_block_in_one_can_be_repaired() {
    let rig = Rig::embedded(&[]);
    let (client, store) = (&rig.client, rig.place.store.path());
    let (one, other) = (client.new_collection(), client.new_collection());
    update(client, &one, inline_write("/a", b"foo")).ok();
    client.put_file(&other, "b", "bar");
    on_sqlite(&store, "UPDATE blocks SET bytes = x'000000' WHERE bytes IS NOT NULL");
    on_sqlite(&store, "UPDATE entries SET node = x'ff' WHERE path_key = x'0062'");
    let faults = rig.place.command(&["admin", "check"]).outcome().stdout;
    for fault in [format!("{one}: \"a\" needs"), format!("{other}: a row")] {
        assert!(faults.contains(&fault), "{faults}");
    }
    // What a damaged row names is unknown, so nothing may be collected.
    assert!(rig.place.command(&["admin", "gc"]).fails().contains("damaged"));
    client.put_block(b"foo");
    assert_eq!(client.tree(&one), tree([("a", "foo")]));
}

#[test]
fn a_block_is_not_taken_while_its_removal_may_still_land() {
    let rig = Rig::embedded(&[]);
    let put =
        || Reply::to(rig.client.request("PUT", &format!("/{}", Digest::of(b"foo"))).body("foo"));
    put().ok();
    on_sqlite(&rig.place.store.path(), "UPDATE blocks SET removing_until = stored_at + 300000000");
    assert_eq!(put().status, 503);
    on_sqlite(&rig.place.store.path(), "UPDATE blocks SET removing_until = stored_at");
    put().ok();
}
