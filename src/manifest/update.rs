//! `replace_files` with keepfs's extensions: the request, its checks and its effect on a tree.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use super::{Dir, Meta, Node, Precondition, is_portable_data_hash, path};

/// Arvados shows a collection's record under this name at its root, so no file can have it.
pub const RECORD_FILE: &str = ".arvados#collection";

/// The parameters of a collection update that edit its tree. Paths are absolute, as on the wire.
/// All but `replace_files` are extensions.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Update {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub replace_files: BTreeMap<String, String>,
    /// Groups that stand or fall apart. If a precondition of a group fails, the update does nothing
    /// to any path that the group names.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub preconditions: Vec<BTreeMap<String, Precondition>>,
    /// Made if missing, after deletions, and never emptied.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub make_directories: BTreeSet<String>,
    /// Patches, applied last. One for a missing path is dropped.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub attributes: BTreeMap<String, Meta>,
}

/// A value of `replace_files`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source<'a> {
    Delete,
    /// A path in the `manifest_text` of the request.
    Supplied(&'a str),
    /// A path in the collection before the update.
    Current(&'a str),
    Collection {
        hash: &'a str,
        path: &'a str,
    },
}

/// The part of a collection that an update reads or changes. With these paths and the directories
/// above them loaded, [`Update::apply`] does what it would do to the whole tree.
#[derive(Debug, Default)]
pub struct Footprint {
    /// Needed with all beneath them.
    pub subtrees: BTreeSet<String>,
    /// Needed alone.
    pub nodes: BTreeSet<String>,
}

/// The messages keep the phrases by which clients of Arvados tell these cases apart.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum UpdateError {
    #[error("invalid replace_files target: {0:?}")]
    BadTarget(String),
    #[error("replace_files: {inner:?} lies inside non-empty target {outer:?}")]
    NestedTarget { inner: String, outer: String },
    #[error("invalid source {0:?}: use \"\", or current/, manifest_text/ or a hash before a path")]
    BadSource(String),
    #[error("manifest_text would not be used: no replace_files entry refers to it")]
    UnusedManifest,
    #[error("replace_files: nonexistent source {0:?}")]
    MissingSource(String),
    #[error("replace_files: {0:?} leads through something that is not a directory")]
    ThroughFile(String),
    #[error("replace_files: the result would have paths past the limits beneath {0:?}")]
    TooDeep(String),
    #[error("the attributes of {0:?} have a bad mode or over {max} bytes", max = Meta::MAX_XATTR_BYTES)]
    BadAttributes(String),
    #[error("replace_segments: {0}")]
    BadSegment(&'static str),
}

impl<'a> Source<'a> {
    pub fn parse(text: &'a str) -> Result<Self, UpdateError> {
        let (kind, path) = text.split_once('/').unwrap_or((text, ""));
        let path = path.trim_matches('/');
        match kind {
            _ if text.is_empty() => Ok(Self::Delete),
            "manifest_text" => Ok(Self::Supplied(path)),
            "current" if text != kind => Ok(Self::Current(path)),
            hash if is_portable_data_hash(hash) => Ok(Self::Collection { hash, path }),
            _ => Err(UpdateError::BadSource(text.to_owned())),
        }
    }
}

fn relative(target: &str) -> Result<&str, UpdateError> {
    path::from_absolute(target).ok_or_else(|| UpdateError::BadTarget(target.to_owned()))
}

impl Update {
    pub fn is_empty(&self) -> bool {
        self.replace_files.is_empty()
            && self.preconditions.is_empty()
            && self.make_directories.is_empty()
            && self.attributes.is_empty()
    }

    /// The checked entries of `replace_files`, with relative targets.
    pub fn entries(&self) -> Result<Vec<(&str, Source<'_>)>, UpdateError> {
        let mut entries = Vec::with_capacity(self.replace_files.len());
        for (target, source) in &self.replace_files {
            let inner = relative(target)?;
            let mut outers = path::ancestors(inner).map(|outer| &target[..=outer.len()]);
            if let Some(outer) =
                outers.find(|outer| self.replace_files.get(*outer).is_some_and(|s| !s.is_empty()))
            {
                return Err(UpdateError::NestedTarget {
                    inner: target.clone(),
                    outer: outer.into(),
                });
            }
            entries.push((inner, Source::parse(source)?));
        }
        Ok(entries)
    }

    pub fn footprint(&self) -> Result<Footprint, UpdateError> {
        let mut footprint = Footprint::default();
        let mut must_be_absent = BTreeSet::new();
        for (target, precondition) in self.preconditions.iter().flatten() {
            let path = relative(target)?;
            match precondition {
                Precondition::Absent => must_be_absent.insert(path),
                Precondition::Directory => footprint.nodes.insert(path.to_owned()),
                _ => footprint.subtrees.insert(path.to_owned()),
            };
        }
        for (target, source) in self.entries()? {
            if !must_be_absent.contains(target) {
                footprint.subtrees.insert(target.to_owned());
            }
            if let Source::Current(path) = source {
                footprint.subtrees.insert(path.to_owned());
            }
        }
        for target in self.make_directories.iter().chain(self.attributes.keys()) {
            footprint.nodes.insert(relative(target)?.to_owned());
        }
        footprint.nodes.extend(must_be_absent.into_iter().map(str::to_owned));
        Ok(footprint)
    }

    /// Applies the update and returns the indexes of the groups that were refused. After an error
    /// the tree is as it was.
    ///
    /// `supplied` is the request's `manifest_text` unless that is empty, and `collections` holds
    /// each tree that a [`Source::Collection`] names.
    pub fn apply(
        &self,
        tree: &mut Dir,
        supplied: Option<&Dir>,
        collections: &HashMap<String, Dir>,
    ) -> Result<Vec<usize>, UpdateError> {
        let mut entries = self.entries()?;
        if supplied.is_some() && !entries.iter().any(|(_, s)| matches!(s, Source::Supplied(_))) {
            return Err(UpdateError::UnusedManifest);
        }
        let (refused, skipped) = self.check_preconditions(tree)?;
        entries.retain(|(target, _)| !skipped.contains(target));

        let empty = Dir::default();
        let replaces_root = entries.iter().any(|(target, _)| target.is_empty());
        let current = if replaces_root { &empty } else { &*tree };
        let mut next = current.clone();
        let mut additions = Vec::new();
        for (target, source) in entries {
            let through_file = |_| UpdateError::ThroughFile(path::absolute(target));
            let (from, path) = match source {
                Source::Delete => {
                    current.find(target).map_err(through_file)?;
                    next.remove(target);
                    continue;
                }
                Source::Current(path) => (Some(current), path),
                Source::Supplied(path) => (supplied.or(Some(&empty)), path),
                Source::Collection { hash, path } => (collections.get(hash), path),
            };
            let missing =
                || UpdateError::MissingSource(self.replace_files[&path::absolute(target)].clone());
            additions.push((target, from.and_then(|from| from.get(path)).ok_or_else(missing)?));
        }
        for target in &self.make_directories {
            let path = relative(target)?;
            if !skipped.contains(path) {
                check_addition(path, &Dir::default().into())?;
                next.make_dir(path).map_err(|_| UpdateError::ThroughFile(target.clone()))?;
            }
        }
        for (target, node) in additions {
            check_addition(target, &node)?;
            next.insert(target, node)
                .map_err(|_| UpdateError::ThroughFile(path::absolute(target)))?;
        }
        for (target, patch) in &self.attributes {
            let path = relative(target)?;
            if !patch.is_within_limits() {
                return Err(UpdateError::BadAttributes(target.clone()));
            } else if !skipped.contains(path) {
                next.set_meta(path, patch);
            }
        }
        *tree = next;
        Ok(refused)
    }

    /// The groups that fail, and the paths that they name.
    fn check_preconditions(&self, tree: &Dir) -> Result<(Vec<usize>, BTreeSet<&str>), UpdateError> {
        let (mut refused, mut skipped) = (Vec::new(), BTreeSet::new());
        for (index, group) in self.preconditions.iter().enumerate() {
            let paths =
                group.keys().map(|target| relative(target)).collect::<Result<Vec<_>, _>>()?;
            if !paths.iter().zip(group.values()).all(|(path, wanted)| wanted.holds(tree, path)) {
                refused.push(index);
                skipped.extend(paths);
            }
        }
        Ok((refused, skipped))
    }
}

fn check_addition(target: &str, node: &Node) -> Result<(), UpdateError> {
    if path::beneath(target, RECORD_FILE).is_some() {
        return Err(UpdateError::BadTarget(path::absolute(target)));
    }
    let mut fits = true;
    node.walk(target, &mut |path, _| fits &= path::is_within_limits(path));
    if fits { Ok(()) } else { Err(UpdateError::TooDeep(path::absolute(target))) }
}
