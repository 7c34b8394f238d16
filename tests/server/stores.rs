//! A store's format, its pairing with its blocks, and moving it.

use std::path::Path;

use serde_json::{Value, json};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection};

use crate::commits::inline_write;
use crate::rig::{Place, Rig, ask, project, share, update};
use crate::support::data::tree;
use crate::support::wait::RUNTIME;
use crate::support::{Client, Flavor, Postgres, Run, S3, Server, Store, in_parallel, read_tree};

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
