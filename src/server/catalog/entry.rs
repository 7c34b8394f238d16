//! A file or directory as a row.
//!
//! The key of `a/b/c` is `a FF b FF 00 c`. Neither byte occurs in a name, so a directory's entries,
//! and all beneath it, are each one range of keys, and a directory sorts before what it holds.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::manifest::{
    BlockId, Digest, Dir, Extent, Extents, File, Locator, Meta, Node, Xattrs, path,
};
use crate::server::db::{CHUNK, Row, Session, Sql, sql};
use crate::server::{Error, Result};

/// PostgreSQL cannot index long keys. Longer ones are cut here and end in a hash of the path.
const MAX_KEY: usize = 1024;
const DOWN: u8 = 0xff;
const LEAF: u8 = 0;

#[derive(Clone, Debug)]
pub struct Entry {
    pub path: String,
    pub meta: Meta,
    /// `None` for a directory.
    pub extents: Option<Extents>,
}

/// The `node` column, in postcard's encoding. A change here is a change of the store's format.
#[derive(Serialize, Deserialize)]
struct Stored<'a> {
    /// Set if the key was cut.
    path: Option<&'a str>,
    mtime: Option<i64>,
    mode: Option<u16>,
    xattrs: Option<Arc<Xattrs>>,
    extents: Option<Vec<StoredExtent>>,
}

/// The block's MD5 and size, the offset and the length.
type StoredExtent = ([u8; 16], u32, u32, u32);

fn prefix(dir: &str) -> Vec<u8> {
    path::components(dir).flat_map(|name| name.bytes().chain([DOWN])).collect()
}

pub fn key(path: &str) -> Vec<u8> {
    let (parent, name) = path::split(path);
    let mut key = prefix(parent);
    if !path.is_empty() {
        key.push(LEAF);
        key.extend(name.bytes());
    }
    if key.len() > MAX_KEY {
        key.truncate(MAX_KEY);
        key.extend(hex::encode(Sha256::digest(path)).bytes());
    }
    key
}

fn starting_with(mut prefix: Vec<u8>) -> Sql {
    prefix.truncate(MAX_KEY);
    let end = [&prefix[..], &[DOWN, DOWN]].concat();
    sql!(" AND path_key > ? AND path_key < ?", prefix, end)
}

/// The condition for all beneath `dir`; for a very long path, maybe more.
pub fn beneath(dir: &str) -> Sql {
    starting_with(prefix(dir))
}

/// The condition for the entries of `dir`; for a very long path, maybe more.
pub fn children_of(dir: &str) -> Sql {
    starting_with([prefix(dir), vec![LEAF]].concat())
}

pub fn exactly(path: &str) -> Sql {
    sql!(" AND path_key = ?", key(path))
}

pub fn select(collection: i64, condition: Sql) -> Sql {
    sql!("SELECT path_key, node, version FROM entries WHERE collection = ?", collection)
        .append(condition)
}

/// Makes the condition for the rows whose keys are given as `(?), (?), ...`.
pub fn among(session: &Session, collection: i64) -> impl Fn(Sql) -> Sql + use<> {
    // Before version 17, PostgreSQL reads a whole collection in place of a list of its keys if it
    // takes the collection for small, and keeps that plan. This form leaves it no choice.
    const BY_ADDRESS: &str = "ctid = ANY (ARRAY(SELECT
        (SELECT ctid FROM entries WHERE collection = ? AND path_key = column1) FROM (VALUES ";
    let (before, after) = match session.is_postgres() {
        true => (BY_ADDRESS, ") AS wanted))"),
        false => ("collection = ? AND path_key IN (", ")"),
    };
    move |keys| sql!(before, collection).append(keys).push(after)
}

pub fn select_paths<'a>(
    session: &Session,
    collection: i64,
    paths: impl IntoIterator<Item = &'a str>,
) -> Vec<Sql> {
    let keys: BTreeSet<_> = paths.into_iter().map(key).collect();
    let select = |keys: &[Vec<u8>]| {
        let keys = Sql::join(keys.iter().map(|key| Sql::tuple([&key[..]])), ", ");
        sql!("SELECT path_key, node, version FROM entries WHERE ")
            .append(among(session, collection)(keys))
    };
    Vec::from_iter(keys).chunks(CHUNK).map(select).collect()
}

pub fn select_since(collection: i64, version: i64) -> Sql {
    // The sum is how the index of versions spells it.
    sql!(
        "SELECT path_key, node FROM entries WHERE collection + 0 = ? AND version > ?",
        collection,
        version
    )
}

/// The entries, parents first, of the present version or of one that a hash names.
pub fn select_at(collection: i64, version: i64, condition: impl Fn() -> Sql) -> Sql {
    let present = sql!(
        "SELECT path_key, node FROM entries WHERE collection = ? AND version <= ?",
        collection,
        version
    );
    let former = sql!(
        "SELECT path_key, node FROM history WHERE collection = ? AND replaced_in > ? AND version <= ?",
        collection,
        version,
        version
    );
    Sql::join([present.append(condition()), former.append(condition())], " UNION ALL ")
        .push(" ORDER BY path_key")
}

pub async fn load_tree(session: &mut Session, collection: i64, version: i64) -> Result<Dir> {
    let mut tree = Dir::default();
    load_into(&mut tree, session, select_at(collection, version, Sql::default)).await?;
    Ok(tree)
}

pub async fn load_into(tree: &mut Dir, session: &mut Session, select: Sql) -> Result<()> {
    let mut rows = session.stream(select).await?;
    while let Some(row) = rows.try_next().await? {
        Entry::from_row(&row)?.put_into(tree)?;
    }
    Ok(())
}

fn damaged() -> Error {
    Error::Damaged("a row of a collection's files cannot be read".into())
}

/// The blocks that a `node` column names.
pub fn blocks_in(node: &[u8]) -> Result<impl Iterator<Item = BlockId> + use<>> {
    let stored: Stored = postcard::from_bytes(node).map_err(|_| damaged())?;
    Ok(stored
        .extents
        .into_iter()
        .flatten()
        .map(|(md5, size, ..)| BlockId { md5: Digest(md5), size }))
}

impl Entry {
    pub fn new(path: &str, node: &Node) -> Self {
        let extents = node.as_file().map(|file| file.extents.clone());
        Self { path: path.to_owned(), meta: node.meta().clone(), extents }
    }

    pub fn from_row(row: &Row) -> Result<Self> {
        let stored: Stored = postcard::from_bytes(row.get(1)?).map_err(|_| damaged())?;
        let path = match stored.path {
            Some(path) => Cow::Borrowed(path),
            None => {
                let bytes = row.get::<&[u8]>(0)?.iter().filter(|byte| **byte != LEAF);
                let bytes = bytes.map(|byte| if *byte == DOWN { b'/' } else { *byte });
                Cow::Owned(String::from_utf8(bytes.collect()).map_err(|_| damaged())?)
            }
        };
        let extent = |(md5, size, offset, len)| {
            let block = Arc::new(Locator::new(BlockId { md5: Digest(md5), size }, None));
            Extent { block, offset, len }
        };
        Ok(Self {
            path: path.into_owned(),
            meta: Meta { mtime: stored.mtime, mode: stored.mode, xattrs: stored.xattrs },
            extents: stored.extents.map(|extents| extents.into_iter().map(extent).collect()),
        })
    }

    /// The `path_key` and `node` columns.
    pub fn to_row(&self) -> (Vec<u8>, Vec<u8>) {
        let key = key(&self.path);
        let extent = |extent: &Extent| {
            let BlockId { md5, size } = extent.block.id();
            (md5.0, size, extent.offset, extent.len)
        };
        let stored = Stored {
            path: (key.len() > MAX_KEY).then_some(&self.path),
            mtime: self.meta.mtime,
            mode: self.meta.mode,
            xattrs: self.meta.xattrs.clone(),
            extents: self.extents.as_ref().map(|extents| extents.iter().map(extent).collect()),
        };
        (key, postcard::to_stdvec(&stored).expect("numbers, bytes and text always encode"))
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Digest> {
        self.extents.iter().flat_map(|extents| extents.iter()).map(|extent| extent.block.id().md5)
    }

    /// A directory keeps what it holds.
    pub(super) fn put_into(self, tree: &mut Dir) -> Result<()> {
        let Self { path, meta, extents } = self;
        match extents {
            Some(extents) => tree.insert(&path, Node::File(File { extents, meta })),
            None => tree.make_dir(&path).map(|dir| dir.meta = meta),
        }
        .map_err(|_| Error::Damaged(format!("{path:?} lies beneath a file")))
    }
}
