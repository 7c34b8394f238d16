//! Copying an embedded store to PostgreSQL and another volume.

use futures::{StreamExt, TryStreamExt, stream};

use super::check::PARALLEL;
use crate::manifest::BlockId;
use crate::server::db::{Arg, Session, Sql, sql};
use crate::server::gc::referenced;
use crate::server::{Error, Location, Result, Store, Volume};

/// Each table that outlives a server, with the type of each column: integer, text or bytes.
const TABLES: [(&str, &str, &str); 14] = [
    (
        "store",
        "cluster_id, signing_key, first_user, first_token, default_collection,
         longest_signature_ttl, collected_at",
        "tbtttii",
    ),
    ("users", "uuid, username, email, created_at", "ttti"),
    ("api_tokens", "uuid, owner_uuid, secret_hash, created_at, expires_at", "ttbii"),
    (
        "projects",
        "uuid, owner_uuid, created_at, modified_at, modified_by_user_uuid, name, description,
         properties, trash_at, delete_at, group_class",
        "ttiittttiit",
    ),
    (
        "links",
        "uuid, owner_uuid, created_at, modified_at, modified_by_user_uuid, name, properties,
         link_class, head_uuid, tail_uuid",
        "ttiitttttt",
    ),
    (
        "collections",
        "id, uuid, owner_uuid, created_at, modified_at, modified_by_user_uuid, name, description,
         properties, trash_at, delete_at, replication_desired, storage_classes_desired,
         preserve_version, file_count, file_size_total, portable_data_hash, tree_version,
         hashed_version, horizon",
        "ittiittttiiitiiitiii",
    ),
    ("entries", "collection, path_key, version, node", "ibib"),
    ("history", "collection, replaced_in, path_key, version, node", "iibib"),
    ("removals", "collection, version, created_at, paths", "iiib"),
    ("hashes", "hash, collection, version, retired_at, manifest", "tiiit"),
    ("first_uses", "md5, collection, version", "bii"),
    ("idempotency_keys", "collection, name, created_at, refused", "itit"),
    ("blocks", "md5, size, crc, stored_at, bytes", "biiib"),
    ("releases", "created_at, md5s", "ib"),
];

const BATCH_ROWS: usize = 500;
const BATCH_BYTES: usize = 8 << 20;

impl Store {
    /// Copies this store to `to`, which must hold none, and leaves it as it is. The copy becomes a
    /// store in one step at the end, so one that was cut short can be started again.
    pub async fn copy_to(&self, to: &Location) -> Result<()> {
        let Some(presence) = &self.presence else {
            return Err(Error::Setup("only a store on SQLite can be moved".into()));
        };
        if presence.try_lock().is_err() {
            return Err(Error::Setup(
                "the store is in use: stop its servers and mounts first".into(),
            ));
        }
        let volume = to.volume()?;
        let (db, _) = to.database(true).await?;
        if db.query().fetch_optional(sql!("SELECT cluster_id FROM store")).await?.is_some() {
            return Err(Error::Setup("the new database already holds a store".into()));
        }
        volume.require_unclaimed().await?;
        self.copy_blocks(&volume).await?;
        let (mut source, mut target) = (self.db.snapshot().await?, db.write().await?);
        for table in TABLES {
            copy_table(&mut source, &mut target, table).await?;
        }
        target.commit().await?;
        db.close().await;
        Store::open(to).await?.close().await;
        Ok(())
    }

    async fn copy_blocks(&self, volume: &Volume) -> Result<()> {
        let named = referenced(&mut self.db.snapshot().await?, Sql::default()).await?;
        let rows =
            self.db.query().fetch(sql!("SELECT md5, size FROM blocks WHERE bytes IS NULL")).await?;
        stream::iter(rows)
            .map(async |row| {
                let id = BlockId { md5: row.digest(0)?, size: row.get::<i64>(1)? as u32 };
                match async { self.read_block(id).await?.try_collect().await }.await {
                    Ok(chunks) => volume.write(id.md5, chunks).await,
                    // An upload that was cut short leaves a row and no bytes.
                    Err(Error::Refused(..) | Error::Corrupt(_)) if !named.contains(&id) => Ok(()),
                    Err(error) => Err(error),
                }
            })
            .buffer_unordered(PARALLEL)
            .try_collect()
            .await
    }
}

async fn copy_table(
    source: &mut Session,
    target: &mut Session,
    (table, columns, types): (&'static str, &'static str, &'static str),
) -> Result<()> {
    let mut rows =
        source.stream(sql!("SELECT ").push(columns).push(" FROM ").push(table)).await?.fuse();
    loop {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < BATCH_ROWS
            && bytes < BATCH_BYTES
            && let Some(row) = rows.try_next().await?
        {
            let value = |(column, of)| match of {
                b'i' => row.get(column).map(Arg::Int),
                b't' => row.get(column).map(Arg::Text),
                _ => row.get(column).map(Arg::Bytes),
            };
            let values = types.bytes().enumerate().map(value).collect::<Result<Vec<_>>>()?;
            bytes += values.iter().map(Arg::size).sum::<usize>();
            batch.push(Sql::tuple(values));
        }
        if batch.is_empty() {
            return Ok(());
        }
        let insert = sql!("INSERT INTO ").push(table).push(" (").push(columns).push(") VALUES ");
        target.execute(insert.append(Sql::join(batch, ", "))).await?;
    }
}
