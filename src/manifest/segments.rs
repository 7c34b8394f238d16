//! `replace_segments`: pointing extents at repacked copies of their bytes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::locator::decimal;
use super::{Digest, Dir, Extent, File, Locator, Node, UpdateError};

type Key = (Digest, u32, u32);

fn key(extent: &Extent) -> Key {
    (extent.block.id().md5, extent.offset, extent.len)
}

/// A checked `replace_segments` map.
pub struct Repack(HashMap<Key, Extent>);

impl Repack {
    pub fn parse(map: &BTreeMap<String, String>) -> Result<Self, UpdateError> {
        let entries = map.iter().map(|(old, new)| {
            let (old, new) = (parse_segment(old)?, parse_segment(new)?);
            if old.len != new.len {
                return Err(UpdateError::BadSegment("a replacement differs in length"));
            }
            if u64::from(new.offset) + u64::from(new.len) > u64::from(new.block.id().size) {
                return Err(UpdateError::BadSegment("a replacement reaches past its block's end"));
            }
            Ok((key(&old), new))
        });
        entries.collect::<Result<_, _>>().map(Self)
    }

    /// The entry of `replace_segments` that replaces `old` by `new`.
    pub fn entry(old: &Extent, new: &Extent) -> (String, String) {
        (
            format!("{} {} {}", old.block.id(), old.offset, old.len),
            format!("{} {} {}", new.block, new.offset, new.len),
        )
    }

    /// The blocks whose files may change.
    pub fn old_blocks(&self) -> impl Iterator<Item = Digest> {
        self.0.keys().map(|(md5, ..)| *md5)
    }

    pub fn new_blocks(&self) -> impl Iterator<Item = &Locator> {
        self.0.values().map(|extent| &*extent.block)
    }

    /// As in Arvados, a new block is left out altogether if any extent meant for it is gone.
    pub fn apply(&self, tree: &mut Dir) {
        let mut found = HashSet::new();
        let mut files = Vec::new();
        Node::from(tree.clone()).walk("", &mut |path, node| {
            let Node::File(file) = node else { return };
            let mut keys =
                file.extents.iter().map(key).filter(|key| self.0.contains_key(key)).peekable();
            if keys.peek().is_some() {
                found.extend(keys);
                files.push((path.to_owned(), file.clone()));
            }
        });
        let skipped: HashSet<_> = self
            .0
            .iter()
            .filter(|(key, _)| !found.contains(*key))
            .map(|(_, new)| new.block.id())
            .collect();
        for (path, File { extents, meta }) in files {
            let replaced = extents.iter().map(|old| {
                let new = self.0.get(&key(old)).filter(|new| !skipped.contains(&new.block.id()));
                new.unwrap_or(old).clone()
            });
            let file = Node::File(File { extents: replaced.collect(), meta });
            tree.insert(&path, file).expect("the walk found the file there");
        }
    }
}

fn parse_segment(text: &str) -> Result<Extent, UpdateError> {
    let mut words = text.split(' ');
    let mut parse = || {
        let block = Arc::new(words.next()?.parse().ok()?);
        let extent =
            Extent { block, offset: decimal(words.next()?)?, len: decimal(words.next()?)? };
        words.next().is_none().then_some(extent)
    };
    parse().ok_or(UpdateError::BadSegment("expected \"<locator with size> <offset> <length>\""))
}
