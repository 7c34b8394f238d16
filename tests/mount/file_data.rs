//! Reading and writing files. What a call stored is checked on the server as soon as it returns.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};

use memmap2::{Mmap, MmapMut};
use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};

use crate::on_both_servers;
use crate::support::data::tree;
use crate::support::files::*;
use crate::support::proxy::Request;
use crate::support::{Flavor, Site, Tree, assert_same_tree, random_bytes, sh};

on_both_servers!(
    closed_means_stored,
    fsync_stores_an_open_file,
    writes_land_at_any_offset,
    appends_follow_the_end,
    truncation_shrinks_and_grows,
    holes_read_as_zeros,
    a_huge_sparse_file_costs_little,
    writes_cross_block_boundaries,
    handles_see_each_other_s_writes,
    an_unlinked_file_stays_usable,
    a_replaced_file_stays_usable,
    a_renamed_file_is_stored_under_its_new_name,
    a_mapping_is_stored_by_msync_after_its_close,
    copying_moves_no_data,
    reading_changes_nothing,
);

const MIB: usize = 1 << 20;

fn closed_means_stored(flavor: Flavor) {
    let site = Site::new(flavor);
    let mount = site.mount();
    write(mount.join("empty"), "").unwrap();
    assert_same_tree(&site.stored(), &tree([("empty", "")]));
    write(mount.join("f"), "first version").unwrap();
    assert_eq!(site.stored()["f"], b"first version");
    write(mount.join("f"), "second").unwrap();
    assert_eq!(site.stored()["f"], b"second");
    sh(&mount, "echo hi > f");
    assert_same_tree(&site.settled([&mount]), &tree([("empty", ""), ("f", "hi\n")]));
}

fn fsync_stores_an_open_file(flavor: Flavor) {
    let site = Site::new(flavor);
    let mount = site.mount();
    let mut file = open(mount.join("log"));
    file.write_all(b"one").unwrap();
    file.sync_all().unwrap();
    assert_same_tree(&site.tree(), &tree([("log", "one")]));
    file.write_all(b" two").unwrap();
    file.sync_data().unwrap();
    assert_same_tree(&site.tree(), &tree([("log", "one two")]));
}

fn writes_land_at_any_offset(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("f", "0123456789")]));
    let mount = site.mount();
    let file = open(mount.join("f"));
    for (offset, bytes) in [(8, "XYZ"), (0, "A"), (4, "BC"), (13, "!")] {
        file.write_all_at(bytes.as_bytes(), offset).unwrap();
    }
    close(file).unwrap();
    assert_eq!(text(mount.join("f")), "A123BC67XYZ\0\0!");
    assert_eq!(site.stored()["f"], b"A123BC67XYZ\0\0!");
}

fn appends_follow_the_end(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("f", "a")]));
    let mount = site.mount();
    let mut first = File::options().append(true).open(mount.join("f")).unwrap();
    first.write_all(b"b").unwrap();
    append(mount.join("f"), "c").unwrap();
    write_and_close(first, "d").unwrap();
    assert_eq!(text(mount.join("f")), "abcd");
    assert_same_tree(&site.settled([&mount]), &tree([("f", "abcd")]));
}

fn truncation_shrinks_and_grows(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("f", "0123456789"), ("g", "0123456789")]));
    let mount = site.mount();
    let file = open(mount.join("f"));
    file.set_len(3).unwrap();
    file.set_len(5).unwrap();
    close(file).unwrap();
    // By path, no close follows.
    sh(&mount, "perl -e 'truncate(\"g\", 2) or die $!'");
    assert_same_tree(&site.stored(), &tree([("f", "012\0\0"), ("g", "01")]));
}

fn holes_read_as_zeros(flavor: Flavor) {
    let site = Site::new(flavor);
    let mount = site.mount();
    let file = open(mount.join("f"));
    let mut expected = vec![0; 5 * MIB];
    expected[2 * MIB..4 * MIB].copy_from_slice(&random_bytes(1, 2 * MIB));
    file.write_all_at(&expected[2 * MIB..4 * MIB], 2 * MIB as u64).unwrap();
    fallocate(&file, FallocateFlags::empty(), 0, 5 * MIB as u64).unwrap();
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    fallocate(&file, punch, 3 * MIB as u64, 1000).unwrap();
    expected[3 * MIB..][..1000].fill(0);
    assert_eq!(seek(&file, SeekFrom::Data(0)), Ok(2 * MIB as u64));
    assert!(seek(&file, SeekFrom::Hole(2 * MIB as u64)).unwrap() >= 3 * MIB as u64);
    assert_eq!(seek(&file, SeekFrom::Data(5 * MIB as u64)), Err(Errno::NXIO));
    assert!(fs::read(mount.join("f")).unwrap() == expected);
    close(file).unwrap();
    assert!(site.stored()["f"] == expected);
}

fn a_huge_sparse_file_costs_little(flavor: Flavor) {
    const END: u64 = 100 << 30;
    let site = Site::new(flavor);
    let (proxy, mount) = site.proxied_mount(&[]);
    let file = open(mount.join("f"));
    file.write_all_at(b"end", END).unwrap();
    close(file).unwrap();
    assert!(proxy.count(Request::is_block_write) <= 4);

    let fresh = site.mount();
    let (file, mut tail) = (File::open(fresh.join("f")).unwrap(), [1; 5]);
    file.read_exact_at(&mut tail, END - 2).unwrap();
    assert_eq!((&tail, file.metadata().unwrap().size()), (b"\0\0end", END + 3));
}

fn writes_cross_block_boundaries(flavor: Flavor) {
    let site = Site::new(flavor);
    let mount = site.mount();
    let mut expected = random_bytes(1, 65 * MIB + 1);
    let mut file = open(mount.join("f"));
    expected.chunks(999_983).for_each(|chunk| file.write_all(chunk).unwrap());
    // The first block is on its way to Keep by now.
    for offset in [64 * MIB - 3, 5] {
        file.write_all_at(b"patched", offset as u64).unwrap();
        expected[offset..][..7].copy_from_slice(b"patched");
    }
    close(file).unwrap();
    assert_same_tree(&site.stored(), &Tree::from([("f".into(), expected)]));
}

fn handles_see_each_other_s_writes(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("f", "....")]));
    let mount = site.mount();
    let (one, other) = (open(mount.join("f")), open(mount.join("f")));
    one.write_all_at(b"a", 0).unwrap();
    other.write_all_at(b"bc", 3).unwrap();
    assert_eq!(text(mount.join("f")), "a..bc");
    close(one).unwrap();
    other.write_all_at(b"d", 1).unwrap();
    close(other).unwrap();
    assert_same_tree(&site.settled([&mount]), &tree([("f", "ad.bc")]));
}

fn an_unlinked_file_stays_usable(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("old", "stored")]));
    let mount = site.mount();
    for (name, expected) in [("old", "stored+"), ("new", "\0\0\0\0\0\0+")] {
        let mut file = open(mount.join(name));
        fs::remove_file(mount.join(name)).unwrap();
        file.write_all_at(b"+", 6).unwrap();
        file.sync_all().unwrap();
        let (mut content, metadata) = (String::new(), file.metadata().unwrap());
        file.read_to_string(&mut content).unwrap();
        assert_eq!((content.as_str(), metadata.size(), metadata.nlink()), (expected, 7, 0));
        close(file).unwrap();
    }
    assert!(names(&mount).is_empty());
    assert_same_tree(&site.settled([&mount]), &Tree::new());
}

fn a_replaced_file_stays_usable(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("f", "old"), ("g", "newer")]));
    let mount = site.mount();
    let mut replaced = open(mount.join("f"));
    fs::rename(mount.join("g"), mount.join("f")).unwrap();
    let mut content = String::new();
    replaced.read_to_string(&mut content).unwrap();
    assert_eq!(content, "old");
    write_and_close(replaced, " and gone").unwrap();
    assert_same_tree(&site.settled([&mount]), &tree([("f", "newer")]));
}

fn a_renamed_file_is_stored_under_its_new_name(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("d/", ""), ("d/old", "x")]));
    let mount = site.mount();
    let mut files = ["d/old", "d/new"].map(|path| open(mount.join(path)));
    files.iter_mut().for_each(|file| file.write_all(b"one").unwrap());
    fs::rename(mount.join("d/new"), mount.join("d/newer")).unwrap();
    fs::rename(mount.join("d"), mount.join("e")).unwrap();
    files.into_iter().for_each(|file| write_and_close(file, " two").unwrap());
    let expected = tree([("e/", ""), ("e/old", "one two"), ("e/newer", "one two")]);
    assert_same_tree(&site.settled([&mount]), &expected);
}

fn a_mapping_is_stored_by_msync_after_its_close(flavor: Flavor) {
    let mut expected = random_bytes(1, 20_000);
    let site = Site::holding(flavor, &Tree::from([("f".into(), expected.clone())]));
    let mut mount = site.mount();
    let file = open(mount.join("f"));
    // SAFETY: nothing else changes the file while it is mapped.
    let mut mapping = unsafe { MmapMut::map_mut(&file) }.unwrap();
    close(file).unwrap();
    for bytes in [&mut mapping[..], &mut expected[..]] {
        bytes[8190..8196].copy_from_slice(b"mapped");
    }
    mapping.flush().unwrap();
    assert!(site.stored()["f"] == expected);

    for bytes in [&mut mapping[..], &mut expected[..]] {
        bytes[19_992..].copy_from_slice(b"unmapped");
    }
    drop(mapping);
    mount.unmount();
    let fresh = site.mount();
    // SAFETY: as above.
    let mapping = unsafe { Mmap::map(&File::open(fresh.join("f")).unwrap()) }.unwrap();
    assert!(mapping[..] == expected[..]);
}

fn copying_moves_no_data(flavor: Flavor) {
    let content = random_bytes(1, 3 * MIB);
    let site = Site::holding(flavor, &Tree::from([("f".into(), content.clone())]));
    let (proxy, mount) = site.proxied_mount(&[]);
    sh(&mount, "cp f copy");
    assert!(site.stored()["copy"] == content);
    assert_eq!(proxy.count(|request| request.is_block_read() || request.is_block_write()), 0);
}

fn reading_changes_nothing(flavor: Flavor) {
    let site = Site::holding(flavor, &tree([("d/f", "content")]));
    let (proxy, mut mount) = site.proxied_mount(&[]);
    assert_eq!(sh(&mount, "ls -lR > /dev/null; cat d/f; exec 3<> d/f"), "content");
    mount.unmount();
    assert_eq!(proxy.count(|request| request.is_update() || request.is_block_write()), 0);
}

#[test]
fn many_small_fsyncs_leave_few_extents() {
    let (site, content) = (Site::new(Flavor::Ours), random_bytes(1, 600 << 10));
    let mount = site.mount();
    let mut file = open(mount.join("f"));
    for chunk in content.chunks(1 << 10) {
        file.write_all(chunk).and_then(|()| file.sync_all()).unwrap();
    }
    let root = keepfs::manifest::parse(&site.client.manifest(&site.uuid)).unwrap();
    let extents = root.file("f").unwrap().extents.iter().count();
    assert!(extents < 300 && site.stored()["f"] == content, "{extents} extents");
}
