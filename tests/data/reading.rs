//! How often blocks are fetched, and when.

use futures::FutureExt;
use futures::future::join_all;
use keepfs::blocks::{Content, Options};

use crate::rig::{KIB, MIB, Rig, connect, in_memory, on_disk, read, read_all};
use crate::support::{eventually, scratch, sized};

#[tokio::test]
async fn many_readers_cause_one_fetch_and_then_none_waits() {
    let rig = Rig::new();
    let (blocks, (content, bytes)) =
        (rig.blocks(Options::default()).await, rig.file(1, 1, 5 * MIB));
    let reads = (0..50).map(async |n| read(&blocks.reader(), &content, n * 100_000, 100_000).await);
    assert!(join_all(reads).await.concat() == bytes[..5_000_000]);
    assert_eq!(rig.gets(), 1);
    let reader = blocks.reader();
    let hit = || reader.read(&content, content.len() - 3, 10).now_or_never().unwrap().unwrap();
    // FUSE's threads are outside the runtime.
    let tail = std::thread::scope(|scope| scope.spawn(hit).join().unwrap());
    assert_eq!(tail.concat(), bytes[bytes.len() - 3..]);
}

#[tokio::test(flavor = "multi_thread")]
async fn read_ahead_is_earned_by_reading_in_order() {
    let rig = Rig::new();
    let (blocks, (content, _)) = (rig.blocks(Options::default()).await, rig.file(1, 6, 8 * MIB));
    let reader = blocks.reader();
    read(&reader, &content, 0, 16 * KIB).await;
    assert_eq!(rig.gets(), 1, "a look at the header");
    read(&reader, &content, 16 * KIB, MIB).await;
    eventually("the rest is fetched", || blocks.stats().cached_bytes >= content.len());
    assert_eq!(rig.gets(), 6);
}

#[tokio::test(flavor = "multi_thread")]
async fn scattered_reads_fetch_the_rest_of_a_file_only_if_it_fits() {
    let rig = Rig::new();
    let (content, _) = rig.file(1, 40, MIB);
    for (memory, expected) in [(16, 4), (100, 40)] {
        let blocks = rig.blocks(in_memory(memory)).await;
        let reader = blocks.reader();
        for block in [30, 10, 20, 35] {
            read(&reader, &content, block * MIB, KIB).await;
        }
        eventually("they are cached", || blocks.stats().cached_bytes >= expected * MIB as u64);
        assert_eq!(blocks.stats().gets, expected);
    }
}

#[tokio::test]
async fn a_stream_through_a_small_cache_fetches_each_block_once() {
    let (rig, cache) = (Rig::new(), scratch());
    let (content, bytes) = rig.file(1, 30, 2 * MIB);
    for options in [in_memory(16), on_disk(cache.path(), 24)] {
        let blocks = connect(&rig.server, options).await;
        assert!(read_all(&blocks, &content).await.unwrap() == bytes);
        assert_eq!(blocks.stats().gets, 30);
        assert!(blocks.stats().cached_bytes <= 16 * MIB as u64);
    }
}

#[tokio::test]
async fn a_read_over_thousands_of_extents_fits_one_reply_to_the_kernel() {
    let rig = Rig::new();
    let (blocks, (content, bytes)) = (rig.blocks(Options::default()).await, rig.file(1, 1, 5000));
    let backwards: Content =
        (0..5000).rev().flat_map(|at| content.slice(at..at + 1).parts()).collect();
    let chunks = blocks.reader().read(&backwards, 0, MIB).await.unwrap();
    assert!(chunks.len() < 1024 && chunks.concat().iter().eq(bytes.iter().rev()));
}

/// The proportions are those of 64 MiB blocks, 256 MiB of memory and 8 GiB of disk.
#[tokio::test]
async fn many_files_read_in_step_are_fetched_about_once() {
    let (rig, cache, block) = (Rig::new(), scratch(), sized(MIB / 2, 4 * MIB));
    let options = Options { memory: 4 * block as u64, ..on_disk(cache.path(), 128 * block / MIB) };
    let blocks = connect(&rig.server, options).await;
    let files: Vec<_> =
        (0..100).map(|stream| (rig.file(stream, 3, block), blocks.reader())).collect();
    for offset in (0..3 * block).step_by(128 * KIB) {
        for ((content, bytes), reader) in &files {
            assert!(read(reader, content, offset, 128 * KIB).await == bytes[offset..][..128 * KIB]);
        }
    }
    assert!(blocks.stats().gets <= 330, "{:?}", blocks.stats());
}
