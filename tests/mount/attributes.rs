//! What a manifest cannot hold: modes, times and extended attributes.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::{Duration, SystemTime};

use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr, statvfs};

use crate::on_both_servers;
use crate::support::data::tree;
use crate::support::files::*;
use crate::support::{Flavor, Mount, Site, assert_same_tree, eventually, read_tree};

on_both_servers!(
    attributes_last_and_leave_the_hash_alone,
    a_time_moves_only_with_its_own_file,
    df_shows_free_space,
);

fn attributes_last_and_leave_the_hash_alone(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("d/f", "x")]));
    let hash = site.client.portable_data_hash(&site.uuid);
    let time = SystemTime::UNIX_EPOCH + Duration::new(1_234_567_890, 123_456_789);
    let mut mount = site.mount();
    for path in [mount.join("d/f"), mount.join("d")] {
        fs::set_permissions(&path, Permissions::from_mode(0o710)).unwrap();
        setxattr(&path, "user.kept", b"\0\xff", XattrFlags::CREATE).unwrap();
        assert_eq!(setxattr(&path, "user.kept", b"", XattrFlags::CREATE), Err(Errno::EXIST));
        setxattr(&path, "user.removed", b"", XattrFlags::empty()).unwrap();
        removexattr(&path, "user.removed").unwrap();
        assert_eq!(removexattr(&path, "user.removed"), Err(Errno::NODATA));
        File::open(&path).unwrap().set_modified(time).unwrap();
    }
    mount.sync();
    assert_eq!(site.client.portable_data_hash(&site.uuid), hash);
    fs::rename(mount.join("d"), mount.join("e")).unwrap();

    let check = |mount: &Mount| {
        for path in [mount.join("e/f"), mount.join("e")] {
            let (metadata, mut buffer) = (fs::metadata(&path).unwrap(), [0; 100]);
            assert_eq!((metadata.mode() & 0o7777, metadata.modified().unwrap()), (0o710, time));
            let len = listxattr(&path, &mut buffer).unwrap();
            assert_eq!(&buffer[..len], b"user.kept\0");
            let len = getxattr(&path, "user.kept", &mut buffer).unwrap();
            assert_eq!(&buffer[..len], b"\0\xff");
        }
    };
    check(&mount);
    mount.unmount();
    if flavor == Flavor::Ours {
        check(&site.mount());
    }
}

fn a_time_moves_only_with_its_own_file(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("still", "1"), ("busy", "2"), ("d/", "")]));
    let mount = site.mount();
    let modified = |path| fs::metadata(mount.join(path)).unwrap().modified().unwrap();
    let [still, busy, dir] = ["still", "busy", "d"].map(modified);
    append(mount.join("busy"), "3").unwrap();
    write(mount.join("d/new"), "4").unwrap();
    let written = modified("d/new");
    site.put("remote", "5");
    eventually("the remote file shows", || mount.join("remote").exists());
    assert_eq!((modified("still"), modified("d/new")), (still, written));
    assert!(modified("busy") > busy && modified("d") > dir);
}

#[test]
fn on_stock_attributes_outlast_the_eviction_of_their_tree() {
    let site = Site::holding(Flavor::Stock, &tree([("still", "1"), ("busy", "2")]));
    // Only the files that the mount adds take the trees past their budget.
    let flags = ["--read-write", "--debug", "--refresh-time=1", "--directory-cache=2000"];
    let mount = Mount::start(&site.endpoint, &flags);
    let [root, other] =
        [&site.uuid, &site.client.new_collection()].map(|id| mount.join("by_id").join(id));
    let mut expected = read_tree(&root);
    for name in (0..20).map(|n| n.to_string()) {
        write(root.join(&name), &name).unwrap();
        expected.insert(name.clone(), name.into());
    }
    fs::set_permissions(root.join("0"), Permissions::from_mode(0o710)).unwrap();
    setxattr(root.join("0"), "user.kept", b"\0\xff", XattrFlags::CREATE).unwrap();
    let attributes = |name| {
        let metadata = fs::metadata(root.join(name)).unwrap();
        (metadata.mode(), metadata.modified().unwrap())
    };
    let [written, still, busy] = ["0", "still", "busy"].map(attributes);
    eventually("the tree is evicted, though another client keeps changing it", || {
        site.put("busy", rand::random::<u32>().to_string());
        names(&other);
        mount.process.log().contains(&format!("evicted the tree of {}", site.uuid))
    });

    site.put("busy", "3");
    expected.insert("busy".into(), "3".into());
    assert_same_tree(&read_tree(&root), &expected);
    assert_eq!(["0", "still"].map(attributes), [written, still]);
    assert!(attributes("busy").1 > busy.1);
    assert_eq!(getxattr(root.join("0"), "user.kept", &mut [0; 100]), Ok(2));
}

fn df_shows_free_space(flavor: Flavor) {
    let site = Site::new(flavor);
    let space = statvfs(site.mount().path()).unwrap();
    assert!(space.f_bavail > 0 && space.f_bavail <= space.f_blocks);
    assert_eq!(space.f_namemax, 255);
}
