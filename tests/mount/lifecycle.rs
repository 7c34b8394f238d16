//! Starting and stopping a mount.

use std::thread;
use std::time::Duration;

use crate::on_both_servers;
use crate::support::data::tree;
use crate::support::files::*;
use crate::support::mount::MountPoint;
use crate::support::process::Signal;
use crate::support::proxy::Request;
use crate::support::{Fault, Flavor, Mount, Run, Site};
use crate::support::{assert_same_tree, eventually, keepfs, read_tree, scratch, sh};

on_both_servers!(a_signal_finishes_pending_commits_and_unmounts);

fn a_signal_finishes_pending_commits_and_unmounts(flavor: Flavor) {
    for signal in [Signal::TERM, Signal::INT] {
        let site = Site::new(flavor);
        let (proxy, mut mount) = site.proxied_mount(&[]);
        proxy.always(Request::is_update, Fault::DelayRequest(Duration::from_millis(300)));
        let path = mount.join("f");
        let writer = thread::spawn(move || write(path, "pending"));
        eventually("the commit is under way", || proxy.count(Request::is_update) > 0);
        mount.process.signal(signal);
        assert!(mount.process.wait().success() && !mount.is_mounted());
        writer.join().unwrap().unwrap();
        assert_same_tree(&site.tree(), &tree([("f", "pending")]));
        assert_eq!(proxy.abandoned().iter().filter(|request| request.is_update()).count(), 0);
    }
}

#[test]
fn a_local_mount_makes_its_directories_detaches_and_keeps_its_files() {
    let (home, point) = (scratch(), MountPoint::default());
    std::fs::remove_dir(point.path()).unwrap();
    let store = home.path().join("new/store");
    let mut mount = keepfs();
    mount.env("HOME", home.path()).args(["mount", "--local"]).arg(&store).arg(point.path());
    mount.succeeds();
    assert!(point.is_mounted());
    sh(point.path(), "echo hi > hello");
    keepfs().env("HOME", home.path()).arg("unmount").arg(point.path()).succeeds();
    assert!(!point.is_mounted() && names(point.path()).is_empty());
    assert_same_tree(&read_tree(Mount::local(&store)), &tree([("hello", "hi\n")]));
}

#[test]
fn unmounting_from_outside_ends_the_process() {
    let site = Site::new(Flavor::Ours);
    let mut mount = site.mount();
    write(mount.join("f"), "x").unwrap();
    crate::support::tool("fusermount3").arg("-u").arg(mount.path()).succeeds();
    assert!(mount.process.wait().success());
}

#[test]
fn keepfs_unmount_clears_a_dead_mount() {
    let site = Site::new(Flavor::Ours);
    let mut mount = site.mount();
    mount.kill();
    mount.process.wait();
    mount.command("unmount").succeeds();
    assert!(!mount.is_mounted());
}

#[test]
fn status_answers_while_the_server_is_down() {
    let mut site = Site::new(Flavor::Ours);
    let mount = site.mount();
    write(mount.join("f"), "x").unwrap();
    site.server().process.kill();
    assert!(mount.status().as_object().is_some_and(|status| !status.is_empty()));
}
