//! The main job: writers of different files, all at once.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use crate::on_both_servers;
use crate::support::data::assert_shows;
use crate::support::files::*;
use crate::support::proxy::Request;
use crate::support::{Fault, Flavor, Mount, Site, Tree};
use crate::support::{assert_same_tree, eventually, in_parallel, read_tree, scratch};

on_both_servers!(four_mounts_and_a_client_add_200_files_each, parallel_closes_share_requests);

fn files_of(writer: usize) -> impl Iterator<Item = (String, Vec<u8>)> {
    (0..200).map(move |n| (format!("{writer}-{n}"), format!("file {n} of writer {writer}").into()))
}

fn four_mounts_and_a_client_add_200_files_each(flavor: Flavor) {
    let site = Site::new(flavor);
    let mounts = site.mounts(4, &[]);
    in_parallel(5, |writer| {
        files_of(writer).for_each(|(name, content)| match mounts.get(writer) {
            Some(mount) => write(mount.join(name), content).unwrap(),
            None => site.put(&name, content),
        });
    });
    let expected: Tree = (0..5).flat_map(files_of).collect();
    assert_same_tree(&site.settled(&mounts), &expected);
    for mount in &mounts {
        eventually("each mount lists all", || names(mount).iter().eq(expected.keys()));
    }
    assert_same_tree(&read_tree(&mounts[0]), &expected);
}

#[test]
fn four_mounts_of_one_local_store_add_200_files_each() {
    let store = scratch();
    let mut mounts = in_parallel(4, |_| Mount::local(store.path().join("store")));
    in_parallel(4, |writer| {
        files_of(writer).for_each(|(name, data)| write(mounts[writer].join(name), data).unwrap());
    });
    let expected: Tree = (0..4).flat_map(files_of).collect();
    assert_shows(&mounts[0], &expected);
    mounts.iter_mut().for_each(Mount::unmount);
    assert_same_tree(&read_tree(Mount::local(store.path().join("store"))), &expected);
}

#[test]
fn on_stock_a_lone_writer_s_close_is_one_update_and_no_look() {
    let site = Site::new(Flavor::Stock);
    let (proxy, mount) = site.proxied_mount(&[]);
    // As slow as a real cluster, beside which the writer's pauses are nothing.
    proxy.always(Request::is_update, Fault::DelayRequest(Duration::from_millis(20)));
    let requests = || proxy.count(|request| request.path.contains(&site.uuid));
    let (mut files, mut more) = (Tree::new(), (0..).flat_map(files_of));
    let mut write_five = || {
        for (name, data) in more.by_ref().take(5) {
            write(mount.join(&name), &data).unwrap();
            files.insert(name, data);
        }
        requests()
    };
    eventually("after the first five, five files take five requests", || {
        let before = write_five();
        write_five() - before == 5
    });
    assert_same_tree(&site.settled([&mount]), &files);
}

#[test]
fn on_stock_a_lone_writer_keeps_a_file_that_came_between_its_closes() {
    let site = Site::new(Flavor::Stock);
    let (proxy, mount) = site.proxied_mount(&[]);
    proxy.always(Request::is_update, Fault::DelayRequest(Duration::from_millis(20)));
    let mut ours = File::create(mount.join("contested")).unwrap();
    ours.write_all(b"ours").unwrap();
    files_of(0).take(5).for_each(|(name, data)| write(mount.join(name), data).unwrap());
    proxy.client().put_file(&site.uuid, "contested", b"theirs");
    close(ours).unwrap();
    let tree = site.settled([&mount]);
    let versions = tree.iter().filter(|(name, _)| name.starts_with("contested"));
    assert_eq!(Vec::from_iter(versions.map(|(_, data)| &data[..])), [&b"theirs"[..], b"ours"]);
}

fn parallel_closes_share_requests(flavor: Flavor) {
    let site = Site::new(flavor);
    let (proxy, mount) = site.proxied_mount(&[]);
    let delay = Fault::DelayReply(Duration::from_millis(100));
    proxy.always(Request::is_update, delay);
    let files: Vec<_> = files_of(0).take(64).collect();
    in_parallel(64, |n| write(mount.join(&files[n].0), &files[n].1).unwrap());
    assert_same_tree(&site.settled([&mount]), &files.into_iter().collect());
    let updates = proxy.count(Request::is_update);
    assert!(updates <= 32, "64 files took {updates} updates");
}
