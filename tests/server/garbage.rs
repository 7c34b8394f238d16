//! Garbage collection removes only what nobody can name.

use keepfs::manifest::{Locator, now_nanos};
use serde_json::json;

use crate::commits::inline_write;
use crate::rig::{Rig, project, status, update};
use crate::support::data::tree;
use crate::support::wait::beside;
use crate::support::{Client, eventually};

const BRIEF: &[&str] = &["--signature-ttl", "2"];

#[test]
fn on_sqlite_and_a_directory() {
    only_garbage_goes(&Rig::embedded(BRIEF));
}

#[test]
fn on_postgres_and_s3() {
    only_garbage_goes(&Rig::scaled(BRIEF));
}

/// A signature must work until it expires.
fn assert_honoured(client: &Client, locator: &str) {
    let status = client.get_block(locator).status;
    let expires = i64::from(locator.parse::<Locator>().unwrap().expires().unwrap());
    assert!(status == 200 || status == 401 && now_nanos() / 1_000_000_000 >= expires, "{status}");
}

fn first_locator(manifest: &str) -> String {
    manifest.split(' ').nth(1).unwrap().to_owned()
}

fn only_garbage_goes(rig: &Rig) {
    let client = &rig.client;
    let holding = |content| client.collection_of(&tree([("f", content)]));
    let is_stored = |content: &str| rig.block_file(content.as_bytes()).exists();
    let (live, trashed, released) = (holding("live"), holding("trashed"), holding("released"));
    update(client, &live, inline_write("/inline", b"inline")).ok();
    assert_eq!(status(client, "POST", &format!("collections/{trashed}/trash")), 200);
    let listed = format!(". {} {} 0:4:f\n", client.put_block(b"live"), client.put_block(b"listed"));
    client.create("collection", json!({"manifest_text": listed}));
    let (deleted, doomed) = (holding("deleted"), project(client, "doomed", None));
    let inner = project(client, "inner", Some(&doomed));
    update(client, &holding("beneath"), json!({"owner_uuid": inner})).ok();
    let at_once = json!({"trash_at": "2000-01-01T00:00:00Z", "delete_at": "2000-01-01T00:00:00Z"});
    update(client, &deleted, at_once.clone()).ok();
    client.call("PUT", &format!("groups/{doomed}"), &at_once).ok();
    client.put_block(b"never named");

    // The server collects by itself.
    eventually("the unused block is gone", || !is_stored("never named"));

    // By now only its collection keeps "released", and from here on only signatures do.
    let signed = first_locator(&client.manifest(&released));
    let hash = client.portable_data_hash(&released);
    client.remove(&released, "f");
    let (mut signatures, mut round) = (vec![signed], 0);
    let collect = || drop(rig.admin(&["gc"]));
    beside(collect, || {
        eventually("all garbage is gone", || {
            let by_hash = crate::rig::ask(client, &format!("collections/{hash}"), json!({}));
            if by_hash.status == 200 {
                signatures[0] = first_locator(by_hash.json()["manifest_text"].as_str().unwrap());
            }
            round += 1;
            signatures.push(client.put_block(format!("unnamed {round}").as_bytes()));
            for locator in signatures.iter().rev().step_by(8).chain(&signatures[..1]) {
                assert_honoured(client, locator);
            }
            !["released", "deleted", "beneath"].into_iter().any(is_stored)
        });
    });
    assert_eq!(client.get_block(&signatures[0]).status, 401);
    assert_eq!(status(client, "GET", &format!("collections/{deleted}?include_trash=1")), 404);
    assert_eq!(client.get("groups?include_trash=1")["items_available"], 0);
    assert!(["live", "trashed", "listed"].into_iter().all(is_stored));
    assert_eq!(status(client, "POST", &format!("collections/{trashed}/untrash")), 200);
    assert_eq!(client.tree(&trashed), tree([("f", "trashed")]));
    assert_eq!(client.tree(&live), tree([("f", "live"), ("inline", "inline")]));
    rig.admin(&["check"]);
}
