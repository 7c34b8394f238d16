//! Through a faulty proxy, each call ends in success or in a clear error.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rand::RngExt;
use rand::seq::IndexedRandom;
use serde_json::json;

use crate::on_both_servers;
use crate::support::data::{assert_shows, rng, tree};
use crate::support::files::*;
use crate::support::process::Signal;
use crate::support::proxy::{Request, Service};
use crate::support::tools::shell;
use crate::support::{Fault, Flavor, Mount, Process, Proxy, Run, Server, Site, Store, Tree};
use crate::support::{assert_same_tree, eventually, random_bytes, read_tree, sized, within};

on_both_servers!(
    passing_faults_fail_no_call,
    retry_after_is_heeded,
    lasting_errors_fail_the_call_and_then_heal,
    short_pages_hide_nothing,
    a_damaged_block_comes_from_another_server,
    a_block_that_is_damaged_everywhere_gives_eio,
    one_keep_server_of_three_is_down,
    signatures_expire_under_an_open_file,
    a_revoked_token_fails_the_close,
    changes_show_after_the_event_stream_was_lost,
    a_blocked_read_can_be_interrupted,
    killing_a_writer_does_not_cancel_its_update,
);

/// How long a failing call may take with two retries.
const GIVES_UP_WITHIN: Duration = Duration::from_secs(15);
const FEW_RETRIES: &[&str] = &["--retries", "2"];

/// Too large to travel inside a commit.
fn block(stream: u64) -> Vec<u8> {
    random_bytes(stream, 300_000)
}

fn some_blocks(site: &Site) -> Tree {
    let files: Tree = (0..8).map(|n| (format!("f{n}"), block(n))).collect();
    files.iter().for_each(|(path, content)| site.put(path, content));
    files
}

fn passing_faults_fail_no_call(flavor: Flavor) {
    const SOON: Duration = Duration::from_millis(50);
    const FAULTS: [Fault; 10] = [
        Fault::DropRequest,
        Fault::DropReply,
        Fault::Reset,
        Fault::Truncate,
        Fault::DeliverLate(SOON),
        Fault::DelayRequest(SOON),
        Fault::DelayReply(SOON),
        Fault::Status(429),
        Fault::Status(502),
        Fault::Status(503),
    ];
    let site = Site::new(flavor);
    let mut expected = some_blocks(&site);
    let (proxy, mount) = site.proxied_mount(&[]);
    let mut rng = rng(0);
    proxy.set(move |_| FAULTS.choose(&mut rng).copied().filter(|_| rng.random_ratio(1, 5)));
    assert_same_tree(&read_tree(&mount), &expected);
    for round in 0..sized(12, 1000) {
        let (dir, content) = (format!("d{round}/"), block(100 + round));
        fs::create_dir(mount.join(&dir)).unwrap();
        write_new(mount.join("temporary"), &content).unwrap();
        fs::rename(mount.join("temporary"), mount.join(&dir).join("f")).unwrap();
        append(mount.join("log"), &dir).unwrap();
        expected.entry("log".into()).or_default().extend(dir.bytes());
        expected.extend([(format!("{dir}f"), content), (dir, Vec::new())]);
    }
    mount.sync();
    assert!(proxy.faults() >= 5);
    assert_same_tree(&site.cleared(), &expected);
    assert_same_tree(&read_tree(&mount), &expected);
}

type Kind = fn(&Request) -> bool;

fn retry_after_is_heeded(flavor: Flavor) {
    let site = Site::new(flavor);
    let (proxy, mount) = site.proxied_mount(&[]);
    let kinds: [(Kind, _); 2] = [(Request::is_update, 429), (Request::is_block_write, 503)];
    for (is_of_kind, status) in kinds {
        let earlier = proxy.count(is_of_kind);
        proxy.times(1, is_of_kind, Fault::RetryAfter(status, 1));
        write(mount.join("f"), block(status.into())).unwrap();
        assert!(site.settled([&mount])["f"] == block(status.into()));
        let sent: Vec<_> = proxy.requests().into_iter().filter(is_of_kind).skip(earlier).collect();
        let pause = sent[1].arrived - sent[0].arrived;
        assert!(pause >= Duration::from_secs(1), "after a {status} it waited {pause:?}");
    }
}

fn lasting_errors_fail_the_call_and_then_heal(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("f", "old")]));
    let (proxy, mount) = site.proxied_mount(FEW_RETRIES);
    let fails = |kind: fn(&Request) -> bool, call: &dyn Fn() -> std::io::Result<()>| {
        proxy.always(kind, Fault::Status(500));
        let start = Instant::now();
        assert_eq!(errno(call()), Some(Errno::IO));
        assert!(start.elapsed() < GIVES_UP_WITHIN, "it took {:?}", start.elapsed());
        proxy.heal();
    };
    fails(Request::is_block_read, &|| fs::read(mount.join("f")).map(drop));
    assert_eq!(text(mount.join("f")), "old");
    fails(Request::is_update, &|| fs::remove_file(mount.join("f")));
    assert_eq!(text(mount.join("f")), "old");
    for kind in [Request::is_update, Request::is_block_write] {
        fails(kind, &|| write(mount.join("g"), block(1)));
    }
    assert!(mount.process.log().contains("500"));

    write(mount.join("g"), "stored").unwrap();
    let expected = tree([("f", "old"), ("g", "stored")]);
    assert_same_tree(&site.cleared(), &expected);
    assert_shows(&mount, &expected);
}

fn short_pages_hide_nothing(flavor: Flavor) {
    let site = Site::new(flavor);
    let project = json!({"name": site.uuid, "group_class": "project"});
    let project = site.client.create("group", project);
    let expected: Vec<_> = (10..30).map(|n| format!("c{n}")).collect();
    for name in &expected {
        site.client.create("collection", json!({"name": name, "owner_uuid": project}));
    }
    let proxy = Proxy::start(&site.endpoint);
    let shorten = Fault::Edit(|reply| {
        if let Some(all) = reply.get_mut("items").and_then(|items| items.as_array_mut()) {
            all.truncate(3);
        }
    });
    proxy.always(|request| request.service == Service::Api, shorten);
    assert_eq!(names(Mount::start(&proxy, &["--project", &project])), expected);
}

fn behind_three_keep_servers(site: &Site, flags: &[&str]) -> (Proxy, Mount) {
    let proxy = Proxy::with_keep_servers(&site.endpoint, 3);
    let mount = Mount::collection_with(&proxy, &site.uuid, flags);
    (proxy, mount)
}

fn a_damaged_block_comes_from_another_server(flavor: Flavor) {
    let site = Site::new(flavor);
    let files = some_blocks(&site);
    let (proxy, mount) = behind_three_keep_servers(&site, &[]);
    proxy.set(|request| match request.service {
        Service::Keep(0) => Some(Fault::Corrupt),
        Service::Keep(1) => Some(Fault::Truncate),
        _ => None,
    });
    assert_same_tree(&read_tree(&mount), &files);
    assert!(proxy.faults() > 0);
}

fn a_block_that_is_damaged_everywhere_gives_eio(flavor: Flavor) {
    let content = random_bytes(1, 8 << 20);
    let site = Site::holding(flavor, &Tree::from([("f".into(), content.clone())]));
    let (proxy, mount) = behind_three_keep_servers(&site, FEW_RETRIES);
    for fault in [Fault::Corrupt, Fault::Truncate] {
        proxy.always(Request::is_block_read, fault);
        // The damage lies far behind this byte.
        let first_byte = File::open(mount.join("f")).unwrap().read_at(&mut [0], 0);
        assert_eq!(errno(first_byte), Some(Errno::IO));
    }
    let block = keepfs::manifest::Digest::of(&content).to_string();
    assert!(mount.process.log().contains(&block));
    proxy.heal();
    assert!(fs::read(mount.join("f")).unwrap() == content);
}

fn one_keep_server_of_three_is_down(flavor: Flavor) {
    let site = Site::new(flavor);
    let mut files = some_blocks(&site);
    let (proxy, mount) = behind_three_keep_servers(&site, &[]);
    proxy.always(|request| request.service == Service::Keep(1), Fault::DropRequest);
    assert_same_tree(&read_tree(&mount), &files);
    for n in 10..30 {
        write(mount.join(format!("f{n}")), block(n)).unwrap();
        files.insert(format!("f{n}"), block(n));
    }
    assert!(proxy.faults() > 0);
    assert_same_tree(&site.settled([&mount]), &files);
}

fn signatures_expire_under_an_open_file(flavor: Flavor) {
    let server = Server::with(&Store::default(), flavor, |it| it.args(["--signature-ttl", "6"]));
    let site = Site::on(server, &Tree::new());
    let mut files = some_blocks(&site);
    let mount = site.mount();
    let (reading, editing) = (File::open(mount.join("f0")).unwrap(), open(mount.join("f1")));
    editing.write_all_at(b"edited", 100).unwrap();
    files.get_mut("f1").unwrap()[100..106].copy_from_slice(b"edited");
    // From now on only the mount knows this block, as it is with those of a file still being written.
    site.client.remove(&site.uuid, "f1");
    sleep(Duration::from_secs(7));

    let mut bytes = block(99);
    reading.read_exact_at(&mut bytes, 0).unwrap();
    assert!(bytes == files["f0"]);
    close(editing).unwrap();
    assert_same_tree(&read_tree(site.mount()), &files);
}

fn a_revoked_token_fails_the_close(flavor: Flavor) {
    let store = Store::default();
    let site = Site::on(Server::on(&store, flavor), &Tree::new());
    let admin = |words: [&str; 2]| store.command(&["admin", "token"]).args(words).succeeds();
    let token = admin(["create", "user"]);
    let mount = Mount::collection(&site.endpoint.with_token(token.trim()), &site.uuid);
    write(mount.join("before"), "kept").unwrap();
    mount.sync();
    let file = open(mount.join("before"));
    admin(["revoke", token.split('/').nth(1).unwrap()]);
    let start = Instant::now();
    assert_eq!(errno(write_and_close(file, "refused")), Some(Errno::ACCESS));
    assert!(start.elapsed() < GIVES_UP_WITHIN);
    assert!(mount.process.log().contains("token"));
    assert_same_tree(&site.stored(), &tree([("before", "kept")]));
}

fn changes_show_after_the_event_stream_was_lost(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("f", "old")]));
    let (proxy, mount) = site.proxied_mount(&["--refresh-time", "3600"]);
    assert_eq!(text(mount.join("f")), "old");
    site.put("f", "heard");
    assert_shows(&mount, &tree([("f", "heard")]));
    proxy.always(Request::is_for_events, Fault::DropRequest);
    proxy.cut_events();
    eventually("the mount tries to reconnect", || proxy.faults() > 0);
    site.put("f", "missed");
    proxy.heal();
    assert_shows(&mount, &tree([("f", "missed")]));
}

const LONG: Duration = Duration::from_secs(120);

fn a_blocked_read_can_be_interrupted(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("f", "content"), ("d/", "")]));
    let (proxy, mount) = site.proxied_mount(&[]);
    let kinds: [(Kind, _); 2] = [
        (Request::is_block_read, "exec cat f"),
        (|request| request.path.contains("/collections/"), "exec truncate -s 0 f"),
    ];
    for (is_of_kind, script) in kinds {
        let earlier = proxy.faults();
        proxy.always(is_of_kind, Fault::DelayRequest(LONG));
        let mut program = Process::spawn(script, shell(&mount, script));
        eventually("the call is blocked", || proxy.faults() > earlier);
        program.signal(Signal::INT);
        within(GIVES_UP_WITHIN, script, || !program.is_running());
    }
}

fn killing_a_writer_does_not_cancel_its_update(flavor: Flavor) {
    let site = Site::new(flavor);
    let (proxy, mount) = site.proxied_mount(&[]);
    proxy.always(Request::is_update, Fault::DelayRequest(Duration::from_millis(400)));
    let mut program = Process::spawn("mkdir", shell(&mount, "exec mkdir d"));
    eventually("the update is sent", || proxy.faults() > 0);
    program.kill();
    let stored = site.settled([&mount]);
    assert_same_tree(&stored, &tree([("d/", "")]));
    assert_shows(&mount, &stored);
    assert!(!proxy.abandoned().iter().any(Request::is_update));
}
