//! A directory that shows the answer to a query.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use lru::LruCache;
use parking_lot::Mutex;

use super::cached::{Cached, Freshness};
use super::changes::Watch;
use super::project::Project;
use super::query::{Item, Listing, Query, Target};
use super::{REMEMBERED_NAMES, Views};
use crate::arvados::PAGE_SIZE;
use crate::fs::{Entry, Error, View};

/// A listing of one page costs about as much as this many lookups by name.
const LOOKUPS_FOR_A_PAGE: usize = 8;

pub(super) struct Search {
    pub views: Arc<Views>,
    query: Query,
    /// The projects on the way here, this one included.
    ancestors: Vec<String>,
    watch: Watch,
    listing: Cached<Arc<Listing>>,
    /// Reaching one collection must not cost a listing of its project, which may hold a million.
    names: Mutex<LruCache<String, Cached<Option<Item>>>>,
    lookups_since_listing: AtomicUsize,
    children: Mutex<Children>,
}

/// The views that were handed out, by uuid or tag.
#[derive(Default)]
struct Children {
    projects: HashMap<String, Weak<Project>>,
    tags: HashMap<String, Weak<Search>>,
}

impl Search {
    pub fn new(views: &Arc<Views>, query: Query, ancestors: Vec<String>) -> Self {
        Self {
            watch: views.changes.watch(query.topics(views)),
            views: views.clone(),
            query,
            ancestors,
            listing: Cached::default(),
            names: Mutex::new(LruCache::sparse(REMEMBERED_NAMES)),
            lookups_since_listing: AtomicUsize::new(0),
            children: Mutex::default(),
        }
    }

    pub fn freshness(&self) -> Freshness {
        let max_age = self.views.collections.options().refresh_time;
        Freshness { changed: self.watch.last_change(), max_age }
    }

    /// As the server has it now.
    pub async fn current(&self, name: &str) -> Result<Option<Item>, Error> {
        let now = Freshness { changed: Some(Instant::now()), max_age: Duration::ZERO };
        let (cached, old) = self.remembered(name);
        cached.get(now, || self.find(name, old)).await
    }

    fn remembered(&self, name: &str) -> (Cached<Option<Item>>, Option<Item>) {
        let cached = self.names.lock().get_or_insert_ref(name, Cached::default).clone();
        let old = cached.last().unwrap_or_else(|| self.listing.last()?.get(name).cloned());
        (cached, old)
    }

    fn find(
        &self,
        name: &str,
        old: Option<Item>,
    ) -> impl Future<Output = Result<Option<Item>, Error>> + use<> {
        self.lookups_since_listing.fetch_add(1, Relaxed);
        self.query.clone().find(self.views.clone(), name.to_owned(), old.map(|item| item.name))
    }

    fn relist(&self) -> impl Future<Output = Result<Arc<Listing>, Error>> + use<> {
        self.lookups_since_listing.store(0, Relaxed);
        self.query.clone().list(self.views.clone())
    }

    async fn item(&self, name: &str) -> Result<Option<Item>, Error> {
        let freshness = self.freshness();
        if let Some(listing) = self.listing.fresh(freshness) {
            return Ok(listing.get(name).cloned());
        }
        // Someone is going through the entries of a listing that has expired meanwhile.
        if let Some(listing) = self.listing.last()
            && self.lookups_since_listing.load(Relaxed)
                > LOOKUPS_FOR_A_PAGE * (1 + listing.len() / PAGE_SIZE)
        {
            self.listing.prepare(freshness, || self.relist());
        }
        let (cached, old) = self.remembered(name);
        cached.present(old.clone(), freshness, || self.find(name, old)).await
    }

    fn entry(&self, item: &Item) -> Entry {
        match &item.target {
            Target::Collection { id, mtime } => {
                Entry::Collection { collection: self.views.collections.get(id), mtime: *mtime }
            }
            Target::Project(owner) => {
                let make = || Project::new(&self.views, owner, &self.ancestors);
                let project = child(&mut self.children.lock().projects, &owner.uuid, make);
                project.update(owner);
                Entry::View(project)
            }
            Target::Tag => {
                let query = Query::Tagged(item.name.clone());
                let make = || Arc::new(Self::new(&self.views, query, Vec::new()));
                Entry::View(child::<Self>(&mut self.children.lock().tags, &item.name, make))
            }
        }
    }
}

fn child<T>(
    known: &mut HashMap<String, Weak<T>>,
    key: &str,
    make: impl FnOnce() -> Arc<T>,
) -> Arc<T> {
    known.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
        if known.len() == known.capacity() {
            known.retain(|_, child| child.strong_count() > 0);
            known.reserve(known.len());
        }
        let child = make();
        known.insert(key.to_owned(), Arc::downgrade(&child));
        child
    })
}

#[async_trait]
impl View for Search {
    async fn lookup(&self, name: &str) -> Result<Entry, Error> {
        let item = match self.item(name).await? {
            // A user with no last name is listed as arv-mount lists them, with a space at the end.
            None if matches!(self.query, Query::Shared) => self.item(&format!("{name} ")).await?,
            item => item,
        };
        Ok(self.entry(&item.ok_or(Error::NotFound)?))
    }

    async fn list(&self) -> Result<Vec<(String, Entry)>, Error> {
        let listing = self.listing.get(self.freshness(), || self.relist()).await?;
        Ok(listing.iter().map(|(name, item)| (name.clone(), self.entry(item))).collect())
    }

    fn mtime(&self) -> i64 {
        self.views.started
    }
}
