//! Updates to a collection's files, and the extensions around them.

use std::collections::HashMap;
use std::io::Write;
use std::net::TcpStream;

use base64::prelude::{BASE64_STANDARD, Engine};
use keepfs::manifest::{self, DeltaReader, Digest, Dir, Meta, Precondition, Update};
use rand::RngExt;
use rand::rngs::SmallRng;
use serde_json::{Value, json};

use crate::rig::{Events, Rig, ask, status, update};
use crate::support::data::{rng, tree};
use crate::support::{
    Client, Flavor, Server, Tree, assert_same_tree, eventually, in_parallel, sized,
};

on_every_store!(
    random_updates_agree_with_a_tree_in_memory,
    a_key_applies_once,
    writers_on_three_processes_lose_nothing,
);

/// A request that carries `content`, and writes it to `path`.
pub fn inline_write(path: &str, content: &[u8]) -> Value {
    let size = content.len();
    json!({
        "blocks": [BASE64_STANDARD.encode(content)],
        "collection": {"manifest_text": format!(". {}+{size} 0:{size}:f\n", Digest::of(content))},
        "replace_files": {path: "manifest_text/f"},
        "select": ["uuid"],
    })
}

fn with(mut request: Value, more: Value) -> Value {
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    request
}

fn follow(tree: &Dir, changes: &[u8]) -> (u64, Dir) {
    let mut reader = DeltaReader::new(tree.clone());
    reader.feed(changes).unwrap();
    reader.finish().unwrap()
}

fn catch_up(client: &Client, id: &str, since: Option<u64>, tree: &Dir) -> (u64, Dir) {
    follow(
        tree,
        &ask(client, &format!("collections/{id}/changes"), json!({"since": since})).ok().body,
    )
}

fn hash_of(tree: &Dir) -> String {
    manifest::portable_data_hash(&manifest::print(tree))
}

/// Names that sort differently as paths and as components, and one too long for an index.
fn random_path(rng: &mut SmallRng) -> String {
    let long = "é".repeat(600);
    let names = ["a", "a b", "a-b", "B", &long];
    (0..rng.random_range(1..4))
        .map(|_| format!("/{}", names[rng.random_range(..names.len())]))
        .collect()
}

fn random_update(rng: &mut SmallRng, seen: &Dir, hash: &str) -> Update {
    let mut update = Update::default();
    for _ in 0..rng.random_range(1..3) {
        let (path, other) = (random_path(rng), random_path(rng));
        if rng.random_bool(0.3) {
            let wanted = Precondition::unchanged(seen.get(&path[1..]).as_ref());
            update.preconditions.push([(path.clone(), wanted)].into());
        }
        let source = match rng.random_range(0..10) {
            0 => {
                update.make_directories.insert(path);
                continue;
            }
            1 => {
                update.attributes.insert(path, Meta { mode: Some(0o640), ..Meta::default() });
                continue;
            }
            2 | 3 => String::new(),
            4 => format!("current{other}"),
            5 => format!("{hash}/a"),
            kind => format!("manifest_text/{}", ["x", "y", "d", "d/z"][kind - 6]),
        };
        update.replace_files.insert(path, source);
    }
    update
}

fn random_updates_agree_with_a_tree_in_memory(rig: &Rig) {
    let (client, mut rng) = (&rig.client, rng(0));
    let text = client.store(&tree([("x", "one"), ("y", ""), ("d/z", "three"), ("d/e/", "")]));
    let supplied = manifest::parse(&text).unwrap();
    let uuid = client.new_collection();
    let mut model = Dir::default();
    let mut seen = vec![catch_up(client, &uuid, None, &model)];
    let mut hash = client.portable_data_hash(&uuid);
    let mut hashed = HashMap::from([(hash.clone(), model.clone())]);
    for _ in 0..sized(300, 20_000) {
        let (old_version, old) =
            seen[rng.random_range(seen.len().saturating_sub(8)..seen.len())].clone();
        let edit = random_update(&mut rng, &old, &hash);
        let supplies =
            edit.replace_files.values().any(|source| source.starts_with("manifest_text"));
        let (version, replica) = seen.last().unwrap().clone();
        let more = json!({
            "collection": {"manifest_text": supplies.then_some(&text)},
            "changes_since": version,
            "select": ["uuid"],
        });
        let reply = update(client, &uuid, with(json!(edit), more));
        let Ok(refused) = edit.apply(&mut model, supplies.then_some(&supplied), &hashed) else {
            assert_eq!(reply.status, 400, "{edit:?}");
            continue;
        };
        let reply = reply.ok().json();
        assert_eq!(reply["refused"], json!(refused), "{edit:?}");
        let latest = follow(&replica, reply["changes"].as_str().unwrap().as_bytes());
        assert_eq!(hash_of(&latest.1), hash_of(&model), "{edit:?}");
        assert_eq!(catch_up(client, &uuid, Some(old_version), &old), latest, "{edit:?}");
        if rng.random_bool(0.15) {
            assert_eq!(catch_up(client, &uuid, None, &old), latest);
            hash = client.portable_data_hash(&uuid);
            assert_eq!(hash, hash_of(&model));
            hashed.insert(hash.clone(), model.clone());
        }
        seen.push(latest);
    }
    assert!(hashed.len() > 10);
    for hash in hashed.keys() {
        assert_eq!(manifest::portable_data_hash(&client.manifest(hash)), *hash);
        assert_eq!(hash_of(&catch_up(client, hash, None, &model).1), *hash);
    }
    rig.admin(&["check"]);
}

fn a_key_applies_once(rig: &Rig) {
    let (client, second) = (&rig.client, rig.another_server());
    let uuid = client.new_collection();
    let conditions = json!({
        "idempotency_key": "first",
        "preconditions": [{"/a": "absent"}, {"/b": "directory"}],
    });
    let request = with(inline_write("/a", b"once"), conditions);
    assert_eq!(update(client, &uuid, request.clone()).ok().json()["refused"], json!([1]));
    assert_eq!(client.tree(&uuid), tree([("a", "once")]));
    client.remove(&uuid, "a");
    let repeat = update(&second.client(), &uuid, request).ok().json();
    assert_eq!((&repeat["refused"], &repeat["replayed"]), (&json!([1]), &json!(true)));

    // A request with a key and no change keeps a lost one from landing later.
    update(client, &uuid, json!({"idempotency_key": "lost"})).ok();
    let late = with(inline_write("/late", b"x"), json!({"idempotency_key": "lost"}));
    assert_eq!(update(client, &uuid, late).status, 409);
    assert_eq!(client.tree(&uuid), Tree::new());
}

fn writers_on_three_processes_lose_nothing(rig: &Rig) {
    let others = [rig.another_server(), rig.another_server()];
    let servers = [&rig.server, &others[0], &others[1]];
    let uuid = rig.client.new_collection();
    let outcomes = in_parallel(9, |writer| {
        let (server, mut written, mut won) = (servers[writer % 3], Tree::new(), 0);
        let client = server.client();
        for index in 0..20 {
            let path = format!("{writer}-{index}");
            update(&client, &uuid, inline_write(&format!("/{path}"), path.as_bytes())).ok();
            written.insert(path.clone(), path.clone().into());

            let contested = format!("/contested-{index}");
            let absent = json!({"preconditions": [{&contested: "absent"}]});
            let reply =
                update(&client, &uuid, with(inline_write(&contested, path.as_bytes()), absent));
            if reply.ok().json()["refused"] == json!([]) {
                written.insert(contested[1..].to_owned(), path.into());
                won += 1;
            }
            // Neither a request that fails nor a client that hangs up may undo another's commit.
            assert_eq!(client.replace_files(&uuid, json!({"/x": "current/none"}), "").status, 400);
            let body = inline_write("/abandoned", b"x").to_string();
            let request = format!(
                "PUT /arvados/v1/collections/{uuid} HTTP/1.1\r\nHost: x\r\n\
                 Authorization: Bearer {}\r\nContent-Length: {}\r\n\r\n{body}",
                server.token,
                body.len()
            );
            let mut stream = TcpStream::connect(&server.host).unwrap();
            stream.write_all(request.as_bytes()).unwrap();
            std::thread::sleep(std::time::Duration::from_micros(100 * index));
        }
        (written, won)
    });
    assert_eq!(outcomes.iter().map(|(_, won)| won).sum::<usize>(), 20);
    let mut stored = rig.client.tree(&uuid);
    stored.remove("abandoned");
    assert_same_tree(&stored, &outcomes.into_iter().flat_map(|(written, _)| written).collect());
    rig.admin(&["check"]);
}

#[test]
fn a_manifest_beside_other_edits_never_replaces_the_collection() {
    let rig = Rig::embedded(&[]);
    let uuid = rig.client.collection_of(&tree([("kept", "x")]));
    let request =
        with(inline_write("/a", b"y"), json!({"replace_files": {}, "make_directories": ["/d"]}));
    assert_eq!(update(&rig.client, &uuid, request).status, 400);
    update(&rig.client, &uuid, json!({"collection": {"manifest_text": null}})).ok();
    assert_eq!(rig.client.tree(&uuid), tree([("kept", "x")]));
}

#[test]
fn stock_has_no_extensions_and_refuses_as_arvados_does() {
    let server = Server::start(Flavor::Stock);
    let client = server.client();
    assert_eq!(client.get("/discovery/v1/apis/arvados/v1/rest").get("keepfs"), None);
    let uuid = client.collection_of(&tree([("a", "x"), ("b", "y")]));
    for target in
        ["/keepfs/v1/space", "/keepfs/v1/tokens/sessions", &format!("collections/{uuid}/changes")]
    {
        assert_eq!(status(&client, "GET", target), 404);
    }
    assert_eq!(status(&client, "POST", "/"), 404);
    assert_eq!(update(&client, &uuid, inline_write("/c", b"unsigned")).status, 403);
    assert_eq!(client.replace_files(&uuid, json!({"/b/c": "current/a"}), "").status, 500);

    let mut events = Events::subscribe(&server, None);
    let ignored = json!({
        "collection": {},
        "replace_files": {"/a": ""},
        "preconditions": [{"/a": "absent"}],
        "make_directories": ["/d"],
        "select": ["portable_data_hash"],
    });
    let reply = update(&client, &uuid, ignored).ok().json();
    let hash = client.portable_data_hash(&uuid);
    assert_eq!(
        reply,
        json!({"etag": "", "kind": "arvados#collection", "portable_data_hash": hash})
    );
    assert_eq!(client.tree(&uuid), tree([("b", "y")]));
    let attributes = &events.next().unwrap()["properties"]["new_attributes"];
    assert_eq!(
        (&attributes["portable_data_hash"], attributes.get("keepfs_version")),
        (&json!(hash), None)
    );

    // A null manifest is an empty one.
    update(&client, &uuid, json!({"collection": {"manifest_text": null}})).ok();
    assert_eq!(client.tree(&uuid), Tree::new());
}

#[test]
fn postgres_reads_only_the_rows_that_a_commit_needs() {
    let mut rig = Rig::scaled(&[]);
    let commit_ten = |uuid: &str| {
        for version in 1..=10 {
            update(&rig.client, uuid, inline_write(&format!("/new{version}"), b"x")).ok();
            catch_up(&rig.client, uuid, Some(version), &Dir::default());
        }
        // The longer a list of paths, the sooner a planner prefers to read them all.
        for source in ["current/new1", ""].repeat(10) {
            let paths = (0..8).map(|n| (format!("/copy{n}"), json!(source)));
            let request = json!({"replace_files": Value::from_iter(paths), "select": ["uuid"]});
            update(&rig.client, uuid, request).ok();
        }
    };
    // The plans are made while the table is small.
    commit_ten(&rig.client.new_collection());
    let files = (0..3000).map(|index| (index.to_string(), Vec::new())).collect();
    commit_ten(&rig.client.collection_of(&files));
    assert!(rig.server.process.terminate().success());
    let (postgres, database, _) = rig.services.as_ref().unwrap();
    let others =
        "SELECT pid FROM pg_stat_activity WHERE datname LIKE 'test%' AND pid != pg_backend_pid()";
    eventually("all have reported", || postgres.query(database, others).is_empty());
    let read =
        "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'entries'";
    let rows: u64 = postgres.query(database, read).trim().parse().unwrap();
    assert!((20..1000).contains(&rows), "{rows} rows were read");
}
