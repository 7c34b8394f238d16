//! The directory tree of a collection. It is persistent: a clone costs nothing, and shares all that
//! neither side changes afterwards.

use std::ops::Bound;
use std::sync::Arc;

use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use md5::{Digest as _, Md5};

use super::{Digest, Extents, Meta, path};

pub type Name = compact_str::CompactString;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct File {
    pub extents: Extents,
    pub meta: Meta,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    File(File),
    Dir(Arc<Dir>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dir {
    entries: OrdMap<Name, Node>,
    pub meta: Meta,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("a parent is a file, not a directory")]
pub struct NotADirectory;

/// One path at which two trees differ. A directory that only one has is a single difference; one
/// that both have is listed only if its own attributes differ.
#[derive(Clone, Debug)]
pub struct Difference {
    pub path: String,
    pub old: Option<Node>,
    pub new: Option<Node>,
}

impl From<Extents> for Node {
    fn from(extents: Extents) -> Self {
        Self::File(File { extents, meta: Meta::default() })
    }
}

impl From<Dir> for Node {
    fn from(dir: Dir) -> Self {
        Self::Dir(Arc::new(dir))
    }
}

impl Node {
    pub fn as_file(&self) -> Option<&File> {
        match self {
            Self::File(file) => Some(file),
            Self::Dir(_) => None,
        }
    }

    pub fn as_dir(&self) -> Option<&Dir> {
        match self {
            Self::File(_) => None,
            Self::Dir(dir) => Some(dir),
        }
    }

    pub fn meta(&self) -> &Meta {
        match self {
            Self::File(file) => &file.meta,
            Self::Dir(dir) => &dir.meta,
        }
    }

    fn meta_mut(&mut self) -> &mut Meta {
        match self {
            Self::File(file) => &mut file.meta,
            Self::Dir(dir) => &mut Arc::make_mut(dir).meta,
        }
    }

    /// Names this version of a file, or of a directory with all beneath it. Attributes play no part.
    pub fn tag(&self) -> Digest {
        let dir = match self {
            Self::File(file) => return file.extents.tag(),
            Self::Dir(dir) => dir,
        };
        let mut hash = Md5::new_with_prefix("/");
        for (name, node) in dir.entries() {
            hash.update(name);
            hash.update("/");
            hash.update(node.tag().0);
        }
        Digest(hash.finalize().into())
    }

    /// Visits this node, at `path`, and then all beneath it, parents first.
    pub fn walk(&self, path: &str, visit: &mut impl FnMut(&str, &Node)) {
        visit(path, self);
        for (name, node) in self.as_dir().into_iter().flat_map(Dir::entries) {
            node.walk(&path::join(path, name), visit);
        }
    }
}

impl Dir {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The entries in byte order of their names.
    pub fn entries(&self) -> impl Iterator<Item = (&Name, &Node)> {
        self.entries.iter()
    }

    pub fn entries_after(&self, name: &str) -> impl Iterator<Item = (&Name, &Node)> + use<'_> {
        self.entries.range::<_, Name>((Bound::Excluded(Name::from(name)), Bound::Unbounded))
    }

    pub fn child(&self, name: &str) -> Option<&Node> {
        self.entries.get(name)
    }

    /// The directory at `path`, which may be the root.
    pub fn dir(&self, path: &str) -> Option<&Dir> {
        path::components(path).try_fold(self, |dir, name| dir.child(name)?.as_dir())
    }

    pub fn file(&self, path: &str) -> Option<&File> {
        let (parent, name) = path::split(path);
        self.dir(parent)?.child(name)?.as_file()
    }

    /// What is at `path`, telling an absent path from one that leads through a file.
    pub fn find(&self, path: &str) -> Result<Option<Node>, NotADirectory> {
        if path.is_empty() {
            return Ok(Some(self.clone().into()));
        }
        let (parent, name) = path::split(path);
        let mut dir = self;
        for component in path::components(parent) {
            let Some(node) = dir.child(component) else { return Ok(None) };
            dir = node.as_dir().ok_or(NotADirectory)?;
        }
        Ok(dir.child(name).cloned())
    }

    pub fn get(&self, path: &str) -> Option<Node> {
        self.find(path).ok()?
    }

    /// The directory at `path`, made with its parents if need be.
    pub fn make_dir(&mut self, path: &str) -> Result<&mut Dir, NotADirectory> {
        path::components(path).try_fold(self, |dir, name| {
            match dir.child_or_insert(name, || Dir::default().into()) {
                Node::Dir(child) => Ok(Arc::make_mut(child)),
                Node::File(_) => Err(NotADirectory),
            }
        })
    }

    pub(super) fn child_or_insert(&mut self, name: &str, new: impl FnOnce() -> Node) -> &mut Node {
        self.entries.entry(name.into()).or_insert_with(new)
    }

    /// Puts `node` at `path` over whatever is there, making missing parents.
    pub fn insert(&mut self, path: &str, node: Node) -> Result<(), NotADirectory> {
        if path.is_empty() {
            *self = node.as_dir().ok_or(NotADirectory)?.clone();
        } else {
            let (parent, name) = path::split(path);
            self.make_dir(parent)?.entries.insert(name.into(), node);
        }
        Ok(())
    }

    /// Takes out what is at `path`, with all beneath it. The root cannot be removed.
    pub fn remove(&mut self, path: &str) -> Option<Node> {
        let (parent, name) = path::split(path);
        self.dir(parent)?.child(name)?;
        self.make_dir(parent).ok()?.entries.remove(name)
    }

    /// Patches the attributes at `path`, if anything is there.
    pub fn set_meta(&mut self, path: &str, patch: &Meta) {
        let (parent, name) = path::split(path);
        if path.is_empty() {
            self.meta.apply(patch);
        } else if self.dir(parent).is_some()
            && let Some(node) = self.make_dir(parent).ok().and_then(|dir| dir.entries.get_mut(name))
        {
            node.meta_mut().apply(patch);
        }
    }

    /// Visits every file beneath this directory.
    pub fn for_each_file(&self, visit: &mut impl FnMut(&File)) {
        for node in self.entries.values() {
            match node {
                Node::File(file) => visit(file),
                Node::Dir(dir) => dir.for_each_file(visit),
            }
        }
    }

    /// Where `new` differs from this tree. If one was made from the other, the cost is that of the
    /// changes.
    pub fn diff(&self, new: &Dir) -> Vec<Difference> {
        let mut differences = Vec::new();
        self.diff_at("", new, &mut differences);
        differences
    }

    fn diff_at(&self, at: &str, new: &Dir, out: &mut Vec<Difference>) {
        if self.meta != new.meta {
            let (old, new) = (Some(self.clone().into()), Some(new.clone().into()));
            out.push(Difference { path: at.to_owned(), old, new });
        }
        for item in self.entries.diff(&new.entries) {
            let (name, old, new) = match item {
                DiffItem::Add(name, new) => (name, None, Some(new)),
                DiffItem::Remove(name, old) => (name, Some(old), None),
                DiffItem::Update { old: (name, old), new: (_, new) } => {
                    (name, Some(old), Some(new))
                }
            };
            let path = path::join(at, name);
            match (old, new) {
                (Some(Node::Dir(old)), Some(Node::Dir(new))) => old.diff_at(&path, new, out),
                _ => out.push(Difference { path, old: old.cloned(), new: new.cloned() }),
            }
        }
    }

    /// Makes this tree hold the files of `fresh`, a newly parsed manifest. What is unchanged keeps
    /// its attributes and takes the new signatures; what changed gets `mtime`. Returns whether
    /// anything did.
    pub fn follow(&mut self, fresh: &Dir, mtime: i64) -> bool {
        let before = self.entries.clone();
        let mut listing_changed = false;
        for (name, theirs) in fresh.entries() {
            let ours = before.get(name);
            let node = match (ours, theirs) {
                (Some(Node::File(ours)), Node::File(theirs)) if ours.extents == theirs.extents => {
                    ours.extents.renew(&theirs.extents);
                    continue;
                }
                (_, Node::File(theirs)) => {
                    let mut file = ours.and_then(Node::as_file).cloned().unwrap_or_default();
                    file.extents = theirs.extents.clone();
                    file.meta.mtime = Some(mtime);
                    Node::File(file)
                }
                (_, Node::Dir(theirs)) => {
                    let ours = ours.and_then(Node::as_dir);
                    let mut dir = ours.cloned().unwrap_or_default();
                    if !dir.follow(theirs, mtime) && ours.is_some() {
                        continue;
                    }
                    dir.into()
                }
            };
            listing_changed |= self.entries.insert(name.clone(), node).is_none();
        }
        if self.len() > fresh.len() {
            listing_changed = true;
            for name in before.keys().filter(|name| fresh.child(name).is_none()) {
                self.entries.remove(name);
            }
        }
        if listing_changed {
            self.meta.mtime = Some(mtime);
        }
        !self.entries.ptr_eq(&before)
    }
}
