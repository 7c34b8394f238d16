//! Changes to a directory race with another's writes into it.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;

use crate::on_both_servers;
use crate::support::data::tree;
use crate::support::files::*;
use crate::support::site::DEAF;
use crate::support::tools::shell;
use crate::support::{Flavor, Run, Site, in_parallel, read_tree, sh};

on_both_servers!(
    a_client_s_file_survives_whenever_it_arrives,
    a_mount_s_unseen_file_fails_a_removal_and_follows_a_rename,
    no_file_is_lost_while_directories_come_and_go,
);

/// Each script, with the directory that the other's file goes into.
const RACES: [(&str, &str); 5] = [
    ("rmdir empty", "empty"),
    ("rm -r full", "full"),
    ("mkdir new", "new"),
    ("mv full moved", "full"),
    ("mv -T full empty", "empty"),
];

/// The proxy holds back each request of the change in turn, while the client writes.
fn a_client_s_file_survives_whenever_it_arrives(flavor: Flavor) {
    let site = Site::new(flavor);
    let (proxy, mount) = site.proxied_mount(DEAF);
    for (race, (script, target)) in RACES.into_iter().enumerate() {
        for nth in 0.. {
            let top = format!("{race}-{nth}");
            proxy.heal();
            sh(&mount, &format!("mkdir -p {top}/{{empty,full}}; : > {top}/full/f"));
            mount.sync();
            let (client, uuid, (report, stored)) =
                (site.client.clone(), site.uuid.clone(), mpsc::channel());
            let (path, content) = (format!("{top}/{target}/theirs"), top.clone());
            proxy.at_update(nth, move || {
                report.send(client.try_put_file(&uuid, &path, content.as_bytes()).status).unwrap();
                None
            });
            let outcome = shell(mount.join(&top), script).outcome();
            let found = contents(&site.settled([&mount])).iter().filter(|c| **c == top).count();
            let Ok(status) = stored.try_recv() else {
                assert!(nth > 0 && outcome.status.success(), "{script}: {outcome:?}");
                break;
            };
            assert_eq!(found, usize::from(status == 200), "{script}, before update {nth}");
        }
    }
}

fn a_mount_s_unseen_file_fails_a_removal_and_follows_a_rename(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("a/", ""), ("b/", ""), ("c/", ""), ("d/f", "")]));
    let (mount, other) = (site.mount_with(DEAF), site.mount());
    let unseen = |path: &str| {
        mount.sync();
        read_tree(&mount);
        fs::create_dir_all(other.join(path).parent().unwrap()).unwrap();
        write(other.join(path), path).unwrap();
    };
    unseen("a/1");
    assert_eq!(errno(fs::remove_dir(mount.join("a"))), Some(Errno::NOTEMPTY));
    unseen("b/2");
    assert_eq!(errno(fs::rename(mount.join("d"), mount.join("b"))), Some(Errno::NOTEMPTY));
    unseen("c/3");
    fs::rename(mount.join("c"), mount.join("moved")).unwrap();
    unseen("e/4");
    assert_eq!(errno(fs::create_dir(mount.join("e"))), Some(Errno::EXIST));
    assert!(mount.join("e").is_dir(), "`mkdir -p` would fail");
    let stored = site.settled([&mount, &other]);
    let files: Vec<_> = stored.keys().filter(|path| !path.ends_with('/')).collect();
    assert_eq!(files, ["a/1", "b/2", "d/f", "e/4", "moved/3"]);
}

fn no_file_is_lost_while_directories_come_and_go(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("d/", "")]));
    let (remover, writer) = (site.mount(), site.mount());
    let done = AtomicBool::new(false);
    let written = in_parallel(3, |role| {
        if role == 0 {
            for round in 0..30 {
                // Any of these may lose its race.
                fs::rename(remover.join("d"), remover.join(format!("moved{}", round / 2))).ok();
                fs::create_dir(remover.join("d")).ok();
                fs::remove_dir(remover.join("d")).ok();
                fs::rename(remover.join("d"), remover.join(format!("last{round}"))).ok();
            }
            done.store(true, Ordering::SeqCst);
        }
        let names = (0..200).take_while(|_| !done.load(Ordering::SeqCst));
        let is_stored = |path: &String| match role {
            1 => site.client.try_put_file(&site.uuid, path, path.as_bytes()).status == 200,
            _ => fs::create_dir_all(writer.join("d"))
                .and_then(|()| write(writer.join(path), path))
                .inspect_err(|error| assert_eq!(error.kind(), std::io::ErrorKind::NotFound))
                .is_ok(),
        };
        names.map(|n| format!("d/{role}-{n}")).filter(is_stored).collect::<Vec<_>>()
    });
    assert!(!written[1].is_empty() && !written[2].is_empty());
    let mut expected = written.concat();
    expected.sort();
    assert_eq!(contents(&site.settled([&remover, &writer])), expected);
}
