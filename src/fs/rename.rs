//! Renaming, within a collection and between two. No file data moves.

use std::sync::Arc;

use futures::future::try_join_all;

use super::inodes::{Id, Inodes};
use super::names::stored_name;
use super::volume::{Hold, Volume};
use super::{Caller, Error, Fs, Ino};
use crate::blocks::Content;
use crate::commit::{Base, Change, Lineage, Ticket};
use crate::manifest::{self, Name, Node, path};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RenameMode {
    Replace,
    NoReplace,
    Exchange,
}

/// A rename whose inodes are pinned.
struct Move {
    from: Arc<Volume>,
    to: Arc<Volume>,
    source: Id,
    /// What has the new name now.
    target: Option<Id>,
    new_parent: Id,
    /// As the collection will have it.
    new_name: Name,
    mode: RenameMode,
}

impl Move {
    fn stays_within(&self) -> bool {
        Arc::ptr_eq(&self.from, &self.to)
    }

    /// Each once, in the order in which their locks are taken.
    fn volumes(&self) -> Vec<&Arc<Volume>> {
        let mut volumes = vec![&self.from, &self.to];
        volumes.sort_by_key(|volume| volume.collection.id());
        volumes.dedup_by_key(|volume| volume.collection.id());
        volumes
    }

    fn new_path(&self, inodes: &Inodes) -> String {
        path::join(&inodes.path(self.new_parent), &self.new_name)
    }

    fn is_exclusive(&self) -> bool {
        self.mode == RenameMode::NoReplace
    }

    /// Makes the inodes show the rename.
    fn apply(&self, inodes: &mut Inodes, hold: &mut Hold) {
        let (old_parent, old_name) = (
            inodes[self.source].parent.unwrap_or(self.new_parent),
            Name::from(inodes[self.source].shown_name()),
        );
        hold.hide(inodes, self.source);
        match self.target {
            Some(target) if self.mode == RenameMode::Exchange => {
                hold.hide(inodes, target);
                inodes.attach(
                    target,
                    old_parent,
                    stored_name(&old_name, inodes[target].is_symlink),
                );
            }
            Some(target) => inodes.unlink(target, hold),
            None => {}
        }
        inodes.attach(self.source, self.new_parent, self.new_name.clone());
        inodes[self.source].times().ctime = Some(manifest::now_nanos());
        let _ = inodes.dir(self.new_parent).map(|dir| dir.forget_redirects(&self.new_name));
        inodes.touch(old_parent);
        inodes.touch(self.new_parent);
        // The kernel keeps the numbers of moved directories, aliases and all.
        let aliases = inodes.inos(old_parent).count();
        if let Ok(root) = inodes.dir(inodes.top(self.new_parent))
            && aliases > root.reached_from.len().max(1)
        {
            root.reached_from.resize(aliases, 0);
        }
    }
}

/// While it lives, inodes are reconciled with the tree as it was before a directory moved.
struct Frozen<'a>(&'a Fs, Arc<Volume>);

impl Frozen<'_> {
    fn thaw(&self, inodes: &mut Inodes) {
        let before = self.1.frozen.lock().take();
        if let (Some(before), Some(now), Some(root)) =
            (before, self.1.tree(), inodes.root_of(&self.1.collection))
        {
            inodes.follow(root, &before.diff(&now));
        }
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        self.0.with(|inodes| self.thaw(inodes));
    }
}

impl Fs {
    pub async fn rename(
        &self,
        caller: Caller,
        from: (Ino, &[u8]),
        to: (Ino, &[u8]),
        mode: RenameMode,
    ) -> Result<(), Error> {
        let (name, new_name) = (self.options.decode(from.1)?, self.options.decode_new(to.1)?);
        match (self.view_to_change(from.0)?, self.view_to_change(to.0)?) {
            (Some(_), Some(_)) if mode == RenameMode::Exchange => return Err(Error::Invalid),
            (Some(view), Some(target)) => return view.rename(&name, &*target, &new_name).await,
            _ => {}
        }
        // The kernel lets only one rename between directories run at a time, so neither end can
        // change its collection meanwhile.
        let (from_volume, to_volume) =
            (self.writable_volume(from.0).await?, self.writable_volume(to.0).await?);
        let mut hold = Hold::new(self);
        let (planned, moves_paths) = self.with(|inodes| {
            let new_parent = inodes.id(to.0)?;
            let source = inodes.find_to_remove(caller, inodes.id(from.0)?, &name)?;
            let stored_name = stored_name(&new_name, inodes[source].is_symlink);
            inodes.check_new_entry(caller, new_parent, &stored_name)?;
            let target = inodes.find(new_parent, &new_name);
            check_kinds(inodes, source, target, new_parent, mode)?;
            [source].into_iter().chain(target).for_each(|id| hold.pin(inodes, id));
            let moves_paths = inodes[source].as_dir().is_some() || mode == RenameMode::Exchange;
            let planned = Move {
                from: from_volume,
                to: to_volume,
                source,
                target,
                new_parent,
                new_name: stored_name,
                mode,
            };
            Ok::<_, Error>((planned, moves_paths))
        })?;
        match planned.target == Some(planned.source) {
            true => Ok(()),
            false if mode == RenameMode::Exchange && !planned.stays_within() => {
                Err(Error::CrossDevice)
            }
            false if moves_paths => self.move_alone(&planned, hold).await,
            false => self.move_file(&planned, hold).await,
        }
    }

    async fn move_file(&self, planned: &Move, mut hold: Hold) -> Result<(), Error> {
        let (mut paths, mut turns) = (Vec::new(), Vec::new());
        for volume in planned.volumes() {
            paths.push(volume.paths.read().await);
        }
        let mut files: Vec<Id> = [planned.source].into_iter().chain(planned.target).collect();
        files.sort();
        for id in files {
            turns.push(
                self.with(|inodes| inodes.file(id).map(|file| file.turn.clone()))?
                    .lock_owned()
                    .await,
            );
        }
        self.save_in_turn(&planned.from, planned.source).await?;
        let mut tickets = Vec::new();
        for (volume, lineage, change) in self.with(|inodes| file_changes(planned, inodes))? {
            tickets.extend(volume.submit(lineage, change).await?);
            if !planned.stays_within() {
                // The source goes only once its copy is stored.
                volume.collection.sync().await?;
                try_join_all(tickets.drain(..).map(Ticket::outcome)).await?;
            }
        }
        self.with(|inodes| planned.apply(inodes, &mut hold));
        hold.until(tickets);
        Ok(())
    }

    /// Moves a directory, or swaps two entries. That changes the paths of others, so it waits for all
    /// queued changes and holds back new ones, even under write-back.
    async fn move_alone(&self, planned: &Move, mut hold: Hold) -> Result<(), Error> {
        let (mut paths, mut frozen) = (Vec::new(), Vec::new());
        for volume in planned.volumes() {
            paths.push(volume.paths.write().await);
        }
        for id in [planned.source].into_iter().chain(planned.target) {
            self.save_in_turn(&planned.from, id).await?;
        }
        for volume in planned.volumes() {
            if volume.collection.defers() {
                volume.collection.sync().await?;
            }
            *volume.frozen.lock() = volume.collection.known_tree();
            frozen.push(Frozen(self, volume.clone()));
        }
        let (from, to) =
            self.with(|inodes| (inodes.path(planned.source), planned.new_path(inodes)));
        check_room(&planned.from, &from, &to)?;
        if planned.mode == RenameMode::Exchange {
            check_room(&planned.to, &to, &from)?;
        }
        let changes = match (planned.mode, planned.stays_within()) {
            (RenameMode::Exchange, _) => self.with(|inodes| exchange(planned, inodes)),
            (_, true) => vec![Change::RenameDir { from, to, exclusive: planned.is_exclusive() }],
            (_, false) => {
                let moved =
                    planned.from.tree().and_then(|tree| tree.get(&from)).ok_or(Error::NotFound)?;
                commit_all(
                    &planned.to,
                    vec![Change::MakeDir {
                        path: to.clone(),
                        exclusive: planned.target.is_none(),
                        meta: moved.meta().clone(),
                    }],
                )
                .await?;
                commit_all(&planned.to, copies(&moved, &to)).await?;
                removals(&moved, &from)
            }
        };
        match commit_all(&planned.from, changes).await {
            // Another writer has put a file there, which stays.
            Err(Error::NotEmpty) if !planned.stays_within() => {}
            result => result?,
        }
        self.with(|inodes| {
            planned.apply(inodes, &mut hold);
            frozen.iter().for_each(|frozen| frozen.thaw(inodes));
        });
        drop(hold);
        Ok(())
    }
}

/// A move may make the paths beneath a directory longer.
fn check_room(volume: &Volume, from: &str, to: &str) -> Result<(), Error> {
    let grows = to.len() > from.len() || to.matches('/').count() > from.matches('/').count();
    let mut fits = true;
    if let Some(moved) = volume.tree().filter(|_| grows).and_then(|tree| tree.get(from)) {
        moved.walk(to, &mut |path, _| fits &= path::leaves_room(path));
    }
    if fits { Ok(()) } else { Err(Error::NameTooLong) }
}

fn check_kinds(
    inodes: &Inodes,
    source: Id,
    target: Option<Id>,
    new_parent: Id,
    mode: RenameMode,
) -> Result<(), Error> {
    // Through two views of one collection, the kernel cannot see that a move would make a loop.
    let contains = |outer: Id, inner: Id| inodes.ancestry(inner).any(|id| id == outer);
    let is_dir = |id: Id| inodes[id].as_dir().is_some();
    match (target, mode) {
        _ if contains(source, new_parent) => Err(Error::Invalid),
        (None, RenameMode::Exchange) => Err(Error::NotFound),
        (None, _) => Ok(()),
        (Some(_), RenameMode::NoReplace) => Err(Error::Exists),
        (Some(target), _) if target == source => Ok(()),
        (Some(target), RenameMode::Exchange) if contains(target, source) => Err(Error::Invalid),
        (Some(_), RenameMode::Exchange) => Ok(()),
        (Some(target), _) if is_dir(source) => inodes.check_empty(target),
        (Some(target), _) if is_dir(target) => Err(Error::IsADirectory),
        (Some(_), _) => Ok(()),
    }
}

fn file_changes<'a>(
    planned: &'a Move,
    inodes: &mut Inodes,
) -> Result<Vec<(&'a Volume, Lineage, Change)>, Error> {
    let (from, to) = (inodes.path(planned.source), planned.new_path(inodes));
    // A symlink and a plain file have different names in the collection.
    let (overwritten, displaced) = match planned.target {
        Some(target) if inodes[target].name == planned.new_name => {
            (inodes.file(target)?.base.clone(), None)
        }
        Some(target) => (None, inodes.removal(target)?),
        None => (None, None),
    };
    let is_exclusive = planned.is_exclusive() && !planned.to.collection.defers();
    let base =
        overwritten.map_or(if is_exclusive { Base::Exclusive } else { Base::Absent }, Base::File);
    let file = inodes.file(planned.source)?;
    let (arrival, departure) = match planned.stays_within() {
        true => ((file.lineage, Change::Rename { from, to, base }), None),
        false => {
            let (content, meta) = (file.base.clone().unwrap_or_default(), file.meta.clone());
            (
                (file.lineage, Change::Write { path: to, content, base, meta }),
                inodes.removal(planned.source)?,
            )
        }
    };
    let here = [arrival]
        .into_iter()
        .chain(displaced)
        .map(|(lineage, change)| (&*planned.to, lineage, change));
    Ok(here.chain(departure.map(|(lineage, change)| (&*planned.from, lineage, change))).collect())
}

fn exchange(planned: &Move, inodes: &Inodes) -> Vec<Change> {
    let (one, other) = (planned.source, planned.target.unwrap_or(planned.source));
    if inodes[one].is_symlink == inodes[other].is_symlink {
        return vec![Change::Exchange { one: inodes.path(one), other: inodes.path(other) }];
    }
    // Each goes to a name that is free, since only the symlink's has the suffix.
    let moves = [(one, other), (other, one)].map(|(id, place)| {
        let name = stored_name(inodes[place].shown_name(), inodes[id].is_symlink);
        let (from, to) = (inodes.path(id), path::join(path::split(&inodes.path(place)).0, &name));
        match inodes[id].as_dir() {
            Some(_) => Change::RenameDir { from, to, exclusive: true },
            None => Change::Rename { from, to, base: Base::Absent },
        }
    });
    moves.into()
}

/// The changes that make a tree at `at`. Directories get their times last.
fn copies(tree: &Node, at: &str) -> Vec<Change> {
    let (mut changes, mut times) = (Vec::new(), Vec::new());
    tree.walk(at, &mut |path, node| {
        let (path, meta) = (path.to_owned(), node.meta().clone());
        match node {
            Node::File(file) => changes.push(Change::Write {
                path,
                content: Content::from(&file.extents),
                base: Base::Absent,
                meta,
            }),
            Node::Dir(_) => {
                changes.push(Change::MakeDir {
                    path: path.clone(),
                    exclusive: false,
                    meta: meta.clone(),
                });
                times.push(Change::SetMeta { path, patch: meta });
            }
        }
    });
    changes.extend(times);
    changes
}

/// The changes that remove what we saw of a tree, and nothing else.
fn removals(tree: &Node, at: &str) -> Vec<Change> {
    let (mut changes, mut directories) = (Vec::new(), Vec::new());
    tree.walk(at, &mut |path, node| match node {
        Node::File(file) => changes
            .push(Change::Remove { path: path.to_owned(), seen: Content::from(&file.extents) }),
        Node::Dir(_) => directories.push(Change::RemoveDir { path: path.to_owned() }),
    });
    changes.extend(directories.into_iter().rev());
    changes
}

async fn commit_all(volume: &Volume, changes: Vec<Change>) -> Result<(), Error> {
    let mut outcomes = Vec::new();
    for change in changes {
        outcomes.push(volume.collection.enqueue(Lineage::unique(), change).await?.outcome());
    }
    Ok(futures::future::join_all(outcomes).await.into_iter().collect::<Result<(), _>>()?)
}
