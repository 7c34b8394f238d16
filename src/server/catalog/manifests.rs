//! Manifest text and portable data hashes, which are made only when somebody asks for them.

use std::sync::Arc;

use axum::http::StatusCode;
use tokio::task::spawn_blocking;

use super::access::Level;
use super::changes::Changes;
use super::entry::load_tree;
use super::hashes::{Named, record_hash, spelled_text};
use super::head::{Head, collection_id};
use super::kinds::{COLLECTIONS, Record, format_time};
use super::snapshots::{Printed, Snapshot, print_unsigned};
use crate::manifest::map_locators;
use crate::server::db::Session;
use crate::server::signing::Signer;
use crate::server::{Caller, Error, Result, Server, compute};

/// How much a reply says of a collection. Each costs more than the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    #[default]
    Uuid,
    Record,
    Hash,
    Manifest,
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

impl Server {
    pub(super) fn describer(&self, uuid: &str, detail: Detail) -> Describer {
        let known = (detail >= Detail::Hash).then(|| self.snapshots.get(collection_id(uuid)));
        Describer { detail, snapshot: known.flatten(), text: None }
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
            let printed = match self.snapshots.get(id).filter(|known| known.version == version) {
                Some(known) => known.printed().await?,
                None => {
                    let tree = load_tree(&mut session, id, version).await?;
                    spawn_blocking(move || print_unsigned(&tree)).await?
                }
            };
            if printed.hash != hash {
                return Err(Error::Damaged(format!("the files of {hash} have another hash")));
            }
            text = Some(printed.text);
        }
        drop(session);
        let mut record: Record =
            COLLECTIONS.columns().map(|column| (column.name.into(), ().into())).collect();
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
