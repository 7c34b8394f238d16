//! Manifest text and portable data hashes, which are made only when somebody asks for them.
//!
//! A hash that a client is told is recorded with the collection's version. From then on an entry of
//! that version goes to the history when it changes, so the hash stays resolvable at the cost of
//! the changes.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use lru::LruCache;
use parking_lot::Mutex;

use super::access::Level;
use super::changes::Changes;
use super::entry::{self, load_tree, select_at};
use super::head::{Head, collection_id};
use super::kinds::{COLLECTIONS, Record, format_time};
use crate::manifest::{BlockId, Digest, Dir, Meta, map_locators, path, print_with};
use crate::server::db::{Session, sql};
use crate::server::signing::Signer;
use crate::server::{Caller, Error, Result, Server, compute};

/// About how many files the cached trees may hold beside the latest one.
const CACHED_FILES: i64 = 300_000;

/// About how many bytes of manifest a file takes.
const BYTES_PER_FILE: usize = 64;

/// How much a reply says of a collection. Each costs more than the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    #[default]
    Uuid,
    Record,
    Hash,
    Manifest,
}

/// A committed version of a collection's whole tree.
pub struct Snapshot {
    version: i64,
    files: i64,
    tree: Dir,
    printed: OnceLock<Printed>,
}

#[derive(Clone)]
pub struct Printed {
    text: Arc<String>,
    pub hash: String,
}

pub fn print_unsigned(tree: &Dir) -> Printed {
    let text = print_with(tree, &mut |out, locator| {
        let _ = write!(out, "{}", locator.id());
    });
    Printed {
        hash: format!("{}+{}", Digest::of(text.as_bytes()), text.len()),
        text: Arc::new(text),
    }
}

impl Snapshot {
    /// The snapshot of `head`, made from an earlier one if possible.
    async fn of(session: &mut Session, head: &Head, known: Option<Arc<Self>>) -> Result<Arc<Self>> {
        match known.filter(|known| head.knows_changes_since(known.version)) {
            Some(known) if known.version == head.version => Ok(known),
            Some(known) => {
                known.after(&Changes::since(session, head.id, known.version).await?, head)
            }
            None => Ok(Self::new(load_tree(session, head.id, head.version).await?, head)),
        }
    }

    fn new(tree: Dir, head: &Head) -> Arc<Self> {
        Arc::new(Self {
            version: head.version,
            files: head.file_count,
            tree,
            printed: OnceLock::new(),
        })
    }

    fn after(&self, changes: &Changes, head: &Head) -> Result<Arc<Self>> {
        let mut tree = self.tree.clone();
        changes.apply(&mut tree)?;
        Ok(Self::new(tree, head))
    }

    async fn printed(self: &Arc<Self>) -> Result<Printed> {
        let this = self.clone();
        let size =
            if self.printed.get().is_some() { 0 } else { self.files as usize * BYTES_PER_FILE };
        compute(size, move || this.printed.get_or_init(|| print_unsigned(&this.tree)).clone()).await
    }
}

/// The trees of the collections whose manifests were last asked for.
pub struct Snapshots(Mutex<LruCache<i64, Arc<Snapshot>>>);

impl Snapshots {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::new(256.try_into().expect("not zero"))))
    }

    /// Call before the session that will use it starts, so that it is not the newer of the two.
    pub(super) fn get(&self, collection: i64) -> Option<Arc<Snapshot>> {
        self.0.lock().get(&collection).cloned()
    }

    /// Call only once the version is committed.
    pub(super) fn keep(&self, collection: i64, snapshot: Option<Arc<Snapshot>>) {
        let Some(snapshot) = snapshot else { return };
        let mut cache = self.0.lock();
        if cache.get(&collection).is_none_or(|known| known.version < snapshot.version) {
            cache.put(collection, snapshot);
        }
        while cache.iter().skip(1).map(|(_, known)| known.files).sum::<i64>() > CACHED_FILES {
            cache.pop_lru();
        }
    }
}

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

pub async fn spelled_text(
    session: &mut Session,
    collection: i64,
    hash: &str,
) -> Result<Option<Arc<String>>> {
    let select =
        sql!("SELECT manifest FROM hashes WHERE hash = ? AND collection = ?", hash, collection);
    Ok(session.fetch_one(select).await?.get::<Option<String>>(0)?.map(Arc::new))
}

/// Finds out as much of one version's manifest as a reply needs.
pub struct Describer {
    pub detail: Detail,
    pub snapshot: Option<Arc<Snapshot>>,
    /// Without signatures.
    pub text: Option<Arc<String>>,
}

impl Describer {
    /// Saves asking the database for the changes that led to `head`.
    pub fn advance(&mut self, changes: &Changes, head: &Head) -> Result<()> {
        if let Some(known) =
            self.snapshot.as_ref().filter(|known| known.version + 1 == head.version)
        {
            self.snapshot = Some(known.after(changes, head)?);
        }
        Ok(())
    }

    async fn print(&mut self, session: &mut Session, head: &Head) -> Result<String> {
        let snapshot = Snapshot::of(session, head, self.snapshot.take()).await?;
        let Printed { text, hash } = snapshot.printed().await?;
        (self.snapshot, self.text) = (Some(snapshot), Some(text));
        Ok(hash)
    }

    /// If `head` has no hash and one is needed, the session must hold the collection's lock.
    pub async fn describe(&mut self, session: &mut Session, head: &mut Head) -> Result<()> {
        match &head.hash {
            None if self.detail >= Detail::Hash => {
                let hash = self.print(session, head).await?;
                record_hash(session, head, hash, None);
            }
            Some(hash) if self.detail == Detail::Manifest && self.text.is_none() => {
                self.text = spelled_text(session, head.id, hash).await?;
                if self.text.is_none() {
                    self.print(session, head).await?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Adds the manifest to `record` if it was asked for, signed unless there is no signer.
    pub async fn fill(self, record: &mut Record, signer: Option<Signer>) -> Result<()> {
        let Some(text) = self.text.filter(|_| self.detail == Detail::Manifest) else {
            return Ok(());
        };
        let text = compute(text.len(), move || match signer {
            Some(signer) => map_locators(&text, |out, locator| signer.write(out, locator)),
            None => Arc::unwrap_or_clone(text),
        });
        record.insert("manifest_text".into(), text.await?.into());
        record.insert("unsigned_manifest_text".into(), "".into());
        Ok(())
    }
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
    pub(super) fn describer(&self, uuid: &str, detail: Detail) -> Describer {
        let known = (detail >= Detail::Hash).then(|| self.snapshots.get(collection_id(uuid)));
        Describer { detail, snapshot: known.flatten(), text: None }
    }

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
            .push(super::access::OUTSIDE_TRASH)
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
            entry::load_into(
                &mut stored,
                &mut session,
                select_at(id, version, || entry::exactly(path)),
            )
            .await?;
            if stored.dir(path).is_some() {
                entry::load_into(
                    &mut stored,
                    &mut session,
                    select_at(id, version, || entry::beneath(path)),
                )
                .await?;
            }
        }
        let mut plain = Dir::default();
        plain.follow(&stored, crate::manifest::now_nanos());
        Ok(plain)
    }

    pub(in crate::server) async fn collection_by_hash(
        &self,
        caller: &Caller,
        hash: &str,
        detail: Detail,
    ) -> Result<Record> {
        let signer = self.signer(caller);
        let mut session = self.db.snapshot().await?;
        let Named { id, version, trash_at, .. } = self.resolve(&mut session, caller, hash).await?;
        let mut text = None;
        if detail == Detail::Manifest && version > 0 {
            text = spelled_text(&mut session, id, hash).await?;
        }
        if detail == Detail::Manifest && text.is_none() {
            let snapshot = match self.snapshots.get(id).filter(|known| known.version == version) {
                Some(known) => known,
                None => {
                    let tree = load_tree(&mut session, id, version).await?;
                    Arc::new(Snapshot {
                        version,
                        files: CACHED_FILES,
                        tree,
                        printed: OnceLock::new(),
                    })
                }
            };
            let printed = snapshot.printed().await?;
            if printed.hash != hash {
                return Err(Error::Damaged(format!("the files of {hash} have another hash")));
            }
            text = Some(printed.text);
        }
        drop(session);
        let mut record: Record =
            COLLECTIONS.columns.iter().map(|column| (column.name.into(), ().into())).collect();
        record.extend([
            ("kind".into(), COLLECTIONS.label().into()),
            ("etag".into(), "".into()),
            ("uuid".into(), hash.into()),
            ("portable_data_hash".into(), hash.into()),
            ("trash_at".into(), trash_at.map(format_time).into()),
            ("is_trashed".into(), false.into()),
            ("preserve_version".into(), false.into()),
        ]);
        for name in ["name", "owner_uuid", "current_version_uuid", "modified_by_user_uuid"] {
            record.insert(name.into(), "".into());
        }
        for name in ["file_count", "file_size_total", "version"] {
            record.insert(name.into(), 0.into());
        }
        let describer = Describer { detail, snapshot: None, text };
        describer.fill(&mut record, Some(signer.until(trash_at))).await?;
        Ok(record)
    }

    pub(in crate::server) async fn collection(
        &self,
        caller: &Caller,
        uuid: &str,
        detail: Detail,
        include_trash: bool,
    ) -> Result<Record> {
        let signer = self.signer(caller);
        let mut describer = self.describer(uuid, detail);
        let mut session = self.db.snapshot().await?;
        let mut head = Head::load(&mut session, uuid).await?;
        let mut trashed = head.require(&mut session, caller, Level::Read, include_trash).await?;
        let mut record = self.load_record(&mut session, caller, &COLLECTIONS, uuid).await?;
        if head.hash.is_none() && detail >= Detail::Hash {
            let hash = describer.print(&mut session, &head).await?;
            drop(session);
            self.snapshots.keep(head.id, describer.snapshot.clone());
            // The long work came before the lock, and is repeated only if an edit slipped in.
            let mut latest = self.describer(uuid, detail);
            let recorded = async {
                let mut transaction = self.db.write_locking(uuid).await?;
                let mut head = Head::load(&mut transaction, uuid).await?;
                let trashed =
                    head.require(&mut transaction, caller, Level::Read, include_trash).await?;
                latest.describe(&mut transaction, &mut head).await?;
                let record = self.load_record(&mut transaction, caller, &COLLECTIONS, uuid).await?;
                transaction.commit().await?;
                Ok::<_, Error>((head, trashed, record))
            };
            match recorded.await {
                Ok(recorded) => (describer, (head, trashed, record)) = (latest, recorded),
                // Reading goes on when the disk is full, though the hash cannot be looked up.
                Err(error) if error.status() == StatusCode::INSUFFICIENT_STORAGE => {
                    record.insert("portable_data_hash".into(), hash.into());
                }
                Err(error) => return Err(error),
            }
        } else {
            describer.describe(&mut session, &mut head).await?;
            drop(session);
        }
        self.snapshots.keep(head.id, describer.snapshot.take());
        describer.fill(&mut record, (!trashed).then(|| signer.until(head.trash_at))).await?;
        Ok(record)
    }
}
