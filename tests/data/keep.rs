//! Keep servers that fail.

use std::collections::HashSet;
use std::time::Duration;

use keepfs::arvados::Placement;
use keepfs::blocks::{Content, Options, Part};
use keepfs::manifest::{Extent, Signature};

use crate::rig::{KIB, MIB, Rig, on_disk, read_all, store, unstored};
use crate::support::proxy::{Request, Service};
use crate::support::{Fault, Flavor, Proxy, Server, random_bytes, scratch};

#[tokio::test]
async fn a_damaged_block_comes_from_another_server() {
    let (rig, cache) = (Rig::with_keep_servers(2), scratch());
    let faults = [Fault::Corrupt, Fault::Truncate, Fault::Reset, Fault::Status(404)];
    for (stream, fault) in (0..).zip(faults) {
        for options in [Options::default(), on_disk(cache.path(), 100)] {
            let (content, bytes) = rig.file(stream, 1, 3 * MIB + 5);
            let (blocks, before) = (rig.blocks(options).await, rig.proxy.requests().len());
            rig.proxy.times(1, Request::is_block_read, fault);
            assert!(read_all(&blocks, &content).await.unwrap() == bytes, "{fault:?}");
            let gets = rig.proxy.requests().into_iter().skip(before).filter(Request::is_block_read);
            let asked: Vec<_> = gets.map(|request| request.service).collect();
            assert!(asked.len() == 2 && asked[0] != asked[1], "{fault:?}: {asked:?}");
        }
    }
}

#[tokio::test]
async fn no_byte_of_a_corrupt_block_is_given_out() {
    let (rig, cache) = (Rig::new(), scratch());
    let (content, bytes) = rig.file(1, 1, 3 * MIB);
    for options in [Options::default(), on_disk(cache.path(), 100)] {
        let blocks = rig.blocks(options).await;
        // The damage is in the last byte.
        rig.proxy.always(Request::is_block_read, Fault::Corrupt);
        let error = blocks.reader().read(&content, 0, 1).await.unwrap_err().to_string();
        assert!(error.contains("corrupt block"), "{error}");
        rig.proxy.heal();
        assert!(read_all(&blocks, &content).await.unwrap() == bytes);
    }
}

#[tokio::test]
async fn two_copies_are_stored_with_one_server_of_three_down() {
    let rig = Rig::with_keep_servers(3);
    rig.proxy.always(|request| request.service == Service::Keep(1), Fault::DropRequest);
    let placement = Placement { replicas: Some(2), ..Placement::default() };
    for stream in 0..8 {
        let (content, before) = (unstored(stream, KIB), rig.proxy.requests().len());
        rig.blocks(Options::default()).await.store(&[&content], &placement).await.unwrap();
        let puts = rig.proxy.requests().into_iter().skip(before).filter(Request::is_block_write);
        let servers: HashSet<_> = puts.map(|put| format!("{:?}", put.service)).collect();
        assert!(servers.contains("Keep(0)") && servers.contains("Keep(2)"), "{servers:?}");
        let fresh = rig.blocks(Options::default()).await;
        assert_eq!(read_all(&fresh, &content).await.unwrap(), random_bytes(stream, KIB));
    }
    assert!(rig.proxy.faults() > 0);
}

#[tokio::test]
async fn too_few_copies_is_an_error() {
    let rig = Rig::with_keep_servers(2);
    rig.proxy.always(|request| request.service == Service::Keep(1), Fault::Status(507));
    let (blocks, content) = (rig.blocks(Options::default()).await, unstored(1, KIB));
    let placement = Placement { replicas: Some(2), ..Placement::default() };
    let error = blocks.store(&[&content], &placement).await.unwrap_err();
    assert!(error.is_full() && error.to_string().contains("1 of the 2 copies"), "{error}");
    assert!(content.extents().is_none());
}

#[tokio::test]
async fn a_busy_server_is_given_the_time_that_it_asks_for() {
    let rig = Rig::new();
    let (content, writer) = (unstored(1, KIB), rig.blocks(Options::default()).await);
    rig.proxy.times(1, Request::is_block_write, Fault::RetryAfter(503, 1));
    store(&writer, &content).await.unwrap();
    rig.proxy.times(1, Request::is_block_read, Fault::RetryAfter(429, 1));
    let reader = rig.blocks(Options::default()).await;
    assert_eq!(read_all(&reader, &content).await.unwrap(), random_bytes(1, KIB));
    for kind in [Request::is_block_write, Request::is_block_read] {
        let tries: Vec<_> = rig.proxy.requests().into_iter().filter(kind).collect();
        assert!(tries.len() == 2 && tries[1].arrived - tries[0].arrived >= Duration::from_secs(1));
    }
}

#[tokio::test]
async fn a_store_that_failed_can_be_repeated() {
    let rig = Rig::new();
    let (content, blocks) = (unstored(1, 2 * MIB), rig.blocks(Options::default()).await);
    rig.proxy.always(Request::is_block_write, Fault::Status(500));
    assert!(store(&blocks, &content).await.unwrap_err().is_transient());
    assert_eq!(rig.puts(), 4, "one attempt and three retries");
    rig.proxy.times(1, Request::is_block_write, Fault::DropReply);
    store(&blocks, &content).await.unwrap();
    assert!(rig.read_back(&content).await == random_bytes(1, 2 * MIB));
}

#[tokio::test]
async fn only_a_server_that_offers_it_is_left_to_hash_a_large_block() {
    for (flavor, method) in [(Flavor::Ours, "POST"), (Flavor::Stock, "PUT")] {
        let server = Server::start(flavor);
        let rig = Rig { proxy: Proxy::start(&server), server };
        let (blocks, content) = (rig.blocks(Options::default()).await, unstored(1, 5 * MIB));
        rig.proxy.times(1, Request::is_block_write, Fault::DropReply);
        store(&blocks, &content).await.unwrap();
        let writes = rig.proxy.requests().into_iter().filter(Request::is_block_write);
        assert_eq!(Vec::from_iter(writes.map(|request| request.method)), [method; 2]);
        assert!(rig.read_back(&content).await == random_bytes(1, 5 * MIB));
    }
}

#[tokio::test]
async fn a_refused_signature_asks_for_renewal_and_is_not_quoted() {
    let rig = Rig::new();
    let (content, bytes) = rig.file(1, 1, KIB);
    let good = content.extents().unwrap()[0].block.clone();
    let expired = Signature { expires: 1, ..good.signature().unwrap() };
    let extent = Extent::whole(good.with_signature(Some(expired)).into());
    let stale = Content::from_iter([Part::Stored(extent.clone())]);
    let blocks = rig.blocks(Options::default()).await;
    let error = read_all(&blocks, &stale).await.unwrap_err();
    assert_eq!((error.status(), rig.gets()), (Some(401), 1));
    let shown = format!("{error} {error:?} {stale:?}");
    assert!(!shown.contains(&hex::encode(expired.mac)) && !shown.contains(&rig.server.token));
    extent.block.renew(&good);
    assert_eq!(read_all(&blocks, &stale).await.unwrap(), bytes);
}
