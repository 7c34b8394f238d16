//! What becomes of written bytes when the call that was to store them fails.

use std::io::Write;
use std::os::unix::fs::FileExt;

use keepfs::fs::SYNC_FILE;

use crate::on_both_servers;
use crate::support::data::tree;
use crate::support::files::*;
use crate::support::process::Signal;
use crate::support::proxy::Request;
use crate::support::tools::shell;
use crate::support::{Fault, Flavor, Process, Site, assert_same_tree, eventually, sh};

on_both_servers!(
    an_interrupted_close_that_then_fails_saves_the_bytes,
    a_failed_sync_can_be_repeated,
    a_failed_fsync_that_took_effect_is_no_clash,
);

fn an_interrupted_close_that_then_fails_saves_the_bytes(flavor: Flavor) {
    let site = Site::new(flavor);
    let (proxy, mount) = site.proxied_mount(&["--retries", "4"]);
    proxy.always(Request::is_update, Fault::Status(503));
    let script = r#"exec perl -e 'open F, ">f"; print F "the only copy"; close F'"#;
    let mut writer = Process::spawn("the writer", shell(&mount, script));
    eventually("the close is blocked", || proxy.faults() > 0);
    writer.signal(Signal::TERM);
    let saved = "find . -type f -path '*/rejected/*' -exec cat {} +";
    eventually("the bytes are saved", || sh(mount.home(), saved) == "the only copy");
}

fn a_failed_sync_can_be_repeated(flavor: Flavor) {
    let site = Site::new(flavor);
    let (proxy, mount) = site.proxied_mount(&["--retries", "0"]);
    let mut file = open(mount.join("f"));
    file.write_all(b"still open").unwrap();
    proxy.always(Request::is_update, Fault::Status(503));
    assert!(text(mount.join(SYNC_FILE)).contains("503"));
    proxy.heal();
    assert_eq!(text(mount.join(SYNC_FILE)), "");
    assert_same_tree(&site.tree(), &tree([("f", "still open")]));
}

fn a_failed_fsync_that_took_effect_is_no_clash(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("f", "...")]));
    let (proxy, mount) = site.proxied_mount(&["--retries", "0"]);
    let (file, mut is_out) = (open(mount.join("f")), false);
    proxy.set(move |request| {
        is_out |= request.body.contains("\"/f\":");
        is_out.then_some(Fault::DropReply)
    });
    file.write_all_at(b"1", 0).unwrap();
    assert_eq!(errno(file.sync_all()), Some(Errno::IO));
    assert_eq!(site.stored()["f"], b"1..");
    proxy.heal();
    file.write_all_at(b"2", 1).unwrap();
    close(file).unwrap();
    assert_same_tree(&site.cleared(), &tree([("f", "12.")]));
}
