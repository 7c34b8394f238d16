//! Damaged journals, filters and updates. `tests/manifest` does the same to manifests and locators.

use std::fs;

use bytes::Bytes;
use keepfs::commit::check_journal;
use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use crate::support::data::{rng, tree};
use crate::support::files::*;
use crate::support::mount::MountPoint;
use crate::support::proxy::Request;
use crate::support::{Fault, Flavor, Mount, Proxy, Reply, Run, Server, Site, sh, sized};

/// A journal with a record of each kind of change, and the mount that left it.
fn real_journal(site: &Site) -> (Proxy, Mount, String) {
    let (proxy, mut mount) = site.proxied_mount(&["--write-back"]);
    proxy.always(Request::is_update, Fault::DropRequest);
    write_and_close(open(mount.join("old")), "edited").unwrap();
    sh(&mount, "mkdir d e; echo 1 > d/f; echo 2 >> d/f; truncate -s 99 g; mv d/f h");
    sh(&mount, "chmod 700 h; rm g; rmdir e");
    mount.kill();
    let path = sh(mount.home(), "find \"$PWD\" -type f -path '*/journal/*'").trim().to_owned();
    (proxy, mount, path)
}

fn damage(bytes: &mut Vec<u8>, rng: &mut SmallRng) {
    for _ in 0..rng.random_range(1..4) {
        let at = rng.random_range(0..=bytes.len());
        let end = bytes.len().min(at + rng.random_range(0..4));
        let new = [&[][..], &[0], &[0xff; 9], &[rng.random()], &[0x80, 0x80, 0x80, 0x80, 0x08]];
        bytes.splice(at..end, new.choose(rng).unwrap().to_vec());
    }
}

/// Gives damaged bytes right checksums, so that they reach the decoder behind those.
fn framed(body: &[u8], data: &[u8]) -> Vec<u8> {
    let mut frame = (body.len() as u32).to_le_bytes().to_vec();
    frame.extend((data.len() as u64).to_le_bytes());
    frame.extend(crc32fast::hash(&[body, data].concat()).to_le_bytes());
    frame.extend(crc32fast::hash(&frame).to_le_bytes());
    [&frame, body, data].concat()
}

#[test]
fn a_damaged_journal_is_refused_or_read_but_never_panics() {
    let site = Site::holding(Flavor::Ours, &tree([("old", "an old file")]));
    let (_proxy, _mount, path) = real_journal(&site);
    let journal = fs::read(path).unwrap();
    let (header, mut rest) =
        journal.split_at(journal.iter().position(|b| *b == b'\n').unwrap() + 1);
    let mut records = Vec::new();
    while let Some(frame) = rest.split_off(..20) {
        let length = |at: usize| u32::from_le_bytes(frame[at..at + 4].try_into().unwrap()) as usize;
        records.push([0, 4].map(|at| rest.split_off(..length(at)).unwrap()));
    }
    let check = |bytes: &[u8]| check_journal(Bytes::copy_from_slice(bytes));
    assert!(records.len() >= 10 && check(&journal) == Ok(records.len()));
    for cut in header.len()..journal.len() {
        assert!(check(&journal[..cut]).is_ok_and(|count| count < records.len()));
        let mut flipped = journal.clone();
        flipped[cut] ^= 1;
        assert!(check(&flipped).is_err(), "a change of byte {cut} went unnoticed");
    }

    let (mut rng, mut accepted) = (rng(0), 0);
    let cases = sized(50_000, 20_000_000);
    for _ in 0..cases {
        let [body, data] = records.choose(&mut rng).unwrap();
        let mut body = body.to_vec();
        damage(&mut body, &mut rng);
        accepted += usize::from(check(&[header, &framed(&body, data)].concat()).is_ok());
    }
    assert!(0 < accepted && accepted < cases);
}

#[test]
fn a_newer_journal_is_reported_and_left_as_it_is() {
    let site = Site::holding(Flavor::Ours, &tree([("old", "an old file")]));
    let (proxy, mount, path) = real_journal(&site);
    proxy.heal();
    let mut newer = fs::read(&path).unwrap();
    newer.insert("keepfs journal ".len(), b'9');
    fs::write(&path, &newer).unwrap();
    let point = MountPoint::default();
    let mut again = proxy.keepfs();
    again.env("HOME", mount.home()).args(["mount", "--read-write", "--collection", &site.uuid]);
    let message = again.arg(point.path()).args(["--exec", "true"]).outcome().stderr;
    assert!(message.contains("version 91") && message.contains(&path), "{message}");
    assert!(fs::read(&path).unwrap() == newer);
    assert_eq!(site.stored(), tree([("old", "an old file")]));
}

/// Puts something odd in the place of one part of a value.
fn disturb(value: &mut Value, rng: &mut SmallRng) {
    let odd = json!([
        null, true, -1, 1e300, u64::MAX, "", "\0", "%", "\\", "'", "\"", "/", "/..", "é", "current/",
        "manifest_text/", "in", "like", "is_a", "exists", "contains", "<", "!=", "uuid", "name",
        "properties", "properties.", "properties.'\"$[", "modified_at", "file_count", "is_trashed",
        "groups.name", "arvados#collection", "9999-99-99", [], [[]], [null], [1, "a"], {}, {"": {}},
    ]);
    let other = odd.as_array().unwrap().choose(rng).unwrap().clone();
    let (goes_deeper, pick) = (rng.random_ratio(9, 10), rng.random::<u32>() as usize);
    match value {
        Value::Array(items) if goes_deeper && !items.is_empty() => {
            let index = pick % items.len();
            disturb(&mut items[index], rng);
        }
        Value::Object(fields) if goes_deeper && !fields.is_empty() => {
            let key = fields.keys().nth(pick % fields.len()).unwrap().clone();
            match other.as_str().filter(|_| rng.random_ratio(1, 5)) {
                Some(suffix) => drop(fields.remove(&key).map(|it| fields.insert(key + suffix, it))),
                None => disturb(&mut fields[&key], rng),
            }
        }
        _ => *value = other,
    }
}

/// Sends disturbed copies of a request. The server must take each or refuse it with a reason.
fn fuzz(good: &Value, mut send: impl FnMut(&Value) -> Reply) {
    send(good).ok();
    let mut rng = rng(0);
    for _ in 0..sized(700, 50_000) {
        let mut request = good.clone();
        (0..rng.random_range(1..3)).for_each(|_| disturb(&mut request, &mut rng));
        let reply = send(&request);
        let is_refused =
            (400..500).contains(&reply.status) && reply.json()["errors"][0].is_string();
        assert!(reply.status == 200 || is_refused, "{request}: {} {}", reply.status, reply.text());
    }
}

#[test]
fn odd_filters_are_answered_or_refused() {
    let site = Site::new(Flavor::Ours);
    let filters = json!([
        ["name", "like", "a%"],
        ["uuid", "in", [site.uuid]],
        ["uuid", "is_a", "arvados#collection"],
        ["properties.key", "=", "value"],
        ["properties", "exists", "key"],
        ["modified_at", ">", "2020-01-01T00:00:00Z"],
    ]);
    let good = json!({"filters": filters, "order": ["name desc"], "select": ["name"], "limit": 9});
    for list in ["collections", "groups/contents"] {
        fuzz(&good, |request| site.client.call("POST", &format!("{list}?_method=GET"), request));
    }
}

#[test]
fn odd_updates_are_applied_or_refused() {
    let mut site = Site::on(Server::start(Flavor::Ours), &tree([("d/f", "1"), ("g", "2")]));
    let good = json!({
        "collection": {"manifest_text": site.client.store(&tree([("f", "x")])), "properties": {}},
        "replace_files": {"/d/f": "manifest_text/f", "/copy": "current/g", "/gone": ""},
        "make_directories": ["/new"],
        "attributes": {"/g": {"mode": 0o600, "mtime": 1}},
        "changes_since": 1,
        "select": ["uuid"],
    });
    let (start, target) = (site.client.manifest(&site.uuid), format!("collections/{}", site.uuid));
    fuzz(&good, |request| {
        let reply = site.client.call("PUT", &target, request);
        if reply.status == 200 {
            site.client.replace_files(&site.uuid, json!({"/": "manifest_text/"}), &start).ok();
        }
        reply
    });
    site.server().store.command(&["admin", "check"]).succeeds();
}
