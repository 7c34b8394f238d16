//! Another client's changes show soon, and at once where a program depends on it.

use std::fs::{self, File};
use std::time::Duration;

use crate::on_both_servers;
use crate::support::data::{tree, try_read_tree};
use crate::support::files::*;
use crate::support::proxy::Request;
use crate::support::{
    Fault, Flavor, Mount, Proxy, Site, Tree, assert_same_tree, eventually, read_tree, within,
};

on_both_servers!(
    a_file_replaced_by_one_of_its_size_reads_as_new,
    every_kind_of_change_shows,
    without_events_changes_show_by_polling,
    opening_to_write_and_locking_refresh_at_once,
    a_mount_by_hash_never_changes,
);

const PROMISED: Duration = Duration::from_secs(1);

fn listening_mount(site: &Site) -> (Proxy, Mount) {
    let (proxy, mount) = site.proxied_mount(&[]);
    read_tree(&mount);
    eventually("the mount listens for events", || proxy.count(Request::is_for_events) > 0);
    (proxy, mount)
}

fn a_file_replaced_by_one_of_its_size_reads_as_new(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("f", "version 0")]));
    let (_proxy, mount) = listening_mount(&site);
    let other = site.mount();
    for round in 1..7 {
        let content = format!("version {round}");
        match round % 2 {
            0 => site.put("f", &content),
            _ => write(other.join("f"), &content).unwrap(),
        }
        within(PROMISED, "the new bytes show", || text(mount.join("f")) == content);
    }
}

fn every_kind_of_change_shows(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("d/f", "1"), ("g", "2")]));
    let (_proxy, mount) = listening_mount(&site);
    let other = site.mount();
    let shows = |expected: Tree| {
        within(PROMISED, "the change shows", || {
            try_read_tree(mount.path()).is_ok_and(|found| found == expected)
        });
    };
    // The kernel now remembers that this name is absent.
    assert!(!mount.join("e").exists());
    fs::rename(other.join("d"), other.join("e")).unwrap();
    within(PROMISED, "the new name is found", || mount.join("e/f").exists());
    within(PROMISED, "the old name is gone", || !mount.join("d").exists());
    append(other.join("e/f"), " and more").unwrap();
    shows(tree([("e/", ""), ("e/f", "1 and more"), ("g", "2")]));
    fs::remove_file(other.join("g")).unwrap();
    fs::create_dir(other.join("g")).unwrap();
    site.put("e", "a file over a directory");
    shows(tree([("e", "a file over a directory"), ("g/", "")]));
}

fn without_events_changes_show_by_polling(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("f", "old")]));
    let (proxy, mount) = site.proxied_mount(&["--disable-event-listening", "--refresh-time", "1"]);
    assert_eq!(text(mount.join("f")), "old");
    site.put("f", "new");
    site.put("g", "");
    within(Duration::from_secs(5), "the changes show", || {
        text(mount.join("f")) == "new" && names(&mount) == ["f", "g"]
    });
    assert_eq!(proxy.count(Request::is_for_events), 0);
}

fn opening_to_write_and_locking_refresh_at_once(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("f", "old"), ("lock", "")]));
    let proxy = Proxy::start(&site.endpoint);
    proxy.always(Request::is_for_events, Fault::DropRequest);
    let mount = Mount::collection(&proxy, &site.uuid);
    assert_eq!(text(mount.join("f")), "old");
    for content in ["new", "much longer", "short"] {
        site.put("f", content);
        assert_eq!(std::io::read_to_string(open(mount.join("f"))).unwrap(), content);
    }
    let lock = File::open(mount.join("lock")).unwrap();
    assert!(!mount.join("g").exists());
    site.put("f", "locked");
    site.put("g", "also");
    lock.lock().unwrap();
    assert_eq!([text(mount.join("f")), text(mount.join("g"))], ["locked", "also"]);
}

fn a_mount_by_hash_never_changes(flavor: Flavor) {
    let files = tree([("f", "old")]);
    let site = Site::holding(flavor, &files);
    let fixed = Mount::collection(&site.endpoint, &site.client.portable_data_hash(&site.uuid));
    let (_proxy, live) = listening_mount(&site);
    assert_eq!(names(&fixed), ["f"]);
    site.put("f", "new");
    eventually("the change is known", || text(live.join("f")) == "new");
    assert_eq!(read_tree(&fixed), files);
}

#[test]
fn a_rename_through_one_view_shows_in_another() {
    let site = Site::holding(Flavor::Ours, &tree([("a", "moved")]));
    let named = serde_json::json!({"collection": {"name": "c"}});
    site.client.call("PUT", &format!("collections/{}", site.uuid), &named).ok();
    let mount = Mount::start(&site.endpoint, &["--read-write"]);
    let by_id = mount.join(format!("by_id/{}/a", site.uuid));
    assert_eq!(text(&by_id), "moved");
    fs::rename(mount.join("home/c/a"), mount.join("home/c/b")).unwrap();
    within(PROMISED, "the old name is gone", || !by_id.exists());
    write(by_id, "new").unwrap();
    assert_same_tree(&site.stored(), &tree([("a", "new"), ("b", "moved")]));
}
