//! A file that is open or has changes on their way: its bytes, and what is still to be committed.

use std::sync::Arc;

use futures::future::{BoxFuture, Shared};

use super::inodes::{Body, Id, Inodes};
use super::locks::Locks;
use super::{Error, Ino};
use crate::arvados::Placement;
use crate::blocks::{Content, Draft, Reader};
use crate::commit::{self, Change, Lineage};
use crate::manifest::{self, Extents, File, Meta};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    ReadWrite,
}

pub(super) struct Handle {
    pub number: u64,
    pub access: Access,
    pub appends: bool,
    /// Its writes pass the kernel's page cache by.
    pub is_direct: bool,
    /// Its open is to drop the kernel's pages, and no read has shown yet that it did.
    pub is_renewing: bool,
    pub reader: Arc<Reader>,
    /// Bytes were given up while it was open. Every close says so, until an `fsync` has.
    pub failure: Option<commit::Error>,
}

/// What the next commit has to say. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Unsaved {
    Nothing,
    Attributes,
    /// Also a new file that nobody has written to, which merges with any other of its name.
    Appended,
    Rewritten,
}

/// Resolves once a deferred change, and all to the same file before it, are stored and unpinned.
pub(super) type Outcome = Shared<BoxFuture<'static, Result<(), commit::Error>>>;

pub(super) struct Active {
    pub lineage: Lineage,
    pub handles: Vec<Handle>,
    /// What we expect the collection to hold once the queue is through. None if nothing.
    pub base: Option<Content>,
    /// The same as the tree last showed it, unless we have committed since.
    pub seen: Option<Extents>,
    /// The bytes, if they were written to since they last matched the tree.
    pub draft: Option<Draft>,
    /// Known once the file may be written to.
    pub placement: Option<Placement>,
    pub meta: Meta,
    pub unsaved: Unsaved,
    /// The attributes that were set since the last commit.
    pub patch: Meta,
    /// Where the next append starts.
    pub saved_len: u64,
    pub writes_under_way: u32,
    /// Counts changes to the bytes.
    pub revision: u64,
    /// Held around each change to the file in its collection, so that each knows its base.
    pub turn: Arc<tokio::sync::Mutex<()>>,
    pub deferred: Option<Outcome>,
    /// Why the last commit failed, if the writer was told and has not written since.
    pub reported: Option<commit::Error>,
    /// A rewrite that may or may not be stored. Sent again, it settles what the next one's base is.
    pub in_doubt: Option<Change>,
    pub is_being_compared: bool,
    /// The process that was last told to look the name up again.
    pub told_stale: Option<u32>,
    pub locks: Locks,
}

impl Active {
    /// A file whose bytes are stored, or on their way.
    pub fn holding(base: Option<Content>, meta: Meta) -> Box<Self> {
        Box::new(Self {
            lineage: Lineage::unique(),
            handles: Vec::new(),
            saved_len: base.as_ref().map_or(0, Content::len),
            base,
            seen: None,
            draft: None,
            placement: None,
            meta,
            unsaved: Unsaved::Nothing,
            patch: Meta::default(),
            writes_under_way: 0,
            revision: 0,
            turn: Arc::default(),
            deferred: None,
            reported: None,
            in_doubt: None,
            is_being_compared: false,
            told_stale: None,
            locks: Locks::default(),
        })
    }

    pub fn len(&self) -> u64 {
        self.draft.as_ref().map(Draft::len).or(self.base.as_ref().map(Content::len)).unwrap_or(0)
    }

    pub fn content(&self) -> Content {
        self.draft.as_ref().map(Draft::snapshot).or_else(|| self.base.clone()).unwrap_or_default()
    }

    pub fn has_unsaved(&self) -> bool {
        self.unsaved != Unsaved::Nothing || self.writes_under_way > 0
    }

    pub fn handle(&self, number: u64) -> Result<&Handle, Error> {
        self.handles.iter().find(|handle| handle.number == number).ok_or(Error::BadHandle)
    }

    pub fn has_writers(&self) -> bool {
        self.handles.iter().any(|handle| handle.access != Access::Read)
    }

    /// Whether a handle may write over bytes, which it must have had the chance to see.
    pub fn has_overwriters(&self) -> bool {
        self.handles.iter().any(|handle| handle.access != Access::Read && !handle.appends)
    }

    pub fn set_attributes(&mut self, patch: &Meta) {
        self.meta.apply(patch);
        self.patch.apply(patch);
        self.unsaved = self.unsaved.max(Unsaved::Attributes);
    }

    pub fn note_write(&mut self, unsaved: Unsaved) {
        self.set_attributes(&Meta::modified_at(manifest::now_nanos()));
        self.unsaved = self.unsaved.max(unsaved);
        self.revision += 1;
        self.reported = None;
    }

    /// Whether the collection holds just the extents that we expect.
    pub fn matches(&self, stored: &Extents) -> bool {
        match &self.seen {
            Some(seen) => seen == stored,
            None => self.base.as_ref().is_some_and(|base| {
                base.len() == stored.size() && base.extents().as_ref() == Some(stored)
            }),
        }
    }

    /// Takes the stored file for its own. The caller knows that nothing is unsaved.
    pub fn rest_on(&mut self, stored: &File) {
        if self.seen.as_ref() != Some(&stored.extents) || self.draft.is_some() {
            self.base = Some(Content::from(&stored.extents));
            self.seen = Some(stored.extents.clone());
            self.saved_len = stored.extents.size();
            self.draft = None;
            self.revision += 1;
        }
        self.meta.clone_from(&stored.meta);
    }
}

impl Inodes {
    pub fn file(&mut self, id: Id) -> Result<&mut Active, Error> {
        if let Body::Active(file) = &mut self[id].body { Ok(file) } else { Err(Error::BadHandle) }
    }

    pub fn file_at(&mut self, ino: Ino) -> Result<&mut Active, Error> {
        self.file(self.id(ino)?)
    }

    /// The caller goes on to open or pin it.
    pub fn activate(&mut self, id: Id) -> Result<&mut Active, Error> {
        match &self[id].body {
            Body::File(stored) => {
                let mut file = Active::holding(None, Meta::default());
                file.rest_on(stored);
                self[id].body = Body::Active(file);
                self.active.insert(id);
            }
            Body::Active(_) => {}
            Body::Dir(_) => return Err(Error::IsADirectory),
            Body::Text(..) => return Err(Error::NotPermitted),
        }
        self.file(id)
    }

    /// Makes a plain file of one that is no longer open or pinned.
    pub fn deactivate_if_idle(&mut self, id: Id) {
        let inode = &mut self[id];
        if let Body::Active(file) = &inode.body
            && file.handles.is_empty()
            && inode.pins == 0
        {
            let extents = file.seen.clone().or_else(|| file.base.as_ref()?.extents());
            inode.has_stale_pages |= extents.is_none() || file.has_unsaved();
            inode.body =
                Body::File(File { extents: extents.unwrap_or_default(), meta: file.meta.clone() });
            self.active.remove(&id);
            self.let_go(id);
        }
    }
}
