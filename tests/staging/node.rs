//! What jobs on one node share and show: the disk cache, `warm`, `status` and metrics.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::data::tree;
use crate::support::files;
use crate::support::proxy::Request;
use crate::support::*;
use crate::{Node, keep};

/// Three files, each in a block of its own, and the script that checks them on `in`.
fn inputs() -> (Site, Proxy, Node, String) {
    let (site, mut script) = (Site::new(Flavor::Ours), String::new());
    for n in 0..3 {
        let bytes = random_bytes(n, 3 << 20);
        script +=
            &format!("md5sum < $0/d/{n} | grep -q {}\n", keepfs::manifest::Digest::of(&bytes));
        site.put(&format!("d/{n}"), bytes);
    }
    let proxy = Proxy::start(&site.endpoint);
    let node = Node::at(&proxy);
    (site, proxy, node, script)
}

fn read_inputs(node: &Node, site: &Site, dir: &str, flags: &[&str], script: &str) {
    let mut job = node.keepfs(&["run", "--in", &format!("{dir}={}", site.uuid)]);
    job.args(flags).args(["--", "bash", "-ec", script, dir]).succeeds();
}

#[test]
fn jobs_fetch_a_block_once_between_them() {
    let (site, proxy, node, script) = inputs();
    in_parallel(6, |n| read_inputs(&node, &site, &format!("in{n}"), &[], &script));
    assert_eq!(proxy.count(Request::is_block_read), 3);
    assert_eq!(node.sh("find home -type f -perm /077"), "");
}

#[test]
fn a_warm_cache_needs_no_fetch_and_a_bad_one_does_no_harm() {
    let (site, proxy, node, script) = inputs();
    node.keepfs(&["warm", &keep(&site, "d/0")]).succeeds();
    assert_eq!(proxy.count(Request::is_block_read), 1);
    node.keepfs(&["warm", &keep(&site, "d")]).succeeds();
    read_inputs(&node, &site, "in", &[], &script);
    assert_eq!(proxy.count(Request::is_block_read), 3);

    node.sh(
        "find home -size +1M -exec dd if=/dev/zero of={} bs=1k seek=2000 count=1 conv=notrunc ';'",
    );
    read_inputs(&node, &site, "in", &[], &script);
    assert_eq!(proxy.count(Request::is_block_read), 6);
    let deleting = script.replace('\n', "; rm -rf home/.cache\n");
    read_inputs(&node, &site, "in", &[], &deleting);

    let full = Tmpfs::new(1);
    let flags = ["--disk-cache-dir", full.path().to_str().unwrap()];
    read_inputs(&node, &site, "in", &flags, &script);
    node.keepfs(&["warm", &keep(&site, "")]).args(flags).fails();
    node.keepfs(&["warm", "--file-cache=4MiB", "--disk-cache-dir=small", &keep(&site, "")]).fails();
    assert!(
        node.keepfs(&["warm", "--ram-cache", &keep(&site, "")]).fails().contains("no disk cache")
    );
}

#[test]
fn warming_a_path_fills_its_mounts_cache() {
    let (site, proxy, node, _) = inputs();
    let mount = Mount::collection(&proxy, &site.uuid);
    node.keepfs(&["warm"]).arg(mount.join("d")).succeeds();
    assert_eq!(proxy.count(Request::is_block_read), 3);
    proxy.always(Request::is_block_read, Fault::Status(404));
    assert_same_tree(&read_tree(&mount), &site.tree());
    for command in ["warm", "sync"] {
        assert!(mount.command(command).arg("--retries=1").fails().contains("a mount has its own"));
    }
    for command in ["warm", "status", "sync"] {
        assert!(node.keepfs(&[command, "."]).fails().contains("not in a keepfs mount"));
    }
}

#[test]
fn status_and_metrics_count_what_happened() {
    let site = Site::holding(Flavor::Ours, &tree([("f", "old")]));
    let address = format!("127.0.0.1:{}", free_port());
    let mut mount = site.mount_with(&["--metrics", &address]);
    let file = files::open(mount.join("f"));
    site.put("f", "theirs");
    files::write_and_close(file, "12345").unwrap();

    let status = mount.status();
    assert_eq!((&status["bytes_written"], &status["commits"]["conflicts"]), (&5.into(), &1.into()));
    let shown = mount.command("status").succeeds();
    assert!(shown.contains("Written    5 B") && shown.contains("~conflict~"), "{shown}");
    let watched = sh(&mount, "keepfs status --watch --json . | head -n 2");
    assert_eq!(watched.lines().filter(|line| line.contains("\"bytes_written\":5")).count(), 2);

    let (mut socket, mut metrics) = (TcpStream::connect(&address).unwrap(), String::new());
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    socket.read_to_string(&mut metrics).unwrap();
    for line in [
        "keepfs_written_bytes_total 5",
        "keepfs_conflicts_total 1",
        "keepfs_pending_changes 0",
        "keepfs_calls_total{call=\"write\"} 1",
        "# EOF",
    ] {
        assert!(metrics.lines().any(|found| found == line), "no {line} in {metrics}");
    }
    mount.kill();
    mount.process.wait();
    assert!(mount.command("status").fails().contains("has died"));
}
