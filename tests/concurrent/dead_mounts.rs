//! On stock Arvados a mount dies or freezes at each step of claim, look, publish.

use std::fs;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::support::data::tree;
use crate::support::files::*;
use crate::support::process::Signal;
use crate::support::proxy::Request;
use crate::support::site::{DEAF, is_bookkeeping};
use crate::support::{Fault, Flavor, Proxy, Server, Site};
use crate::support::{assert_same_tree, eventually, read_tree, sh};

const CLAIM: &str = ".keepfs-ffffffff0123456789000001.claim";

/// Lets `count` updates through, and tells when the next arrives. That one and all later are lost.
fn cut_off_after(proxy: &Proxy, count: usize) -> mpsc::Receiver<()> {
    let ((report, arrived), mut numbers) = (mpsc::channel(), 0..);
    proxy.set(move |request| {
        (request.is_update() && numbers.next() >= Some(count)).then(|| {
            report.send(()).ok();
            Fault::DropRequest
        })
    });
    arrived
}

fn has_traces(site: &Site) -> bool {
    site.tree().keys().any(|path| is_bookkeeping(path))
}

#[test]
fn a_dead_mount_s_claim_or_receipt_is_hidden_and_then_cleared() {
    for (updates, left) in [(1, "old"), (2, "the dead one's")] {
        let site = Site::holding(Flavor::Stock, &tree([("f", "old")]));
        let other = site.impatient_mount(&site.endpoint);
        let (proxy, mut dying) = site.proxied_mount(&[]);
        let (arrived, path) = (cut_off_after(&proxy, updates), dying.join("f"));
        let writer = thread::spawn(move || write(path, "the dead one's"));
        arrived.recv().unwrap();
        dying.kill();
        assert!(writer.join().unwrap().is_err() || updates == 2);
        assert!(has_traces(&site));
        assert_same_tree(&read_tree(site.mount()), &tree([("f", left)]));

        append(other.join("f"), " and more").unwrap();
        assert_same_tree(&site.cleared(), &tree([("f", &format!("{left} and more"))]));
    }
}

#[test]
fn a_file_that_a_dead_mount_displaced_comes_back() {
    let site = Site::holding(Flavor::Stock, &tree([("d/", "")]));
    let (proxy, mut dying) = site.proxied_mount(DEAF);
    let (client, uuid, mut numbers) = (site.client.clone(), site.uuid.clone(), 0..);
    proxy.set(move |request| match request.is_update().then(|| numbers.next())?? {
        0 => None,
        1 => {
            client.put_file(&uuid, "d/f", "displaced");
            None
        }
        _ => Some(Fault::DropRequest),
    });
    fs::remove_dir(dying.join("d")).unwrap();
    dying.kill();
    assert!(contents(&site.stored()).is_empty() && has_traces(&site));

    let heir = site.impatient_mount(&site.endpoint);
    names(&heir);
    let stored = site.cleared();
    assert_eq!(contents(&stored), ["displaced"]);
    assert_eq!(conflicts(&stored).len(), stored.len());
}

#[test]
fn a_frozen_mount_s_late_publish_harms_nothing() {
    let site = Site::holding(Flavor::Stock, &tree([("f", "old")]));
    let other = site.impatient_mount(&site.endpoint);
    let (proxy, mut frozen) = site.proxied_mount(&[]);
    let ((report, arrived), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    proxy.at_update(1, move || report.send(()).ok().and(released.recv().ok()).and(None));
    let path = frozen.join("f");
    let writer = thread::spawn(move || write(path, "late"));
    arrived.recv().unwrap();
    frozen.process.signal(Signal::STOP);
    write(other.join("f"), "in time").unwrap();
    drop(release);
    frozen.process.signal(Signal::CONT);
    writer.join().unwrap().unwrap();
    let stored = site.settled([&frozen, &other]);
    assert_eq!(stored["f"], b"in time");
    assert_eq!(versions(&stored, "f"), ["in time", "late"]);
}

#[test]
fn a_quiet_mount_leaves_no_trace_unasked() {
    let site = Site::new(Flavor::Stock);
    let mount = site.mount();
    sh(&mount, "mkdir -p d/e; echo 1 > d/f; echo 2 > d/f; mv d/f g; rmdir d/e");
    assert_same_tree(&site.cleared(), &tree([("d/", ""), ("g", "2\n")]));
}

/// Arvados stores an update whose sender hung up even over later ones. Here a client does that.
#[test]
fn a_commit_that_a_hang_up_undid_is_made_again() {
    let site = Site::holding(Flavor::Stock, &tree([("log", "a")]));
    site.put(&format!("{CLAIM}/unrelated"), "");
    let earlier = json!({"collection": {"manifest_text": site.client.manifest(&site.uuid)}});
    let (proxy, mount) = site.proxied_mount(&[]);
    // A mount watches a commit for a few times as long as its request took.
    proxy.always(Request::is_update, Fault::DelayReply(Duration::from_millis(500)));
    append(mount.join("log"), "b").unwrap();
    site.client.call("PUT", &format!("collections/{}", site.uuid), &earlier).ok();
    site.client.remove(&site.uuid, CLAIM);
    assert_same_tree(&site.settled([&mount]), &tree([("log", "ab")]));
    assert!(mount.process.log().contains("undid"));
}

#[test]
fn a_dead_claim_does_not_trouble_a_user_who_may_only_read() {
    let mut site = Site::on(Server::start(Flavor::Stock), &tree([("f", "content")]));
    site.put(&format!("{CLAIM}/f"), "");
    let (user, endpoint) = site.server().new_user("reader");
    let link = json!({"link_class": "permission", "name": "can_read", "tail_uuid": user, "head_uuid": site.uuid});
    site.client.create("link", link);
    let proxy = Proxy::start(&endpoint);
    let mut mount = site.impatient_mount(&proxy);
    assert_eq!(names(&mount), ["f"]);
    eventually("the mount tries to clear it", || {
        proxy.count(|request| request.body.contains(CLAIM)) > 0
    });
    mount.sync();
    mount.unmount();
}
