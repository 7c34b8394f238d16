//! Sizes, modes, times and extended attributes, and the permissions that follow from modes.

use std::sync::Arc;
use std::time::Duration;

use super::inodes::{Body, Id, Inodes, Link, Role};
use super::volume::Hold;
use super::{Error, Fs, Ino};
use crate::commit::{Change, Lineage};
use crate::manifest::{self, Meta, Xattrs};

/// Views announce no changes, so this bounds how stale the kernel's picture of them is.
const VIEW_TTL: Duration = Duration::from_millis(500);
const USER_XATTRS: &str = "user.";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Symlink,
}

/// Times are nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug)]
pub struct Attr {
    pub ino: Ino,
    pub kind: Kind,
    pub size: u64,
    pub mode: u16,
    pub links: u32,
    pub atime: i64,
    pub mtime: i64,
    pub ctime: i64,
    /// How long the kernel may keep this, and the name that led to it.
    pub ttl: Duration,
}

/// Collections have no owners, so whoever can reach the mount is treated as its owner.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub is_root: bool,
    pub pid: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Permission {
    Read = 0o400,
    Write = 0o200,
    Execute = 0o100,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SetAttr {
    pub mode: Option<u16>,
    pub size: Option<u64>,
    pub atime: Option<i64>,
    pub mtime: Option<i64>,
    /// It comes through an open file, whose close commits it.
    pub has_handle: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetXattr {
    Any,
    Create,
    Replace,
}

impl Inodes {
    fn meta(&self, id: Id) -> Meta {
        match &self[id].body {
            Body::File(file) => file.meta.clone(),
            Body::Active(file) => file.meta.clone(),
            Body::Dir(dir) => Meta { mtime: dir.touched.or(dir.meta.mtime), ..dir.meta.clone() },
            Body::Text(..) => Meta::default(),
        }
    }

    /// The attributes of an inode that was reached from `via`.
    pub fn attr(&mut self, id: Id, via: Ino) -> Attr {
        let ino = self.ino_via(id, via);
        self.attr_as(id, ino)
    }

    pub fn attr_as(&self, id: Id, ino: Ino) -> Attr {
        let (inode, meta, top) = (&self[id], self.meta(id), &self[self.top(id)]);
        let (is_writable, default_mtime, ttl) = match top.as_dir().map(|top| &top.role) {
            Some(Role::Root(volume)) => {
                let collection = &volume.collection;
                let listed_mtime =
                    || top.times.as_ref().and_then(|times| times.ctime).unwrap_or_default();
                let is_in_view = inode.parent.is_none()
                    && top.as_dir().is_some_and(|top| !top.reached_from.is_empty());
                let mtime = Some(collection.default_mtime())
                    .filter(|mtime| *mtime != 0)
                    .unwrap_or_else(listed_mtime);
                (
                    collection.is_writable(),
                    mtime,
                    if is_in_view { VIEW_TTL } else { collection.time_to_live() },
                )
            }
            Some(Role::View(view)) => (view.is_writable(), view.mtime(), VIEW_TTL),
            _ => (false, 0, VIEW_TTL),
        };
        let default_mode = match (is_writable, self.options.allow_other) {
            (true, true) => 0o777,
            (true, false) => 0o755,
            (false, _) => 0o555,
        };
        let mode = meta.mode.unwrap_or(default_mode);
        let (kind, size, mode) = match &inode.body {
            Body::File(file) => (Kind::File, file.extents.size(), mode),
            Body::Active(file) => (Kind::File, file.len(), mode),
            Body::Dir(_) => (Kind::Directory, 0, mode),
            Body::Text(text, _) => (Kind::File, text.len() as u64, 0o444),
        };
        let (kind, mode) = if inode.is_symlink { (Kind::Symlink, 0o777) } else { (kind, mode) };
        let (mtime, times) = (meta.mtime.unwrap_or(default_mtime), inode.times.as_deref());
        let atime = times.and_then(|times| times.atime).unwrap_or(mtime);
        let ctime = times.and_then(|times| times.ctime).unwrap_or(mtime);
        let links = u32::from(inode.link != Link::Unlinked);
        Attr { ino, kind, size, mode, links, atime, mtime, ctime, ttl }
    }

    pub fn permit(&self, caller: Caller, id: Id, permission: Permission) -> Result<(), Error> {
        let mode = self.meta(id).mode.filter(|_| !caller.is_root);
        if mode.is_none_or(|mode| mode & permission as u16 != 0) {
            Ok(())
        } else {
            Err(Error::Denied)
        }
    }

    /// Notes that this mount changed a directory's listing.
    pub fn touch(&mut self, id: Id) {
        let now = Some(manifest::now_nanos());
        self[id].times().ctime = now;
        if let Ok(dir) = self.dir(id) {
            dir.touched = now;
        }
    }
}

impl Fs {
    pub async fn get_attr(&self, ino: Ino) -> Result<Attr, Error> {
        self.read_attributes(ino, |inodes, id| Ok(inodes.attr_as(id, ino))).await
    }

    async fn read_attributes<T>(
        &self,
        ino: Ino,
        read: impl FnOnce(&Inodes, Id) -> Result<T, Error>,
    ) -> Result<T, Error> {
        // A listing of many collections must not load each one's tree.
        let needs_tree = self.with(|inodes| {
            let id = inodes.id(ino)?;
            let is_loaded = inodes.volume(id).is_some_and(|volume| volume.tree().is_some());
            Ok::<_, Error>(
                !matches!(inodes[id].body, Body::Text(..))
                    && (inodes[id].parent.is_some() || is_loaded),
            )
        })?;
        if needs_tree {
            self.volume(ino).await?;
        }
        self.with(|inodes| {
            let id = inodes.id(ino)?;
            inodes.refresh(id);
            read(inodes, id)
        })
    }

    /// `mask` is as for `access(2)`.
    pub async fn access(&self, caller: Caller, ino: Ino, mask: u16) -> Result<(), Error> {
        self.read_attributes(ino, |inodes, id| {
            let attr = inodes.attr_as(id, ino);
            let is_writable = match inodes.volume(id) {
                Some(volume) => volume.collection.is_writable(),
                None => attr.mode & 0o200 != 0 && self.collections.options().writable,
            };
            let may_run = attr.kind == Kind::Directory || attr.mode & 0o111 != 0;
            let granted = if caller.is_root { 0o6 | u16::from(may_run) } else { attr.mode >> 6 };
            match mask {
                _ if mask & 0o2 != 0 && !is_writable => Err(Error::ReadOnly),
                _ if mask & !granted & 0o7 != 0 => Err(Error::Denied),
                _ => Ok(()),
            }
        })
        .await
    }

    /// Changes of owner are not passed in: like arv-mount, we let them succeed and keep none.
    pub async fn set_attr(&self, caller: Caller, ino: Ino, change: SetAttr) -> Result<Attr, Error> {
        let is_view = self.with(|inodes| inodes.id(ino).map(|id| inodes.view(id).is_some()))?;
        if is_view && self.collections.options().writable {
            return self.get_attr(ino).await;
        }
        let volume = self.writable_volume(ino).await?;
        if let Some(size) = change.size {
            if !change.has_handle {
                self.with(|inodes| inodes.permit(caller, inodes.id(ino)?, Permission::Write))?;
                self.catch_up_to_write(&volume, ino).await?;
            }
            let mut hold = Hold::new(self);
            let placement = volume.collection.placement().await?;
            self.with(|inodes| {
                let id = inodes.id_to_change(ino)?;
                hold.pin(inodes, id);
                inodes.file(id).map(|file| file.placement = Some(placement))
            })?;
            self.truncate(ino, size)?;
            if !change.has_handle {
                self.save_now(ino).await?;
            }
        }
        let patch = Meta {
            mode: change.mode,
            mtime: change.mtime.filter(|_| change.size.is_none()),
            xattrs: None,
        };
        if patch != Meta::default() {
            self.change_attributes(ino, |_| Ok(patch)).await?;
        }
        self.with(|inodes| {
            let id = inodes.id(ino)?;
            let times = inodes[id].times();
            (times.atime, times.ctime) =
                (change.atime.or(times.atime), Some(manifest::now_nanos()));
            Ok(inodes.attr_as(id, ino))
        })
    }

    async fn change_attributes(
        &self,
        ino: Ino,
        patch: impl FnOnce(&Meta) -> Result<Meta, Error>,
    ) -> Result<(), Error> {
        let (volume, paths) = self.volume_to_change(ino).await?;
        let mut hold = Hold::new(self);
        let (id, directory_change, is_open) = self.with(|inodes| {
            let id = inodes.id_to_change(ino)?;
            let (patch, mtime) = (patch(&inodes.meta(id))?, inodes.attr_as(id, ino).mtime);
            hold.pin(inodes, id);
            let times = inodes[id].times();
            (times.atime, times.ctime) = (times.atime.or(Some(mtime)), Some(manifest::now_nanos()));
            let (path, link) = (inodes.path(id), inodes[id].link);
            if let Ok(dir) = inodes.dir(id) {
                dir.touched.take_if(|_| patch.mtime.is_some());
                dir.meta.apply(&patch);
                return Ok((
                    id,
                    Some(Change::SetMeta { path, patch }).filter(|_| link == Link::Named),
                    true,
                ));
            }
            let file = inodes.activate(id)?;
            file.set_attributes(&patch);
            Ok::<_, Error>((id, None, file.has_writers()))
        })?;
        if let Some(change) = directory_change {
            hold.until(volume.submit(Lineage::unique(), change).await?);
        } else if !is_open {
            self.save(&volume, id, &paths).await?;
        }
        Ok(())
    }

    pub async fn get_xattr(&self, ino: Ino, name: &[u8]) -> Result<Vec<u8>, Error> {
        let name = user_xattr(name).map_err(|_| Error::NoAttribute)?;
        self.xattrs(ino).await?.get(name).cloned().ok_or(Error::NoAttribute)
    }

    /// Each name ends in a NUL.
    pub async fn list_xattrs(&self, ino: Ino) -> Result<Vec<u8>, Error> {
        Ok(self.xattrs(ino).await?.keys().flat_map(|name| name.bytes().chain([0])).collect())
    }

    async fn xattrs(&self, ino: Ino) -> Result<Arc<Xattrs>, Error> {
        self.read_attributes(ino, |inodes, id| Ok(inodes.meta(id).xattrs.unwrap_or_default())).await
    }

    /// No value removes the attribute.
    pub async fn set_xattr(
        &self,
        ino: Ino,
        name: &[u8],
        value: Option<Vec<u8>>,
        how: SetXattr,
    ) -> Result<(), Error> {
        let name = user_xattr(name)?;
        self.change_attributes(ino, |meta| {
            let mut xattrs = meta.xattrs.as_deref().cloned().unwrap_or_default();
            let old = match value {
                Some(value) => xattrs.insert(name.to_owned(), value),
                None => xattrs.remove(name),
            };
            let patch = Meta { xattrs: Some(Arc::new(xattrs)), ..Meta::default() };
            match (how, old) {
                (SetXattr::Create, Some(_)) => Err(Error::Exists),
                (SetXattr::Replace, None) => Err(Error::NoAttribute),
                _ if !patch.is_within_limits() => Err(Error::AttributesFull),
                _ => Ok(patch),
            }
        })
        .await
    }
}

fn user_xattr(name: &[u8]) -> Result<&str, Error> {
    let name = str::from_utf8(name).map_err(|_| Error::InvalidName)?;
    if name.starts_with(USER_XATTRS) { Ok(name) } else { Err(Error::Unsupported) }
}

impl Inodes {
    /// ESTALE makes the kernel look a path up again, if what it had cached for it is gone.
    fn id_to_change(&mut self, ino: Ino) -> Result<Id, Error> {
        let id = self.id(ino)?;
        let is_named = self.refresh(id);
        match &self[id].body {
            Body::Text(..) => Err(Error::NotPermitted),
            Body::File(_) if !is_named => Err(Error::Stale),
            _ => Ok(id),
        }
    }
}
