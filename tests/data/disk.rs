//! The disk cache: shared, private, and never the cause of a wrong or failed read.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use keepfs::blocks::{Content, Error, Part};
use keepfs::manifest::{Extent, Signature};
use walkdir::WalkDir;

use crate::rig::{KIB, MIB, Rig, connect, in_memory, on_disk, read_all};
use crate::support::proxy::Request;
use crate::support::{Fault, Flavor, Server, Tmpfs, scratch};

fn files_in(dir: &Path) -> Vec<PathBuf> {
    let entries = WalkDir::new(dir).sort_by_file_name().into_iter().map(Result::unwrap);
    entries.filter(|entry| entry.file_type().is_file()).map(|entry| entry.into_path()).collect()
}

#[tokio::test]
async fn users_of_one_cache_fetch_a_block_once_between_them() {
    let (rig, cache) = (Rig::new(), scratch());
    let (content, bytes) = rig.file(1, 4, MIB + 1);
    rig.proxy.always(Request::is_block_read, Fault::DelayReply(Duration::from_millis(100)));
    let read = async |_| read_all(&rig.blocks(on_disk(cache.path(), 100)).await, &content).await;
    for found in futures::future::join_all((0..4).map(read)).await {
        assert!(found.unwrap() == bytes);
    }
    assert_eq!(rig.gets(), 4);
    for entry in WalkDir::new(cache.path()).min_depth(1) {
        let entry = entry.unwrap();
        assert_eq!(entry.path().metadata().unwrap().mode() & 0o077, 0, "{entry:?}");
        assert!(!entry.file_name().to_string_lossy().contains("+A"));
    }
}

#[tokio::test]
async fn damage_of_any_kind_costs_one_more_fetch() {
    let damages: [fn(&Path, &Path); 6] = [
        |path, _| open(path).write_all_at(b"damage", 70_000).unwrap(),
        |path, _| open(path).write_all_at(b"damage", 100_000).unwrap(),
        |path, _| open(path).set_len(50_000).unwrap(),
        |path, other| fs::write(path, fs::read(other).unwrap()).unwrap(),
        |path, _| fs::write(path, [0; 200_000]).unwrap(),
        |path, _| fs::remove_file(path).unwrap(),
    ];
    fn open(path: &Path) -> File {
        File::options().write(true).open(path).unwrap()
    }
    let rig = Rig::new();
    let (content, bytes) = rig.file(1, 2, 100_000);
    for (number, damage) in damages.into_iter().enumerate() {
        for restart in [false, true] {
            let (cache, before) = (scratch(), rig.gets());
            let mut blocks = rig.blocks(on_disk(cache.path(), 100)).await;
            read_all(&blocks, &content).await.unwrap();
            let files = files_in(cache.path());
            damage(&files[0], &files[1]);
            if restart {
                blocks = rig.blocks(on_disk(cache.path(), 100)).await;
            }
            for _ in 0..2 {
                assert!(read_all(&blocks, &content).await.unwrap() == bytes, "damage {number}");
            }
            assert!(rig.gets() - before <= 3, "damage {number}");
        }
    }
}

#[tokio::test]
async fn a_cache_that_is_deleted_is_made_again() {
    let (rig, home) = (Rig::new(), scratch());
    let cache = home.path().join("cache");
    let blocks = rig.blocks(on_disk(&cache, 100)).await;
    for stream in 0..2 {
        let (content, bytes) = rig.file(stream, 1, KIB);
        assert_eq!(read_all(&blocks, &content).await.unwrap(), bytes);
        assert_eq!(files_in(&cache).len(), 1);
        fs::remove_dir_all(&cache).unwrap();
    }
}

#[tokio::test]
async fn the_cache_keeps_to_its_size() {
    let (rig, cache) = (Rig::new(), scratch());
    let blocks = rig.blocks(on_disk(cache.path(), 8)).await;
    read_all(&blocks, &rig.file(1, 30, MIB).0).await.unwrap();
    let size: u64 = files_in(cache.path()).iter().map(|path| path.metadata().unwrap().len()).sum();
    // A survey can miss the files that are renamed while it runs.
    assert!((4 * MIB..=12 * MIB).contains(&(size as usize)), "{size}");
}

#[tokio::test]
async fn a_full_disk_fails_no_read_and_is_used_again_once_it_has_room() {
    let (rig, disk) = (Rig::new(), Tmpfs::new(16));
    let blocks = rig.blocks(on_disk(disk.path(), 100)).await;
    disk.fill();
    let (content, bytes) = rig.file(1, 3, MIB);
    assert!(read_all(&blocks, &content).await.unwrap() == bytes);
    assert_eq!(rig.gets(), 3);
    let block = content.extents().unwrap()[0].block.clone();
    assert!(matches!(blocks.warm(&block).await, Err(Error::Cache(..))));
    disk.free();
    assert!(blocks.warm(&block).await.unwrap() && !blocks.warm(&block).await.unwrap());
    let other = rig.blocks(on_disk(disk.path(), 100)).await;
    assert!(read_all(&other, &content.slice(0..9)).await.unwrap() == bytes[..9]);
    assert_eq!(rig.gets(), 4);
    let no_disk = rig.blocks(in_memory(16)).await;
    assert!(matches!(no_disk.warm(&block).await, Err(Error::NoDiskCache)));
}

#[tokio::test]
async fn a_folder_that_others_can_use_is_left_alone() {
    let (rig, cache) = (Rig::new(), scratch());
    let blocks = rig.blocks(on_disk(cache.path(), 100)).await;
    read_all(&blocks, &rig.file(1, 1, KIB).0).await.unwrap();
    let before = files_in(cache.path());
    fs::set_permissions(before[0].parent().unwrap(), Permissions::from_mode(0o777)).unwrap();
    let (content, bytes) = rig.file(2, 1, KIB);
    assert_eq!(read_all(&blocks, &content).await.unwrap(), bytes);
    assert_eq!(files_in(cache.path()), before);
}

#[tokio::test]
async fn a_download_left_by_a_dead_or_frozen_process_is_taken_over() {
    let (rig, cache) = (Rig::new(), scratch());
    let (content, bytes) = rig.file(1, 2, 100_000);
    read_all(&rig.blocks(on_disk(cache.path(), 100)).await, &content).await.unwrap();
    let leave = |path: &PathBuf| {
        fs::rename(path, path.with_extension("part")).unwrap();
        fs::write(path.with_extension("part"), [7; 60_000]).unwrap();
        File::open(path.with_extension("part")).unwrap()
    };
    let files = files_in(cache.path());
    let (_dead, frozen) = (leave(&files[0]), leave(&files[1]));
    frozen.lock().unwrap();
    let blocks = rig.blocks(on_disk(cache.path(), 100)).await;
    assert!(read_all(&blocks, &content).await.unwrap() == bytes);
    assert_eq!(files_in(cache.path()), files);
}

#[tokio::test]
async fn knowing_the_md5_of_a_cached_block_is_no_permission() {
    let (rig, cache) = (Rig::new(), scratch());
    let (content, _) = rig.file(1, 1, KIB);
    read_all(&connect(&rig.server, on_disk(cache.path(), 100)).await, &content).await.unwrap();
    let signed = content.extents().unwrap()[0].block.clone();
    let expired = Signature { expires: 1, ..signed.signature().unwrap() };
    for signature in [None, Some(expired)] {
        let named = Content::from_iter([Part::Stored(Extent::whole(
            signed.with_signature(signature).into(),
        ))]);
        let blocks = connect(&rig.server, on_disk(cache.path(), 100)).await;
        assert!(matches!(read_all(&blocks, &named).await, Err(Error::Get(..))));
    }
    let elsewhere = Server::start(Flavor::Ours);
    let blocks = connect(&elsewhere, on_disk(cache.path(), 100)).await;
    assert!(matches!(read_all(&blocks, &content).await, Err(Error::Get(..))));
}
