//! Two writers of one path.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;

use serde_json::json;

use crate::on_both_servers;
use crate::support::data::{assert_shows, tree};
use crate::support::files::*;
use crate::support::site::DEAF;
use crate::support::{Flavor, Mount, Site, Tree};
use crate::support::{assert_same_tree, eventually, in_parallel, read_tree, sh};

on_both_servers!(
    four_mounts_open_each_name_before_any_closes,
    the_first_keeps_the_name_and_the_log_names_both,
    equal_contents_are_no_clash,
    the_loser_s_handle_and_rename_go_with_its_copy,
    a_change_outlives_a_deletion,
    a_rename_keeps_a_target_that_it_had_not_seen,
    a_file_and_a_directory_keep_each_other,
    the_longest_name_has_a_conflict_copy_too,
    reject_fails_the_close_and_saves_the_bytes,
    reject_fails_a_rename_and_every_descriptor,
    a_name_that_was_taken_again_no_longer_leads_to_the_copy,
    overwrite_lets_the_last_close_win,
    a_mount_never_clashes_with_itself,
    a_repack_is_no_clash,
    of_exclusive_creators_one_wins,
);

/// Opens and writes `path`, and leaves it to the caller to close.
fn begin(mount: &Mount, path: &str, content: &str) -> File {
    let mut file = File::create(mount.join(path)).unwrap();
    file.write_all(content.as_bytes()).unwrap();
    file
}

fn four_mounts_open_each_name_before_any_closes(flavor: Flavor) {
    let existing: Tree = (0..25).map(|n| (format!("f{n}"), "old".into())).collect();
    let site = Site::holding(flavor, &existing);
    let mounts = site.mounts(4, &[]);
    let version = |name: &str, writer| format!("{name} by {writer}");
    let names: Vec<_> = (0..50).map(|n| format!("f{n}")).collect();
    for name in &names {
        let files: Vec<_> = mounts.iter().map(|m| File::create(m.join(name)).unwrap()).collect();
        std::thread::scope(|scope| {
            for (writer, file) in files.into_iter().enumerate() {
                scope.spawn(move || write_and_close(file, version(name, writer)).unwrap());
            }
        });
    }
    let stored = site.settled(&mounts);
    for name in &names {
        assert_eq!(versions(&stored, name), [0, 1, 2, 3].map(|writer| version(name, writer)));
        assert!(stored.contains_key(name));
    }
    assert_eq!(stored.len(), 200);
    for mount in &mounts {
        assert_shows(mount, &stored);
    }
}

fn the_first_keeps_the_name_and_the_log_names_both(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("d/f", "old")]));
    let (winner, loser) = (site.mount(), site.mount());
    let late = begin(&loser, "d/f", "the late one");
    write(winner.join("d/f"), "first").unwrap();
    close(late).unwrap();
    let stored = site.settled([&winner, &loser]);
    let copy = conflicts(&stored)[0];
    assert_eq!(conflict_origin(copy), Some("d/f"));
    assert_same_tree(&stored, &tree([("d/", ""), ("d/f", "first"), (copy, "the late one")]));
    assert_shows(&loser, &stored);
    let log = loser.process.log();
    assert!(log.lines().any(|line| line.contains("\"d/f\"") && line.contains(copy)), "{log}");
    assert_eq!(loser.status()["commits"]["conflicts"], 1);
}

fn equal_contents_are_no_clash(flavor: Flavor) {
    let site = Site::new(flavor);
    let mount = site.mount();
    let file = begin(&mount, "f", "same");
    // These lie at another place in another block.
    let manifest = site.client.store(&tree([("a", "before"), ("f", "same")]));
    site.client.replace_files(&site.uuid, json!({"/f": "manifest_text/f"}), &manifest).ok();
    close(file).unwrap();
    assert_same_tree(&site.settled([&mount]), &tree([("f", "same")]));
}

fn the_loser_s_handle_and_rename_go_with_its_copy(flavor: Flavor) {
    let site = Site::new(flavor);
    let mount = site.mount();
    let mut file = begin(&mount, "log", "mine");
    site.put("log", "theirs");
    file.sync_all().unwrap();
    file.write_all(b" and more").unwrap();
    close(file).unwrap();

    let file = begin(&mount, "temporary", "my result");
    site.put("temporary", "their result");
    close(file).unwrap();
    fs::rename(mount.join("temporary"), mount.join("result")).unwrap();

    let stored = site.settled([&mount]);
    let expected = tree([
        ("log", "theirs"),
        (conflicts(&stored)[0], "mine and more"),
        ("temporary", "their result"),
        ("result", "my result"),
    ]);
    assert_same_tree(&stored, &expected);
    assert_shows(&mount, &expected);
}

fn a_change_outlives_a_deletion(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("d/edited", "0123"), ("removed", "old")]));
    let mount = site.mount_with(DEAF);
    let file = open(mount.join("d/edited"));
    file.write_all_at(b"X", 1).unwrap();
    site.client.remove(&site.uuid, "d");
    close(file).unwrap();

    assert_eq!(text(mount.join("removed")), "old");
    mount.sync();
    site.put("removed", "new");
    fs::remove_file(mount.join("removed")).unwrap();
    let expected = tree([("d/", ""), ("d/edited", "0X23"), ("removed", "new")]);
    assert_same_tree(&site.settled([&mount]), &expected);
    assert_shows(&mount, &expected);
}

fn a_rename_keeps_a_target_that_it_had_not_seen(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("a", "A"), ("b", "B"), ("changed", "old")]));
    let mount = site.mount_with(DEAF);
    for (from, to) in [("a", "changed"), ("b", "new")] {
        mount.sync();
        read_tree(&mount);
        site.put(to, "unseen");
        fs::rename(mount.join(from), mount.join(to)).unwrap();
    }
    let stored = site.settled([&mount]);
    assert_eq!(versions(&stored, "changed"), ["A", "unseen"]);
    assert_eq!(versions(&stored, "new"), ["B", "unseen"]);
    assert_eq!(stored.len(), 4);
}

fn a_file_and_a_directory_keep_each_other(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("parent/", "")]));
    let mount = site.mount();
    let files = [begin(&mount, "name", "my file"), begin(&mount, "parent/f", "my inner file")];
    site.put("name/f", "their inner file");
    site.put("parent", "their file");
    files.into_iter().for_each(|file| close(file).unwrap());
    let stored = site.settled([&mount]);
    assert_eq!(contents(&stored), ["my file", "my inner file", "their file", "their inner file"]);
    assert!(stored.contains_key("name/f") && stored.contains_key("parent"));
    assert_shows(&mount, &stored);
}

fn the_longest_name_has_a_conflict_copy_too(flavor: Flavor) {
    let (site, name) = (Site::new(flavor), "é".repeat(127));
    let mount = site.mount();
    let file = begin(&mount, &name, "mine");
    site.put(&name, "theirs");
    close(file).unwrap();
    assert_eq!(contents(&read_tree(site.mount())), ["mine", "theirs"]);
}

fn reject_fails_the_close_and_saves_the_bytes(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("f", "0123")]));
    let mut mount = site.mount_with(&["--on-conflict", "reject"]);
    let file = open(mount.join("f"));
    file.write_all_at(b"X", 1).unwrap();
    site.put("f", "theirs");
    assert_eq!(errno(close(file)), Some(Errno::STALE));
    eventually("the mount shows the winner", || text(mount.join("f")) == "theirs");
    let saved = sh(mount.home(), "find \"$PWD\" -type f -path '*/rejected/*'");
    assert_eq!(text(saved.trim()), "0X23");
    assert!(mount.process.log().contains(saved.trim()));

    write(mount.join("f"), "a second try").unwrap();
    mount.process.terminate();
    assert_same_tree(&site.tree(), &tree([("f", "a second try")]));
}

fn overwrite_lets_the_last_close_win(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("old", "0")]));
    let mount = site.mount_with(&["--on-conflict", "overwrite"]);
    for name in ["old", "new", "dir"] {
        let file = begin(&mount, name, "last");
        site.put(if name == "dir" { "dir/f" } else { name }, "first");
        close(file).unwrap();
    }
    let stored = site.settled([&mount]);
    let kept = [("dir/", ""), ("dir/f", "first"), (conflicts(&stored)[0], "last")];
    let expected = tree(kept).into_iter().chain(tree([("old", "last"), ("new", "last")]));
    assert_same_tree(&stored, &expected.collect());
}

fn a_mount_never_clashes_with_itself(flavor: Flavor) {
    let site = Site::new(flavor);
    let mount = site.mount();
    in_parallel(4, |writer| {
        for round in 0..10 {
            let (content, temporary) = (format!("{writer}{round}"), mount.join(writer.to_string()));
            write(mount.join("shared"), &content).unwrap();
            write(&temporary, &content).unwrap();
            fs::rename(&temporary, mount.join("shared")).unwrap();
        }
    });
    let stored = site.settled([&mount]);
    assert!(stored.keys().eq(["shared"]), "{:?}", stored.keys());
    assert_same_tree(&read_tree(&mount), &stored);
}

fn a_repack_is_no_clash(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("edited", "aaa"), ("removed", "bbb")]));
    let mount = site.mount_with(DEAF);
    let file = begin(&mount, "edited", "new");
    let [old, new] = ["aaabbb", "bbb-aaa"].map(|block| site.client.put_block(block.as_bytes()));
    let segments = json!({
        format!("{old} 0 3"): format!("{new} 4 3"),
        format!("{old} 3 3"): format!("{new} 0 3"),
    });
    let repack = json!({"collection": {}, "replace_segments": segments});
    site.client.call("PUT", &format!("collections/{}", site.uuid), &repack).ok();
    assert!(site.client.manifest(&site.uuid).contains(&new[..32]));
    fs::remove_file(mount.join("removed")).unwrap();
    close(file).unwrap();
    assert_same_tree(&site.settled([&mount]), &tree([("edited", "new")]));
}

fn of_exclusive_creators_one_wins(flavor: Flavor) {
    let site = Site::new(flavor);
    let mounts = site.mounts(4, &[]);
    let mut expected = Tree::new();
    for round in 0..5 {
        let (file, dir) = (format!("file{round}"), format!("dir{round}/"));
        let made = in_parallel(4, |n| errno(write_new(mounts[n].join(&file), n.to_string())));
        let made_dir = in_parallel(4, |n| errno(fs::create_dir(mounts[n].join(&dir))));
        for results in [&made, &made_dir] {
            let refused = results.iter().filter(|result| **result == Some(Errno::EXIST));
            assert!(refused.count() == 3 && results.contains(&None), "{results:?}");
        }
        let winner = made.iter().position(Option::is_none).unwrap();
        expected.extend([(file, winner.to_string().into()), (dir, Vec::new())]);
    }
    assert_same_tree(&site.settled(&mounts), &expected);
}

fn reject_fails_a_rename_and_every_descriptor(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("mine", "1")]));
    let mount = site.mount_with(&[DEAF, &["--on-conflict", "reject"]].concat());
    read_tree(&mount);
    site.put("target", "2");
    assert_eq!(errno(fs::rename(mount.join("mine"), mount.join("target"))), Some(Errno::BUSY));

    let file = begin(&mount, "f", "rejected");
    site.put("f", "3");
    assert_eq!(errno(close(file.try_clone().unwrap())), Some(Errno::STALE));
    assert_eq!(errno(file.sync_all()), Some(Errno::STALE));
    assert_same_tree(&site.stored(), &tree([("mine", "1"), ("target", "2"), ("f", "3")]));
}

fn a_name_that_was_taken_again_no_longer_leads_to_the_copy(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("new", "removed")]));
    let mount = site.mount();
    let file = begin(&mount, "f", "kept");
    site.put("f", "replaced");
    close(file).unwrap();
    fs::rename(mount.join("new"), mount.join("f")).unwrap();
    fs::remove_file(mount.join("f")).unwrap();
    let stored = site.settled([&mount]);
    assert_same_tree(&stored, &tree([(conflicts(&stored)[0], "kept")]));
}
