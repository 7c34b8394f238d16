//! What a manifest cannot hold: modes, times and extended attributes.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::{Duration, SystemTime};

use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr, statvfs};

use crate::on_both_servers;
use crate::support::data::tree;
use crate::support::files::*;
use crate::support::{Flavor, Mount, Site, eventually};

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

fn df_shows_free_space(flavor: Flavor) {
    let site = Site::new(flavor);
    let space = statvfs(site.mount().path()).unwrap();
    assert!(space.f_bavail > 0 && space.f_bavail <= space.f_blocks);
    assert_eq!(space.f_namemax, 255);
}
