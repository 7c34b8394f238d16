//! A close returns before the mount hears of it, so its locks are released beside the next calls.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::Duration;

use crate::support::data::tree;
use crate::support::files::*;
use crate::support::proxy::Request;
use crate::support::{Fault, Flavor, Site, eventually};

/// Takes a lock that belongs to the open file, as `flock`'s does.
fn lock_range(file: &File, command: i32) -> bool {
    let (l_type, l_whence) = (libc::F_WRLCK as i16, libc::SEEK_SET as i16);
    let whole = libc::flock { l_type, l_whence, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the descriptor is open, and the structure outlives the call.
    unsafe { libc::fcntl(file.as_raw_fd(), command, &whole) == 0 }
}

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
