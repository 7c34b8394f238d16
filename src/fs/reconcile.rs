//! Bringing inodes into line with a tree that has changed.

use std::time::Instant;

use super::active::Active;
use super::inodes::{Body, Id, Inodes, Link, Role};
use super::kernel::Outdated;
use super::{Fs, Ino};
use crate::blocks::Content;
use crate::manifest::{self, Difference, Dir, Extents, File, Meta, Node, path};

/// What an open file does about another version in the collection.
#[derive(PartialEq)]
enum Response {
    /// It has the same bytes, or more of them.
    Continue,
    /// Its handles get the other bytes.
    Switch,
    /// Only the bytes can tell.
    Compare,
    /// Its handles keep their version, and the name leads to a new inode.
    Part,
    /// A lock is held, so nothing changes under the holder.
    Wait,
}

fn response(file: &Active, stored: &Extents) -> Response {
    let may_grow = stored.size() >= file.len() && !file.has_overwriters();
    let only_appends = || {
        file.handles.iter().all(|handle| handle.appends && handle.access == super::Access::Write)
    };
    if file.matches(stored)
        || may_grow && file.seen.as_ref().is_some_and(|seen| stored.extends(seen))
    {
        Response::Continue
    } else if file.locks.are_held() {
        Response::Wait
    } else if file.locks.were_used || only_appends() {
        Response::Switch
    } else if may_grow || stored.size() == file.len() {
        Response::Compare
    } else {
        Response::Part
    }
}

impl Inodes {
    /// What the tree has at an inode's path, or None if the tree is not loaded.
    pub fn stored(&self, id: Id) -> Option<Option<Node>> {
        Some(self.volume(id)?.tree()?.get(&self.path(id)))
    }

    /// Reconciles an inode with the tree. Returns whether its name still leads to it.
    pub fn refresh(&mut self, id: Id) -> bool {
        self[id].link == Link::Named
            && self.stored(id).is_none_or(|stored| self.reconcile(id, stored.as_ref()))
    }

    /// The same for a named inode, given what the tree has at its path.
    pub fn reconcile(&mut self, id: Id, stored: Option<&Node>) -> bool {
        if self[id].is_local() {
            return true;
        }
        let inode = &mut self[id];
        match (&mut inode.body, stored) {
            (Body::Text(..), _) => {}
            (Body::File(ours), Some(Node::File(theirs)))
                if !inode.is_symlink || ours.extents == theirs.extents =>
            {
                let ours = std::mem::replace(ours, theirs.clone());
                inode.has_stale_pages |= ours.extents != theirs.extents;
                self.note_change(id, (ours.extents.size(), &ours.meta), theirs);
            }
            (Body::Active(file), Some(Node::File(theirs))) => match response(file, &theirs.extents)
            {
                response @ (Response::Continue | Response::Switch) => {
                    self.adopt(id, theirs, response == Response::Switch)
                }
                Response::Compare if !std::mem::replace(&mut file.is_being_compared, true) => {
                    self.outdated.push(Outdated::Unknown(self.ino(id)));
                }
                Response::Compare | Response::Wait => {}
                Response::Part => self.supersede(id),
            },
            (Body::Dir(ours), Some(Node::Dir(theirs))) => {
                if ours.meta != theirs.meta {
                    // A program saw the listing change when it made the file, not when that is stored.
                    let is_old_news =
                        ours.expected.take_if(|it| theirs.child(it).is_some()).is_some();
                    ours.touched.take_if(|_| ours.meta.mtime != theirs.meta.mtime && !is_old_news);
                    ours.meta.clone_from(&theirs.meta);
                    self.outdate_attributes(id);
                }
            }
            (Body::Dir(_), _) => return self.reconcile_lost_dir(id, stored.is_some()),
            _ => self.supersede(id),
        }
        self[id].link == Link::Named
    }

    /// A directory keeps its inode when it is merely absent, since a commit beneath it, or another
    /// writer, may bring it back while programs still stand in it.
    fn reconcile_lost_dir(&mut self, id: Id, is_replaced: bool) -> bool {
        if self.has_local_children(id) {
            return true;
        }
        if is_replaced {
            self.supersede(id)
        } else {
            self.outdate_name(id)
        }
        false
    }

    pub fn has_local_children(&self, id: Id) -> bool {
        let mut children = self[id].as_dir().into_iter().flat_map(|dir| dir.children.values());
        children.any(|child| self[*child].is_local() || self.has_local_children(*child))
    }

    /// Gives an open file the stored version.
    pub fn adopt(&mut self, id: Id, stored: &File, has_other_bytes: bool) {
        let Ok(file) = self.file(id) else { return };
        let (size, meta) = (file.len(), file.meta.clone());
        file.rest_on(stored);
        self.note_change(id, (size, &meta), stored);
        if has_other_bytes {
            self[id].has_stale_pages = true;
            self.outdated.push(Outdated::Data(self.ino(id)));
        }
    }

    fn note_change(&mut self, id: Id, (size, meta): (u64, &Meta), stored: &File) {
        self[id].was_resized |= size != stored.extents.size();
        if size != stored.extents.size() || *meta != stored.meta {
            self[id].times().ctime = Some(manifest::now_nanos());
            self.outdate_attributes(id);
        }
    }

    pub fn supersede(&mut self, id: Id) {
        if self[id].link == Link::Named {
            self.outdate_name(id);
            self.detach(id, Link::Superseded);
        }
    }

    pub fn outdate_attributes(&mut self, id: Id) {
        if self[id].lookups > 0 {
            self.outdated.extend(self.inos(id).map(Outdated::Attributes));
        }
    }

    pub fn outdate_name(&mut self, id: Id) {
        if let Some(parent) = self[id].parent.filter(|_| self[id].lookups > 0) {
            let name = manifest::Name::from(self[id].shown_name());
            self.outdated
                .extend(self.inos(parent).map(|parent| Outdated::Name(parent, name.clone())));
        }
    }

    /// Reconciles the inodes at the paths where a tree has changed.
    pub fn follow(&mut self, root: Id, differences: &[Difference]) {
        let Some(tree) = self.volume(root).and_then(|volume| volume.tree()) else { return };
        for Difference { path, old, new } in differences {
            let mut names = path::components(path);
            let Some(id) =
                names.try_fold(root, |dir, name| self[dir].as_dir()?.children.get(name).copied())
            else {
                continue;
            };
            match (old, new) {
                (Some(Node::Dir(_)), Some(Node::Dir(_))) => {
                    self.reconcile(id, tree.get(path).as_ref());
                }
                _ => self.reconcile_all(id, tree.get(path).as_ref()),
            }
        }
    }

    pub fn reconcile_all(&mut self, id: Id, stored: Option<&Node>) {
        let children: Vec<Id> =
            self[id].as_dir().iter().flat_map(|dir| dir.children.values().copied()).collect();
        let dir: Option<&Dir> = stored.and_then(Node::as_dir);
        for child in children {
            self.reconcile_all(child, dir.and_then(|dir| dir.child(&self[child].name)));
        }
        self.reconcile(id, stored);
    }

    /// Called when an inode has lost a pin or a handle.
    pub fn settle(&mut self, id: Id) {
        if self[id].pins == 0 {
            self.follow_diversion(id);
            self.deactivate_if_idle(id);
            self.refresh(id);
            self.let_go(id);
        }
    }

    /// Moves a file that lost a clash to its conflict name.
    fn follow_diversion(&mut self, id: Id) {
        let Ok(lineage) = self.file(id).map(|file| file.lineage) else { return };
        let Some(to) = self.volume(id).and_then(|volume| volume.collection.take_diversion(lineage))
        else {
            return;
        };
        if self[id].link == Link::Unlinked {
            return;
        }
        let (dir, name) = path::split(&to);
        let parent = path::components(dir).fold(self.top(id), |parent, name| {
            let known = self[parent].as_dir().and_then(|dir| dir.children.get(name).copied());
            let known = known.filter(|known| self[*known].as_dir().is_some());
            known.unwrap_or_else(|| {
                self.insert(
                    Some(parent),
                    name,
                    false,
                    Body::directory(Role::Inner, Meta::default()),
                )
            })
        });
        self.supersede(id);
        // Under its conflict name, a symlink is a plain file.
        if !self[id].is_symlink {
            let lost = self[id].name.clone();
            if self[id].parent == Some(parent)
                && let Ok(dir) = self.dir(parent)
            {
                dir.redirects.insert(lost, (name.into(), Instant::now()));
            }
            self.attach(id, parent, name.into());
        }
    }

    /// The two versions to compare, if that is what an open file waits for.
    fn comparison(&mut self, ino: Ino) -> Option<(Content, u64, File)> {
        let id = self.id(ino).ok()?;
        let is_undecided = self.refresh(id) && !self[id].is_local();
        let stored = self.stored(id).flatten();
        let file = self.file(id).ok()?;
        let theirs = stored.as_ref().and_then(Node::as_file);
        let theirs = theirs
            .filter(|theirs| is_undecided && response(file, &theirs.extents) == Response::Compare);
        file.is_being_compared = theirs.is_some();
        Some((file.content(), file.revision, theirs?.clone()))
    }
}

impl Fs {
    /// Reconciles an inode to the end. A repack gives a file other extents and the same bytes, and
    /// must not part it from its name.
    pub(super) async fn catch_up(&self, ino: Ino) {
        while let Some((ours, revision, theirs)) = self.with(|inodes| inodes.comparison(ino)) {
            let start = Content::from(&theirs.extents).slice(0..ours.len());
            let is_same =
                self.collections.blocks().same_bytes(&ours, &start).await.unwrap_or(false);
            self.with(|inodes| {
                let id = inodes.id(ino).ok().filter(|id| !inodes[*id].is_local())?;
                let file = inodes.file(id).ok().filter(|file| file.revision == revision)?;
                match response(file, &theirs.extents) {
                    Response::Compare if is_same => inodes.adopt(id, &theirs, false),
                    Response::Compare => inodes.supersede(id),
                    _ => {}
                }
                Some(())
            });
        }
    }
}
