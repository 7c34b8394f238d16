//! A directory that holds any collection or project under its id, once that is asked for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use super::changes::{Topic, Watch};
use super::project::Project;
use super::{Views, kind, query};
use crate::commit;
use crate::fs::{Entry, Error, View};
use crate::manifest::is_portable_data_hash;

/// crunch-run knows that the mount is ready when it finds this file.
const README: &str = "\
Name a collection or a project here, and it appears as a directory:

    zzzzz-4zz18-0123456789abcde           a collection, by its uuid
    0123456789abcdef0123456789abcdef+123  a collection, by its portable data hash
    zzzzz-j7d0g-0123456789abcde           a project, by its uuid

A listing shows only those that have been named so far. With --by-pdh or
--mount-by-pdh, only portable data hashes work.
";

pub(super) struct ById {
    views: Arc<Views>,
    hashes_only: bool,
    fixed: BTreeMap<String, Entry>,
    found: Mutex<BTreeMap<String, Found>>,
}

struct Found {
    /// `None` for a collection.
    project: Option<Arc<Project>>,
    asked: Instant,
    watch: Watch,
}

impl Found {
    /// If not, it may be in the trash.
    fn is_undisturbed(&self) -> bool {
        self.watch.last_change() < Some(self.asked)
    }
}

impl ById {
    pub fn new(views: &Arc<Views>, hashes_only: bool, nested: Option<Entry>) -> Self {
        let readme = ("README".to_owned(), Entry::Text(Bytes::from_static(README.as_bytes())));
        let fixed = nested.map(|entry| ("by_id".to_owned(), entry)).into_iter().chain([readme]);
        Self { views: views.clone(), hashes_only, fixed: fixed.collect(), found: Mutex::default() }
    }

    fn entry(&self, id: &str, found: &Found) -> Entry {
        match &found.project {
            Some(project) => Entry::View(project.clone()),
            None => Entry::Collection {
                collection: self.views.collections.get(id),
                mtime: self.views.started,
            },
        }
    }

    /// The one request that proves that a collection exists also loads its tree.
    async fn find(&self, id: &str, is_known: bool) -> Result<Found, Error> {
        let (asked, watch) = (Instant::now(), self.views.changes.watch([Topic::Place(id.into())]));
        let project = match kind::of(id).filter(|_| !self.hashes_only) {
            Some(kind::GROUP) => {
                let owner = query::project(&self.views, id).await?.ok_or(Error::NotFound)?;
                Some(Project::new(&self.views, &owner, &[]))
            }
            kind if kind == Some(kind::COLLECTION) || is_portable_data_hash(id) => {
                let loaded = match is_known {
                    true => self.views.collections.get(id).refresh().await,
                    false => self.views.collections.open(id).await.map(drop),
                };
                match loaded {
                    Err(commit::Error::NoCollection(_)) => return Err(Error::NotFound),
                    loaded => loaded.map(|()| None)?,
                }
            }
            _ => return Err(Error::NotFound),
        };
        Ok(Found { project, asked, watch })
    }
}

#[async_trait]
impl View for ById {
    async fn lookup(&self, name: &str) -> Result<Entry, Error> {
        if let Some(entry) = self.fixed.get(name) {
            return Ok(entry.clone());
        }
        let is_known = match self.found.lock().get(name) {
            Some(found) if found.is_undisturbed() => return Ok(self.entry(name, found)),
            found => found.is_some(),
        };
        let mut found = self.find(name, is_known).await?;
        let mut known = self.found.lock();
        if let Some(earlier) = known.get(name) {
            found.project.clone_from(&earlier.project);
        }
        let entry = self.entry(name, &found);
        known.insert(name.to_owned(), found);
        Ok(entry)
    }

    async fn list(&self) -> Result<Vec<(String, Entry)>, Error> {
        let ids: Vec<_> = self.found.lock().keys().cloned().collect();
        let mut entries: Vec<_> = self.fixed.clone().into_iter().collect();
        for id in ids {
            match self.lookup(&id).await {
                Err(Error::NotFound) => {}
                entry => entries.push((id, entry?)),
            }
        }
        Ok(entries)
    }

    fn mtime(&self) -> i64 {
        self.views.started
    }
}
