//! Appends from different mounts merge.

use std::fs::File;
use std::io::Write;

use crate::on_both_servers;
use crate::support::data::tree;
use crate::support::files::*;
use crate::support::{Flavor, Site, assert_same_tree, eventually, in_parallel, sh};

on_both_servers!(
    every_closed_append_is_there_once_and_in_order,
    an_open_appender_goes_on_after_others,
    an_overwrite_keeps_an_append_that_it_had_not_seen,
);

fn every_closed_append_is_there_once_and_in_order(flavor: Flavor) {
    let site = Site::new(flavor);
    let mounts = site.mounts(4, &[]);
    in_parallel(4, |writer| {
        sh(&mounts[writer], &format!("for n in {{1..25}}; do echo {writer} $n >> log; done"))
    });
    let stored = site.settled(&mounts);
    assert!(stored.keys().eq(["log"]), "{:?}", stored.keys());
    let log = String::from_utf8_lossy(&stored["log"]);
    assert_eq!(log.lines().count(), 100, "{log}");
    for (writer, mount) in mounts.iter().enumerate() {
        let own = log.lines().filter_map(|line| line.strip_prefix(&format!("{writer} ")));
        assert!(own.eq((1..=25).map(|n| n.to_string())), "{log}");
        eventually("each mount shows the merged file", || text(mount.join("log")) == log);
    }
}

fn an_open_appender_goes_on_after_others(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("log", "0 ")]));
    let (mount, other) = (site.mount(), site.mount());
    let mut file = File::options().append(true).open(mount.join("log")).unwrap();
    file.write_all(b"a1 ").unwrap();
    append(other.join("log"), "b1 ").unwrap();
    file.write_all(b"a2 ").unwrap();
    file.sync_all().unwrap();
    append(other.join("log"), "b2 ").unwrap();
    write_and_close(file, "a3").unwrap();
    assert_same_tree(&site.settled([&mount, &other]), &tree([("log", "0 b1 a1 a2 b2 a3")]));
    eventually("the mount shows the same", || text(mount.join("log")) == "0 b1 a1 a2 b2 a3");
}

fn an_overwrite_keeps_an_append_that_it_had_not_seen(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("log", "old")]));
    let (mount, other) = (site.mount(), site.mount());
    let file = File::create(mount.join("log")).unwrap();
    append(other.join("log"), " and unseen").unwrap();
    write_and_close(file, "new").unwrap();
    assert_eq!(versions(&site.settled([&mount, &other]), "log"), ["new", "old and unseen"]);
}
