//! The versions of collections that portable data hashes name.
//!
//! A hash that a client is told is recorded with the collection's version. From then on an entry of
//! that version goes to the history when it changes, so the hash stays resolvable at the cost of
//! the changes.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::access::OUTSIDE_TRASH;
use super::entry::{self, load_into, select_at};
use super::head::Head;
use super::kinds::COLLECTIONS;
use crate::manifest::{BlockId, Dir, Meta, now_nanos, path};
use crate::server::db::{Session, sql};
use crate::server::{Caller, Error, Result, Server};

/// Records that the present version of a collection has `hash`.
pub fn record_hash(transaction: &mut Session, head: &mut Head, hash: String, text: Option<&str>) {
    transaction.defer(sql!(
        "INSERT INTO hashes (hash, collection, version, manifest) VALUES (?, ?, ?, ?)
         ON CONFLICT (hash, collection) DO UPDATE SET version = excluded.version, retired_at = NULL,
             manifest = coalesce(excluded.manifest, hashes.manifest)",
        &hash,
        head.id,
        head.version,
        text
    ));
    transaction.defer(sql!(
        "UPDATE collections SET portable_data_hash = ?, hashed_version = ? WHERE id = ?",
        &hash,
        head.version,
        head.id
    ));
    (head.hash, head.hashed_version) = (Some(hash), head.version);
}

/// The manifest as a client wrote it, if the hash came from one.
pub async fn spelled_text(
    session: &mut Session,
    collection: i64,
    hash: &str,
) -> Result<Option<Arc<String>>> {
    let select =
        sql!("SELECT manifest FROM hashes WHERE hash = ? AND collection = ?", hash, collection);
    Ok(session.fetch_one(select).await?.get::<Option<String>>(0)?.map(Arc::new))
}

/// The version of a collection that a hash names.
pub struct Named {
    pub id: i64,
    pub version: i64,
    /// How many the collection has now.
    pub files: i64,
    created_at: i64,
    pub trash_at: Option<i64>,
}

impl Named {
    /// A hash covers no attributes, so all its entries show the same.
    pub fn meta(&self) -> Meta {
        Meta::modified_at(self.created_at * 1000)
    }
}

impl Server {
    /// Finds a hash among the collections that the caller may read.
    pub(super) async fn resolve(
        &self,
        session: &mut Session,
        caller: &Caller,
        hash: &str,
    ) -> Result<Named> {
        if hash == BlockId::EMPTY.to_string() {
            return Ok(Named { id: 0, version: 0, files: 0, created_at: 0, trash_at: None });
        }
        let select = self
            .with_reach(caller)
            .append(sql!(
                "SELECT id, h.version, created_at, trash_at, file_count
                 FROM hashes h JOIN collections t ON id = h.collection WHERE h.hash = ? AND ",
                hash
            ))
            .push(COLLECTIONS.readable)
            .push(OUTSIDE_TRASH)
            .push(" ORDER BY trash_at DESC NULLS FIRST, created_at LIMIT 1");
        let row = session.fetch_optional(select).await?.ok_or_else(|| Error::not_found(hash))?;
        Ok(Named {
            id: row.get(0)?,
            version: row.get(1)?,
            created_at: row.get(2)?,
            trash_at: row.get(3)?,
            files: row.get(4)?,
        })
    }

    /// What is at and beneath `paths` in the tree that a hash names, without attributes.
    pub(super) async fn part_of_hash(
        &self,
        caller: &Caller,
        hash: &str,
        paths: &BTreeSet<&str>,
    ) -> Result<Dir> {
        let mut session = self.db.snapshot().await?;
        let Named { id, version, .. } = self.resolve(&mut session, caller, hash).await?;
        let mut stored = Dir::default();
        for path in
            paths.iter().filter(|path| !path::ancestors(path).any(|dir| paths.contains(dir)))
        {
            let node = select_at(id, version, || entry::exactly(path));
            load_into(&mut stored, &mut session, node).await?;
            if stored.dir(path).is_some() {
                let beneath = select_at(id, version, || entry::beneath(path));
                load_into(&mut stored, &mut session, beneath).await?;
            }
        }
        let mut plain = Dir::default();
        plain.follow(&stored, now_nanos());
        Ok(plain)
    }
}
