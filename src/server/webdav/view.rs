//! What one request sees of a collection, as a filesystem for dav-server. Nothing here changes the
//! collection: what dav-server does to it is noted, to be committed as one update.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use dav_server::davpath::DavPath;
use dav_server::fs::{
    DavDirEntry, DavFile, DavFileSystem, DavMetaData, DavProp, FsError, FsFuture, FsResult,
    FsStream, OpenOptions, ReadDirMeta,
};
use dav_server::ls::{DavLock, DavLockSystem, LsFuture};
use futures::future::{BoxFuture, ready};
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use xmltree::Element;

use super::Exchange;
use super::data::OpenFile;
use super::locks::{self, Lock};
use super::properties;
use super::request::{is_reserved, relative};
use crate::manifest::{Meta, Precondition, Update, path};
use crate::server::Result;
use crate::server::catalog::access::Level;
use crate::server::catalog::entry::{self, Entry};
use crate::server::catalog::head::{Head, collection_id};
use crate::server::tokens::sessions;

/// What a request comes to.
#[derive(Default)]
pub struct Intent {
    pub update: Update,
    /// The request's path gets its body, or is made empty.
    pub writes_file: bool,
    pub take: Option<Lock>,
    pub refresh: Option<Lock>,
    pub release: Vec<Lock>,
}

#[derive(Clone)]
pub struct View {
    exchange: Arc<Exchange>,
    seen: Arc<Seen>,
    /// Of the collection. Only [`View::to_write`] reads it.
    pub version: i64,
}

type Entries = BTreeMap<String, Option<Entry>>;

struct Seen {
    entries: Entries,
    locks: Vec<Lock>,
    intent: Mutex<Intent>,
}

impl std::ops::Deref for View {
    type Target = Exchange;

    fn deref(&self) -> &Exchange {
        &self.exchange
    }
}

impl fmt::Debug for View {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("View")
    }
}

/// All is read beforehand, since dav-server takes most failures for a missing file.
impl View {
    /// Sees the request's path, and what it holds if that is to be listed.
    pub async fn to_read(exchange: &Arc<Exchange>) -> Result<Self> {
        let Exchange { server, caller, request, .. } = &**exchange;
        let entry = server.find_entry(caller, &request.id, &request.path).await?;
        let is_listed = request.is("GET") || request.is("PROPFIND") && !request.is_shallow();
        let mut entries = BTreeMap::new();
        if is_listed && entry.as_ref().is_some_and(DavMetaData::is_dir) {
            let children = server.list_entries(caller, &request.id, &request.path).await?;
            let shown = children.into_iter().filter(|child| !is_reserved(&child.path));
            entries.extend(shown.map(|child| (child.path.clone(), Some(child))));
        }
        entries.insert(request.path.clone(), entry);
        let locks = match request.is("PROPFIND") || request.head.headers.contains_key("if") {
            true => locks::load(&mut server.db.query(), &request.id, request.paths()).await?,
            false => Vec::new(),
        };
        Ok(Self::new(exchange, entries, locks))
    }

    /// Sees the request's paths and their parents, if the caller may write there.
    pub async fn to_write(exchange: &Arc<Exchange>) -> Result<Self> {
        let Exchange { server, caller, request, .. } = &**exchange;
        let (uuid, mut session) = (&request.id, server.db.query());
        let paths = Vec::from_iter(request.paths().flat_map(|it| [it, path::split(it).0]));
        let mut entries = BTreeMap::from_iter(paths.iter().map(|path| (path.to_string(), None)));
        let mut selects = vec![
            Head::select(uuid)?,
            locks::select(&session, uuid, locks::overlapping(request.paths())),
        ];
        selects.extend(entry::select_paths(&session, collection_id(uuid), paths));
        let rows = session.fetch_each(selects).await?;
        let head = Head::from_rows(uuid, &rows[0])?;
        head.require(&mut session, caller, Level::Write, false).await?;
        for row in rows[2..].iter().flatten() {
            let entry = Entry::from_row(row)?;
            entries.insert(entry.path.clone(), Some(entry));
        }
        let locks = rows[1].iter().map(Lock::from_row).collect::<Result<_>>()?;
        Ok(Self { version: head.version, ..Self::new(exchange, entries, locks) })
    }

    /// What most uploads would see: a free name in a directory, and no lock.
    pub fn guess(exchange: &Arc<Exchange>) -> Self {
        let path = &exchange.request.path;
        let dir = path::split(path).0.to_owned();
        let parent = Entry { path: dir.clone(), meta: Meta::default(), extents: None };
        Self::new(exchange, Entries::from([(dir, Some(parent)), (path.clone(), None)]), Vec::new())
    }

    fn new(exchange: &Arc<Exchange>, entries: Entries, locks: Vec<Lock>) -> Self {
        let seen = Arc::new(Seen { entries, locks, intent: Mutex::default() });
        Self { exchange: exchange.clone(), seen, version: 0 }
    }

    /// What dav-server has done so far.
    pub fn take_intent(&self) -> Intent {
        std::mem::take(&mut self.seen.intent.lock())
    }

    pub fn sessions_of_locks(&self) -> Vec<&str> {
        self.seen.locks.iter().map(|lock| &*lock.session).collect()
    }

    pub fn entry(&self, path: &str) -> Option<&Entry> {
        self.seen.entries.get(path)?.as_ref()
    }

    pub fn is_dir(&self, path: &str) -> bool {
        self.entry(path).is_some_and(DavMetaData::is_dir)
    }

    /// Holds for as long as all that a write has seen is so.
    pub fn preconditions(&self) -> BTreeMap<String, Precondition> {
        let unchanged = |entry: &Option<Entry>| match entry {
            Some(Entry { extents: None, .. }) => Precondition::Directory,
            _ => Precondition::unchanged(
                entry.clone().and_then(|it| it.extents).map(Into::into).as_ref(),
            ),
        };
        self.seen
            .entries
            .iter()
            .map(|(path, entry)| (path::absolute(path), unchanged(entry)))
            .collect()
    }

    fn check_parent(&self, path: &str) -> FsResult<()> {
        if self.is_dir(path::split(path).0) { Ok(()) } else { Err(FsError::NotFound) }
    }

    /// With no source, it deletes.
    fn replace(&self, target: &DavPath, source: Option<&str>) -> FsFuture<'_, ()> {
        let source = source.map(|path| format!("current/{path}")).unwrap_or_default();
        self.seen
            .intent
            .lock()
            .update
            .replace_files
            .insert(path::absolute(&relative(target)), source);
        ready(Ok(())).boxed()
    }

    fn lock_named(&self, token: &str, path: &DavPath) -> Option<&Lock> {
        self.seen.locks.iter().find(|lock| lock.token() == token && lock.covers(&relative(path)))
    }

    fn is_ours(&self, lock: &Lock) -> bool {
        lock.user_uuid == self.caller.user_uuid
    }

    /// The locks that protect `path` from this request. One on a directory protects its listing.
    fn locks_on(&self, path: &str, deep: bool) -> Vec<&Lock> {
        let is_removed =
            path == self.request.path && (self.request.is("DELETE") || self.request.is("MOVE"));
        let is_relisted = is_removed || self.entry(path).is_none();
        let protects = |lock: &&Lock| {
            lock.covers(path)
                || deep && path::beneath(&lock.path, path).is_some()
                || is_relisted && lock.path == path::split(path).0
        };
        self.seen.locks.iter().filter(protects).collect()
    }

    fn shown(&self, lock: &Lock) -> DavLock {
        lock.for_dav(&self.request.prefix)
    }

    fn new_lock(&self, path: &DavPath) -> Lock {
        Lock {
            session: sessions::new_inner_id(),
            user_uuid: self.caller.user_uuid.clone(),
            path: relative(path),
            shared: false,
            deep: false,
            owner: Vec::new(),
            time_left: Duration::ZERO,
        }
    }
}

impl DavFileSystem for View {
    fn metadata<'a>(&'a self, path: &'a DavPath) -> FsFuture<'a, Box<dyn DavMetaData>> {
        Box::pin(async move {
            let path = relative(path);
            let entry = match self.seen.entries.get(&path) {
                Some(entry) => entry.clone(),
                // An If header may name any path.
                None => self
                    .server
                    .find_entry(&self.caller, &self.request.id, &path)
                    .await
                    .or(Err(FsError::GeneralFailure))?,
            };
            Ok(Box::new(entry.ok_or(FsError::NotFound)?) as _)
        })
    }

    fn open<'a>(
        &'a self,
        path: &'a DavPath,
        options: OpenOptions,
    ) -> FsFuture<'a, Box<dyn DavFile>> {
        Box::pin(async move {
            let entry = self.entry(&relative(path));
            if options.write {
                if path.is_collection() || entry.is_some_and(DavMetaData::is_dir) {
                    return Err(FsError::Exists);
                } else if entry.is_none() {
                    self.check_parent(&relative(path))?;
                }
                self.seen.intent.lock().writes_file = true;
            }
            let entry = entry.filter(|_| options.read).cloned();
            Ok(Box::new(OpenFile::new(&self.server, &self.blocks, entry)) as _)
        })
    }

    /// To a write every directory looks empty: `replace_files` copies and removes whole trees.
    fn read_dir<'a>(
        &'a self,
        dir: &'a DavPath,
        _: ReadDirMeta,
    ) -> FsFuture<'a, FsStream<Box<dyn DavDirEntry>>> {
        let dir = relative(dir);
        let children = self
            .seen
            .entries
            .values()
            .flatten()
            .filter(|entry| entry.path != dir && !self.request.is_write());
        let children = Vec::from_iter(children.map(|entry| Ok(Box::new(entry.clone()) as _)));
        ready(Ok(futures::stream::iter(children).boxed())).boxed()
    }

    fn create_dir<'a>(&'a self, dir: &'a DavPath) -> FsFuture<'a, ()> {
        Box::pin(async move {
            let path = relative(dir);
            if self.request.is("COPY") && !self.request.is_shallow() {
                return self.replace(dir, Some(&self.request.path)).await;
            } else if self.request.is("COPY") {
                self.replace(dir, None).await?;
            } else if self.entry(&path).is_some() {
                return Err(FsError::Exists);
            }
            self.check_parent(&path)?;
            self.seen.intent.lock().update.make_directories.insert(path::absolute(&path));
            Ok(())
        })
    }

    fn remove_dir<'a>(&'a self, path: &'a DavPath) -> FsFuture<'a, ()> {
        self.replace(path, None)
    }

    fn remove_file<'a>(&'a self, path: &'a DavPath) -> FsFuture<'a, ()> {
        self.replace(path, None)
    }

    fn copy<'a>(&'a self, from: &'a DavPath, to: &'a DavPath) -> FsFuture<'a, ()> {
        self.replace(to, Some(&relative(from)))
    }

    fn rename<'a>(&'a self, from: &'a DavPath, to: &'a DavPath) -> FsFuture<'a, ()> {
        Box::pin(async move { self.copy(from, to).await.and(self.replace(from, None).await) })
    }

    fn have_props<'a>(&'a self, _: &'a DavPath) -> BoxFuture<'a, bool> {
        ready(true).boxed()
    }

    fn get_props<'a>(&'a self, path: &'a DavPath, with_values: bool) -> FsFuture<'a, Vec<DavProp>> {
        let all =
            self.entry(&relative(path)).into_iter().flat_map(|entry| properties::list(&entry.meta));
        let all = all.map(|it| DavProp { xml: it.xml.filter(|_| with_values), ..it });
        ready(Ok(all.collect())).boxed()
    }

    fn get_prop<'a>(&'a self, path: &'a DavPath, wanted: DavProp) -> FsFuture<'a, Vec<u8>> {
        Box::pin(async move {
            let mut all = self.get_props(path, true).await?.into_iter();
            let found = all.find(|it| it.name == wanted.name && it.namespace == wanted.namespace);
            found.and_then(|it| it.xml).ok_or(FsError::NotFound)
        })
    }

    fn patch_props<'a>(
        &'a self,
        path: &'a DavPath,
        changes: Vec<(bool, DavProp)>,
    ) -> FsFuture<'a, Vec<(StatusCode, DavProp)>> {
        Box::pin(async move {
            let entry = self.entry(&relative(path)).ok_or(FsError::NotFound)?;
            let patch = properties::patch(&entry.meta, &changes);
            if !patch.is_within_limits() {
                return Err(FsError::InsufficientStorage);
            }
            self.seen.intent.lock().update.attributes.insert(path::absolute(&entry.path), patch);
            Ok(changes
                .into_iter()
                .map(|(_, it)| (StatusCode::OK, DavProp { xml: None, ..it }))
                .collect())
        })
    }
}

impl DavLockSystem for View {
    fn lock(
        &self,
        path: &DavPath,
        _: Option<&str>,
        owner: Option<&Element>,
        timeout: Option<Duration>,
        shared: bool,
        deep: bool,
    ) -> LsFuture<'_, Result<DavLock, DavLock>> {
        let owner = owner.and_then(locks::owner_as_xml).unwrap_or_default();
        let lock =
            Lock { shared, deep, owner, time_left: locks::timeout(timeout), ..self.new_lock(path) };
        let result = match self.seen.locks.iter().find(|other| other.conflicts_with(&lock)) {
            Some(other) => Err(self.shown(other)),
            None => Ok(self.shown(self.seen.intent.lock().take.insert(lock))),
        };
        ready(result).boxed()
    }

    fn unlock(&self, path: &DavPath, token: &str) -> LsFuture<'_, Result<(), ()>> {
        let lock = self.lock_named(token, path).filter(|lock| self.is_ours(lock));
        ready(lock.map(|lock| self.seen.intent.lock().release.push(lock.clone())).ok_or(())).boxed()
    }

    fn refresh(
        &self,
        path: &DavPath,
        token: &str,
        timeout: Option<Duration>,
    ) -> LsFuture<'_, Result<DavLock, ()>> {
        let lock = self.lock_named(token, path).filter(|lock| self.is_ours(lock));
        let lock = lock.map(|lock| Lock { time_left: locks::timeout(timeout), ..lock.clone() });
        ready(lock.map(|lock| self.shown(self.seen.intent.lock().refresh.insert(lock))).ok_or(()))
            .boxed()
    }

    /// `as_condition` asks whether a token of the If header names a lock of the path. Otherwise it
    /// asks whether the tokens let the caller change the path.
    fn check(
        &self,
        path: &DavPath,
        _: Option<&str>,
        as_condition: bool,
        deep: bool,
        tokens: &[String],
    ) -> LsFuture<'_, Result<(), DavLock>> {
        let mut locks = self.locks_on(&relative(path), deep);
        if as_condition {
            // Clients leave out the tag of a destination's lock.
            let destination = self.request.destination.iter();
            locks.extend(destination.flat_map(|path| self.locks_on(path, true)));
        }
        let named = Vec::from_iter(locks.iter().filter(|lock| tokens.contains(&lock.token())));
        let is_opened = |lock: &Lock| {
            let opens = |ours: &Lock| {
                ours.session == lock.session
                    || ours.shared && lock.shared && ours.covers(&lock.path)
            };
            named.iter().any(|named| self.is_ours(named) && opens(named))
        };
        let obstacle = match as_condition {
            true => named.is_empty().then(|| self.new_lock(path)),
            false => locks.iter().find(|lock| !is_opened(lock)).map(|lock| (*lock).clone()),
        };
        ready(obstacle.map_or(Ok(()), |lock| Err(self.shown(&lock)))).boxed()
    }

    fn discover(&self, path: &DavPath) -> LsFuture<'_, Vec<DavLock>> {
        let path = relative(path);
        let covering = self.seen.locks.iter().filter(|lock| lock.covers(&path));
        ready(covering.map(|lock| self.shown(lock)).collect()).boxed()
    }

    fn delete(&self, path: &DavPath) -> LsFuture<'_, Result<(), ()>> {
        let path = relative(path);
        let beneath =
            self.seen.locks.iter().filter(|lock| path::beneath(&lock.path, &path).is_some());
        self.seen.intent.lock().release.extend(beneath.cloned());
        ready(Ok(())).boxed()
    }
}
