//! The little of a collection's record that reading or editing its files needs.

use serde_json::{Value, json};

use super::access::{Level, Standing, is_past};
use crate::manifest::Digest;
use crate::server::db::{Row, Session, Sql, sql};
use crate::server::{Caller, Error, Result, ids};

#[derive(Clone)]
pub struct Head {
    pub id: i64,
    pub uuid: String,
    pub owner_uuid: String,
    pub name: Option<String>,
    pub trash_at: Option<i64>,
    pub hash: Option<String>,
    pub version: i64,
    pub hashed_version: i64,
    pub horizon: i64,
    pub file_count: i64,
    pub file_size_total: i64,
}

/// The short key of a collection's rows. It follows from the uuid, so one trip to the database can
/// fetch both the record and the rows.
pub fn collection_id(uuid: &str) -> i64 {
    u128::from_be_bytes(Digest::of(uuid.as_bytes()).0) as i64
}

impl Head {
    pub fn select(uuid: &str) -> Result<Sql> {
        Self::select_with(uuid, None)
    }

    /// Also tests a condition, which saves that a trip of its own.
    pub fn select_with(uuid: &str, condition: Option<Sql>) -> Result<Sql> {
        if ids::infix(uuid) != Some(ids::COLLECTION) {
            return Err(Error::not_found(uuid));
        }
        let columns = sql!(
            "SELECT id, owner_uuid, name, trash_at, portable_data_hash, tree_version,
                 hashed_version, horizon, file_count, file_size_total, "
        );
        let condition = condition.unwrap_or_else(|| sql!("FALSE"));
        Ok(columns.append(condition).append(sql!(" FROM collections WHERE uuid = ?", uuid)))
    }

    pub fn condition_held(row: &Row) -> Result<bool> {
        row.get(10)
    }

    pub fn from_rows(uuid: &str, rows: &[Row]) -> Result<Self> {
        let row = rows.first().ok_or_else(|| Error::not_found(uuid))?;
        Ok(Self {
            id: row.get(0)?,
            uuid: uuid.to_owned(),
            owner_uuid: row.get(1)?,
            name: row.get(2)?,
            trash_at: row.get(3)?,
            hash: row.get(4)?,
            version: row.get(5)?,
            hashed_version: row.get(6)?,
            horizon: row.get(7)?,
            file_count: row.get(8)?,
            file_size_total: row.get(9)?,
        })
    }

    pub async fn load(session: &mut Session, uuid: &str) -> Result<Self> {
        Self::from_rows(uuid, &session.fetch(Self::select(uuid)?).await?)
    }

    /// The head of a collection that the caller may read, outside the trash.
    pub async fn readable(session: &mut Session, caller: &Caller, uuid: &str) -> Result<Self> {
        let head = Self::load(session, uuid).await?;
        head.require(session, caller, Level::Read, false).await?;
        Ok(head)
    }

    /// Checks the caller's level, and returns whether the collection is in the trash.
    pub async fn require(
        &self,
        session: &mut Session,
        caller: &Caller,
        level: Level,
        include_trash: bool,
    ) -> Result<bool> {
        let standing =
            Standing::of(session, &caller.user_uuid, &self.uuid, &self.owner_uuid).await?;
        let trashed = standing.under_trash || is_past(self.trash_at);
        if trashed && !include_trash {
            return Err(Error::not_found(&self.uuid));
        }
        standing.require(level, &self.uuid)?;
        Ok(trashed)
    }

    pub fn knows_changes_since(&self, version: i64) -> bool {
        (self.horizon.max(1)..=self.version).contains(&version)
    }

    /// What events carry.
    pub fn summary(&self, stock: bool) -> Value {
        let mut summary = json!({
            "name": self.name,
            "owner_uuid": self.owner_uuid,
            "is_trashed": is_past(self.trash_at),
        });
        if let Some(hash) = &self.hash {
            summary["portable_data_hash"] = hash.as_str().into();
        }
        if !stock {
            summary["keepfs_version"] = self.version.into();
        }
        summary
    }
}
