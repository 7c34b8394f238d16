//! The directories that lead to collections, laid out as arv-mount lays them out.
//!
//! [`Views`] makes them. Most are a [`search::Search`]: the cached answer to an API query, which
//! an event or `--refresh-time` makes out of date.

mod by_id;
mod cached;
mod changes;
mod filters;
mod fixed;
mod project;
mod query;
mod search;

use std::num::NonZeroUsize;
use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::OnceCell;

use by_id::ById;
use changes::Changes;
pub use filters::{Filters, InvalidFilters};
pub use fixed::Fixed;
use project::Project;
use query::{Owner, Query};
use search::Search;

use super::{Entry, Error};
use crate::arvados::{Api, Placement};
use crate::commit::Collections;
use crate::manifest::now_nanos;

/// The most names for which one directory remembers a lookup.
const REMEMBERED_NAMES: NonZeroUsize = NonZeroUsize::new(1 << 16).unwrap();

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub filters: Filters,
    /// For the collections that the mount makes. None leaves the choice to the cluster.
    pub storage_classes: Vec<String>,
    /// What stands for `/` in a name, in place of the cluster's choice.
    pub slash: Option<String>,
}

/// What all views of one mount share. Making a view takes no request unless it is `async`.
pub struct Views {
    collections: Collections,
    options: Options,
    changes: Arc<Changes>,
    user: OnceCell<Value>,
    slash: OnceCell<String>,
    started: i64,
}

impl Views {
    pub fn new(collections: Collections, options: Options) -> Arc<Self> {
        Arc::new(Self {
            changes: Changes::follow(collections.events()),
            slash: OnceCell::new_with(options.slash.clone()),
            user: OnceCell::new(),
            started: now_nanos(),
            collections,
            options,
        })
    }

    /// The record of the user whose token this is.
    pub async fn user(&self) -> Result<&Value, Error> {
        Ok(self.user.get_or_try_init(|| self.api().get("users/current", json!({}))).await?)
    }

    pub async fn collection(&self, id: &str) -> Result<Entry, Error> {
        let collection = self.collections.open(id).await?;
        Ok(Entry::Collection { collection, mtime: self.started })
    }

    /// A project, a filter group, or a user's home project.
    pub async fn project(self: &Arc<Self>, uuid: &str) -> Result<Entry, Error> {
        let record = self.api().get(&query::record_path(uuid), json!({})).await?;
        Ok(Entry::View(Project::new(self, &Owner::of(&record), &[])))
    }

    pub async fn home(self: &Arc<Self>) -> Result<Entry, Error> {
        Ok(Entry::View(Project::new(self, &Owner::of(self.user().await?), &[])))
    }

    pub fn shared(self: &Arc<Self>) -> Entry {
        Entry::View(Arc::new(Search::new(self, Query::Shared, Vec::new())))
    }

    pub fn by_tag(self: &Arc<Self>) -> Entry {
        Entry::View(Arc::new(Search::new(self, Query::Tags, Vec::new())))
    }

    pub fn by_id(self: &Arc<Self>, hashes_only: bool) -> Entry {
        Entry::View(Arc::new(ById::new(self, hashes_only, None)))
    }

    /// As the top of a mount, it holds a `by_id` too, so that paths work as they do under `--all`.
    pub fn by_id_at_top(self: &Arc<Self>, hashes_only: bool) -> Entry {
        Entry::View(Arc::new(ById::new(self, hashes_only, Some(self.by_id(hashes_only)))))
    }

    /// An empty collection that never gets a record.
    pub fn tmp(&self) -> Entry {
        let storage_classes = self.options.storage_classes.clone();
        let collection = self.collections.scratch(Placement { replicas: None, storage_classes });
        Entry::Collection { collection, mtime: self.started }
    }

    pub async fn all(self: &Arc<Self>) -> Result<Entry, Error> {
        let readme = format!(
            "This is the Arvados cluster at {}, as {} sees it.\n\n\
             by_id/   Any collection or project, by its uuid or portable data hash\n\
             by_tag/  Collections, by their tags\n\
             home/    Your home project\n\
             shared/  Projects that others share with you\n",
            self.api().settings().base_url.authority(),
            self.user().await?["email"].as_str().unwrap_or("your user"),
        );
        Ok(Fixed::entry([
            ("README".into(), Entry::Text(readme.into())),
            ("by_id".into(), self.by_id(false)),
            ("by_tag".into(), self.by_tag()),
            ("home".into(), self.home().await?),
            ("shared".into(), self.shared()),
        ]))
    }

    fn api(&self) -> &Api {
        self.collections.api()
    }

    async fn slash(&self) -> Result<&str, Error> {
        let fetch = || async {
            let config: Value = self.api().get("config", json!({})).await?;
            let chosen = config["Collections"]["ForwardSlashNameSubstitution"].as_str();
            Ok::<_, Error>(chosen.filter(|it| !["", "/"].contains(it)).unwrap_or("_").to_owned())
        };
        Ok(self.slash.get_or_try_init(fetch).await?)
    }

    /// The name under which a record appears.
    async fn file_name(&self, name: &str) -> Result<String, Error> {
        let slash = if name.contains('/') { self.slash().await? } else { "" };
        Ok(match name.replace('/', slash).replace(['/', '\0'], "_") {
            name if name.is_empty() || name == "." => "_".to_owned(),
            name if name == ".." => "__".to_owned(),
            name => name,
        })
    }
}
