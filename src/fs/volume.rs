//! A collection as one mount shows it, and the way in which changes to it are made.

use std::sync::{Arc, Weak};
use std::time::Instant;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

use super::inodes::{Body, Id, Inodes};
use super::read_ahead::Walk;
use super::{Error, Fs, INTERRUPTIBLE_AFTER, Ino};
use crate::blocks::Content;
use crate::commit::{self, Change, Collection, Lineage, Observer, Ticket};
use crate::manifest::{Difference, Dir, Name};

pub(super) struct Volume {
    fs: Weak<Fs>,
    pub collection: Arc<Collection>,
    /// Written while a directory moves, and read from naming a path to queueing its change.
    pub paths: Arc<RwLock<()>>,
    /// The tree from before a directory's move, for as long as the inodes are as they were.
    pub frozen: Mutex<Option<Dir>>,
    pub walk: Mutex<Walk>,
}

impl Volume {
    pub fn new(fs: &Fs, collection: Arc<Collection>) -> Arc<Self> {
        let volume = Arc::new(Self {
            fs: fs.this.clone(),
            collection,
            paths: Arc::default(),
            frozen: Mutex::default(),
            walk: Mutex::default(),
        });
        volume.collection.observe(Arc::downgrade(&volume) as Weak<dyn Observer>);
        volume
    }

    /// To be called under the lock on the inodes: a tree from before might lack a change whose pin
    /// is gone by now.
    pub fn tree(&self) -> Option<Dir> {
        self.frozen.lock().clone().or_else(|| self.collection.known_tree())
    }

    /// Takes in others' changes before a write. Deferred writes go on while the server is away.
    pub async fn refresh_to_write(&self) -> Result<(), Error> {
        match self.collection.defers() {
            true => self.collection.refresh_if_answering().await,
            false => self.collection.refresh().await?,
        }
        // A tree that is frozen does not show them.
        drop(self.paths.read().await);
        Ok(())
    }

    /// Returns once the change is stored, or with a ticket once it is accepted for later.
    pub async fn submit(
        &self,
        lineage: Lineage,
        change: Change,
    ) -> Result<Option<Ticket>, commit::Error> {
        match self.collection.defers() {
            true => self.collection.defer(lineage, change).await.map(Some),
            false => self.collection.commit(lineage, change).await.map(|()| None),
        }
    }
}

impl Observer for Volume {
    fn changed(&self, differences: &[Difference]) {
        if let Some(fs) = self.fs.upgrade() {
            fs.with(|inodes| {
                inodes.root_of(&self.collection).map(|root| inodes.follow(root, differences))
            });
        }
    }

    fn open_contents(&self) -> Vec<Content> {
        let Some(fs) = self.fs.upgrade() else { return Vec::new() };
        fs.with(|inodes| {
            let here = inodes
                .active
                .iter()
                .filter(|id| Some(inodes.top(**id)) == inodes.root_of(&self.collection));
            let files = here.filter_map(|id| {
                if let Body::Active(file) = &inodes[*id].body { Some(file) } else { None }
            });
            files.flat_map(|file| file.base.clone().into_iter().chain([file.content()])).collect()
        })
    }
}

/// Keeps inodes local and names hidden until the tree shows a change, or until it has failed.
/// It takes the lock on the inodes when it is dropped.
pub(super) struct Hold {
    fs: Arc<Fs>,
    pinned: Vec<Id>,
    hidden: Vec<(Id, Name)>,
    since: Instant,
}

impl Hold {
    pub fn new(fs: &Fs) -> Self {
        Self { fs: fs.arc(), pinned: Vec::new(), hidden: Vec::new(), since: Instant::now() }
    }

    pub fn pin(&mut self, inodes: &mut Inodes, id: Id) {
        let _ = inodes.activate(id);
        inodes[id].pins += 1;
        self.pinned.push(id);
    }

    /// Hides what the tree has at the name that an inode is about to leave.
    pub fn hide(&mut self, inodes: &mut Inodes, id: Id) {
        // The kernel sees to the path by which the call came, if it is still waiting for it.
        let has_other_paths =
            inodes[id].parent.is_some_and(|parent| inodes.inos(parent).count() > 1);
        if has_other_paths || self.since.elapsed() > INTERRUPTIBLE_AFTER / 2 {
            inodes.outdate_name(id);
        }
        let name = inodes[id].name.clone();
        if let Some(parent) = inodes[id].parent
            && let Ok(dir) = inodes.dir(parent)
        {
            dir.forget_redirects(&name);
            *dir.hidden.entry(name.clone()).or_default() += 1;
            self.hidden.push((parent, name));
        }
    }

    /// Lets go once these changes are through, which is now if there are none.
    pub fn until(self, tickets: impl IntoIterator<Item = Ticket>) {
        let tickets: Vec<_> = tickets.into_iter().collect();
        if tickets.is_empty() {
            return;
        }
        let (fs, first) = (self.fs.clone(), self.pinned.first().copied());
        fs.with(|inodes| {
            let file = first.and_then(|id| inodes.file(id).ok());
            let earlier = file.as_ref().and_then(|file| file.deferred.clone());
            let task = fs.runtime.spawn(async move {
                let outcome =
                    futures::future::try_join_all(tickets.into_iter().map(Ticket::outcome)).await;
                let earlier = futures::future::OptionFuture::from(earlier).await;
                drop(self);
                earlier.unwrap_or(Ok(())).and(outcome.map(drop))
            });
            if let Some(file) = file {
                file.deferred = Some(
                    task.map(|joined| joined.unwrap_or(Err(commit::Error::Closed)))
                        .boxed()
                        .shared(),
                );
            }
        });
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.fs.with(|inodes| {
            for (id, name) in self.hidden.drain(..) {
                if let Ok(dir) = inodes.dir(id)
                    && let Some(count) = dir.hidden.remove(&name).filter(|count| *count > 1)
                {
                    dir.hidden.insert(name, count - 1);
                }
                inodes.let_go(id);
            }
            for id in self.pinned.drain(..) {
                inodes[id].pins -= 1;
                inodes.settle(id);
            }
        });
    }
}

impl Fs {
    /// The volume of an inode, with its tree loaded and recent. None outside collections.
    pub(super) async fn volume(&self, ino: Ino) -> Result<Option<Arc<Volume>>, Error> {
        let volume = self.with(|inodes| inodes.id(ino).map(|id| inodes.volume(id).cloned()))?;
        if let Some(volume) = &volume {
            volume.collection.tree().await?;
        }
        Ok(volume)
    }

    /// The volume in which an inode is to be changed. Its path stays while the guard is held.
    pub(super) async fn volume_to_change(
        &self,
        ino: Ino,
    ) -> Result<(Arc<Volume>, OwnedRwLockReadGuard<()>), Error> {
        loop {
            let volume = self.writable_volume(ino).await?;
            let guard = volume.paths.clone().read_owned().await;
            // The directory that moved meanwhile may have taken it to another collection.
            if self.with(|inodes| {
                inodes
                    .id(ino)
                    .map(|id| inodes.volume(id).is_some_and(|now| Arc::ptr_eq(now, &volume)))
            })? {
                return Ok((volume, guard));
            }
        }
    }

    pub(super) async fn writable_volume(&self, ino: Ino) -> Result<Arc<Volume>, Error> {
        match self.volume(ino).await? {
            Some(volume) if volume.collection.is_writable() => Ok(volume),
            None if self.collections.options().writable => Err(Error::NotPermitted),
            _ => Err(Error::ReadOnly),
        }
    }
}
