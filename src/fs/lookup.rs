//! From names to inodes.

use std::time::Duration;

use super::attributes::Permission;
use super::inodes::{Body, Id, Inodes, Role};
use super::names::{MAX_NAME, MAX_TARGET, SYMLINK_SUFFIX, stored_name};
use super::special::Special;
use super::volume::Volume;
use super::{Attr, Caller, Entry, Error, Fs, Ino};
use crate::blocks::Content;
use crate::commit::is_reserved_name;
use crate::manifest::{Dir, Name, Node};

impl Inodes {
    /// A directory's entries in the tree. None are there if it exists only locally.
    pub fn stored_dir(&self, id: Id) -> Dir {
        self.stored(id).flatten().as_ref().and_then(Node::as_dir).cloned().unwrap_or_default()
    }

    /// What a name, as programs see it, leads to.
    pub fn find(&mut self, dir: Id, name: &str) -> Option<Id> {
        let stored = self.stored_dir(dir);
        let mut find_as = |is_symlink| {
            let name = stored_name(name, is_symlink);
            (self.shows_as_symlink(dir, &stored, &name) == is_symlink)
                .then(|| self.child(dir, &stored, &name, is_symlink))?
        };
        find_as(false).or_else(|| find_as(true))
    }

    /// As [`Self::find`], for a call that removes the name. After a lost clash the caller has not
    /// seen the winner, and means its own copy.
    pub fn find_own(&mut self, dir: Id, name: &str) -> Option<Id> {
        const FOLLOWS_WITHIN: Duration = Duration::from_secs(60);
        let redirect = self
            .dir(dir)
            .ok()?
            .redirects
            .get(name)
            .cloned()
            .filter(|(_, at)| at.elapsed() < FOLLOWS_WITHIN);
        let winner = self.find(dir, name);
        let own = redirect
            .and_then(|(own, _)| self.find(dir, &own))
            .filter(|_| winner.is_none_or(|id| !self[id].is_local()));
        if let (Some(_), Some(winner)) = (own, winner) {
            // The kernel is about to move the winner's inode in place of ours.
            self.supersede(winner);
        }
        own.or(winner)
    }

    fn local_child(&self, dir: Id, name: &str) -> Option<Id> {
        self[dir].as_dir()?.children.get(name).copied().filter(|id| self[*id].is_local())
    }

    fn is_hidden(&self, dir: Id, name: &str) -> bool {
        self[dir].as_dir().is_some_and(|dir| dir.hidden.contains_key(name))
            || is_reserved_name(name)
    }

    /// If the name without its suffix is taken too, as it can be after a clash, the symlink shows as
    /// the plain file that it is.
    pub fn shows_as_symlink(&self, dir: Id, stored: &Dir, name: &str) -> bool {
        let shown = name
            .strip_suffix(SYMLINK_SUFFIX)
            .filter(|shown| self.options.symlinks && !matches!(*shown, "" | "." | ".."));
        let Some(shown) = shown else { return false };
        if let Some(id) = self.local_child(dir, name) {
            return self[id].is_symlink;
        }
        let is_taken = self.local_child(dir, shown).is_some()
            || stored.child(shown).is_some() && !self.is_hidden(dir, shown);
        let size = stored.child(name).and_then(Node::as_file).map(|file| file.extents.size());
        !is_taken && matches!(size, Some(1..=MAX_TARGET))
    }

    /// The inode for a name as the collection has it.
    pub fn child(&mut self, dir: Id, stored: &Dir, name: &str, is_symlink: bool) -> Option<Id> {
        let node = stored.child(name);
        if let Some(id) = self[dir].as_dir()?.children.get(name).copied()
            && self.reconcile(id, node)
        {
            if self[id].is_symlink == is_symlink {
                return Some(id);
            }
            self.supersede(id);
        }
        let node = node.filter(|_| !self.is_hidden(dir, name))?;
        Some(self.insert(Some(dir), name, is_symlink, node.into()))
    }

    /// The names in a directory as the collection has them. [`Self::child`] has the last word.
    pub fn names<'a>(&'a self, dir: Id, stored: &'a Dir) -> impl Iterator<Item = &'a Name> {
        let is_local = move |id: Id| self[id].is_local() || self.has_local_children(id);
        let children = self[dir].as_dir().into_iter().flat_map(|dir| &dir.children);
        let local = children.filter(move |(name, id)| {
            (stored.child(name).is_none() || self.is_hidden(dir, name)) && is_local(**id)
        });
        let listed =
            stored.entries().map(|(name, _)| name).filter(move |name| !self.is_hidden(dir, name));
        listed.chain(local.map(|(name, _)| name))
    }

    /// The attributes of an inode that is being handed to the kernel.
    pub fn hand_out(&mut self, id: Id, parent: Ino) -> Attr {
        self[id].lookups = self[id].lookups.saturating_add(1);
        self.attr(id, parent)
    }
}

impl Fs {
    /// Each success must be matched by a [`Self::forget`].
    pub async fn lookup(&self, caller: Caller, parent: Ino, bytes: &[u8]) -> Result<Attr, Error> {
        let name = self.options.decode(bytes)?;
        let (special, view) = self.with(|inodes| {
            let dir = inodes.id(parent)?;
            let is_root = inodes[dir].parent.is_none() && inodes.view(dir).is_none();
            let special = Special::named(&name, is_root)
                .map(|special| inodes.text(dir, &name, None, Some(special)));
            Ok::<_, Error>((special.map(|id| inodes.hand_out(id, parent)), inodes.view(dir)))
        })?;
        if let Some(attr) = special {
            return Ok(attr);
        } else if let Some(view) = view {
            return self.hand_out_entry(parent, &name, view.lookup(&name).await?);
        }
        self.volume(parent).await?;
        self.with(|inodes| {
            let dir = inodes.id(parent)?;
            inodes.permit(caller, dir, Permission::Execute)?;
            let absent = if bytes.len() > MAX_NAME { Error::NameTooLong } else { Error::NotFound };
            let id = inodes.find(dir, &name).ok_or(absent)?;
            Ok(inodes.hand_out(id, parent))
        })
    }

    /// Whether a name that is absent from this directory will stay so.
    pub fn is_immutable(&self, ino: Ino) -> bool {
        self.with(|inodes| {
            inodes.volume(inodes.id(ino).ok()?).map(|volume| volume.collection.is_immutable())
        }) == Some(true)
    }

    pub fn forget(&self, lookups: impl IntoIterator<Item = (Ino, u64)>) {
        self.with(|inodes| {
            for (ino, count) in lookups {
                if let Ok(id) = inodes.id(ino) {
                    inodes[id].lookups =
                        inodes[id].lookups.saturating_sub(count.try_into().unwrap_or(u32::MAX));
                    inodes.let_go(id);
                }
            }
        });
    }

    pub async fn read_link(&self, ino: Ino) -> Result<Vec<u8>, Error> {
        let target = self.with(|inodes| match &inodes[inodes.id(ino)?].body {
            Body::File(file) => Ok(Content::from(&file.extents)),
            Body::Active(file) => Ok(file.content()),
            _ => Err(Error::Invalid),
        })?;
        Ok(self.collections.blocks().reader().read(&target, 0, MAX_TARGET as usize).await?.concat())
    }

    pub(super) fn hand_out_entry(
        &self,
        parent: Ino,
        name: &str,
        entry: Entry,
    ) -> Result<Attr, Error> {
        self.with(|inodes| {
            let id = self.inode_for(inodes, Some(inodes.id(parent)?), name, entry);
            Ok(inodes.hand_out(id, parent))
        })
    }

    /// The inode for an entry of a view.
    pub(super) fn inode_for(
        &self,
        inodes: &mut Inodes,
        view: Option<Id>,
        name: &str,
        entry: Entry,
    ) -> Id {
        match (entry, view) {
            (Entry::Text(text), Some(view)) => inodes.text(view, name, Some(text), None),
            (Entry::Text(text), None) => inodes.insert(None, name, false, Body::Text(text, None)),
            (Entry::View(view), _) => {
                inodes.inode_of_view(&view).unwrap_or_else(|| inodes.insert_top(Role::View(view)))
            }
            (Entry::Collection { collection, mtime }, _) => {
                let id = inodes.root_of(&collection).unwrap_or_else(|| {
                    let id = inodes.insert_top(Role::Root(Volume::new(self, collection)));
                    // Loading the tree must not look like a change to those who are reading it.
                    inodes[id].times().ctime = Some(mtime);
                    id
                });
                inodes.refresh(id);
                id
            }
        }
    }
}
