//! Test data: seeds, sizes, random bytes and trees of files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use keepfs::manifest::Digest;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::wait::holds_within;

/// `soak` under `KEEPFS_SOAK=1`, and `quick` otherwise.
pub fn sized<T>(quick: T, soak: T) -> T {
    if env::var_os("KEEPFS_SOAK").is_some_and(|value| value == "1") { soak } else { quick }
}

/// The seed of every random choice that a test makes: `KEEPFS_SEED`, or else always the same.
pub fn seed() -> u64 {
    env::var("KEEPFS_SEED").map_or(1, |seed| seed.parse().expect("KEEPFS_SEED is not a number"))
}

/// Random choices that follow from [`seed`] and from `stream`.
pub fn rng(stream: u64) -> SmallRng {
    SmallRng::seed_from_u64(seed().rotate_left(32) ^ stream)
}

pub fn random_bytes(stream: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng(stream).fill_bytes(&mut bytes);
    bytes
}

/// Contents by relative path. A directory is `path/` with no content, and a symlink is `path@` with
/// its target.
pub type Tree = BTreeMap<String, Vec<u8>>;

pub fn tree<const N: usize>(entries: [(&str, &str); N]) -> Tree {
    entries.into_iter().map(|(path, content)| (path.into(), content.into())).collect()
}

/// Fails if the tree changes under it, or cannot be read.
pub fn try_read_tree(root: &Path) -> std::io::Result<Tree> {
    let mut tree = Tree::new();
    let mut dirs = vec![String::new()];
    while let Some(dir) = dirs.pop() {
        for entry in fs::read_dir(root.join(&dir))? {
            let entry = entry?;
            let (kind, path) =
                (entry.file_type()?, format!("{dir}{}", entry.file_name().display()));
            let (key, content) = if kind.is_dir() {
                dirs.push(format!("{path}/"));
                (path + "/", Vec::new())
            } else if kind.is_symlink() {
                (path + "@", fs::read_link(entry.path())?.into_os_string().into_encoded_bytes())
            } else {
                (path, fs::read(entry.path())?)
            };
            assert!(tree.insert(key, content).is_none(), "{entry:?} is listed twice");
        }
    }
    Ok(tree)
}

#[track_caller]
pub fn read_tree(root: impl AsRef<Path>) -> Tree {
    try_read_tree(root.as_ref()).unwrap()
}

/// Gives a mount time to hear of others' changes.
#[track_caller]
pub fn assert_shows(root: impl AsRef<Path>, expected: &Tree) {
    let agrees = || try_read_tree(root.as_ref()).is_ok_and(|found| found == *expected);
    if !holds_within(Duration::from_secs(20), agrees) {
        assert_same_tree(&read_tree(root), expected);
    }
}

/// Names the first few paths that differ, without printing large contents.
#[track_caller]
pub fn assert_same_tree(found: &Tree, expected: &Tree) {
    let show = |content: Option<&Vec<u8>>| match content {
        None => "nothing".to_owned(),
        Some(bytes) if bytes.len() <= 60 => format!("{:?}", String::from_utf8_lossy(bytes)),
        Some(bytes) => format!("{} bytes with MD5 {}", bytes.len(), Digest::of(bytes)),
    };
    let paths: BTreeSet<_> = found.keys().chain(expected.keys()).collect();
    let differences: Vec<_> = paths
        .into_iter()
        .map(|path| (path, found.get(path), expected.get(path)))
        .filter(|(_, found, expected)| found != expected)
        .map(|(path, found, expected)| format!("{path:?}: {} for {}", show(found), show(expected)))
        .collect();
    let first = &differences[..differences.len().min(20)];
    assert!(first.is_empty(), "{} paths differ:\n{}", differences.len(), first.join("\n"));
}
