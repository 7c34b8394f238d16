//! Errors that tell the truth, and repacking.

use std::collections::HashSet;
use std::fs;

use crate::support::files::*;
use crate::support::proxy::Request;
use crate::support::{Fault, Flavor, Mount, Proxy, Server, Site, Store, Tmpfs, Tree};
use crate::support::{assert_same_tree, eventually, random_bytes, read_tree, sized};
use crate::{Project, is_for_api, on_both_servers};

on_both_servers!(a_full_store_gives_enospc, a_project_holds_no_files, small_files_are_repacked);

fn a_full_store_gives_enospc(flavor: Flavor) {
    let disk = Tmpfs::new(32);
    let site = Site::on(Server::on(&Store::at(disk.path().join("store")), flavor), &Tree::new());
    let mount = site.mount();
    write(mount.join("before"), "kept").unwrap();
    mount.sync();
    disk.fill();
    assert_eq!(errno(write(mount.join("large"), random_bytes(1, 2 << 20))), Some(Errno::NOSPC));
    disk.free();
    write(mount.join("after"), "stored").unwrap();
    let stored = site.stored();
    assert_eq!((&stored["before"][..], &stored["after"][..]), (&b"kept"[..], &b"stored"[..]));
}

fn a_project_holds_no_files(flavor: Flavor) {
    let project = Project::new(flavor);
    let mount = project.mount(&[]);
    assert_eq!(errno(write(mount.join("file"), "")), Some(Errno::NOTSUP));
    let log = mount.process.log();
    assert!(log.contains("project") && log.contains("collection"), "{log}");

    let read_only = project.mount(&["--read-only"]);
    assert_eq!(errno(fs::create_dir(read_only.join("new"))), Some(Errno::ROFS));
}

#[test]
fn a_failing_server_is_not_mistaken_for_an_absent_name() {
    let project = Project::new(Flavor::Ours);
    let uuid = project.add_collection("data");
    let proxy = Proxy::start(&project.site.endpoint);
    let mount = Mount::start(&proxy, &["--read-write", "--retries=0"]);
    proxy.always(is_for_api, Fault::Status(500));
    let paths = [format!("by_id/{uuid}"), format!("home/{}/data", project.site.uuid)];
    for path in &paths {
        assert_eq!(errno(fs::metadata(mount.join(path))), Some(Errno::IO));
    }
    assert_eq!(
        errno(fs::read_dir(mount.join("shared")).and_then(|mut it| it.next().unwrap())),
        Some(Errno::IO)
    );
    proxy.heal();
    assert!(paths.iter().all(|path| mount.join(path).is_dir()));
}

fn small_files_are_repacked(flavor: Flavor) {
    let (site, count) = (Site::new(flavor), sized(120, 10_000));
    let files: Tree = (0..count).map(|n| (format!("{n:05}"), random_bytes(n, 1000))).collect();
    let mut mount = site.mount();
    for (name, content) in &files {
        write(mount.join(name), content).unwrap();
    }
    let most = count as usize / 10;
    eventually("the blocks are repacked", || {
        let manifest = site.client.manifest(&site.uuid);
        let blocks = manifest.split(' ').filter(|word| word.contains('+'));
        blocks.map(|block| &block[..32]).collect::<HashSet<_>>().len() <= most
    });
    mount.unmount();

    let (proxy, reader) = site.proxied_mount(&[]);
    assert_same_tree(&read_tree(&reader), &files);
    let reads = proxy.count(Request::is_block_read);
    println!("{reads} requests read {count} files");
    assert!(reads <= most);
}
