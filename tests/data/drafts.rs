//! Writing: what drafts hold, and the blocks that they become.

use keepfs::arvados::Placement;
use keepfs::blocks::{Content, Error, MAX_FILE_SIZE, Options};
use keepfs::manifest::{Digest, Locator, MAX_BLOCK_SIZE};
use rand::RngExt;

use crate::rig::{
    KIB, MIB, Rig, close, connect, in_memory, new_draft, read, read_all, store, unstored,
};
use crate::support::data::rng;
use crate::support::{eventually, random_bytes, sized};

fn write_model(model: &mut Vec<u8>, offset: usize, data: &[u8]) {
    if !data.is_empty() {
        model.resize(model.len().max(offset + data.len()), 0);
        model[offset..][..data.len()].copy_from_slice(data);
    }
}

#[tokio::test]
async fn a_draft_and_its_snapshots_agree_with_a_plain_vector() {
    let rig = Rig::new();
    let blocks = connect(&rig.server, in_memory(16)).await;
    let noise = random_bytes(0, 4 * MIB);
    for stream in 0..sized(6, 300) {
        let mut rng = rng(stream);
        let (base, mut model) = rig.file(stream, 3, 100_001);
        let (draft, reader) = (blocks.draft(base, Placement::default()), blocks.reader());
        let (mut earlier, mut cursor) = ((Content::default(), Vec::new()), 0);
        for step in 0..300 {
            let longest = 1 << rng.random_range(0..22);
            let len = rng.random_range(0..=longest);
            let offset = match rng.random_range(0..4) {
                0 => cursor % (5 * MIB),
                1 => cursor.saturating_sub(rng.random_range(0..5000)) % (5 * MIB),
                2 => model.len() % (5 * MIB),
                _ => rng.random_range(0..5 * MIB),
            };
            let seen = offset.min(model.len())..(offset + len).min(model.len());
            match rng.random_range(0..20) {
                0 => {
                    draft.set_len(offset as u64).unwrap();
                    model.resize(offset, 0);
                }
                1 => {
                    let (to, copied) = (rng.random_range(0..4 * MIB), model[seen].to_vec());
                    let slice = draft.snapshot().slice(offset as u64..(offset + len) as u64);
                    draft.splice(to as u64, &slice).unwrap();
                    write_model(&mut model, to, &copied);
                }
                2 => {
                    // A snapshot is stored after the draft has moved on, as in a commit queue.
                    store(&blocks, &earlier.0).await.unwrap();
                    let found = read_all(&blocks, &earlier.0).await.unwrap();
                    assert!(found == earlier.1, "stream {stream}, step {step}");
                    earlier = (draft.snapshot(), model.clone());
                }
                3..8 => {
                    let found = draft.read(&reader, offset as u64, len).await.unwrap().concat();
                    assert!(found == model[seen], "stream {stream}, step {step}");
                }
                _ => {
                    let data = &noise[rng.random_range(0..MIB)..][..len];
                    if !draft.try_write(offset as u64, data) {
                        store(&blocks, &earlier.0).await.unwrap();
                        draft.write(offset as u64, data).await.unwrap();
                    }
                    write_model(&mut model, offset, data);
                    cursor = offset + len;
                }
            }
            assert_eq!(draft.len(), model.len() as u64, "stream {stream}, step {step}");
        }
        assert!(rig.read_back(&close(&blocks, &draft).await).await == model, "stream {stream}");
    }
    assert_eq!(blocks.stats().dirty_bytes, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn full_blocks_are_cut_as_arvados_cuts_them_and_leave_before_the_close() {
    let rig = Rig::new();
    let blocks = connect(&rig.server, Options::default()).await;
    let (draft, bytes) = (new_draft(&blocks), random_bytes(1, 2 * MAX_BLOCK_SIZE + 8 * MIB));
    for (offset, call) in (0..).step_by(100_003).zip(bytes.chunks(100_003)) {
        draft.write(offset, call).await.unwrap();
    }
    eventually("only the tail is left", || blocks.stats().dirty_bytes <= 9 * MIB as u64);
    let extents = close(&blocks, &draft).await.extents().unwrap();
    let found: Vec<_> = extents.iter().map(|it| (it.block.id().md5, it.len as usize)).collect();
    let cut = bytes.chunks(MAX_BLOCK_SIZE).map(|block| (Digest::of(block), block.len()));
    assert_eq!(found, cut.collect::<Vec<_>>());
}

#[tokio::test]
async fn small_files_share_a_block_that_holds_no_overwritten_bytes() {
    let rig = Rig::new();
    let (blocks, mut contents) = (rig.blocks(Options::default()).await, Vec::new());
    for number in 0..200 {
        let draft = new_draft(&blocks);
        draft.write(0, b"??? and a secret").await.unwrap();
        draft.set_len(3).unwrap();
        draft.write(0, format!("{number:03}").as_bytes()).await.unwrap();
        contents.push(draft.snapshot());
    }
    blocks.store(&Vec::from_iter(&contents), &Placement::default()).await.unwrap();
    let all: String = (0..200).map(|number| format!("{number:03}")).collect();
    let extent = contents[7].extents().unwrap()[0].clone();
    assert_eq!((rig.puts(), extent.block.id().md5), (1, Digest::of(all.as_bytes())));
    assert_eq!(rig.read_back(&contents[7]).await, b"007");
}

#[tokio::test]
async fn a_packed_block_takes_only_what_fits_and_is_dirty() {
    let rig = Rig::new();
    let blocks = rig.blocks(Options::default()).await;
    let (first, second, sparse) = (unstored(1, 600), unstored(2, 400), new_draft(&blocks));
    sparse.write(10, b"x").await.unwrap();
    assert!(blocks.pack_small(&[&first, &second], 999).is_none());
    assert!(blocks.pack_small(&[&first, &sparse.snapshot()], MIB).is_none());
    let packed = blocks.pack_small(&[&first, &second, &first], 1000).unwrap();
    assert!(second.extents().is_none());
    let signed: Locator = rig.server.client().put_block(packed.bytes()).parse().unwrap();
    packed.stored(&signed.into());
    assert_eq!(second.extents(), Some(packed.extents(&second)));
    assert_eq!(rig.read_back(&second).await, random_bytes(2, 400));
    assert!(blocks.pack_small(&[&first], 1000).is_none());
}

#[tokio::test]
async fn a_sparse_file_of_10_gib_takes_random_overwrites() {
    let rig = Rig::new();
    let blocks = connect(&rig.server, in_memory(16)).await;
    let (draft, pages) = (new_draft(&blocks), sized(5000, 200_000));
    draft.set_len(10 << 30).unwrap();
    let offset = |page: u64| page * 1_000_003 % (10 << 18) * 4096;
    for page in 0..pages {
        draft.write(offset(page), &random_bytes(page, 4 * KIB)).await.unwrap();
    }
    let stored = Content::from(&close(&blocks, &draft).await.extents().unwrap());
    assert_eq!(stored.len(), 10 << 30);
    assert!(blocks.stats().bytes_sent <= pages * 4096 + 66 * MIB as u64);
    let fresh = rig.blocks(in_memory(1024)).await;
    let reader = fresh.reader();
    for page in 0..pages {
        let found = read(&reader, &stored, offset(page) as usize, 4 * KIB).await;
        assert!(found == random_bytes(page, 4 * KIB), "page {page}");
    }
    assert_eq!(read(&reader, &stored, offset(pages) as usize, 4 * KIB).await, [0; 4 * KIB]);
    assert_eq!(fresh.stats().bytes_received, pages * 4096, "holes need no fetch");
}

#[tokio::test]
async fn holes_of_every_size_are_real_zeros_in_keep() {
    let rig = Rig::new();
    let (blocks, client) = (connect(&rig.server, Options::default()).await, rig.server.client());
    for len in [1, 3 * MIB, 100 * MIB] {
        let draft = new_draft(&blocks);
        draft.set_len(len as u64).unwrap();
        let extents = close(&blocks, &draft).await.extents().unwrap();
        assert!(extents.size() == len as u64 && extents.len() <= 16);
        let block = client.get_block(&extents[0].block.to_string()).ok().body;
        assert!(block == vec![0; extents[0].block.id().size as usize]);
    }
}

#[tokio::test]
async fn a_size_past_the_limit_is_refused() {
    let rig = Rig::new();
    let draft = new_draft(&rig.blocks(Options::default()).await);
    assert!(matches!(draft.set_len(MAX_FILE_SIZE + 1), Err(Error::TooLarge)));
    assert!(matches!(draft.write(u64::MAX, b"x").await, Err(Error::TooLarge)));
    assert!(matches!(draft.splice(MAX_FILE_SIZE, &unstored(1, 1)), Err(Error::TooLarge)));
    assert!(!draft.try_write(MAX_FILE_SIZE, b"x") && draft.is_empty());
    draft.write(MAX_FILE_SIZE - 1, b"x").await.unwrap();
}

#[tokio::test]
async fn a_hundred_thousand_appends_make_one_extent() {
    let rig = Rig::new();
    let (blocks, bytes) = (rig.blocks(Options::default()).await, random_bytes(1, 100_000 * 37));
    let draft = new_draft(&blocks);
    for line in bytes.chunks(37) {
        assert!(draft.try_write(draft.len(), line));
    }
    let content = close(&blocks, &draft).await;
    assert_eq!(content.extents().unwrap().len(), 1);
    assert!(rig.read_back(&content).await == bytes);
}

#[tokio::test]
async fn rewritten_extents_have_the_same_bytes_in_one_block() {
    let rig = Rig::new();
    let (blocks, (content, bytes)) =
        (rig.blocks(Options::default()).await, rig.file(1, 30, 70_001));
    let scattered = content.slice(5..content.len()).extents().unwrap();
    let copies = blocks.rewrite(&scattered, &Placement::default()).await.unwrap();
    assert_eq!((copies.len(), rig.puts()), (30, 1));
    let copy = Content::from(&copies.into_iter().collect());
    assert!(rig.read_back(&copy).await == bytes[5..]);
    assert!(blocks.same_bytes(&copy, &Content::from(&scattered)).await.unwrap());
    assert!(!blocks.same_bytes(&copy, &content.slice(0..copy.len())).await.unwrap());
}
