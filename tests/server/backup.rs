//! The manual's commands for backup and restore, run as they stand there.

use std::path::Path;
use std::thread;
use std::time::Duration;

use crate::commits::inline_write;
use crate::rig::{Place, update};
use crate::support::data::tree;
use crate::support::tools::shell;
use crate::support::wait::beside;
use crate::support::{Flavor, Postgres, Run, S3, Server, Store, eventually, scratch};

/// The scripts that back up and restore, under a heading.
fn scripts(heading: &str) -> [&'static str; 2] {
    let (_, section) = include_str!("../../docs/server.md").split_once(heading).unwrap();
    let mut blocks = section.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    [(); 2].map(|()| blocks.next().unwrap())
}

/// Backs up beside a writer, and requires all that was there before in the restored store.
fn survives(server: Server, back_up: impl FnOnce(), restore: impl FnOnce() -> Server) {
    let client = server.client();
    let (uuid, mut count) = (client.collection_of(&tree([("first", "kept")])), 0);
    let first_hash = client.portable_data_hash(&uuid);
    update(&client, &uuid, inline_write("/first", b"in the database")).ok();
    let write = || {
        count += 1;
        client.put_file(&uuid, &count.to_string(), count.to_string());
        // Each block takes rclone a while.
        thread::sleep(Duration::from_millis(100));
    };
    let before = beside(write, || {
        eventually("the writer is under way", || client.tree(&uuid).len() > 2);
        let before = client.tree(&uuid);
        back_up();
        before
    });
    let token = server.token.clone();
    drop(server);

    let restored = restore();
    let client = restored.with_token(&token).client();
    client.put_file(&uuid, "later", "x");
    let after = client.tree(&uuid);
    assert!(before.iter().all(|(name, bytes)| after.get(name) == Some(bytes)));
    assert_eq!(client.tree(&first_hash), tree([("first", "kept")]));
}

fn run(home: &Path, script: &str, env: &[(&str, String)]) {
    shell(home, script).env("HOME", home).envs(env.iter().cloned()).succeeds();
}

#[test]
fn of_an_embedded_store() {
    let ([back_up, restore], home) = (scripts("### An embedded store"), scratch());
    let serve = |name| Server::on(&Store::at(home.path().join(name)), Flavor::Ours);
    let restored = || {
        run(home.path(), restore, &[]);
        serve("restored")
    };
    survives(serve("store"), || run(home.path(), back_up, &[]), restored);
}

#[test]
fn of_postgres_and_s3() {
    let ([back_up, restore], home) = (scripts("### PostgreSQL and S3"), scratch());
    let (postgres, s3) = (Postgres::start(), S3::start());
    let [old, new] = [(); 2].map(|()| (postgres.new_database(), s3.new_bucket()));
    let run_on = |(database, bucket): &(String, String), script| {
        let rclone = "export RCLONE_CONFIG_S3_TYPE=s3 RCLONE_S3_PROVIDER=Other \
            RCLONE_S3_ENDPOINT=$AWS_ENDPOINT RCLONE_S3_ACCESS_KEY_ID=$AWS_ACCESS_KEY_ID \
            RCLONE_S3_SECRET_ACCESS_KEY=$AWS_SECRET_ACCESS_KEY";
        let store = [("KEEPFS_DATABASE", database.clone()), ("KEEPFS_BLOCKS", bucket.clone())];
        run(home.path(), &format!("{rclone}\n{script}"), &[&s3.env()[..], &store].concat());
    };
    let serve =
        |(database, bucket): &(String, String)| Place::remote(database, &s3, bucket).serve(&[]);
    let restored = || {
        run_on(&new, restore);
        serve(&new)
    };
    survives(serve(&old), || run_on(&old, back_up), restored);
}
