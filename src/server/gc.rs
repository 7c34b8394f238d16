//! Garbage collection, beside running writers.
//!
//! A client can name a block only with a signature, and gets one only for a block that it has just
//! stored or that a collection names. So a block is garbage once nothing names it, and it was last
//! stored, and last lost a reference, longer ago than a signature lasts.

use std::collections::HashSet;
use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use futures::TryStreamExt;
use tokio::time::timeout;

use super::catalog::entry::blocks_in;
use super::catalog::records::log;
use super::catalog::step::release;
use super::db::{Row, SECOND, Session, Sql, now, sql};
use super::{Error, Result, Store};
use crate::manifest::{BlockId, Digest, map_locators};

/// Covers requests whose signatures were checked just in time, and clocks that differ.
const MARGIN: i64 = 3600 * SECOND;
/// A client that is further behind fetches the whole tree.
const REMOVALS_KEPT: i64 = 24 * 3600 * SECOND;
/// A host that crashed may ask about its last request when it is back.
const KEYS_KEPT: i64 = 30 * 24 * 3600 * SECOND;
/// How many blocks are removed at once.
const BATCH: usize = 64;
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30);
/// Well past the time in which a removal that was given up may yet take effect.
const MARKED_FOR: i64 = 300 * SECOND;

#[derive(Default)]
pub struct Collected {
    pub collections: u64,
    pub blocks: u64,
    pub bytes: u64,
}

impl fmt::Display for Collected {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { collections, blocks, bytes } = self;
        write!(
            formatter,
            "removed {collections} collections and {blocks} blocks ({})",
            ByteSize(*bytes)
        )
    }
}

/// Adds the blocks that the `node` columns of `select` name.
async fn add_nodes(
    blocks: &mut HashSet<BlockId>,
    session: &mut Session,
    select: Sql,
) -> Result<()> {
    let mut rows = session.stream(select).await?;
    while let Some(row) = rows.try_next().await? {
        blocks.extend(blocks_in(row.get(0)?)?);
    }
    Ok(())
}

/// A manifest that a client spelled can list blocks that none of its files uses.
async fn add_manifests(
    blocks: &mut HashSet<BlockId>,
    session: &mut Session,
    select: Sql,
) -> Result<()> {
    let mut rows = session.stream(select).await?;
    while let Some(row) = rows.try_next().await? {
        map_locators(row.get::<Option<&str>>(0)?.unwrap_or_default(), |_, locator| {
            blocks.insert(locator.id());
        });
    }
    Ok(())
}

/// The blocks that are named now or by an earlier hash, in the collections whose id meets `which`.
pub(super) async fn referenced(session: &mut Session, which: Sql) -> Result<HashSet<BlockId>> {
    let mut blocks = HashSet::new();
    for select in ["SELECT node FROM entries", "SELECT node FROM history"] {
        add_nodes(&mut blocks, session, sql!(select).append(which.clone())).await?;
    }
    add_manifests(&mut blocks, session, sql!("SELECT manifest FROM hashes").append(which)).await?;
    Ok(blocks)
}

impl Store {
    pub async fn collect_garbage(&self) -> Result<Collected> {
        let started = now();
        let select = sql!("SELECT longest_signature_ttl FROM store");
        let ttl = self.db.query().fetch_one(select).await?.get::<i64>(0)? * SECOND;
        let cutoff = started - ttl - ttl.min(MARGIN);
        let mut collected =
            Collected { collections: self.empty_trash().await?, ..Default::default() };
        self.forget_hashes(started - ttl).await?;
        for garbage in self.find_garbage(cutoff).await?.chunks(BATCH) {
            self.remove_blocks(garbage, cutoff, &mut collected).await?;
        }
        self.forget_changes(started - REMOVALS_KEPT).await?;
        self.db
            .execute(sql!("DELETE FROM releases WHERE created_at < ?", cutoff - ttl.min(MARGIN)))
            .await?;
        let old_keys =
            sql!("DELETE FROM idempotency_keys WHERE created_at < ?", started - KEYS_KEPT);
        self.db.execute(old_keys).await?;
        Ok(collected)
    }

    /// Deletes what is past its `delete_at`, with all that it holds. Returns how many collections.
    async fn empty_trash(&self) -> Result<u64> {
        let due = |statement| {
            let projects = sql!(
                "WITH RECURSIVE due (uuid) AS (
                     SELECT uuid FROM projects WHERE delete_at <= ?
                     UNION SELECT p.uuid FROM projects p JOIN due ON p.owner_uuid = due.uuid) ",
                now()
            );
            projects.append(statement)
        };
        let collections = || {
            due(sql!(
                "SELECT uuid, id, owner_uuid FROM collections
                 WHERE (delete_at <= ? OR owner_uuid IN (SELECT uuid FROM due))",
                now()
            ))
        };
        let mut deleted = 0;
        for candidate in self.db.query().fetch(collections()).await? {
            let uuid: &str = candidate.get(0)?;
            let mut transaction = self.db.write().await?;
            transaction.lock("projects");
            transaction.lock(uuid);
            let still_due = collections().append(sql!(" AND uuid = ?", uuid));
            let Some(row) = transaction.fetch_optional(still_due).await? else { continue };
            let which = sql!(" WHERE collection = ?", row.get::<i64>(1)?);
            let blocks = referenced(&mut transaction, which.clone()).await?;
            release(&mut transaction, blocks.into_iter().map(|block| block.md5));
            for table in
                ["entries", "history", "removals", "hashes", "first_uses", "idempotency_keys"]
            {
                transaction.defer(sql!("DELETE FROM ").push(table).append(which.clone()));
            }
            transaction.defer(sql!("DELETE FROM collections WHERE uuid = ?", uuid));
            transaction.defer(sql!("DELETE FROM links WHERE head_uuid = ?", uuid));
            log(
                &mut transaction,
                uuid,
                Some(serde_json::json!({"owner_uuid": row.get::<&str>(2)?})),
                None,
            );
            transaction.commit().await?;
            deleted += 1;
        }
        // From the leaves up, so that nothing is left without an owner.
        let leaves = "IN (SELECT uuid FROM due WHERE uuid NOT IN (SELECT owner_uuid FROM projects)
            AND uuid NOT IN (SELECT owner_uuid FROM collections))";
        loop {
            let mut transaction = self.db.write().await?;
            transaction.lock("projects");
            transaction.defer(due(sql!("DELETE FROM links WHERE head_uuid ").push(leaves)));
            let projects = due(sql!("DELETE FROM projects WHERE uuid ").push(leaves));
            if transaction.execute(projects).await? == 0 {
                return Ok(deleted);
            }
            transaction.commit().await?;
        }
    }

    /// Forgets the hashes that were found superseded before `time`, and the history that only they
    /// needed.
    async fn forget_hashes(&self, time: i64) -> Result<()> {
        let select = sql!(
            "SELECT DISTINCT c.uuid, c.id FROM hashes h JOIN collections c ON c.id = h.collection
             WHERE h.hash != coalesce(c.portable_data_hash, '') AND (retired_at IS NULL OR retired_at < ?)",
            time
        );
        for row in self.db.query().fetch(select).await? {
            let id: i64 = row.get(1)?;
            let mut transaction = self.db.write().await?;
            transaction.lock(row.get(0)?);
            transaction.defer(sql!(
                "UPDATE hashes SET retired_at = ? WHERE collection = ? AND retired_at IS NULL
                 AND hash != (SELECT coalesce(portable_data_hash, '') FROM collections WHERE id = ?)",
                now(),
                id,
                id
            ));
            let mut blocks = HashSet::new();
            let hashes = sql!(
                "DELETE FROM hashes WHERE collection = ? AND retired_at < ? RETURNING manifest",
                id,
                time
            );
            add_manifests(&mut blocks, &mut transaction, hashes).await?;
            let history = sql!(
                "DELETE FROM history WHERE collection = ? AND NOT EXISTS (
                     SELECT 1 FROM hashes h WHERE h.collection = history.collection
                     AND h.version >= history.version AND h.version < history.replaced_in)
                 RETURNING node",
                id
            );
            add_nodes(&mut blocks, &mut transaction, history).await?;
            release(&mut transaction, blocks.into_iter().map(|block| block.md5));
            transaction.defer(sql!(
                "UPDATE collections SET hashed_version =
                     (SELECT coalesce(max(version), 0) FROM hashes WHERE collection = ?) WHERE id = ?",
                id,
                id
            ));
            transaction.commit().await?;
        }
        Ok(())
    }

    async fn forget_changes(&self, time: i64) -> Result<()> {
        let select = sql!(
            "SELECT collection, max(version) FROM removals WHERE created_at < ? GROUP BY collection",
            time
        );
        for row in self.db.query().fetch(select).await? {
            let (id, version): (i64, i64) = (row.get(0)?, row.get(1)?);
            let mut transaction = self.db.write().await?;
            transaction.defer(sql!(
                "UPDATE collections SET horizon = ? WHERE id = ? AND horizon < ?",
                version,
                id,
                version
            ));
            transaction.defer(sql!(
                "DELETE FROM removals WHERE collection = ? AND version <= ?",
                id,
                version
            ));
            transaction.commit().await?;
        }
        Ok(())
    }

    async fn find_garbage(&self, cutoff: i64) -> Result<Vec<Digest>> {
        let mut session = self.db.snapshot().await?;
        let named = referenced(&mut session, Sql::default()).await?;
        let mut kept: HashSet<_> = named.into_iter().map(|block| block.md5).collect();
        let mut rows =
            session.stream(sql!("SELECT md5s FROM releases WHERE created_at >= ?", cutoff)).await?;
        while let Some(row) = rows.try_next().await? {
            kept.extend(row.get::<&[u8]>(0)?.as_chunks().0.iter().copied().map(Digest));
        }
        drop(rows);
        let rows =
            session.stream(sql!("SELECT md5 FROM blocks WHERE stored_at < ?", cutoff)).await?;
        let kept = &kept;
        let unless_kept = move |row: Row| async move {
            Ok(Some(row.digest(0)?).filter(|md5| !kept.contains(md5)))
        };
        rows.try_filter_map(unless_kept).try_collect().await
    }

    /// A block that was stored again meanwhile stays. The rest are marked before they are removed,
    /// and nobody writes a marked block to the volume, where a late removal would take it.
    async fn remove_blocks(
        &self,
        garbage: &[Digest],
        cutoff: i64,
        collected: &mut Collected,
    ) -> Result<()> {
        let marked_at = now();
        let until = marked_at + MARKED_FOR;
        let among = || sql!(" AND md5 IN ").append(Sql::tuple(garbage.iter().copied()));
        let mark = sql!(
            "UPDATE blocks SET removing_until = ? WHERE stored_at < ? AND coalesce(removing_until, 0) < ?",
            until,
            cutoff,
            marked_at
        );
        let mut transaction = self.db.write().await?;
        let marked = transaction.fetch(mark.append(among()).push(" RETURNING md5")).await?;
        transaction.commit().await?;
        let remove = |md5: Result<Digest>| async move {
            if now() > marked_at + MARKED_FOR / 4 {
                return Err(Error::Interrupted);
            }
            timeout(REMOVAL_TIMEOUT, self.volume.remove(md5?))
                .await
                .map_err(|_| Error::Interrupted)?
        };
        let md5s: Vec<_> = marked.iter().map(|row| row.digest(0)).collect();
        futures::future::try_join_all(md5s.into_iter().map(remove)).await?;

        let mut transaction = self.db.write().await?;
        let delete =
            sql!("DELETE FROM blocks WHERE removing_until = ? AND stored_at < ?", until, cutoff);
        for row in transaction.fetch(delete.append(among()).push(" RETURNING md5, size")).await? {
            transaction.defer(sql!("DELETE FROM first_uses WHERE md5 = ?", row.digest(0)?));
            collected.blocks += 1;
            collected.bytes += row.get::<i64>(1)? as u64;
        }
        transaction.defer(
            sql!("UPDATE blocks SET removing_until = NULL WHERE removing_until = ?", until)
                .append(among()),
        );
        transaction.commit().await
    }
}
