//! Creating and updating a collection, in one transaction that costs what it changes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use axum::http::StatusCode;
use bytes::Bytes;
use futures::TryStreamExt;

use super::access::Level;
use super::hashes::record_hash;
use super::head::{Head, collection_id};
use super::kinds::{COLLECTIONS, Record};
use super::manifests::Detail;
use super::part::Part;
use super::records::{Attributes, log};
use super::step::Step;
use super::{idempotency, limits, stock};
use crate::manifest::{BlockId, Dir, Footprint, Meta, Repack, Source, Update, now_nanos, path};
use crate::server::db::{Session, Sql, now, sql};
use crate::server::{Caller, Error, Result, Server, blocks, compute, ids};

/// A request to change a collection. The caller is known to have a right to each block in it.
#[derive(Default)]
pub struct Edit {
    pub update: Update,
    /// The tree that `manifest_text/` sources refer to.
    pub supplied: Option<Dir>,
    /// A supplied file gets the mode and extended attributes of the one that it replaces.
    pub keeps_attributes: bool,
    /// Takes the place of all that is there.
    pub whole: Option<Whole>,
    pub repack: Option<Repack>,
    /// Small blocks to store with the commit.
    pub blocks: Vec<(BlockId, Bytes)>,
    /// If all of it is refused, its blocks are not worth a disk flush.
    pub is_tentative: bool,
    pub attributes: Attributes,
    /// The hash that the collection must have before or after.
    pub expected_hash: Option<String>,
    /// A condition in SQL. If it holds under the collection's lock, the edit is refused with 423.
    pub guard: Option<Sql>,
    pub include_trash: bool,
    pub idempotency_key: Option<String>,
    pub changes_since: Option<i64>,
    pub detail: Detail,
}

/// A manifest that is kept to the letter.
pub struct Whole {
    pub tree: Dir,
    /// Without signatures.
    pub text: Arc<String>,
    pub hash: String,
}

pub struct Outcome {
    /// The indexes of the groups of preconditions that failed.
    pub refused: Vec<usize>,
    pub replayed: bool,
    pub changes: Option<String>,
    pub record: Record,
}

impl Edit {
    /// Whether it asks for no change.
    fn is_empty(&self) -> bool {
        self.update.is_empty()
            && self.whole.is_none()
            && self.repack.is_none()
            && self.attributes.values.is_empty()
    }

    fn footprint(&self) -> Result<Footprint> {
        limits::check_update(&self.update)?;
        let mut footprint = self.update.footprint()?;
        if self.whole.is_some() {
            footprint.subtrees.insert(String::new());
        }
        Ok(footprint)
    }

    /// What the edit does to `old`, and the groups of preconditions that it refuses.
    fn plan(
        &self,
        old: &Dir,
        sources: &HashMap<String, Dir>,
        create: bool,
        stock: bool,
    ) -> Result<(Step, Vec<usize>)> {
        let mtime = now_nanos();
        let mut new = old.clone();
        if let Some(whole) = &self.whole {
            new.follow(&whole.tree, mtime);
        }
        let refused =
            self.update.apply(&mut new, self.supplied.as_ref(), sources).map_err(|error| {
                if stock { stock::update_error(error, &self.update, old) } else { error.into() }
            })?;
        if self.keeps_attributes {
            for (target, source) in self.update.entries()? {
                if let (Source::Supplied(_), Some(replaced)) = (source, old.file(target)) {
                    new.set_meta(target, &Meta { mtime: None, ..replaced.meta.clone() });
                }
            }
        }
        if let Some(repack) = &self.repack {
            repack.apply(&mut new);
        }
        if create {
            // This gives the root its row.
            new.meta.mtime.get_or_insert(mtime);
        }
        let has_own_time = |dir: &str| {
            self.update
                .attributes
                .get(&path::absolute(dir))
                .is_some_and(|meta| meta.mtime.is_some())
        };
        Ok((Step::between(old, &new, mtime, has_own_time), refused))
    }
}

impl Server {
    pub async fn create_collection(&self, caller: &Caller, edit: Edit) -> Result<Outcome> {
        self.commit(caller, &self.new_uuid(ids::COLLECTION), edit, true)
            .await
            .map_err(blocks::explain_collision)
    }

    /// Checks the caller's permission, and applies the edit as one transaction.
    pub async fn edit_collection(
        &self,
        caller: &Caller,
        uuid: &str,
        edit: Edit,
    ) -> Result<Outcome> {
        self.commit(caller, uuid, edit, false).await.map_err(blocks::explain_collision)
    }

    async fn commit(
        &self,
        caller: &Caller,
        uuid: &str,
        mut edit: Edit,
        create: bool,
    ) -> Result<Outcome> {
        let signer = self.signer(caller);
        let id = collection_id(uuid);
        let footprint = edit.footprint()?;
        let sources = self.sources(caller, &edit.update).await?;
        let is_fence = edit.is_empty();
        let mut attributes = std::mem::take(&mut edit.attributes);
        let edit = Arc::new(edit);
        let key = edit.idempotency_key.as_deref();
        let mut reads = vec![Head::select_with(uuid, edit.guard.clone())?];
        reads.extend(key.map(|key| idempotency::select(id, key)));
        reads.extend(Part::select(&self.db.query(), id, &footprint));

        let mut transaction = self.db.write_locking(uuid).await?;
        if create {
            let attributes = std::mem::take(&mut attributes);
            self.save_record(&mut transaction, caller, &COLLECTIONS, uuid, None, attributes)
                .await?;
        }
        let mut rows = transaction.fetch_each(reads).await?.into_iter();
        let head_rows = rows.next().unwrap_or_default();
        let mut head = Head::from_rows(uuid, &head_rows)?;
        let used_key = key.and_then(|_| rows.next()?.pop());
        let include_trash = create || edit.include_trash;
        let mut trashed =
            head.require(&mut transaction, caller, Level::Write, include_trash).await?;
        if Head::condition_held(&head_rows[0])? {
            return Err(Error::Refused(StatusCode::LOCKED, "the path is locked".into()));
        }
        let before = head.clone();
        let earlier =
            used_key.map(|row| idempotency::earlier_answer(&row, is_fence)).transpose()?;
        // Arvados puts the hash in each event.
        let needs_hash = self.stock || edit.expected_hash.is_some();
        let detail = if needs_hash { edit.detail.max(Detail::Hash) } else { edit.detail };
        let mut describer = self.describer(uuid, detail);

        let (mut step, mut refused) = (Step::default(), Vec::new());
        let mut changed = false;
        if earlier.is_none() {
            let mut part = Part::load(&mut transaction, &head, &footprint, rows.collect()).await?;
            if let Some(repack) = &edit.repack {
                part.add_users(&mut transaction, &head, repack).await?;
            }
            let size = limits::weigh(&edit, &part.tree, &sources)?;
            let (planned, stock) = (edit.clone(), self.stock);
            (step, refused) =
                compute(size, move || planned.plan(&part.tree, &sources, create, stock)).await??;
            let spelled = edit.whole.as_ref().filter(|_| edit.repack.is_none());
            if !step.is_empty()
                || spelled.is_some_and(|whole| Some(&whole.hash) != head.hash.as_ref())
            {
                changed = true;
                step.store(&mut transaction, &mut head, &part.hashed).await?;
                save_head(&mut transaction, caller, &mut head, step.changes_content);
                describer.advance(&step.changes, &head)?;
                if let Some(Whole { text, hash, .. }) = spelled {
                    record_hash(&mut transaction, &mut head, hash.clone(), Some(text));
                    describer.text = Some(text.clone());
                }
            }
            if !attributes.values.is_empty() {
                changed = true;
                let old = self.load_record(&mut transaction, caller, &COLLECTIONS, uuid).await?;
                self.save_record(
                    &mut transaction,
                    caller,
                    &COLLECTIONS,
                    uuid,
                    Some(&old),
                    attributes,
                )
                .await?;
                head = Head::load(&mut transaction, uuid).await?;
                trashed = head.require(&mut transaction, caller, Level::Write, true).await?;
            }
            if let Some(key) = key {
                transaction.defer(idempotency::insert(id, key, (!is_fence).then_some(&refused)));
            }
        }
        let is_void = edit.is_tentative && refused.len() == edit.update.preconditions.len();
        let blocks = if is_void { &[] } else { &edit.blocks[..] };
        blocks::store_inline(&mut transaction, blocks).await?;
        describer.describe(&mut transaction, &mut head).await?;
        if edit.expected_hash.is_some()
            && ![&before.hash, &head.hash].contains(&&edit.expected_hash)
        {
            return Err(Error::invalid("portable_data_hash does not match the computed hash"));
        }
        if changed {
            let old = (!create).then(|| before.summary(self.stock));
            log(&mut transaction, uuid, old, Some(head.summary(self.stock)));
        }
        let mut record = match edit.detail {
            Detail::Uuid => Record::from_iter([
                ("uuid".into(), uuid.into()),
                ("kind".into(), COLLECTIONS.label().into()),
            ]),
            _ => self.load_record(&mut transaction, caller, &COLLECTIONS, uuid).await?,
        };
        transaction.commit().await?;
        self.metrics.commits.inc_by(changed.into());
        self.metrics.bytes_stored.inc_by(blocks.iter().map(|(id, _)| u64::from(id.size)).sum());
        self.snapshots.keep(id, describer.snapshot.take());

        let signer = signer.until(head.trash_at);
        let changes = match edit.changes_since.filter(|_| !trashed) {
            Some(since) if since == before.version => {
                Some(step.changes.to_text(head.version, &signer))
            }
            Some(since) => {
                Some(self.changes(caller, uuid, Some(since)).await?.try_collect().await?)
            }
            None => None,
        };
        describer.fill(&mut record, (!trashed).then_some(signer)).await?;
        let earlier = earlier.flatten();
        Ok(Outcome {
            replayed: earlier.is_some(),
            refused: earlier.unwrap_or(refused),
            changes,
            record,
        })
    }

    /// What the update takes from each collection that it names by hash.
    async fn sources(&self, caller: &Caller, update: &Update) -> Result<HashMap<String, Dir>> {
        let mut wanted = HashMap::<_, BTreeSet<_>>::new();
        for (_, source) in update.entries()? {
            if let Source::Collection { hash, path } = source {
                wanted.entry(hash).or_default().insert(path);
            }
        }
        let (mut trees, mut scale) = (HashMap::new(), limits::Scale::default());
        for (hash, paths) in wanted {
            let tree = self.part_of_hash(caller, hash, &paths).await?;
            scale.add(0, &tree.clone().into())?;
            trees.insert(hash.to_owned(), tree);
        }
        Ok(trees)
    }
}

fn save_head(transaction: &mut Session, caller: &Caller, head: &mut Head, changes_content: bool) {
    if changes_content {
        head.hash = None;
    }
    transaction.defer(sql!(
        "UPDATE collections SET tree_version = ?, portable_data_hash = ?, file_count = ?,
             file_size_total = ?, modified_at = ?, modified_by_user_uuid = ? WHERE id = ?",
        head.version,
        head.hash.as_deref(),
        head.file_count,
        head.file_size_total,
        now(),
        &caller.user_uuid,
        head.id
    ));
}
