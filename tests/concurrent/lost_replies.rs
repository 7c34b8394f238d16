//! Each request of each kind of change goes astray, and the change takes effect once.

use std::fs;
use std::io;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde_json::json;

use crate::on_both_servers;
use crate::support::data::{assert_shows, tree};
use crate::support::files::*;
use crate::support::{Fault, Flavor, Site, Tree, assert_same_tree, read_tree};
use crate::support::{scratch, sh};

on_both_servers!(
    with_its_reply_dropped,
    with_its_request_dropped,
    with_its_request_delivered_late,
    a_repeat_does_not_undo_what_another_did_since,
);

type Change = fn(&Path) -> io::Result<()>;

const CHANGES: [(&str, Change); 10] = [
    ("create", |dir| write(dir.join("new"), "created")),
    ("exclusive", |dir| write_new(dir.join("new"), "created")),
    ("overwrite", |dir| write(dir.join("a"), "overwritten")),
    ("append", |dir| append(dir.join("a"), " appended")),
    ("unlink", |dir| fs::remove_file(dir.join("a"))),
    ("rename", |dir| fs::rename(dir.join("a"), dir.join("b"))),
    ("exchange", |dir| {
        Ok(renameat_with(CWD, dir.join("a"), CWD, dir.join("b"), RenameFlags::EXCHANGE)?)
    }),
    ("mkdir", |dir| fs::create_dir(dir.join("new"))),
    ("rmdir", |dir| fs::remove_dir(dir.join("empty"))),
    ("move", |dir| fs::rename(dir.join("full"), dir.join("empty"))),
];

/// A local directory shows what each change does once.
fn each_change_takes_effect_once(flavor: Flavor, fault: Fault) {
    const MOST_UPDATES: usize = 4;
    let cases = CHANGES.iter().flat_map(|case| (0..MOST_UPDATES).map(move |nth| (case, nth)));
    let local = scratch();
    let tops: Vec<_> =
        cases.map(|((name, change), nth)| (format!("{name}{nth}"), change, nth)).collect();
    let list: Vec<_> = tops.iter().map(|(top, ..)| top.as_str()).collect();
    let fill = "mkdir -p $d/{empty,full}; echo A > $d/a; echo B > $d/b; echo F > $d/full/f";
    sh(&local, &format!("for d in {}; do {fill}; done", list.join(" ")));

    let site = Site::holding(flavor, &read_tree(&local));
    let (proxy, mount) = site.proxied_mount(&[]);
    for (top, change, nth) in &tops {
        proxy.at_update(*nth, move || Some(fault));
        change(&mount.join(top)).unwrap_or_else(|error| panic!("{top}: {error}"));
        mount.sync();
        change(&local.path().join(top)).unwrap();
    }
    assert!(proxy.faults() >= CHANGES.len());
    if let Fault::DeliverLate(delay) = fault {
        std::thread::sleep(delay * 2);
    }
    assert_same_tree(&site.cleared(), &read_tree(&local));
    assert_same_tree(&read_tree(&mount), &read_tree(&local));
}

fn with_its_reply_dropped(flavor: Flavor) {
    each_change_takes_effect_once(flavor, Fault::DropReply);
}

fn with_its_request_dropped(flavor: Flavor) {
    each_change_takes_effect_once(flavor, Fault::DropRequest);
}

fn with_its_request_delivered_late(flavor: Flavor) {
    each_change_takes_effect_once(flavor, Fault::DeliverLate(Duration::from_millis(300)));
}

fn a_repeat_does_not_undo_what_another_did_since(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("a", "moved")]));
    let (proxy, mount) = site.proxied_mount(&[]);
    let (client, uuid, (report, interfered)) =
        (site.client.clone(), site.uuid.clone(), mpsc::channel());
    let mut is_pending = true;
    proxy.set(move |request| {
        if !request.is_update() || !is_pending {
            return None;
        }
        if !client.tree(&uuid).contains_key("b") {
            return request.body.contains("current/a").then_some(Fault::DropReply);
        }
        client.replace_files(&uuid, json!({"/c": "current/b", "/b": ""}), "").ok();
        client.put_file(&uuid, "a", "another file of the old name");
        is_pending = false;
        report.send(()).ok().and(None)
    });
    fs::rename(mount.join("a"), mount.join("b")).unwrap();
    interfered.try_recv().unwrap();
    let expected: Tree = tree([("a", "another file of the old name"), ("c", "moved")]);
    assert_same_tree(&site.settled([&mount]), &expected);
    assert_shows(&mount, &expected);
}
