//! How much one edit may write. A short request can ask for a great many copies of a large
//! directory, so the size of the request bounds nothing.

use std::collections::{BTreeMap, HashMap};

use axum::http::StatusCode;
use serde::Deserialize;
use serde::de::{self, SeqAccess};

use super::edit::Edit;
use crate::manifest::{Dir, Node, Precondition, Source, path};
use crate::server::{Error, Result};

/// The most file tokens in a manifest, and the most groups of preconditions.
const MAX_FILES: usize = 2_000_000;
/// The most that the rows of one edit may weigh: [`MAX_FILES`] files with paths of 150 bytes.
const MAX_WEIGHT: usize = 512 << 20;
const ROW_WEIGHT: usize = 80;
const EXTENT_WEIGHT: usize = 32;

fn too_many() -> Error {
    let message = format!(
        "one request may write {MAX_FILES} files, whose paths and extents take {} MiB at most",
        MAX_WEIGHT >> 20
    );
    Error::Refused(StatusCode::PAYLOAD_TOO_LARGE, message)
}

/// Refuses a manifest of too many files before any memory goes to it.
pub fn check_manifest(text: &str) -> Result<()> {
    let is_file = |word: &&str| word.contains(':');
    if text.split(' ').filter(is_file).nth(MAX_FILES).is_some() { Err(too_many()) } else { Ok(()) }
}

/// Checks what `edit` would add to `current`, and returns its weight in bytes.
pub fn weigh(edit: &Edit, current: &Dir, sources: &HashMap<String, Dir>) -> Result<usize> {
    let mut scale = Scale(0);
    if let Some(whole) = &edit.whole {
        scale.add(0, &whole.tree.clone().into())?;
    }
    for (target, source) in edit.update.entries()? {
        let node = match source {
            Source::Delete => continue,
            Source::Current(path) => current.get(path),
            Source::Supplied(path) => edit.supplied.as_ref().and_then(|tree| tree.get(path)),
            Source::Collection { hash, path } => sources.get(hash).and_then(|tree| tree.get(path)),
        };
        scale.add_parents(target, current)?;
        scale.add(target.len(), &node.unwrap_or_else(|| Dir::default().into()))?;
    }
    for target in &edit.update.make_directories {
        scale.add_parents(target.trim_start_matches('/'), current)?;
    }
    Ok(scale.0)
}

struct Scale(usize);

impl Scale {
    fn put(&mut self, weight: usize) -> Result<()> {
        self.0 += weight;
        if self.0 > MAX_WEIGHT { Err(too_many()) } else { Ok(()) }
    }

    fn add(&mut self, path_len: usize, node: &Node) -> Result<()> {
        let xattrs = node.meta().xattrs.iter().flat_map(|xattrs| xattrs.iter());
        let xattrs: usize = xattrs.map(|(name, value)| name.len() + value.len()).sum();
        let extents = node.as_file().map_or(0, |file| file.extents.len());
        self.put(ROW_WEIGHT + path_len + xattrs + EXTENT_WEIGHT * extents)?;
        let mut children = node.as_dir().into_iter().flat_map(Dir::entries);
        children.try_for_each(|(name, child)| self.add(path_len + 1 + name.len(), child))
    }

    /// A new directory above several targets counts for each, but only with its name.
    fn add_parents(&mut self, target: &str, current: &Dir) -> Result<()> {
        let missing = path::ancestors(target).take_while(|dir| current.dir(dir).is_none());
        self.put(missing.map(str::len).sum())
    }
}

/// Groups of preconditions. An empty one takes three bytes to send and many more to hold.
#[derive(Default)]
pub struct Groups(pub Vec<BTreeMap<String, Precondition>>);

impl<'de> Deserialize<'de> for Groups {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> de::Visitor<'de> for Groups {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "at most {MAX_FILES} groups")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut groups: A) -> Result<Self, A::Error> {
        while let Some(group) = groups.next_element()? {
            self.0.push(group);
            if self.0.len() > MAX_FILES {
                return Err(de::Error::invalid_length(self.0.len(), &self));
            }
        }
        Ok(self)
    }
}
