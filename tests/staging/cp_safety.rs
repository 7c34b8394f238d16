//! `keepfs cp` with names, links and arguments that it must not take at their word.

use crate::support::data::tree;
use crate::support::files::{names, text};

use crate::support::*;
use crate::{Node, count_named, keep};

#[test]
fn a_download_stays_inside_its_destination() {
    let site = Site::new(Flavor::Ours);
    let node = Node::at(&site.endpoint);
    node.sh("mkdir outside; echo precious > outside/file");
    let outside = node.join("outside").display().to_string();
    let download = || node.keepfs(&["cp", &keep(&site, ""), "out"]);
    for (path, content) in [
        ("dir.keepfs-symlink", outside.as_str()),
        ("file.keepfs-symlink", "../outside/file"),
        ("both.keepfs-symlink", "../outside"),
        ("both/inner", "x"),
        ("...keepfs-symlink", "../outside"),
    ] {
        site.put(path, content);
    }
    download().succeeds();
    assert!(node.join("out/dir").is_symlink() && node.join("out/file").is_symlink());
    assert_eq!(text(node.join("out/both/inner")), "x");
    assert_eq!(text(node.join("out/...keepfs-symlink")), "../outside");

    // The first download's links are now in the second one's way.
    site.put("dir/file", "overwritten");
    site.put("file", "replaced");
    let error = download().fails();
    assert!(error.contains("out/dir\": a symlink is in the way"), "{error}");
    assert_eq!(text(node.join("out/file")), "replaced");
    assert_same_tree(&read_tree(node.join("outside")), &tree([("file", "precious\n")]));
}

#[test]
fn a_partial_file_with_another_link_is_not_written_to() {
    let site = Site::holding(Flavor::Ours, &tree([("f", "new")]));
    let node = Node::at(&site.endpoint);
    node.sh("mkdir out; printf kept > other; ln other out/.partial-keepfs-$(printf f | md5sum | head -c 32)");
    node.keepfs(&["cp", &keep(&site, ""), "out"]).succeeds();
    assert_same_tree(&read_tree(node.join("out")), &tree([("f", "new")]));
    assert_eq!(text(node.join("other")), "kept");
}

#[test]
fn a_file_and_a_link_of_one_name_both_stay() {
    let both = tree([("a", "file"), ("a.keepfs-symlink", "target")]);
    let site = Site::holding(Flavor::Ours, &both);
    let (node, other) = (Node::at(&site.endpoint), site.client.new_collection());
    for _ in 0..2 {
        node.keepfs(&["cp", &keep(&site, ""), &format!("keep:{other}")]).succeeds();
        assert_same_tree(&site.client.tree(&other), &both);
    }
}

#[test]
fn a_manifest_that_climbs_out_is_refused() {
    let site = Site::holding(Flavor::Stock, &tree([("name", "x")]));
    let proxy = Proxy::start(&site.endpoint);
    let climb = |reply: &mut serde_json::Value| {
        let text = reply["manifest_text"].as_str().unwrap_or_default();
        reply["manifest_text"] = text.replace(":name", ":\\056\\056/escaped").into();
    };
    proxy.always(|request| request.path.contains("/collections/"), Fault::Edit(climb));
    let node = Node::at(&proxy);
    let error = node.keepfs(&["cp", &keep(&site, ""), "out"]).fails();
    assert!(error.contains("malformed"), "{error}");
    assert!(!node.join("escaped").exists());
}

#[test]
fn a_download_sets_no_special_bits_and_replaces_no_special_file() {
    let site = Site::new(Flavor::Ours);
    let node = Node::at(&site.endpoint);
    node.sh("echo x > program; chmod 6755 program; mkfifo pipe");
    node.keepfs(&["cp", "program", &keep(&site, "")]).succeeds();
    node.keepfs(&["cp", &keep(&site, "program"), "copy"]).succeeds();
    assert!(node.keepfs(&["cp", &keep(&site, "program"), "pipe"]).fails().contains("a pipe is in"));
    assert_eq!(node.sh("stat -c %a copy; stat -c %F pipe"), "755\nfifo\n");
}

#[test]
fn a_corrupt_block_fails_only_its_files() {
    let site = Site::holding(Flavor::Ours, &tree([("f", "the new content")]));
    site.put("g", "healthy");
    let healthy = keepfs::manifest::Digest::of(b"healthy").to_string();
    let proxy = Proxy::start(&site.endpoint);
    proxy.always(move |it| it.is_block_read() && !it.path.contains(&healthy), Fault::Corrupt);
    let node = Node::at(&proxy);
    node.sh("mkdir out; printf old > out/f");
    let error =
        node.keepfs(&["cp", "--retries=0", "--memory=64MiB", &keep(&site, ""), "out"]).fails();
    assert!(error.contains("corrupt"), "{error}");
    assert_same_tree(&read_tree(node.join("out")), &tree([("f", "old"), ("g", "healthy")]));
}

#[test]
fn what_cannot_be_stored_is_named_and_the_rest_is_copied() {
    let site = Site::holding(Flavor::Ours, &tree([("taken/inner", "kept")]));
    let node = Node::at(&site.endpoint);
    node.sh(r"mkdir src; cd src; mkfifo pipe; printf 1 | tee good taken x.keepfs-symlink $'\xff'");
    let error = node.keepfs(&["cp", "src/.", &keep(&site, "")]).fails();
    for cause in ["or a pipe", "a directory is in the way", "become a symlink", "must be UTF-8"] {
        assert!(error.contains(cause), "{error}");
    }
    assert_same_tree(&site.tree(), &tree([("good", "1"), ("taken/", ""), ("taken/inner", "kept")]));
}

#[test]
fn mistaken_arguments_are_explained() {
    let site = Site::holding(Flavor::Ours, &tree([("f", "x")]));
    let node = Node::at(&site.endpoint);
    node.sh("mkdir a b; touch a/f b/f");
    let (root, hash) = (keep(&site, ""), site.client.portable_data_hash(&site.uuid));
    let unknown = format!("keep:{}-4zz18-000000000000000", &site.uuid[..5]);
    for (words, cause) in [
        (&["a", &site.uuid][..], "write a collection as keep:ID/path"),
        (&["a", "keep:results"], "expected a collection's uuid"),
        (&["a", "keep:zzzzz-j7d0g-000000000000000"], "is a project"),
        (&["a", &format!("keep:{hash}")], "cannot change"),
        (&["a", &unknown], "does not exist"),
        (&["a", &keep(&site, "../x")], "cannot have \"..\""),
        (&["a", &keep(&site, "f")], "a file is in the way"),
        (&["missing", "new:name"], "No such file"),
        (&[&keep(&site, "missing"), "out"], "no such file"),
        (&["a/f", "b/f", &keep(&site, "two/")], "two sources have"),
        (&["--project=zzzzz-j7d0g-000000000000000", "a", &root], "new:NAME only"),
    ] {
        let error = node.keepfs(&["cp"]).args(words).fails();
        assert!(error.contains(cause), "{words:?}: {error}");
    }
    assert_eq!(names(&node.dir), ["a", "b"]);
    assert_eq!(count_named(&site, "name"), 0);
}
