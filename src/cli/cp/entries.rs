//! What a copy consists of, and where each part of it goes.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use walkdir::WalkDir;

use super::local::is_partial_name;
use super::transfer::Transfer;
use crate::cli::place::Place;
use crate::commit::{Collections, is_reserved_name};
use crate::fs::SYMLINK_SUFFIX;
use crate::manifest::{Dir, Extent, Extents, Meta, Node, RECORD_FILE, path};

pub struct Entry {
    /// Where it goes. For a symlink this lacks the suffix that it has in a collection.
    pub path: String,
    pub meta: Meta,
    pub is_link: bool,
    pub data: Data,
}

pub enum Data {
    Dir,
    LocalFile(PathBuf, u64),
    LocalLink(Bytes),
    Stored(Extents),
}

impl Entry {
    pub fn len(&self) -> u64 {
        match &self.data {
            Data::Dir => 0,
            Data::LocalFile(_, len) => *len,
            Data::LocalLink(target) => target.len() as u64,
            Data::Stored(extents) => extents.size(),
        }
    }

    pub fn is_dir(&self) -> bool {
        matches!(self.data, Data::Dir)
    }

    /// Empty for what is local.
    pub fn extents(&self) -> &[Extent] {
        match &self.data {
            Data::Stored(extents) => extents,
            _ => &[],
        }
    }
}

pub struct Source {
    /// Empty if the source stands for its contents.
    name: String,
    origin: Origin,
}

enum Origin {
    Local { path: PathBuf, is_dir: bool },
    Stored { node: Node, is_link: bool },
}

impl Source {
    pub async fn find(place: &Place, collections: &Collections) -> anyhow::Result<Self> {
        match place {
            Place::Local(path) => {
                let is_dir = fs::metadata(path).with_context(|| format!("{path:?}"))?.is_dir();
                let is_contents = path.as_os_str().as_encoded_bytes().ends_with(b"/.");
                let name = path.file_name().filter(|_| !is_contents).unwrap_or_default();
                let name = name.to_str().with_context(|| format!("{path:?} is not UTF-8"))?;
                Ok(Self { name: name.into(), origin: Origin::Local { path: path.clone(), is_dir } })
            }
            Place::Stored(address) => {
                let tree = collections.open(&address.id).await?.tree().await?;
                let (parent, name) = path::split(&address.path);
                let link = || {
                    let (dir, marker) = (tree.dir(parent)?, [name, SYMLINK_SUFFIX].concat());
                    dir.child(&marker).filter(|node| link_name(dir, &marker, node).is_some())
                };
                let (node, is_link) = match (tree.get(&address.path), link()) {
                    (Some(node), _) => (node, false),
                    (None, Some(marker)) => (marker.clone(), true),
                    (None, None) => bail!("{address}: no such file or directory"),
                };
                let name = if address.spelling.ends_with("/.") { "" } else { name };
                ensure!(!name.is_empty() || node.as_dir().is_some(), "{address}: not a directory");
                Ok(Self { name: name.into(), origin: Origin::Stored { node, is_link } })
            }
            Place::New(_) => bail!("new:NAME can only be the destination"),
        }
    }

    fn is_dir(&self) -> bool {
        matches!(
            self.origin,
            Origin::Local { is_dir: true, .. } | Origin::Stored { node: Node::Dir(_), .. }
        )
    }

    pub fn is_link(&self) -> bool {
        matches!(self.origin, Origin::Stored { is_link: true, .. })
    }
}

pub struct Target {
    pub path: String,
    /// The sources go into it. Otherwise it becomes the copy of the only one.
    pub is_container: bool,
}

impl Target {
    /// Where a directory goes does not depend on what exists, or a second run would go elsewhere.
    pub fn new(path: &str, names_container: bool, is_dir: bool, sources: &[Source]) -> Self {
        let is_container = names_container || sources.len() > 1 || is_dir && !sources[0].is_dir();
        Self { path: path.to_owned(), is_container }
    }
}

/// Parents come first. What cannot be copied is reported and left out.
pub fn list(sources: &[Source], to: &Target, dereference: bool, transfer: &Transfer) -> Vec<Entry> {
    let mut listing = Listing { transfer, entries: Vec::new(), is_dir_at: HashMap::new() };
    for source in sources {
        let at = path::join(&to.path, if to.is_container { &source.name } else { "" });
        match &source.origin {
            Origin::Local { path, .. } => listing.add_local(path, &at, dereference),
            Origin::Stored { node, is_link } => listing.add_stored(node, at, *is_link),
        }
    }
    let mut entries = listing.entries;
    // A directory that only receives the copy keeps its own mode and time.
    entries.retain(|entry| !(entry.path == to.path && (to.is_container || to.path.is_empty())));
    transfer.expect(entries.iter().map(Entry::len).sum());
    entries
}

struct Listing<'a> {
    transfer: &'a Transfer,
    entries: Vec<Entry>,
    is_dir_at: HashMap<String, bool>,
}

impl Listing<'_> {
    fn add(&mut self, entry: Entry) -> anyhow::Result<()> {
        let (path, name) = (&entry.path, path::split(&entry.path).1);
        ensure!(
            !is_reserved_name(name) && !is_partial_name(name) && path != RECORD_FILE,
            "{path:?}: keepfs uses this name itself"
        );
        ensure!(path::leaves_room(path), "{path:?}: the path is too long for a collection");
        let earlier = self.is_dir_at.insert(path.clone(), entry.is_dir());
        ensure!(earlier.is_none_or(|is_dir| is_dir && entry.is_dir()), "two sources have {path:?}");
        self.entries.push(entry);
        Ok(())
    }

    fn add_stored(&mut self, node: &Node, at: String, is_link: bool) {
        let data = node.as_file().map_or(Data::Dir, |file| Data::Stored(file.extents.clone()));
        let added = self.add(Entry { path: at.clone(), meta: node.meta().clone(), is_link, data });
        let (Some(()), Some(dir)) = (self.transfer.check(added), node.as_dir()) else { return };
        for (name, child) in dir.entries().filter(|(name, _)| !is_reserved_name(name)) {
            let link = link_name(dir, name, child);
            self.add_stored(child, path::join(&at, link.unwrap_or(name)), link.is_some());
        }
    }

    fn add_local(&mut self, root: &Path, at: &str, dereference: bool) {
        let mut walk = WalkDir::new(root).follow_links(dereference).sort_by_file_name().into_iter();
        while let Some(found) = walk.next().filter(|_| !self.transfer.stop.is_cancelled()) {
            let found = found.map_err(|error| anyhow::anyhow!("{error}"));
            let Some(found) = self.transfer.check(found) else { continue };
            let follows = dereference || found.depth() == 0;
            let added = local_entry(root, found.path(), at, follows)
                .with_context(|| format!("{:?}", found.path()))
                .and_then(|entry| self.add(entry));
            if self.transfer.check(added).is_none() && found.file_type().is_dir() {
                walk.skip_current_dir();
            }
        }
    }
}

fn local_entry(root: &Path, file: &Path, at: &str, follows: bool) -> anyhow::Result<Entry> {
    let inner = file.strip_prefix(root)?.to_str().context("names in a collection must be UTF-8")?;
    let path = path::join(at, inner);
    let found = if follows { fs::metadata(file) } else { fs::symlink_metadata(file) }?;
    let data = match found.file_type() {
        kind if kind.is_dir() => Data::Dir,
        kind if kind.is_file() => {
            ensure!(!path.ends_with(SYMLINK_SUFFIX), "under this name it would become a symlink");
            Data::LocalFile(file.to_owned(), found.len())
        }
        kind if kind.is_symlink() => {
            Data::LocalLink(fs::read_link(file)?.into_os_string().into_vec().into())
        }
        _ => bail!("a collection cannot hold a device, a socket or a pipe"),
    };
    let mode = Some(found.mode() as u16 & 0o7777).filter(|_| !found.is_symlink());
    let meta = Meta { mode, ..Meta::modified_at(mtime_of(&found)) };
    Ok(Entry { path, meta, is_link: found.is_symlink(), data })
}

pub fn mtime_of(found: &Metadata) -> i64 {
    found.mtime().saturating_mul(1_000_000_000).saturating_add(found.mtime_nsec())
}

/// The name of the symlink that this entry of `dir` stands for, if it stands for one.
fn link_name<'a>(dir: &Dir, name: &'a str, node: &Node) -> Option<&'a str> {
    let link = name.strip_suffix(SYMLINK_SUFFIX)?;
    let is_target = (1..libc::PATH_MAX as u64).contains(&node.as_file()?.extents.size());
    (is_target && !matches!(link, "" | "." | "..") && dir.child(link).is_none()).then_some(link)
}
