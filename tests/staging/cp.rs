//! `keepfs cp`: what arrives where, and what a second run skips.

use std::fs;
use std::time::Duration;

use crate::support::data::tree;
use crate::support::files::{names, text, versions};
use crate::support::process::Signal;
use crate::support::proxy::Request;
use crate::support::*;
use crate::{Node, keep, many_files, on_both_servers, write_tree};

on_both_servers!(
    a_tree_goes_in_across_and_out,
    a_second_run_copies_only_what_differs,
    a_signal_abandons_no_update,
    a_file_that_changed_meanwhile_is_kept,
);

const BLOCK: usize = 64 << 20;

const ODD_TREE: &str = r#"
    mkdir -p src/empty/deeper src/sub 'src/a b'
    echo hello > src/sub/plain; : > src/nothing; echo odd > 'src/a b/é:\040 -x'
    echo line > $'src/new\nline'; echo '#!/bin/sh' > src/script
    ln -s sub/plain src/link; ln -s /no/such/place src/sub/dangling
    chmod 750 src/script; chmod 600 src/sub/plain; chmod 710 src/sub
    touch -hd '2001-02-03 04:05:06.789' src/script src/link src/sub src/empty
"#;

fn a_tree_goes_in_across_and_out(flavor: Flavor) {
    let site = Site::new(flavor);
    let proxy = Proxy::start(&site.endpoint);
    let node = Node::at(&proxy);
    node.sh(ODD_TREE);
    node.keepfs(&["cp", "src", &keep(&site, "copy")]).succeeds();
    let stored = site.tree();
    assert_eq!(stored["copy/link.keepfs-symlink"], b"sub/plain");
    assert!(stored.contains_key("copy/empty/deeper/"));

    let moves_data = |request: &Request| request.is_block_read() || request.is_block_write();
    let before = proxy.count(moves_data);
    let other = node.keepfs(&["cp", &keep(&site, "copy/."), "new:other"]).succeeds();
    assert_eq!(proxy.count(moves_data), before);

    node.keepfs(&["cp", &format!("keep:{}", other.trim()), "out"]).succeeds();
    assert_same_tree(&read_tree(node.join("out")), &read_tree(node.join("src")));
    if flavor == Flavor::Ours {
        let list = |dir| node.sh(&format!("find {dir} -mindepth 1 -printf '%P %m %T@\\n' | sort"));
        assert_eq!(list("out"), list("src"));
    }
    assert_same_tree(&read_tree(site.mount().join("copy")), &read_tree(node.join("src")));
}

#[test]
fn the_spelling_says_where_things_go() {
    let site = Site::new(Flavor::Ours);
    let node = Node::at(&site.endpoint);
    node.sh("mkdir d; echo 1 > d/f; echo 2 > g; ln -s g link");
    for (sources, destination) in [
        (&["d"][..], "as"),
        (&["d/"], "as"),
        (&["d"], "into/"),
        (&["d/."], "contents/"),
        (&["d", "g"], "several"),
        (&["g"], "renamed"),
        (&["g"], "as"),
        (&["link"], ""),
    ] {
        node.keepfs(&["cp"]).args(sources).arg(keep(&site, destination)).succeeds();
    }
    let files =
        |tree: Tree| tree.into_keys().filter(|path| !path.ends_with('/')).collect::<Vec<_>>();
    assert_eq!(
        files(site.tree()),
        ["as/f", "as/g", "contents/f", "into/d/f", "link", "renamed", "several/d/f", "several/g"]
    );

    for (source, destination) in
        [("as", "out/x"), ("as", "out/x"), ("as", "out/"), ("renamed", "out/x"), ("link", "out/l")]
    {
        node.keepfs(&["cp", &keep(&site, source), destination]).succeeds();
    }
    assert_eq!(
        files(read_tree(node.join("out"))),
        ["as/f", "as/g", "l", "x/f", "x/g", "x/renamed"]
    );
}

fn a_second_run_copies_only_what_differs(flavor: Flavor) {
    let site = Site::new(flavor);
    let proxy = Proxy::start(&site.endpoint);
    let node = Node::at(&proxy);
    write_tree(&node.join("src"), &many_files(300, 4000));
    let copy = |from: &str, to: &str| {
        let outcome = node.keepfs(&["cp", from, to]).outcome();
        assert!(outcome.status.success(), "{outcome:?}");
        outcome.stderr
    };
    let remote = keep(&site, "src");
    assert!(copy("src", &remote).contains("Copied 300 files"));
    assert_eq!(proxy.count(Request::is_block_write), 1);
    assert!(copy(&remote, "out").contains("Copied 300 files"));
    assert_eq!(proxy.count(Request::is_block_read), 1);

    let updates = proxy.count(Request::is_update);
    assert!(copy("src", &remote).contains("300 already there"));
    assert_eq!(
        (proxy.count(Request::is_update), proxy.count(Request::is_block_write)),
        (updates, 1)
    );

    // Neither its size nor its time gives the change away.
    node.sh("touch -r src/d1/f1 time; printf changed 1<> src/d1/f1; touch -r time src/d1/f1");
    node.sh("ln -sf f12 src/d2/f2");
    assert!(copy("src", &remote).contains("Copied 2 files"));
    assert!(copy(&remote, "out").contains("Copied 2 files"));
    assert_same_tree(&read_tree(node.join("out")), &read_tree(node.join("src")));
}

#[test]
fn a_large_file_resumes_at_the_block_where_it_stopped() {
    let site = Site::new(Flavor::Ours);
    let proxy = Proxy::start(&site.endpoint);
    let node = Node::at(&proxy);
    let bytes = random_bytes(0, 2 * BLOCK + 1000);
    fs::write(node.join("big"), &bytes).unwrap();
    let tail = keepfs::manifest::Digest::of(&bytes[2 * BLOCK..]).to_string();
    let remote = keep(&site, "big");
    let in_two_runs = |from: &str, to: &str, moves: fn(&Request) -> bool, between: &dyn Fn()| {
        let tail = tail.clone();
        proxy.always(move |request| request.path.contains(&tail), Fault::Status(503));
        let error = node.keepfs(&["cp", "--retries=0", "--memory=64MiB", from, to]).fails();
        assert!(error.contains("503") && error.contains("again to finish"), "{error}");
        between();
        proxy.heal();
        let before = proxy.count(moves);
        node.keepfs(&["cp", from, to]).succeeds();
        proxy.count(moves) - before
    };
    let unseen = || assert!(site.tree().is_empty());
    assert_eq!(in_two_runs("big", &remote, Request::is_block_write, &unseen), 1);
    assert!(names(node.join("home/.local/state/keepfs/uploads")).is_empty());

    let damage = || drop(node.sh("test ! -e out/big; printf oops 1<> $(echo out/.partial-*)"));
    assert_eq!(in_two_runs(&remote, "out/", Request::is_block_read, &damage), 2);
    assert_eq!(names(node.join("out")), ["big"]);
    assert!(fs::read(node.join("out/big")).unwrap() == bytes);

    let before = proxy.requests().len();
    node.keepfs(&["cp", &remote, "out/"]).succeeds();
    node.keepfs(&["cp", "big", &remote]).succeeds();
    let is_idle = |it: &Request| !it.is_block_read() && !it.is_block_write() && !it.is_update();
    assert!(proxy.requests()[before..].iter().all(is_idle));
}

fn a_signal_abandons_no_update(flavor: Flavor) {
    let site = Site::new(flavor);
    let proxy = Proxy::start(&site.endpoint);
    let node = Node::at(&proxy);
    let files = many_files(100, 100);
    write_tree(&node.join("src"), &files);
    proxy.times(1, Request::is_update, Fault::DelayReply(Duration::from_millis(400)));
    let copy = || node.keepfs(&["cp", "src/.", &keep(&site, "")]);
    let mut process = Process::spawn("cp", copy());
    eventually("an update is on its way", || proxy.faults() == 1);
    process.signal(Signal::TERM);
    assert_eq!(process.wait().code(), Some(143));
    assert!(proxy.abandoned().iter().all(|request| !request.is_update()));
    site.settled([]);
    copy().succeeds();
    assert_same_tree(&site.tree(), &files);
}

fn a_file_that_changed_meanwhile_is_kept(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("f", "old")]));
    let proxy = Proxy::start(&site.endpoint);
    let node = Node::at(&proxy);
    node.sh("printf ours > f");
    let (client, uuid) = (site.client.clone(), site.uuid.clone());
    proxy.set(move |request| {
        if request.is_block_write() {
            tokio::task::block_in_place(|| client.put_file(&uuid, "f", "theirs"));
        }
        None
    });
    node.keepfs(&["cp", "f", &keep(&site, "")]).succeeds();
    assert_eq!(versions(&site.tree(), "f"), ["ours", "theirs"]);
}

#[test]
fn a_file_of_scattered_extents_is_put_together() {
    let site = Site::new(Flavor::Ours);
    let blocks = [0, 1].map(|n| random_bytes(n, 1 << 20));
    let starts = (0..256).map(|n| (n % 2, n * 4096));
    let tokens: String =
        starts.clone().map(|(block, at)| format!(" {}:4096:f", (block << 20) + at)).collect();
    let locators = blocks.each_ref().map(|block| site.client.put_block(block)).join(" ");
    let manifest = serde_json::json!({ "manifest_text": format!(". {locators}{tokens}\n") });
    let source = format!("keep:{}/f", site.client.create("collection", manifest));
    let node = Node::at(&site.endpoint);
    node.keepfs(&["cp", &source, "f"]).succeeds();
    let expected: Vec<_> =
        starts.flat_map(|(block, at)| blocks[block][at..][..4096].to_vec()).collect();
    assert!(fs::read(node.join("f")).unwrap() == expected);
    assert!(node.keepfs(&["cp", &source, "f"]).outcome().stderr.contains("; 1 already there"));
}

#[test]
fn copies_to_one_place_at_once_all_succeed() {
    let files = many_files(500, 3000);
    let site = Site::holding(Flavor::Ours, &files);
    let node = Node::at(&site.endpoint);
    in_parallel(4, |_| node.keepfs(&["cp", &keep(&site, ""), "out"]).succeeds());
    assert_same_tree(&read_tree(node.join("out")), &files);
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let site = Site::holding(Flavor::Ours, &tree([("f", "x")]));
    let proxy = Proxy::start(&site.endpoint);
    proxy.times(1, Request::is_block_read, Fault::DelayReply(Duration::from_millis(500)));
    let node = Node::at(&proxy);
    let line = format!("stty cols 100; keepfs cp {} out", keep(&site, "f"));
    let mut script = tool("script");
    script.args(["-qec", &line, "/dev/null"]).envs(proxy.env()).env("TERM", "xterm");
    let shown = script.current_dir(&node.dir).succeeds();
    assert!(shown.contains("0 B/1 B"), "{shown}");
    assert_eq!(text(node.join("out")), "x");
}
