//! The disk under the cache, the journal or the store fills up.

use std::fs;

use crate::on_both_servers;
use crate::support::data::{assert_shows, tree};
use crate::support::files::*;
use crate::support::{Flavor, Mount, Run, Server, Site, Store, Tmpfs, Tree};
use crate::support::{assert_same_tree, random_bytes, read_tree};

on_both_servers!(under_the_store, under_the_journal);

#[test]
fn under_the_cache() {
    let (site, disk) = (Site::new(Flavor::Ours), Tmpfs::new(4));
    let mut files: Tree = (0..4).map(|n| (format!("f{n}"), random_bytes(n, 3 << 20))).collect();
    files.iter().for_each(|(path, content)| site.put(path, content));
    let flags = ["--disk-cache-dir", disk.path().to_str().unwrap(), "--file-cache", "1GiB"];
    assert_same_tree(&read_tree(site.mount_with(&flags)), &files);
    disk.fill();
    let mount = site.mount_with(&flags);
    files.insert("new".into(), random_bytes(9, 5 << 20));
    write(mount.join("new"), &files["new"]).unwrap();
    assert_same_tree(&read_tree(&mount), &files);
    assert_same_tree(&read_tree(site.mount_with(&flags)), &files);
}

fn under_the_store(flavor: Flavor) {
    let disk = Tmpfs::new(32);
    let server = Server::on(&Store::at(disk.path().join("store")), flavor);
    let mut site = Site::on(server, &tree([("old", "kept")]));
    let mount = site.mount_with(&["--retries", "2"]);
    disk.fill();
    assert_eq!(errno(write(mount.join("large"), random_bytes(1, 1 << 20))), Some(Errno::NOSPC));
    // The database has some room left in its own files.
    let mut expected = tree([("old", "kept")]);
    let refusal = (0..10_000).find_map(|n| {
        let made = errno(fs::create_dir(mount.join(format!("d{n}"))));
        expected.extend(made.is_none().then(|| (format!("d{n}/"), Vec::new())));
        made
    });
    assert_eq!(refusal, Some(Errno::NOSPC));
    assert_eq!(text(site.mount().join("old")), "kept");

    disk.free();
    expected.insert("large".into(), random_bytes(2, 1 << 20));
    write(mount.join("large"), &expected["large"]).unwrap();
    assert_same_tree(&site.cleared(), &expected);
    assert_shows(&mount, &expected);
    site.server().restart();
    assert_same_tree(&site.stored(), &expected);
    site.server().store.command(&["admin", "check"]).succeeds();
}

/// A close that succeeds must survive a crash, whether or not the journal had room.
fn under_the_journal(flavor: Flavor) {
    let (site, disk) = (Site::new(flavor), Tmpfs::new(4));
    let mut command = site.endpoint.keepfs();
    command.args(["mount", "--read-write", "--write-back", "--collection", &site.uuid]);
    command.env("XDG_STATE_HOME", disk.path());
    let mut mount = Mount::run(command);
    let mut expected = Tree::new();
    let mut try_to_write = |number| {
        let (name, content) = (format!("f{number}"), random_bytes(number, 20_000));
        let refusal = errno(write(mount.join(&name), &content));
        expected.extend(refusal.is_none().then_some((name, content)));
        refusal
    };
    assert_eq!(try_to_write(0), None);
    disk.fill();
    for number in 1..5 {
        assert!(matches!(try_to_write(number), None | Some(Errno::NOSPC)));
    }
    disk.free();
    assert_eq!(try_to_write(5), None);
    mount.restart();
    names(&mount);
    mount.sync();
    let mut stored = site.stored();
    stored.retain(|path, _| expected.contains_key(path));
    assert_same_tree(&stored, &expected);
}
