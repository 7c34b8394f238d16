//! Stored blocks. Each has a row, and its bytes are in the volume or, if it came with a commit, in
//! that row.
//!
//! A block's MD5 is computed when it arrives. From then on its CRC, which costs a tenth as much,
//! finds damage, and tells it from another block with the same MD5.

mod bucket;
mod directory;
mod volume;

use std::collections::BTreeMap;

use axum::http::StatusCode;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

pub use self::volume::Volume;
use super::db::{Arg, Session, Sql, now, sql};
use super::http::Incoming;
use super::{Error, Result, Store};
use crate::arvados::md5::Hasher;
use crate::blocks::page::{PAGE, Page};
use crate::manifest::{BlockId, Digest};

/// The most bytes of blocks that one commit may carry.
pub const MAX_INLINE_BYTES: usize = 256 << 10;

pub type Chunks = BoxStream<'static, Result<Bytes>>;

/// What the sender of a block says of it.
#[derive(Clone, Copy)]
pub enum Check {
    Hash { md5: Digest, size: Option<u32> },
    Crc(u32),
}

impl Check {
    fn apply(self, id: BlockId, crc: u32) -> Result<()> {
        match self {
            Self::Hash { md5, size } if md5 != id.md5 || size.is_some_and(|it| it != id.size) => {
                Err(Error::bad_request("the block does not match the hash or size in the URL"))
            }
            Self::Crc(stated) if stated != crc => {
                Err(Error::bad_request("the block does not match its CRC-32"))
            }
            _ => Ok(()),
        }
    }
}

/// The row of a block that was stored just now.
fn row(id: BlockId, crc: u32, bytes: Option<&[u8]>) -> [Arg; 5] {
    [id.md5.into(), i64::from(id.size).into(), i64::from(crc).into(), now().into(), bytes.into()]
}

/// Writes such rows. If another block has the MD5 of one, this sets a null that the table refuses.
fn record(rows: Sql) -> Sql {
    sql!("INSERT INTO blocks (md5, size, crc, stored_at, bytes) VALUES ").append(rows).push(
        " ON CONFLICT (md5) DO UPDATE SET stored_at = excluded.stored_at,
             bytes = coalesce(excluded.bytes, blocks.bytes),
             crc = CASE WHEN blocks.crc = excluded.crc AND blocks.size = excluded.size
                 THEN blocks.crc END",
    )
}

pub async fn store_inline(transaction: &mut Session, blocks: &[(BlockId, Bytes)]) -> Result<()> {
    // Transactions that store the same blocks in one order cannot deadlock.
    let mut rows = BTreeMap::new();
    for (id, bytes) in blocks {
        if rows.insert(id.md5, (*id, bytes)).is_some_and(|(_, other)| other != bytes) {
            return Err(collision());
        }
    }
    let rows = rows.into_values().map(|(id, bytes)| row(id, crc32fast::hash(bytes), Some(bytes)));
    transaction.defer_rows(Vec::from_iter(rows), record).await
}

fn collision() -> Error {
    let message = "hash collision: a different block with this MD5 is already stored";
    Error::Refused(StatusCode::CONFLICT, message.into())
}

/// For the error of a transaction that stores blocks.
pub fn explain_collision(error: Error) -> Error {
    let Error::Database(cause) = &error else { return error };
    match cause.as_database_error() {
        Some(cause)
            if cause.kind() == sqlx::error::ErrorKind::NotNullViolation
                && cause.message().contains("crc") =>
        {
            collision()
        }
        _ => error,
    }
}

/// Gathers the body's pieces, whose memory the connection can then use again.
async fn next_page(body: &mut Incoming, rest: &mut Bytes) -> Result<Option<Bytes>> {
    if body.expected < PAGE / 4 {
        return body.next().await;
    }
    let mut page = Page::default();
    loop {
        *rest = rest.slice_ref(page.fill(rest));
        if !rest.is_empty() {
            return Ok(Some(page.freeze()));
        }
        match body.next().await? {
            Some(chunk) => *rest = chunk,
            None => return Ok(Some(page.freeze()).filter(|page| !page.is_empty())),
        }
    }
}

impl Store {
    /// Returns once the block is durable. `on_arrival` runs before its time is recorded, from which
    /// garbage collection counts.
    pub(super) async fn put_block<T>(
        &self,
        check: Check,
        body: &mut Incoming,
        on_arrival: impl FnOnce() -> T,
    ) -> Result<(BlockId, T)> {
        let mut upload = self.volume.upload(body.expected).await?;
        let (mut hasher, mut crc) = (Hasher::default(), crc32fast::Hasher::new());
        let (mut size, mut rest) = (0, Bytes::new());
        while let Some(chunk) = next_page(body, &mut rest).await? {
            size += chunk.len() as u32;
            crc.update(&chunk);
            hasher.update(chunk.clone());
            upload.write(chunk).await?;
            hasher.catch_up().await;
        }
        let (flushed, md5) = tokio::join!(upload.flush(), hasher.finish());
        flushed?;
        let (id, crc) = (BlockId { md5, size }, crc.finalize());
        check.apply(id, crc)?;
        let arrived = on_arrival();
        let is_inline = self.reserve(id, crc).await.map_err(explain_collision)?;
        upload.publish(md5).await?;
        if is_inline {
            // Readers would prefer that copy, which may be the damage that this is to repair.
            self.db.execute(sql!("UPDATE blocks SET bytes = NULL WHERE md5 = ?", md5)).await?;
        }
        Ok((id, arrived))
    }

    /// Keeps collectors away from a block that is about to be written to the volume. Returns
    /// whether its row holds a copy.
    async fn reserve(&self, id: BlockId, crc: u32) -> Result<bool> {
        let mut transaction = self.db.write().await?;
        let state = " RETURNING removing_until, CAST(length(bytes) AS BIGINT)";
        let row = transaction.fetch_one(record(Sql::tuple(row(id, crc, None))).push(state)).await?;
        if row.get::<Option<i64>>(0)? > Some(now()) {
            let message = format!("an unused copy of block {id} is being removed; try again");
            return Err(Error::Refused(StatusCode::SERVICE_UNAVAILABLE, message));
        }
        transaction.commit().await?;
        Ok(row.get::<Option<i64>>(1)?.is_some())
    }

    /// A damaged block ends in an error in place of its last chunk.
    pub(super) async fn read_block(&self, id: BlockId) -> Result<Chunks> {
        if id == BlockId::EMPTY {
            return Ok(stream::empty().boxed());
        }
        let absent = || Error::Refused(StatusCode::NOT_FOUND, format!("block {id} is not stored"));
        let select = sql!(
            "SELECT crc, bytes FROM blocks WHERE md5 = ? AND size = ?",
            id.md5,
            i64::from(id.size)
        );
        let row = self.db.query().fetch_optional(select).await?.ok_or_else(absent)?;
        let chunks = match row.get::<Option<Vec<u8>>>(1)? {
            Some(bytes) => stream::iter([Ok(bytes.into())]).boxed(),
            None => self.volume.read(id.md5).await?.ok_or_else(absent)?,
        };
        let expected = row.get::<i64>(0)? as u32;
        let start = (chunks, crc32fast::Hasher::new(), id.size as usize);
        let verified = stream::try_unfold(start, move |(mut chunks, mut crc, left)| async move {
            if left == 0 {
                return Ok(None);
            }
            let chunk = chunks.try_next().await?.ok_or(Error::Corrupt(id))?;
            let left = left.checked_sub(chunk.len()).ok_or(Error::Corrupt(id))?;
            crc.update(&chunk);
            if left == 0 && crc.clone().finalize() != expected {
                return Err(Error::Corrupt(id));
            }
            Ok(Some((chunk, (chunks, crc, left))))
        });
        Ok(verified.boxed())
    }

    /// Moves a few blocks that were stored before `time` from their rows to the volume, and returns
    /// whether there were any. The smallest stay, as a row holds them more cheaply than a file.
    pub(super) async fn move_blocks_to_volume(&self, time: i64) -> Result<bool> {
        let select = sql!(
            "SELECT md5, stored_at, bytes, crc FROM blocks WHERE bytes IS NOT NULL AND size > 16384
             AND stored_at < ? AND coalesce(removing_until, 0) < ? LIMIT 32",
            time,
            now()
        );
        let rows = self.db.query().fetch(select).await?;
        let mut moved = Vec::new();
        for row in &rows {
            let md5 = row.digest(0)?;
            let bytes: Vec<u8> = row.get(2)?;
            let is_intact = i64::from(crc32fast::hash(&bytes)) == row.get::<i64>(3)?;
            if is_intact || self.volume.read(md5).await?.is_none() {
                self.volume.write(md5, vec![bytes.into()]).await?;
            }
            // With another time, the row is a new one and the copy may have been collected.
            let stored_at: i64 = row.get(1)?;
            moved.push(sql!(
                "UPDATE blocks SET bytes = NULL WHERE md5 = ? AND stored_at = ?",
                md5,
                stored_at
            ));
        }
        for update in moved {
            self.db.execute(update).await?;
        }
        Ok(!rows.is_empty())
    }
}
