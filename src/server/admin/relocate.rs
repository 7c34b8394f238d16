//! Copying an embedded store to PostgreSQL and another volume.

use futures::{StreamExt, TryStreamExt, stream};

use super::check::PARALLEL;
use crate::manifest::BlockId;
use crate::server::db::{Arg, Session, Sql, sql};
use crate::server::gc::referenced;
use crate::server::{Error, Location, Result, Store, Volume};

/// Those that outlive a server. Each has the same columns, in the same order, in both databases.
const TABLES: [&str; 14] = [
    "store",
    "users",
    "api_tokens",
    "projects",
    "links",
    "collections",
    "entries",
    "history",
    "removals",
    "hashes",
    "first_uses",
    "idempotency_keys",
    "blocks",
    "releases",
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
        // Opening the copy pairs it with its own volume.
        target.defer(sql!("UPDATE store SET volume_id = NULL"));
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

async fn copy_table(source: &mut Session, target: &mut Session, table: &'static str) -> Result<()> {
    let types =
        source.fetch(sql!("SELECT type FROM pragma_table_info(?) ORDER BY cid", table)).await?;
    let types = types.iter().map(|row| row.get(0)).collect::<Result<Vec<&str>>>()?;
    let mut rows = source.stream(sql!("SELECT * FROM ").push(table)).await?.fuse();
    loop {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < BATCH_ROWS
            && bytes < BATCH_BYTES
            && let Some(row) = rows.try_next().await?
        {
            let value = |column: usize| match types[column] {
                "TEXT" => row.get(column).map(Arg::Text),
                "BLOB" => row.get(column).map(Arg::Bytes),
                _ => row.get(column).map(Arg::Int),
            };
            let values = (0..types.len()).map(value).collect::<Result<Vec<_>>>()?;
            bytes += values.iter().map(Arg::size).sum::<usize>();
            batch.push(Sql::tuple(values));
        }
        if batch.is_empty() {
            return Ok(());
        }
        let insert = sql!("INSERT INTO ").push(table).push(" VALUES ");
        target.execute(insert.append(Sql::join(batch, ", "))).await?;
    }
}
