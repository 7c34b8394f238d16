//! A directory that holds any collection or project under its id, once that is asked for.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream};
use lru::LruCache;
use parking_lot::Mutex;

use super::cached::{Cached, Freshness};
use super::changes::{Topic, Watch};
use super::project::Project;
use super::query::{self, Target};
use super::{REMEMBERED_NAMES, Views};
use crate::arvados::kind;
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
const CHECKS_AT_ONCE: usize = 8;

pub(super) struct ById {
    views: Arc<Views>,
    hashes_only: bool,
    fixed: BTreeMap<String, Entry>,
    named: Mutex<LruCache<String, Arc<Named>>>,
}

struct Named {
    id: String,
    target: Cached<Option<Target>>,
    project: OnceLock<Arc<Project>>,
    /// `None` for a hash, which never changes.
    watch: Option<Watch>,
}

impl ById {
    pub fn new(views: &Arc<Views>, hashes_only: bool, nested: Option<Entry>) -> Self {
        let readme = ("README".to_owned(), Entry::Text(Bytes::from_static(README.as_bytes())));
        let fixed = nested.map(|entry| ("by_id".to_owned(), entry)).into_iter().chain([readme]);
        let named = Mutex::new(LruCache::sparse(REMEMBERED_NAMES));
        Self { views: views.clone(), hashes_only, fixed: fixed.collect(), named }
    }

    fn named(&self, id: &str) -> Option<Arc<Named>> {
        let is_uuid = matches!(kind::of(id), Some(kind::COLLECTION | kind::GROUP));
        let new = || {
            let watch = || self.views.changes.watch([Topic::Place(id.to_owned()), Topic::Gap]);
            let (target, project) = Default::default();
            Arc::new(Named { id: id.to_owned(), target, project, watch: is_uuid.then(watch) })
        };
        (is_uuid && !self.hashes_only || is_portable_data_hash(id))
            .then(|| self.named.lock().get_or_insert_ref(id, new).clone())
    }

    async fn entry(&self, named: &Named, max_age: Duration) -> Result<Entry, Error> {
        let freshness = match &named.watch {
            Some(watch) => Freshness { changed: watch.last_change(), max_age },
            None => Freshness { changed: None, max_age: Duration::MAX },
        };
        let old = named.target.last().flatten();
        let is_known = old.is_some();
        let find = || find(self.views.clone(), named.id.clone(), is_known);
        match named.target.present(old, freshness, find).await? {
            Some(Target::Collection { id, mtime }) => {
                Ok(Entry::Collection { collection: self.views.collections.get(&id), mtime })
            }
            Some(Target::Project(owner)) => {
                let project = named.project.get_or_init(|| Project::new(&self.views, &owner, &[]));
                project.update(&owner);
                Ok(Entry::View(project.clone()))
            }
            _ => {
                self.named.lock().pop(&named.id);
                Err(Error::NotFound)
            }
        }
    }
}

/// The one request that shows that a collection exists also brings its tree.
async fn find(views: Arc<Views>, id: String, is_known: bool) -> Result<Option<Target>, Error> {
    if kind::of(&id) == Some(kind::GROUP) {
        return Ok(query::project(&views, &id).await?.map(Target::Project));
    }
    let collection = views.collections.get(&id);
    let loaded = match is_known || collection.known_tree().is_some() {
        true => collection.refresh().await,
        false => views.collections.open(&id).await.map(drop),
    };
    match loaded {
        Err(commit::Error::NoCollection(_)) => Ok(None),
        loaded => Ok(loaded.map(|()| Some(Target::Collection { id, mtime: views.started }))?),
    }
}

#[async_trait]
impl View for ById {
    async fn lookup(&self, name: &str) -> Result<Entry, Error> {
        if let Some(entry) = self.fixed.get(name) {
            return Ok(entry.clone());
        }
        let named = self.named(name).ok_or(Error::NotFound)?;
        self.entry(&named, self.views.collections.options().refresh_time).await
    }

    /// Age alone is no reason to ask again here, where it would take a request for each entry.
    async fn list(&self) -> Result<Vec<(String, Entry)>, Error> {
        let mut named: Vec<_> = self.named.lock().iter().map(|(_, it)| it.clone()).collect();
        named.retain(|named| named.target.last().flatten().is_some());
        named.sort_by(|one, other| one.id.cmp(&other.id));
        let check = |named: Arc<Named>| async move {
            (named.id.clone(), self.entry(&named, Duration::MAX).await)
        };
        let mut checked = stream::iter(named).map(check).buffered(CHECKS_AT_ONCE);
        let mut entries: Vec<_> = self.fixed.clone().into_iter().collect();
        while let Some((id, entry)) = checked.next().await {
            match entry {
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
