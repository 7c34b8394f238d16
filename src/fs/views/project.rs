//! A project's directory, in which `mkdir`, `rmdir` and `rename` act on whole collections.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Views;
use super::cached::Cached;
use super::query::{self, Item, Owner, Query, Record, Target};
use super::search::Search;
use crate::arvados::{self, Method, Resend, kind};
use crate::fs::{Entry, Error, View, record_text};

const RECORD_FILE: &str = ".arvados#project";

pub(super) struct Project {
    uuid: String,
    owner: Mutex<Owner>,
    contents: Search,
    /// A filter group may match itself. Beneath itself it is empty, or no walk would end.
    is_beneath_itself: bool,
    record: Cached<Bytes>,
}

impl Project {
    pub fn new(views: &Arc<Views>, owner: &Owner, ancestors: &[String]) -> Arc<Self> {
        let path = ancestors.iter().chain([&owner.uuid]).cloned().collect();
        Arc::new(Self {
            uuid: owner.uuid.clone(),
            owner: Mutex::new(owner.clone()),
            contents: Search::new(views, Query::Contents(owner.clone()), path),
            is_beneath_itself: owner.is_filter && ancestors.contains(&owner.uuid),
            record: Cached::default(),
        })
    }

    pub fn update(&self, owner: &Owner) {
        self.owner.lock().clone_from(owner);
    }

    fn views(&self) -> &Arc<Views> {
        &self.contents.views
    }

    /// A user of another cluster has a home project on this one.
    fn is_remote(&self) -> bool {
        kind::of(&self.uuid) == Some(kind::GROUP)
            && !self.views().api().cluster().is_home_of(&self.uuid)
    }

    async fn record(&self) -> Result<Bytes, Error> {
        let (api, path) = (self.views().api().clone(), query::record_path(&self.uuid));
        let fetch = || async move { Ok(record_text(&api.get::<Value>(&path, json!({})).await?)) };
        self.record.get(self.contents.freshness(), fetch).await
    }

    /// The uuid of the collection that has this name now.
    async fn collection_named(&self, name: &str) -> Result<String, Error> {
        match self.contents.current(name).await?.ok_or(Error::NotFound)?.target {
            Target::Collection { id, .. } => Ok(id),
            _ => Err(Error::NotPermitted),
        }
    }

    /// Has every view of these projects ask again, without waiting for the event.
    fn note_move(&self, uuid: &str, other_project: Option<String>) {
        let owners: Vec<_> = other_project.into_iter().chain([self.uuid.clone()]).collect();
        self.views().changes.note(uuid, &owners, true);
    }

    async fn untrash(&self, name: &str, uuid: &str) {
        let path = format!("collections/{uuid}/untrash");
        match self.post(&path, json!({"ensure_unique_name": true})).await {
            // This is the answer for one that is not in the trash.
            Err(error) if error.status() != Some(422) => self.views().collections.note_error(format!(
                "rmdir may have left {name:?} in the trash with another writer's files: untrash \
                 collection {uuid} ({error})"
            )),
            _ => {}
        }
    }

    async fn post(&self, path: &str, body: Value) -> Result<Value, arvados::Error> {
        self.views().api().send(Method::POST, path, &body, Resend::Always).await
    }
}

#[async_trait]
impl View for Project {
    async fn lookup(&self, name: &str) -> Result<Entry, Error> {
        match name {
            RECORD_FILE => Ok(Entry::Text(self.record().await?)),
            _ if self.is_beneath_itself => Err(Error::NotFound),
            _ => self.contents.lookup(name).await,
        }
    }

    async fn list(&self) -> Result<Vec<(String, Entry)>, Error> {
        if self.is_beneath_itself { Ok(Vec::new()) } else { self.contents.list().await }
    }

    /// A name is unique in its project, so sending the request again cannot make a second one.
    async fn make_dir(&self, name: &str) -> Result<Entry, Error> {
        if self.owner.lock().is_filter {
            return Err(Error::NotPermitted);
        } else if self.is_remote() {
            return Err(Error::ReadOnly);
        }
        let mut collection = json!({"owner_uuid": self.uuid, "name": name});
        let storage_classes = &self.views().options.storage_classes;
        if !storage_classes.is_empty() {
            collection["storage_classes_desired"] = json!(storage_classes);
        }
        let body = json!({"collection": collection, "select": ["uuid", "modified_at"]});
        let (id, mtime) = match self.post("collections", body).await {
            Ok(reply) => {
                let record: Record = serde_json::from_value(reply).unwrap_or_default();
                (record.uuid.clone(), record.mtime())
            }
            Err(error) if !error.is_name_clash() => return Err(error.into()),
            Err(error) => match self.contents.current(name).await? {
                Some(Item { target: Target::Collection { id, mtime }, .. })
                    if error.may_have_applied() =>
                {
                    (id, mtime)
                }
                _ => return Err(Error::Exists),
            },
        };
        self.note_move(&id, None);
        Ok(Entry::Collection { collection: self.views().collections.get(&id), mtime })
    }

    /// Trashing has no precondition, so a collection that was written to meanwhile is brought back.
    async fn remove_dir(&self, name: &str) -> Result<(), Error> {
        let uuid = self.collection_named(name).await?;
        let (api, path) = (self.views().api(), format!("collections/{uuid}"));
        let hash = json!({"select": ["portable_data_hash"], "include_trash": true});
        let before: Value = api.get(&path, hash.clone()).await?;
        let collection = self.views().collections.open(&uuid).await?;
        collection.refresh().await?;
        if !collection.tree().await?.is_empty() {
            return Err(Error::NotEmpty);
        }
        let after = match self.post(&format!("{path}/trash"), json!({})).await {
            Err(error) if error.status() == Some(403) => return Err(error.into()),
            // After a 404 it may be in the trash all the same, so that is checked too.
            Err(error) if error.status() != Some(404) => Err(error),
            _ => api.get::<Value>(&path, hash).await,
        };
        let outcome = match after {
            Ok(after) if after["portable_data_hash"] == before["portable_data_hash"] => Ok(()),
            Ok(_) => Err(Error::NotEmpty),
            Err(error) => Err(error.into()),
        };
        if outcome.is_err() {
            self.untrash(name, &uuid).await;
        }
        self.note_move(&uuid, None);
        outcome
    }

    /// It never replaces its target, which the API cannot do in one step.
    async fn rename(&self, name: &str, target: &dyn View, new_name: &str) -> Result<(), Error> {
        let project = target.project().ok_or(Error::NotPermitted)?;
        let uuid = self.collection_named(name).await?;
        match target.lookup(new_name).await {
            Err(Error::NotFound) => {}
            Err(error) => return Err(error),
            Ok(_) => return Err(Error::NotPermitted),
        }
        let (api, path) = (self.views().api(), format!("collections/{uuid}"));
        let place = json!({"owner_uuid": project, "name": new_name});
        let body = json!({"collection": place, "select": ["uuid"]});
        let mut sent = api.send::<Value>(Method::PUT, &path, &body, Resend::IfUnsent).await;
        if sent.as_ref().is_err_and(arvados::Error::may_have_applied) {
            sent = api.send(Method::PUT, &path, &body, Resend::IfUnsent).await;
        }
        self.note_move(&uuid, Some(project));
        match sent {
            Ok(_) => Ok(()),
            Err(error) if error.is_name_clash() => Err(Error::NotPermitted),
            Err(error) => Err(error.into()),
        }
    }

    fn project(&self) -> Option<String> {
        Some(self.uuid.clone())
    }

    fn is_writable(&self) -> bool {
        let is_allowed = self.owner.lock().can_write && !self.is_remote();
        is_allowed && self.views().collections.options().writable
    }

    fn mtime(&self) -> i64 {
        self.owner.lock().mtime
    }
}
