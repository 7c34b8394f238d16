//! How much one edit may write. A short request can ask for a great many copies of a large
//! directory, so the size of the request bounds nothing.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::BuildHasher;

use axum::http::StatusCode;
use serde::Deserialize;
use serde::de::{self, SeqAccess};

use super::edit::Edit;
use crate::manifest::{Dir, Node, Precondition, Source, Update, path};
use crate::server::{Error, Result};

/// The most file tokens in a manifest, and the most groups of preconditions.
const MAX_FILES: usize = 2_000_000;
/// The most that the rows of one edit may weigh: [`MAX_FILES`] files with paths of 150 bytes.
const MAX_WEIGHT: usize = 512 << 20;
const MAX_DIRECTORIES: usize = 500_000;
const MAX_DIRECTORY_BYTES: usize = 128 << 20;
const ROW_WEIGHT: usize = 80;
const EXTENT_WEIGHT: usize = 32;

fn too_many() -> Error {
    let message = format!(
        "one request may write {MAX_FILES} files, whose paths and extents take {} MiB at most",
        MAX_WEIGHT >> 20
    );
    Error::Refused(StatusCode::PAYLOAD_TOO_LARGE, message)
}

/// Counts the distinct directories above some paths, without building them.
#[derive(Default)]
struct Directories {
    seen: HashSet<u64>,
    bytes: usize,
}

/// A directory's hash and the length of its path.
type Place = (u64, usize);

impl Directories {
    fn add(&mut self, from: Place, dir: &str) -> Result<Place> {
        // What is deeper than this is refused later, with the right message.
        path::components(dir).take(path::MAX_DEPTH + 1).try_fold(from, |(parent, length), name| {
            let (hash, length) = (self.seen.hasher().hash_one((parent, name)), length + name.len() + 1);
            if self.seen.insert(hash) {
                self.bytes += length;
            }
            if self.seen.len() > MAX_DIRECTORIES || self.bytes > MAX_DIRECTORY_BYTES {
                let message = format!(
                    "one request may name {MAX_DIRECTORIES} directories, whose paths take {} MiB at most",
                    MAX_DIRECTORY_BYTES >> 20
                );
                return Err(Error::Refused(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            Ok((hash, length))
        })
    }
}

/// Refuses a manifest of too many files or directories before any memory goes to them.
pub fn check_manifest(text: &str) -> Result<()> {
    let (mut directories, mut files) = (Directories::default(), 0);
    let text =
        if text.contains("\\057") { Cow::Owned(text.replace("\\057", "/")) } else { text.into() };
    for line in text.lines() {
        let (stream, words) = line.split_once(' ').unwrap_or_default();
        let stream = directories.add(Place::default(), stream)?;
        for name in words.split(' ').filter_map(|word| word.splitn(3, ':').nth(2)) {
            directories.add(stream, path::split(name).0)?;
            files += 1;
            if files > MAX_FILES {
                return Err(too_many());
            }
        }
    }
    Ok(())
}

/// The same for the paths of an update.
pub fn check_update(update: &Update) -> Result<()> {
    let mut directories = Directories::default();
    update
        .make_directories
        .iter()
        .try_for_each(|dir| directories.add(Place::default(), dir).map(drop))?;
    let conditions = update.preconditions.iter().flat_map(BTreeMap::keys);
    let edits = update.replace_files.iter().flat_map(|(target, source)| [target, source]);
    let mut paths = edits.chain(update.attributes.keys()).chain(conditions);
    paths.try_for_each(|path| directories.add(Place::default(), path::split(path).0).map(drop))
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
        scale.add(target.len(), &node.unwrap_or_else(|| Dir::default().into()))?;
    }
    Ok(scale.0)
}

#[derive(Default)]
pub struct Scale(usize);

impl Scale {
    fn put(&mut self, weight: usize) -> Result<()> {
        self.0 += weight;
        if self.0 > MAX_WEIGHT { Err(too_many()) } else { Ok(()) }
    }

    pub fn add(&mut self, path_len: usize, node: &Node) -> Result<()> {
        let xattrs = node.meta().xattrs.iter().flat_map(|xattrs| xattrs.iter());
        let xattrs: usize = xattrs.map(|(name, value)| name.len() + value.len()).sum();
        let extents = node.as_file().map_or(0, |file| file.extents.len());
        self.put(ROW_WEIGHT + path_len + xattrs + EXTENT_WEIGHT * extents)?;
        let mut children = node.as_dir().into_iter().flat_map(Dir::entries);
        children.try_for_each(|(name, child)| self.add(path_len + 1 + name.len(), child))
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
