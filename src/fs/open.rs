//! Opening and creating files, and letting go of them.

use std::sync::Arc;

use futures::FutureExt;

use super::active::{Access, Active, Handle, Unsaved};
use super::attributes::Permission;
use super::inodes::{Body, Id, Inodes, Link};
use super::namespace::new_meta;
use super::volume::{Hold, Volume};
use super::{Attr, Caller, Error, Fs, Ino};
use crate::arvados::Placement;
use crate::blocks::Content;

#[derive(Clone, Copy, Debug)]
pub struct OpenFlags {
    pub access: Access,
    pub append: bool,
    pub truncate: bool,
    pub exclusive: bool,
}

/// How the kernel is to use its page cache for a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caching {
    Keep,
    /// Drop what it has, and start again.
    Renew,
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct Opened {
    pub handle: u64,
    pub caching: Caching,
    /// Whether each close has to reach us.
    pub needs_flush: bool,
}

impl OpenFlags {
    fn writes(self) -> bool {
        self.access != Access::Read || self.truncate
    }
}

impl Inodes {
    fn permit_open(&self, caller: Caller, id: Id, flags: OpenFlags) -> Result<(), Error> {
        if flags.writes() {
            self.permit(caller, id, Permission::Write)?;
        }
        if flags.access == Access::Write {
            Ok(())
        } else {
            self.permit(caller, id, Permission::Read)
        }
    }

    /// ESTALE makes the kernel look the path up again. If it comes back with the same inode, it was
    /// asked for that very file, as through /proc/self/fd.
    fn check_current(&mut self, caller: Caller, id: Id) -> Result<(), Error> {
        let (is_named, link) = (self.refresh(id), self[id].link);
        match self.file(id) {
            _ if is_named => Ok(()),
            Ok(_) if link == Link::Unlinked => Ok(()),
            Ok(file) if file.told_stale == Some(caller.pid) => {
                file.told_stale = None;
                Ok(())
            }
            Ok(file) => {
                file.told_stale = Some(caller.pid);
                Err(Error::Stale)
            }
            Err(_) => Err(Error::Stale),
        }
    }
}

impl Fs {
    pub async fn open(&self, caller: Caller, ino: Ino, flags: OpenFlags) -> Result<Opened, Error> {
        if let Some(opened) = self.open_text(ino, flags.writes()).await? {
            return Ok(opened);
        }
        let placement = if flags.writes() {
            let volume = self.writable_volume(ino).await?;
            self.catch_up_to_write(&volume, ino).await?;
            Some(volume.collection.placement().await?)
        } else {
            self.volume(ino).await?;
            self.catch_up(ino).await;
            None
        };
        let (opened, ahead) = self.with(|inodes| {
            let id = inodes.id(ino)?;
            inodes.check_current(caller, id)?;
            inodes.permit_open(caller, id, flags)?;
            let walked = inodes.volume(id).filter(|_| placement.is_none());
            let ahead =
                walked.and_then(|volume| volume.walk.lock().step(&volume.tree()?, inodes.path(id)));
            Ok::<_, Error>((self.add_handle(inodes, id, flags, placement)?, ahead))
        })?;
        if let Some(blocks) = ahead {
            self.collections.blocks().prefetch(blocks);
        }
        if flags.truncate {
            self.truncate(ino, 0)?;
        } else if !opened.needs_flush && opened.caching == Caching::Keep {
            self.fill_pages(ino);
        }
        Ok(opened)
    }

    /// Hands the kernel a small file that is in memory, which saves its reader a round trip. Only where
    /// nothing can be written meanwhile.
    fn fill_pages(&self, ino: Ino) -> Option<()> {
        const SMALL: u64 = 32 << 10;
        let (reader, content) = self.with(|inodes| {
            let id = inodes.id(ino).ok()?;
            let file = inodes.file(id).ok().filter(|file| (1..=SMALL).contains(&file.len()))?;
            let [only] = &file.handles[..] else { return None };
            Some((only.reader.clone(), file.content()))
        })?;
        let chunks = reader.read(&content, 0, SMALL as usize).now_or_never()?.ok()?;
        self.kernel.get()?.keep_data(ino, &chunks.concat());
        Some(())
    }

    /// A writer starts from the latest version, unless this mount is in the middle of its own.
    pub(super) async fn catch_up_to_write(&self, volume: &Volume, ino: Ino) -> Result<(), Error> {
        if !self.with(|inodes| inodes.id(ino).map(|id| inodes[id].is_local()))? {
            volume.refresh_to_write().await?;
            self.catch_up(ino).await;
        }
        Ok(())
    }

    fn add_handle(
        &self,
        inodes: &mut Inodes,
        id: Id,
        flags: OpenFlags,
        placement: Option<Placement>,
    ) -> Result<Opened, Error> {
        let (number, name) = (inodes.new_handle(), inodes[id].name.clone());
        let needs_flush = inodes.volume(id).is_some_and(|volume| volume.collection.is_writable());
        if let Some(Ok(dir)) = inodes[id].parent.map(|parent| inodes.dir(parent)) {
            dir.redirects.remove(&name);
        }
        // The last word to the kernel may still be on its way, or may have come before the inode
        // did. It would then cut reads off at the old size.
        if inodes[id].was_resized {
            inodes.outdate_attributes(id);
        }
        let others = &inodes.activate(id)?.handles;
        // Pages that nobody will read are not worth a second copy.
        let is_direct = flags.access == Access::Write && others.iter().all(|other| other.is_direct);
        let may_overtake = others.iter().any(|other| other.is_renewing);
        let is_renewing = !is_direct && std::mem::take(&mut inodes[id].has_stale_pages);
        let file = inodes.file(id)?;
        file.handles.push(Handle {
            number,
            access: flags.access,
            appends: flags.append,
            is_direct,
            is_renewing,
            reader: Arc::new(self.collections.blocks().reader()),
            failure: None,
        });
        file.placement = placement.or(file.placement.take());
        let caching = match is_direct {
            true => Caching::None,
            false if is_renewing || may_overtake => Caching::Renew,
            false => Caching::Keep,
        };
        Ok(Opened { handle: number, caching, needs_flush })
    }

    /// The file is in the collection once it is closed, or at once if it is exclusive.
    pub async fn create(
        &self,
        caller: Caller,
        parent: Ino,
        name: &[u8],
        mode: u16,
        flags: OpenFlags,
    ) -> Result<(Attr, Opened), Error> {
        let name = self.options.decode_new(name)?;
        let volume = self.volume_for_new_file(parent, &name).await?;
        let (collection, meta) = (&volume.collection, new_meta(Some(mode)));
        let placement = Some(collection.placement().await?);
        if flags.exclusive && !collection.defers() {
            let (id, _hold) =
                self.make_file(caller, parent, &name, false, Content::default(), meta).await?;
            return self.with(|inodes| {
                Ok((inodes.hand_out(id, parent), self.add_handle(inodes, id, flags, placement)?))
            });
        }
        // The name may have been taken a moment ago. A lone writer who reads nothing risks only a clash.
        let skips_look =
            collection.defers() || flags.access == Access::Write && collection.is_written_alone();
        if !skips_look {
            volume.refresh_to_write().await?;
        }
        let (mut attr, opened, existed) = self.with(|inodes| {
            let dir = inodes.id(parent)?;
            let existing = inodes.find(dir, &name);
            let id = match existing {
                Some(_) if flags.exclusive => return Err(Error::Exists),
                Some(id) if inodes[id].is_symlink => return Err(Error::Stale),
                Some(id) => inodes.permit_open(caller, id, flags).map(|()| id)?,
                None => {
                    inodes.check_new_entry(caller, dir, &name)?;
                    let mut file = Active::holding(None, meta.clone());
                    (file.patch, file.unsaved) = (meta, Unsaved::Appended);
                    inodes.touch(dir);
                    inodes.dir(dir)?.expected = Some(name.as_ref().into());
                    inodes.insert(Some(dir), &name, false, Body::Active(file))
                }
            };
            let opened = self.add_handle(inodes, id, flags, placement)?;
            Ok((inodes.hand_out(id, parent), opened, existing.is_some()))
        })?;
        if existed && flags.truncate {
            self.truncate(attr.ino, 0)?;
            attr.size = 0;
        }
        Ok((attr, opened))
    }

    /// The last descriptor and mapping of a handle are gone. Nobody hears of a failure now, so bytes
    /// that cannot be stored are saved on this host.
    pub async fn release(&self, ino: Ino, handle: u64) {
        if self.with(|inodes| inodes.texts.remove(&handle)).is_some() {
            return;
        }
        let _ = self.release_locks(ino, |held| held.handle == handle).await;
        let mut hold = Hold::new(self);
        let is_unsaved = self.with(|inodes| {
            let id = inodes.id(ino).ok()?;
            let file = inodes.file(id).ok()?;
            file.handles.retain(|other| other.number != handle);
            // The commit of an interrupted close may be under way, and fail yet.
            let is_unsaved =
                !file.has_writers() && (file.has_unsaved() || file.turn.try_lock().is_err());
            if is_unsaved {
                hold.pin(inodes, id)
            } else {
                inodes.settle(id)
            }
            Some(is_unsaved)
        });
        if is_unsaved == Some(true) {
            self.save_for_good(ino).await;
        }
    }
}
