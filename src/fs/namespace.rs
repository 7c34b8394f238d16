//! Making and removing entries of a directory.

use std::sync::Arc;

use bytes::Bytes;

use super::active::Active;
use super::attributes::Permission;
use super::inodes::{Body, Id, Inodes, Link, Role};
use super::names::{MAX_TARGET, stored_name};
use super::special::Special;
use super::volume::{Hold, Volume};
use super::{Attr, Caller, Entry, Error, Fs, Ino, View};
use crate::blocks::Content;
use crate::commit::{Base, Change, Lineage};
use crate::manifest::{self, Meta, path};

impl Inodes {
    pub fn check_new_entry(&self, caller: Caller, dir: Id, name: &str) -> Result<(), Error> {
        self.permit(caller, dir, Permission::Write)?;
        match self[dir].link {
            Link::Unlinked => Err(Error::NotFound),
            _ if !path::leaves_room(&path::join(&self.path(dir), name)) => Err(Error::NameTooLong),
            _ => Ok(()),
        }
    }

    /// The entry that a call is about to remove or move.
    pub fn find_to_remove(&mut self, caller: Caller, dir: Id, name: &str) -> Result<Id, Error> {
        self.permit(caller, dir, Permission::Write)?;
        if Special::named(name, self[dir].parent.is_none()).is_some() {
            return Err(Error::NotPermitted);
        }
        self.find_own(dir, name).ok_or(Error::NotFound)
    }

    pub fn check_empty(&self, dir: Id) -> Result<(), Error> {
        self[dir].as_dir().ok_or(Error::NotADirectory)?;
        if self.names(dir, &self.stored_dir(dir)).next().is_none() {
            Ok(())
        } else {
            Err(Error::NotEmpty)
        }
    }

    pub fn unlink(&mut self, id: Id, hold: &mut Hold) {
        hold.hide(self, id);
        self.detach(id, Link::Unlinked);
        self[id].times().ctime = Some(manifest::now_nanos());
        self[id].parent.into_iter().for_each(|parent| self.touch(parent));
    }

    /// The change that removes a file, unless the collection never had it.
    pub fn removal(&mut self, id: Id) -> Result<Option<(Lineage, Change)>, Error> {
        let path = self.path(id);
        let file = self.file(id)?;
        Ok(file.base.clone().map(|seen| (file.lineage, Change::Remove { path, seen })))
    }
}

pub(super) fn new_meta(mode: Option<u16>) -> Meta {
    Meta { mode, ..Meta::modified_at(manifest::now_nanos()) }
}

impl Fs {
    /// The view that `ino` is, if it is one, for a call that changes it.
    pub(super) fn view_to_change(&self, ino: Ino) -> Result<Option<Arc<dyn View>>, Error> {
        let view = self.with(|inodes| inodes.id(ino).map(|id| inodes.view(id)))?;
        if view.is_some() && !self.collections.options().writable {
            Err(Error::ReadOnly)
        } else {
            Ok(view)
        }
    }

    pub(super) async fn volume_for_new_file(
        &self,
        parent: Ino,
        name: &str,
    ) -> Result<Arc<Volume>, Error> {
        if let Some(project) = self.view_to_change(parent)?.and_then(|view| view.project()) {
            tracing::warn!(
                "cannot make {name:?} in project {project}: a project holds collections, not files. \
                 Make a collection with mkdir, and put the file in that"
            );
            return Err(Error::Unsupported);
        }
        self.writable_volume(parent).await
    }

    /// Adds an entry and submits its change. It stays pinned for as long as the caller wants.
    async fn make(
        &self,
        caller: Caller,
        parent: Ino,
        (name, is_symlink): (&str, bool),
        body: Body,
        change: impl FnOnce(String, bool) -> Change,
    ) -> Result<(Id, Hold), Error> {
        let (volume, _paths) = self.volume_to_change(parent).await?;
        let (mut until_stored, mut for_caller) = (Hold::new(self), Hold::new(self));
        let (dir, id, lineage, path) = self.with(|inodes| {
            let (dir, stored_name) = (inodes.id(parent)?, stored_name(name, is_symlink));
            inodes.check_new_entry(caller, dir, &stored_name)?;
            if inodes.find(dir, name).is_some() {
                return Err(Error::Exists);
            }
            let id = inodes.insert(Some(dir), &stored_name, is_symlink, body);
            inodes.dir(dir)?.forget_redirects(&stored_name);
            until_stored.pin(inodes, id);
            for_caller.pin(inodes, id);
            Ok((
                dir,
                id,
                inodes.file(id).map_or_else(|_| Lineage::unique(), |file| file.lineage),
                inodes.path(id),
            ))
        })?;
        until_stored
            .until(volume.submit(lineage, change(path, !volume.collection.defers())).await?);
        self.with(|inodes| inodes.touch(dir));
        Ok((id, for_caller))
    }

    pub(super) async fn make_file(
        &self,
        caller: Caller,
        parent: Ino,
        name: &str,
        is_symlink: bool,
        content: Content,
        meta: Meta,
    ) -> Result<(Id, Hold), Error> {
        self.volume_for_new_file(parent, name).await?;
        let body = Body::Active(Active::holding(Some(content.clone()), meta.clone()));
        let change = |path, exclusive| Change::Write {
            path,
            content,
            base: if exclusive { Base::Exclusive } else { Base::Absent },
            meta,
        };
        self.make(caller, parent, (name, is_symlink), body, change).await
    }

    pub async fn make_empty_file(
        &self,
        caller: Caller,
        parent: Ino,
        name: &[u8],
        mode: u16,
    ) -> Result<Attr, Error> {
        let name = self.options.decode_new(name)?;
        let (id, _hold) = self
            .make_file(caller, parent, &name, false, Content::default(), new_meta(Some(mode)))
            .await?;
        Ok(self.with(|inodes| inodes.hand_out(id, parent)))
    }

    pub async fn make_symlink(
        &self,
        caller: Caller,
        parent: Ino,
        name: &[u8],
        target: Bytes,
    ) -> Result<Attr, Error> {
        let name = self.options.decode_new(name)?;
        if !self.options.symlinks {
            return Err(Error::NotPermitted);
        } else if target.len() as u64 > MAX_TARGET {
            return Err(Error::NameTooLong);
        }
        let (id, _hold) =
            self.make_file(caller, parent, &name, true, target.into(), new_meta(None)).await?;
        Ok(self.with(|inodes| inodes.hand_out(id, parent)))
    }

    pub async fn make_dir(
        &self,
        caller: Caller,
        parent: Ino,
        name: &[u8],
        mode: u16,
    ) -> Result<Attr, Error> {
        let name = self.options.decode_new(name)?;
        if let Some(view) = self.view_to_change(parent)? {
            return self.hand_out_entry(parent, &name, view.make_dir(&name).await?);
        }
        // Until a removed directory is gone from the tree, its files would show in the new one.
        let would_show = self.with(|inodes| {
            let dir = inodes.id(parent)?;
            Ok::<_, Error>(inodes.dir(dir)?.hidden.contains_key(&*name))
        })?;
        if would_show {
            self.sync(parent).await?;
        }
        let meta = new_meta(Some(mode));
        let body = Body::directory(Role::Inner, meta.clone());
        let change = |path, exclusive| Change::MakeDir { path, exclusive, meta };
        let (id, _hold) = self.make(caller, parent, (&name, false), body, change).await?;
        Ok(self.with(|inodes| inodes.hand_out(id, parent)))
    }

    pub async fn unlink(&self, caller: Caller, parent: Ino, name: &[u8]) -> Result<(), Error> {
        let name = self.options.decode(name)?;
        let mut hold = Hold::new(self);
        let (volume, _paths) = self.volume_to_change(parent).await?;
        let (id, turn) = self.with(|inodes| {
            let id = inodes.find_to_remove(caller, inodes.id(parent)?, &name)?;
            hold.pin(inodes, id);
            inodes.activate(id).map(|file| (id, file.turn.clone()))
        })?;
        let _turn = turn.lock().await;
        let ticket = match self.with(|inodes| inodes.removal(id))? {
            Some((lineage, change)) => volume.submit(lineage, change).await?,
            None => None,
        };
        self.with(|inodes| inodes.unlink(id, &mut hold));
        hold.until(ticket);
        Ok(())
    }

    pub async fn remove_dir(&self, caller: Caller, parent: Ino, name: &[u8]) -> Result<(), Error> {
        let name = self.options.decode(name)?;
        if let Some(view) = self.view_to_change(parent)? {
            if let Entry::Collection { collection, .. } = view.lookup(&name).await? {
                collection.sync().await?;
                let has_new_file = |inodes: &mut Inodes| {
                    inodes.root_of(&collection).is_some_and(|root| inodes.has_local_children(root))
                };
                if self.with(has_new_file) {
                    return Err(Error::NotEmpty);
                }
            }
            return view.remove_dir(&name).await;
        }
        let mut hold = Hold::new(self);
        let (volume, _paths) = self.volume_to_change(parent).await?;
        let (id, path) = self.with(|inodes| {
            let id = inodes.find_to_remove(caller, inodes.id(parent)?, &name)?;
            inodes.check_empty(id)?;
            hold.pin(inodes, id);
            Ok::<_, Error>((id, inodes.path(id)))
        })?;
        let ticket = volume.submit(Lineage::unique(), Change::RemoveDir { path }).await?;
        self.with(|inodes| inodes.unlink(id, &mut hold));
        hold.until(ticket);
        Ok(())
    }
}
