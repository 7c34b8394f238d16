//! Random trees over a few known blocks, and the plain form in which trees are compared.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use keepfs::manifest::{BlockId, Digest, Dir, Extent, Extents, File, Locator, Meta, Node};
use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::support::{Tree, seed, sized};

pub fn config() -> ProptestConfig {
    ProptestConfig {
        cases: sized(1000, 100_000),
        rng_seed: RngSeed::Fixed(seed()),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

pub const BLOCKS: [&[u8]; 5] = [b"", b"a", b"bcd", b"efghijk", b"lmnopqrstuvwxyz"];

static CONTENTS: LazyLock<BTreeMap<BlockId, &[u8]>> =
    LazyLock::new(|| BLOCKS.into_iter().map(|block| (block_id(block), block)).collect());

pub fn block_id(block: &[u8]) -> BlockId {
    BlockId { md5: Digest::of(block), size: block.len() as u32 }
}

/// Signed until `expires`.
pub fn locator(block: &[u8], expires: u32) -> Arc<Locator> {
    Arc::new(format!("{}+A{}@{expires:08x}", block_id(block), "f".repeat(40)).parse().unwrap())
}

pub fn content(extents: &Extents) -> Vec<u8> {
    let bytes = |e: &Extent| &CONTENTS[&e.block.id()][e.offset as usize..][..e.len as usize];
    extents.iter().flat_map(bytes).copied().collect()
}

pub fn flatten(root: &Dir) -> Tree {
    let entry = |(path, node): (String, Node)| match node {
        Node::File(file) => (path, content(&file.extents)),
        Node::Dir(_) => (path + "/", Vec::new()),
    };
    nodes(root).into_iter().filter(|(path, _)| !path.is_empty()).map(entry).collect()
}

/// Every node by path, with the root.
pub fn nodes(root: &Dir) -> BTreeMap<String, Node> {
    let mut nodes = BTreeMap::new();
    Node::from(root.clone()).walk("", &mut |path, node| {
        nodes.insert(path.to_owned(), node.clone());
    });
    nodes
}

/// Few enough that paths collide, and with a pair that sorts differently as names and as paths.
pub fn short_name() -> BoxedStrategy<String> {
    select(&["a", "b", "a-b"][..]).prop_map(String::from).boxed()
}

pub fn any_name() -> BoxedStrategy<String> {
    let lookalikes = ["0:0:x", "\\056", "\\000", "...", "-", "d41d8cd98f00b204e9800998ecf8427e+0"];
    prop_oneof![
        short_name(),
        select(lookalikes.to_vec()).prop_map(String::from),
        "[a. :\\\\0\n\r\t\u{1}\u{7f}\u{85}\u{a0}\u{2028}\u{3000}é😀]{1,5}",
        "[^/\0]{1,4}",
    ]
    .prop_filter("a name is not . or ..", |name| name != "." && name != "..")
    .boxed()
}

pub fn path(name: BoxedStrategy<String>) -> impl Strategy<Value = String> + Clone {
    vec(name, 1..4).prop_map(|names| names.join("/"))
}

pub fn extents() -> impl Strategy<Value = Extents> + Clone {
    let extent = (select(&BLOCKS[..]), any::<bool>(), 0..16u32, 0..16u32);
    let extent = extent.prop_map(|(block, whole, offset, len)| {
        let (size, block) = (block.len() as u32, locator(block, 1));
        let offset = offset % (size + 1);
        if whole {
            Extent::whole(block)
        } else {
            Extent { block, offset, len: len.min(size - offset) }
        }
    });
    vec(extent, 0..4).prop_map(Extents::from_iter)
}

pub fn no_meta() -> BoxedStrategy<Meta> {
    Just(Meta::default()).boxed()
}

pub fn any_meta() -> BoxedStrategy<Meta> {
    let xattrs = btree_map(any_name(), vec(any::<u8>(), 0..4), 0..3).prop_map(Arc::new);
    (option::of(any::<i64>()), option::of(0..=0o7777u16), option::weighted(0.2, xattrs))
        .prop_map(|(mtime, mode, xattrs)| Meta { mtime, mode, xattrs })
        .boxed()
}

/// What to put at each of some paths, or `None` to remove it.
pub type Edits = Vec<(String, Option<Node>)>;

pub fn edits(name: BoxedStrategy<String>, meta: BoxedStrategy<Meta>) -> BoxedStrategy<Edits> {
    let node = (option::weighted(0.8, extents()), meta).prop_map(|(extents, meta)| match extents {
        Some(extents) => Node::File(File { extents, meta }),
        None => {
            let mut dir = Dir::default();
            dir.meta = meta;
            dir.into()
        }
    });
    vec((path(name), option::weighted(0.85, node)), 0..10).boxed()
}

/// An edit beneath a file is left out.
pub fn edited(tree: &Dir, edits: &Edits) -> Dir {
    let mut tree = tree.clone();
    for (path, node) in edits {
        match node {
            Some(node) => drop(tree.insert(path, node.clone())),
            None => drop(tree.remove(path)),
        }
    }
    tree
}

pub fn tree(name: BoxedStrategy<String>, meta: BoxedStrategy<Meta>) -> BoxedStrategy<Dir> {
    edits(name, meta).prop_map(|edits| edited(&Dir::default(), &edits)).boxed()
}

/// `text` after a few random insertions, deletions and splices.
pub fn mutated(text: impl Strategy<Value = String>) -> impl Strategy<Value = String> {
    let pieces =
        ["", " ", "\n", ":", "+", "@", "/", ".", "\\", "\\377", "\\000", "\\057", "-", "é"];
    let numbers = ["0", "9", "4294967295", "18446744073709551615", "99999999999999999999999"];
    let piece = select([&pieces[..], &numbers].concat());
    (text, vec((any::<usize>(), 0..6usize, piece), 1..4)).prop_map(|(mut text, changes)| {
        for (at, len, piece) in changes {
            let start = text.floor_char_boundary(at % (text.len() + 1));
            text.replace_range(start..text.floor_char_boundary(start + len), piece);
        }
        text
    })
}
