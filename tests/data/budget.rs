//! A full memory budget slows the writer, and stops nobody for good.

use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use keepfs::arvados::Placement;

use crate::rig::{KIB, MIB, Rig, close, connect, in_memory, new_draft, read_all, store};
use crate::support::proxy::Request;
use crate::support::{Fault, random_bytes};

#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_writers_share_a_small_budget() {
    let rig = Rig::new();
    let blocks = connect(&rig.server, in_memory(16)).await;
    let writers = (0..100).map(|stream| {
        let blocks = blocks.clone();
        tokio::spawn(async move {
            let (draft, bytes) = (new_draft(&blocks), random_bytes(stream, MIB + 7));
            for call in bytes.chunks(128 * KIB) {
                draft.write(draft.len(), call).await.unwrap();
                // Each thread may overshoot by one page.
                let threads = std::thread::available_parallelism().unwrap().get();
                assert!(blocks.stats().dirty_bytes <= ((11 + 2 * threads) * MIB) as u64);
                tokio::task::yield_now().await;
            }
            close(&blocks, &draft).await
        })
    });
    let contents = join_all(writers).await;
    assert_eq!(blocks.stats().dirty_bytes, 0);
    assert!(blocks.stats().cached_bytes <= 16 * MIB as u64);
    let fresh = connect(&rig.server, in_memory(200)).await;
    for (stream, content) in (0..).zip(contents) {
        assert!(
            read_all(&fresh, &content.unwrap()).await.unwrap() == random_bytes(stream, MIB + 7)
        );
    }
}

#[tokio::test]
async fn a_full_store_fails_the_writer_and_loses_nothing() {
    let rig = Rig::new();
    let (blocks, bytes) = (rig.blocks(in_memory(8)).await, random_bytes(1, 12 * MIB));
    let draft = new_draft(&blocks);
    rig.proxy.always(Request::is_block_write, Fault::Status(507));
    assert!(draft.write(0, &bytes).await.unwrap_err().is_full());
    rig.proxy.heal();
    draft.write(draft.len(), &bytes[draft.len() as usize..]).await.unwrap();
    assert!(rig.read_back(&close(&blocks, &draft).await).await == bytes);
}

#[tokio::test]
async fn queued_files_hold_up_writers_but_not_reads_or_repacks() {
    let rig = Rig::new();
    let (blocks, mut queued) = (rig.blocks(in_memory(8)).await, Vec::new());
    while let draft = new_draft(&blocks)
        && draft.try_write(0, &random_bytes(queued.len() as u64, MIB))
    {
        queued.push(draft.snapshot());
    }
    let late = new_draft(&blocks);
    let mut waiting = Box::pin(late.write(0, b"late"));
    assert!((&mut waiting).now_or_never().is_none());

    let (content, bytes) = rig.file(100, 2, 9 * MIB);
    assert!(read_all(&blocks, &content).await.unwrap() == bytes);
    assert_eq!(rig.gets(), 2, "a block larger than the budget is still fetched once");
    blocks.rewrite(&content.extents().unwrap(), &Placement::default()).await.unwrap();

    assert!((&mut waiting).now_or_never().is_none());
    store(&blocks, &queued[0]).await.unwrap();
    tokio::time::timeout(Duration::from_secs(60), waiting).await.unwrap().unwrap();
    drop((queued, late));
    assert_eq!(blocks.stats().dirty_bytes, 0);
}

#[tokio::test]
async fn files_that_are_uploaded_early_share_no_block() {
    let rig = Rig::new();
    let blocks = rig.blocks(in_memory(8)).await;
    let drafts: Vec<_> = (0..60).map(|_| new_draft(&blocks)).collect();
    for (stream, draft) in (0..).zip(&drafts) {
        draft.write(0, &random_bytes(stream, 100 * KIB)).await.unwrap();
    }
    assert!(rig.puts() > 0);
    for draft in &drafts {
        let extents = close(&blocks, draft).await.extents().unwrap();
        assert_eq!(extents[0].block.id().size as usize, 100 * KIB);
    }
}
