//! Guessing which files a program will read next, as `cp -r` and `tar` go through a tree.

use std::iter;
use std::sync::Arc;

use crate::manifest::{BlockId, Dir, File, Locator, Node, path};

/// A file that is among so many entries after the last one continues a run.
const NEAR: usize = 8;
/// Read-ahead is this many times the size of the files in the run.
const GROWTH: u64 = 8;
const LONGEST_WINDOW: u64 = 256 << 20;
const MOST_ENTRIES: usize = 2048;
/// Small blocks cost little, so those of this many entries are fetched in any order of reading.
const UNEARNED_ENTRIES: usize = 64;
const SMALL: u64 = 1 << 20;
/// Among small files, one open in so many looks ahead.
const EVERY: u32 = 16;

/// The files that have been opened for reading in one collection.
#[derive(Default)]
pub(super) struct Walk {
    opens: u32,
    last_path: String,
    /// The size of the files that were opened in order. Each jump halves it.
    run: u64,
    /// The last block of the last guess.
    reached: Option<BlockId>,
}

impl Walk {
    /// Notes an open, and returns the blocks that are now worth fetching.
    pub fn step(&mut self, tree: &Dir, path: String) -> Option<Vec<Arc<Locator>>> {
        let file = tree.file(&path)?;
        let is_next = nodes_after(tree, &self.last_path)
            .take(NEAR)
            .any(|node| node.as_file().is_some_and(|next| std::ptr::eq(next, file)));
        let size = file.extents.size();
        self.run = if is_next { (self.run + size).min(LONGEST_WINDOW) } else { self.run / 2 };
        (self.opens, self.last_path) = (self.opens.wrapping_add(1), path);
        if self.opens % EVERY != 3 && (size < SMALL || self.opens < 3) {
            return None;
        }
        let blocks = self.first_blocks_after(tree, file);
        let last = blocks.last()?.id();
        (self.reached.replace(last) != Some(last)).then_some(blocks)
    }

    /// A file's later blocks are left to its reader, who may want only the header.
    fn first_blocks_after(&self, tree: &Dir, open: &File) -> Vec<Arc<Locator>> {
        let window = (self.run * GROWTH).min(LONGEST_WINDOW);
        let (mut distance, mut blocks) = (open.extents.size(), Vec::<Arc<Locator>>::new());
        for (index, node) in nodes_after(tree, &self.last_path).take(MOST_ENTRIES).enumerate() {
            let is_earned = distance <= window;
            if !is_earned && index >= UNEARNED_ENTRIES {
                break;
            }
            let Some(file) = node.as_file() else { continue };
            let Some(block) = file.extents.first().map(|extent| &extent.block) else { continue };
            distance += file.extents.size();
            let is_new = blocks.last().is_none_or(|last| last.id() != block.id());
            if is_new && (is_earned || u64::from(block.id().size) < SMALL) {
                blocks.push(block.clone());
            }
        }
        blocks
    }
}

/// All that follows `path` in the order of listings, each directory before its entries.
fn nodes_after<'a>(tree: &'a Dir, path: &str) -> impl Iterator<Item = &'a Node> + use<'a> {
    let (mut dir, mut unfinished) = (Some(tree), Vec::new());
    for name in path::components(path) {
        unfinished.extend(dir.map(|dir| dir.entries_after(name)));
        dir = dir.and_then(|dir| dir.child(name)?.as_dir());
    }
    iter::from_fn(move || {
        loop {
            if let Some((_, node)) = unfinished.last_mut()?.next() {
                unfinished.extend(node.as_dir().map(|dir| dir.entries_after("")));
                return Some(node);
            }
            unfinished.pop();
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manifest::{Digest, Extent, Extents};

    /// Each file has a block of its own, whose MD5 is that of its path.
    fn tree_of(paths: &[String], size: u32) -> Dir {
        let mut tree = Dir::default();
        for path in paths {
            let locator = format!("{}+{size}", Digest::of(path.as_bytes())).parse().unwrap();
            let mut extents = Extents::default();
            extents.push(Extent::whole(Arc::new(locator)));
            tree.insert(path, extents.into()).unwrap();
        }
        tree
    }

    /// The numbers of the files whose blocks are fetched ahead.
    fn guesses(size: u32, opened: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let paths = Vec::from_iter((0..1000).map(|n| format!("d{:03}/e/f{}", n / 2, n % 2)));
        let (tree, mut walk) = (tree_of(&paths, size), Walk::default());
        let steps = opened.into_iter().filter_map(|n| walk.step(&tree, paths[n].clone()));
        let fetched = Vec::from_iter(steps.flatten().map(|block| block.id().md5));
        (0..paths.len()).filter(|n| fetched.contains(&Digest::of(paths[*n].as_bytes()))).collect()
    }

    #[test]
    fn a_walk_in_order_is_followed_through_directories_as_far_as_the_window() {
        assert_eq!(guesses(64 << 20, 10..13), [13, 14, 15, 16]);
    }

    #[test]
    fn one_or_two_files_earn_nothing() {
        assert!(guesses(100, 0..2).is_empty() && guesses(64 << 20, 0..2).is_empty());
    }

    #[test]
    fn scattered_opens_fetch_only_small_blocks() {
        let scattered = || (0..40).map(|n| n * 377 % 1000);
        assert!(guesses(64 << 20, scattered()).is_empty());
        assert!(guesses(64 << 20, (0..1000).step_by(20)).is_empty());
        assert!(!guesses(100, scattered()).is_empty());
    }
}
