//! Locks beside what a mount does in the background.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::Duration;

use crate::support::data::tree;
use crate::support::files::*;
use crate::support::proxy::Request;
use crate::support::site::DEAF;
use crate::support::{Fault, Flavor, Run, Site, eventually};

/// Takes a lock that belongs to the open file, as `flock`'s does.
fn lock_range(file: &File, command: i32) -> bool {
    let (l_type, l_whence) = (libc::F_WRLCK as i16, libc::SEEK_SET as i16);
    let whole = libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the descriptor is open, and the structure outlives the call.
    unsafe { libc::fcntl(file.as_raw_fd(), command, &whole) == 0 }
}

/// A close returns before the mount hears of it, so its locks are released beside the next calls.
#[test]
fn a_lock_taken_right_after_a_close_is_held_and_then_released() {
    type Take = fn(&File) -> bool;
    let kinds: [(Take, Take); 2] = [
        (|file| file.lock().is_ok(), |file| file.try_lock().is_ok()),
        (|file| lock_range(file, libc::F_OFD_SETLKW), |file| lock_range(file, libc::F_OFD_SETLK)),
    ];
    let site = Site::holding(Flavor::Ours, &tree([("lock", "")]));
    let ((proxy, mount), other) = (site.proxied_mount(&[]), site.mount());
    let is_for_tokens = |request: &Request| request.path.contains("/tokens");
    proxy.always(is_for_tokens, Fault::DelayReply(Duration::from_millis(20)));
    for (take, try_to_take) in kinds {
        for _ in 0..10 {
            assert!(take(&open(mount.join("lock"))));
            let file = open(mount.join("lock"));
            assert!(take(&file) && !try_to_take(&open(other.join("lock"))));
        }
        eventually("the lock is free", || try_to_take(&open(other.join("lock"))));
    }
    assert!(proxy.faults() > 0);
}

/// The kernel cannot be made to forget a name while another call holds its directory.
#[test]
fn a_lock_shows_a_removal_from_a_directory_that_is_busy() {
    let site = Site::holding(Flavor::Ours, &tree([("lock", ""), ("d/gone", "x")]));
    let (proxy, mount) = site.proxied_mount(DEAF);
    let lock = open(mount.join("lock"));
    assert!(mount.join("d/gone").exists());
    proxy.times(1, Request::is_update, Fault::DelayRequest(Duration::from_millis(700)));
    std::thread::scope(|scope| {
        scope.spawn(|| std::fs::create_dir(mount.join("d/slow")).unwrap());
        eventually("the directory is held", || proxy.faults() == 1);
        site.client.remove(&site.uuid, "d/gone");
        lock.lock().unwrap();
        assert!(!mount.join("d/gone").exists());
    });
}

#[test]
fn a_command_under_a_named_lock_sees_what_the_last_holder_stored() {
    let site = Site::holding(Flavor::Ours, &tree([("counter", "1")]));
    let mount = site.mount_with(DEAF);
    let mut read = site.endpoint.keepfs();
    read.args(["lock", "name", "--", "cat"]).arg(mount.join("counter"));
    assert_eq!(read.succeeds(), "1");
    site.put("counter", "2");
    assert_eq!(read.succeeds(), "2");
}
