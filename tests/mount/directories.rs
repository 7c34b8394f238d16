//! Names: making, listing, renaming and removing them.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};

use rustix::fs::{CWD, FileType, Mode, RenameFlags, mknodat, renameat_with};

use crate::on_both_servers;
use crate::support::data::tree;
use crate::support::files::*;
use crate::support::{Flavor, Mount, Site, Tree, assert_same_tree, read_tree};

on_both_servers!(
    each_change_is_stored_when_it_returns,
    a_rename_replaces_its_target,
    rename_flags_work,
    wrong_calls_get_their_errno,
    odd_names_survive,
    symlinks_are_small_files,
    a_large_directory_lists_each_name_once,
    an_open_new_file_is_listed,
    only_a_read_write_mount_by_uuid_writes,
);

fn each_change_is_stored_when_it_returns(flavor: Flavor) {
    let site = Site::new(flavor);
    let mount = site.mount();
    let check = |expected: Tree| {
        assert_same_tree(&site.stored(), &expected);
        assert_same_tree(&read_tree(&mount), &expected);
    };
    fs::create_dir_all(mount.join("a/b")).unwrap();
    check(tree([("a/", ""), ("a/b/", "")]));
    write(mount.join("a/b/f"), "x").unwrap();
    fs::rename(mount.join("a/b"), mount.join("c")).unwrap();
    check(tree([("a/", ""), ("c/", ""), ("c/f", "x")]));
    fs::rename(mount.join("c/f"), mount.join("a/g")).unwrap();
    check(tree([("a/", ""), ("a/g", "x"), ("c/", "")]));
    fs::remove_file(mount.join("a/g")).unwrap();
    check(tree([("a/", ""), ("c/", "")]));
    fs::remove_dir(mount.join("a")).unwrap();
    write(mount.join("a"), "now a file").unwrap();
    check(tree([("a", "now a file"), ("c/", "")]));
    fs::remove_file(mount.join("a")).unwrap();
    fs::remove_dir(mount.join("c")).unwrap();
    mount.sync();
    assert_eq!(site.client.manifest(&site.uuid), "");
}

fn a_rename_replaces_its_target(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("a", "1"), ("b", "2"), ("d/f", "3"), ("e/", "")]));
    let mount = site.mount();
    let inode = |path| fs::metadata(mount.join(path)).unwrap().ino();
    let before = (inode("a"), inode("d/f"));
    for (from, to) in [("a", "b"), ("d", "e"), ("b", "b")] {
        fs::rename(mount.join(from), mount.join(to)).unwrap();
    }
    assert_eq!((inode("b"), inode("e/f")), before);
    assert_same_tree(&site.settled([&mount]), &tree([("b", "1"), ("e/", ""), ("e/f", "3")]));
}

fn rename_flags_work(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("a", "1"), ("d/f", "2")]));
    let mount = site.mount();
    let rename = |from, to, flags| renameat_with(CWD, mount.join(from), CWD, mount.join(to), flags);
    assert_eq!(rename("a", "d/f", RenameFlags::NOREPLACE), Err(Errno::EXIST));
    assert_eq!(rename("a", "b", RenameFlags::NOREPLACE), Ok(()));
    assert_eq!(rename("b", "d", RenameFlags::EXCHANGE), Ok(()));
    let expected = tree([("b/", ""), ("b/f", "2"), ("d", "1")]);
    assert_same_tree(&read_tree(&mount), &expected);
    assert_same_tree(&site.settled([&mount]), &expected);
}

fn wrong_calls_get_their_errno(flavor: Flavor) {
    let files = tree([("f", "1"), ("d/", ""), ("d/f", "2"), ("e/", "")]);
    let site = Site::holding(flavor, &files);
    let mount = site.mount();
    let at = |path: &str| mount.join(path);
    assert_eq!(errno(fs::read(at("missing"))), Some(Errno::NOENT));
    assert_eq!(errno(write_new(at("f"), "")), Some(Errno::EXIST));
    assert_eq!(errno(fs::create_dir(at("d"))), Some(Errno::EXIST));
    assert_eq!(errno(fs::remove_dir(at("d"))), Some(Errno::NOTEMPTY));
    assert_eq!(errno(fs::remove_dir(at("f"))), Some(Errno::NOTDIR));
    assert_eq!(errno(fs::rename(at("e"), at("d"))), Some(Errno::NOTEMPTY));
    assert_eq!(errno(fs::rename(at("f"), at("e"))), Some(Errno::ISDIR));
    assert_eq!(errno(fs::hard_link(at("f"), at("link"))), Some(Errno::PERM));
    let device = mknodat(CWD, at("null"), FileType::CharacterDevice, Mode::RUSR, 0x103);
    assert_eq!(device, Err(Errno::PERM));
    assert_eq!(errno(write(mount.join(OsStr::from_bytes(b"\xff")), "")), Some(Errno::ILSEQ));
    assert_eq!(errno(write(at(&"n".repeat(256)), "")), Some(Errno::NAMETOOLONG));
    for reserved in [".keepfs-0123456789abcdef.claim", ".arvados#collection"] {
        assert!(write(at(reserved), "x").is_err(), "{reserved} was written");
        assert!(fs::rename(at("f"), at(reserved)).is_err(), "{reserved} was replaced");
    }
    assert_same_tree(&site.settled([&mount]), &files);
}

fn odd_names_survive(flavor: Flavor) {
    let longest = "n".repeat(255);
    let names =
        [" ", "a b", "c:d", "\\040", "e\nf\t", "é", "e\u{301}", "\u{a0}", "...", "%_'\"", "[1]"];
    let site = Site::new(flavor);
    let mount = site.mount();
    let mut expected = Tree::new();
    for name in names.into_iter().chain(["current", "0:0:x", &longest]) {
        fs::create_dir(mount.join(name)).unwrap();
        write(mount.join(name).join("f"), name).unwrap();
        fs::rename(mount.join(name).join("f"), mount.join(name).join(name)).unwrap();
        expected.extend([(format!("{name}/"), vec![]), (format!("{name}/{name}"), name.into())]);
    }
    assert_same_tree(&site.settled([&mount]), &expected);
    assert_same_tree(&read_tree(site.mount()), &expected);
}

fn symlinks_are_small_files(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("f", "content"), ("g", "replaced")]));
    let mount = site.mount();
    symlink("f", mount.join("link")).unwrap();
    symlink("../no where", mount.join("dangling")).unwrap();
    assert_eq!(errno(symlink("x", mount.join("f"))), Some(Errno::EXIST));
    assert_eq!(errno(fs::create_dir(mount.join("link"))), Some(Errno::EXIST));
    fs::rename(mount.join("link"), mount.join("g")).unwrap();
    assert_eq!(text(mount.join("g")), "content");

    let stored =
        [("f", "content"), ("g.keepfs-symlink", "f"), ("dangling.keepfs-symlink", "../no where")];
    assert_same_tree(&site.settled([&mount]), &tree(stored));
    let shown = [("f", "content"), ("g@", "f"), ("dangling@", "../no where")];
    assert_same_tree(&read_tree(site.mount()), &tree(shown));
}

fn a_large_directory_lists_each_name_once(flavor: Flavor) {
    let files: Tree = (0..5000).map(|n| (format!("file {n:04}"), Vec::new())).collect();
    let site = Site::holding(flavor, &files);
    let mount = site.mount();
    let mut listed = Vec::new();
    for (index, entry) in fs::read_dir(mount.path()).unwrap().enumerate() {
        let entry = entry.unwrap();
        if index % 500 == 0 {
            fs::remove_file(entry.path()).unwrap();
        }
        listed.push(entry.file_name().into_string().unwrap());
    }
    listed.sort();
    assert!(listed.iter().eq(files.keys()), "{} names were listed", listed.len());
    assert_eq!(names(&mount).len(), 4990);
}

fn an_open_new_file_is_listed(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("d/", "")]));
    let mount = site.mount();
    assert!(names(mount.join("d")).is_empty());
    let file = open(mount.join("d/new"));
    assert_eq!(names(mount.join("d")), ["new"]);
    assert_eq!(errno(fs::remove_dir(mount.join("d"))), Some(Errno::NOTEMPTY));
    close(file).unwrap();
}

fn only_a_read_write_mount_by_uuid_writes(flavor: Flavor) {
    let files = tree([("f", "1"), ("d/", "")]);
    let site = Site::holding(flavor, &files);
    let by_default = Mount::start(&site.endpoint, &["--collection", &site.uuid]);
    let by_hash = Mount::collection(&site.endpoint, &site.client.portable_data_hash(&site.uuid));
    for mount in [by_default, by_hash] {
        let truncate = std::ffi::CString::new(mount.join("f").as_os_str().as_bytes()).unwrap();
        // SAFETY: the path is a valid C string.
        assert_eq!(unsafe { libc::truncate(truncate.as_ptr(), 0) }, -1);
        for attempt in [
            write(mount.join("new"), "x"),
            append(mount.join("f"), "x"),
            fs::create_dir(mount.join("e")),
            fs::remove_dir(mount.join("d")),
            fs::remove_file(mount.join("f")),
            fs::rename(mount.join("f"), mount.join("g")),
            symlink("f", mount.join("link")),
        ] {
            let refusal = errno(attempt);
            assert!(matches!(refusal, Some(Errno::ROFS | Errno::PERM)), "{refusal:?}");
        }
        fs::File::open(mount.join("f")).unwrap().lock().unwrap();
        assert_same_tree(&read_tree(&mount), &files);
    }
    assert_same_tree(&site.tree(), &files);
}
