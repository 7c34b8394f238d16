//! Opening a store: its database, its volume of blocks, and the facts that are fixed when it is made.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::auth::{issue_token, secret_hash};
use super::catalog::entry::Entry;
use super::catalog::head::collection_id;
use super::db::{Session, now, sql};
use super::{Db, Error, Result, Volume, admin, ids};
use crate::manifest::{Meta, now_nanos};
use crate::private_dir;

const DATABASE_FILE: &str = "catalog.sqlite";
const FIRST_USER: &str = "user";

/// Where a store is.
#[derive(Clone, Default)]
pub struct Location {
    /// Holds whichever of the two parts has no URL.
    pub data: Option<PathBuf>,
    /// `postgres://...`
    pub database: Option<String>,
    /// `s3://...` or `file://...`
    pub blocks: Option<String>,
}

pub struct Store {
    pub(super) db: Db,
    pub(super) volume: Volume,
    pub(super) facts: Facts,
    /// The directory of an SQLite store, on which each of its users holds a shared lock.
    pub(super) presence: Option<File>,
}

pub(super) struct Facts {
    pub cluster_id: String,
    pub signing_key: Vec<u8>,
    pub default_collection: String,
    first_user: String,
    first_token: String,
}

impl Location {
    fn in_data(&self, name: &str) -> Result<PathBuf> {
        let problem = match &self.data {
            None => "--data is needed unless both --database and --blocks are given".into(),
            Some(data) if data.is_file() => {
                format!("{data:?} is a file, and a store is a directory")
            }
            Some(data) => return Ok(data.join(name)),
        };
        Err(Error::Setup(problem))
    }

    pub fn has_embedded_database(&self) -> bool {
        self.in_data(DATABASE_FILE).is_ok_and(|path| path.exists())
    }

    pub(super) fn volume(&self) -> Result<Volume> {
        match &self.blocks {
            Some(url) => Volume::at(url),
            None => Ok(Volume::directory(self.in_data("blocks")?)),
        }
    }

    pub(super) async fn database(&self, create: bool) -> Result<(Db, Option<File>)> {
        if let Some(url) = &self.database {
            return Ok((Db::postgres(url).await?, None));
        }
        let (data, path) = (self.in_data("")?, self.in_data(DATABASE_FILE)?);
        if create {
            make_private_dir(&data)?;
        } else if !self.has_embedded_database() {
            return Err(Error::Setup(format!("there is no store in {data:?}")));
        }
        let presence = File::open(&data).map_err(Error::at(&data))?;
        if presence.try_lock_shared().is_err() {
            return Err(Error::Setup(format!("the store in {data:?} is being moved")));
        }
        Ok((Db::sqlite(&path).await?, Some(presence)))
    }
}

/// Makes `path` and its parents, so that they outlast a crash.
pub(super) fn make_private_dir(path: &Path) -> Result<()> {
    let path = std::path::absolute(path).map_err(Error::at(path))?;
    let missing = path.ancestors().take_while(|dir| !dir.is_dir()).count();
    private_dir::make(&path).map_err(Error::at(&path))?;
    path.ancestors().skip(1).take(missing).try_for_each(sync_dir)
}

pub(super) fn sync_dir(dir: &Path) -> Result<()> {
    File::open(dir).and_then(|dir| dir.sync_all()).map_err(Error::at(dir))
}

impl Store {
    /// Opens a store that exists.
    pub async fn open(location: &Location) -> Result<Self> {
        Self::open_with(location, None).await
    }

    pub(super) async fn open_for_serving(location: &Location, signature_ttl: u32) -> Result<Self> {
        Self::open_with(location, Some(signature_ttl)).await
    }

    async fn open_with(location: &Location, signature_ttl: Option<u32>) -> Result<Self> {
        let volume = location.volume()?;
        let (db, presence) = location.database(signature_ttl.is_some()).await?;
        let mut transaction = db.write().await?;
        transaction.lock("store");
        if transaction.fetch_optional(sql!("SELECT cluster_id FROM store")).await?.is_none() {
            signature_ttl.ok_or_else(|| Error::Setup("the database holds no store".into()))?;
            volume.require_unclaimed().await?;
            create(&mut transaction);
        }
        let select = sql!(
            "SELECT cluster_id, signing_key, default_collection, first_user, first_token, volume_id
             FROM store"
        );
        let row = transaction.fetch_one(select).await?;
        let mut facts = Facts {
            cluster_id: row.get(0)?,
            signing_key: row.get(1)?,
            default_collection: row.get(2)?,
            first_user: row.get(3)?,
            first_token: row.get(4)?,
        };
        let volume_id: Option<String> = row.get(5)?;
        if let Some(ttl) = signature_ttl.map(i64::from) {
            transaction.defer(sql!(
                "UPDATE store SET longest_signature_ttl = ? WHERE longest_signature_ttl < ?",
                ttl,
                ttl
            ));
            facts.renew_first_token(&mut transaction).await?;
        }
        transaction.commit().await?;
        let store = Self { db, volume, facts, presence };
        store.pair_with_volume(volume_id).await?;
        Ok(store)
    }

    /// Two stores on one volume would collect each other's blocks, and one store on two volumes
    /// would scatter its own.
    async fn pair_with_volume(&self, volume_id: Option<String>) -> Result<()> {
        if let Some(id) = volume_id {
            return self.volume.require_claimed_by(&id).await;
        }
        let mut transaction = self.db.write().await?;
        transaction.lock("store");
        let row = transaction.fetch_one(sql!("SELECT volume_id FROM store")).await?;
        // It follows from the store, so that a claim that was cut short can be made again.
        let id = &self.facts.first_user;
        if row.get::<Option<&str>>(0)?.is_none() && self.volume.claimant().await?.is_none() {
            self.volume.claim(id).await?;
        }
        self.volume.require_claimed_by(id).await?;
        transaction.defer(sql!("UPDATE store SET volume_id = ?", id));
        transaction.commit().await
    }

    /// An API token of the store's first user.
    pub fn first_token(&self) -> &str {
        &self.facts.first_token
    }

    pub(super) fn new_uuid(&self, infix: &str) -> String {
        ids::new_uuid(&self.facts.cluster_id, infix)
    }

    pub async fn close(&self) {
        self.db.close().await;
    }
}

impl Facts {
    async fn renew_first_token(&mut self, transaction: &mut Session) -> Result<()> {
        let hash = secret_hash(&self.first_token);
        let select = sql!("SELECT uuid FROM api_tokens WHERE secret_hash = ?", &hash[..]);
        if transaction.fetch_optional(select).await?.is_none() {
            let uuid = ids::new_uuid(&self.cluster_id, ids::API_TOKEN);
            self.first_token = issue_token(transaction, &uuid, &self.first_user, None);
            transaction.defer(sql!("UPDATE store SET first_token = ?", &self.first_token));
        }
        Ok(())
    }
}

fn create(transaction: &mut Session) {
    // Arvados sets aside the cluster ids that start with x for private use.
    let cluster_id = format!("x{}", ids::random_word(4));
    let user = ids::new_uuid(&cluster_id, ids::USER);
    let collection = ids::new_uuid(&cluster_id, ids::COLLECTION);
    transaction.defer(sql!(
        "INSERT INTO store (cluster_id, signing_key, first_user, first_token, default_collection,
             longest_signature_ttl, collected_at)
         VALUES (?, ?, ?, '', ?, 0, ?)",
        cluster_id,
        &rand::random::<[u8; 32]>()[..],
        &user,
        &collection,
        now()
    ));
    transaction.defer(admin::insert_user(&user, FIRST_USER, None));
    transaction.defer(sql!(
        "INSERT INTO collections (id, uuid, owner_uuid, created_at, modified_at,
             modified_by_user_uuid, name, tree_version)
         VALUES (?, ?, ?, ?, ?, ?, 'default', 1)",
        collection_id(&collection),
        &collection,
        &user,
        now(),
        now(),
        &user
    ));
    let root = Entry { path: String::new(), meta: Meta::modified_at(now_nanos()), extents: None };
    let (key, node) = root.to_row();
    transaction.defer(sql!(
        "INSERT INTO entries (collection, path_key, version, node) VALUES (?, ?, 1, ?)",
        collection_id(&collection),
        key,
        node
    ));
}
