//! What each kind of change does to a tree that may not be as its author saw it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::edits::{Edit, Edits, beneath};
use super::{Diversion, Memory, Plan, Verdict};
use crate::blocks::{Content, Packed};
use crate::commit::change::{Base, Change, Lineage, Queued};
use crate::commit::conflict::conflict_path;
use crate::commit::context::{Context, OnConflict};
use crate::commit::{Error, Refusal};
use crate::manifest::{Dir, Extents, File, Meta, Node, NotADirectory, Precondition, path};

pub(super) struct Planner<'a> {
    context: &'a Context,
    memory: &'a Memory,
    packed: Option<&'a Packed>,
    edits: Edits,
    verdicts: Vec<Verdict>,
    diversions: HashMap<Lineage, Option<Diversion>>,
    /// For each path that a change used, the latest change that did.
    users: BTreeMap<String, usize>,
    /// For each change, a later one of its group, or itself.
    group_links: Vec<usize>,
    /// The paths on whose state a verdict rests.
    examined: BTreeSet<String>,
    /// Directories that were moved or removed. Later changes in them need a later update.
    sealed: BTreeSet<String>,
}

/// Where a file is to go, given what is there.
enum Destination {
    Wanted,
    Conflict(String),
}

impl<'a> Planner<'a> {
    pub fn new(
        context: &'a Context,
        memory: &'a Memory,
        look: Dir,
        packed: Option<&'a Packed>,
    ) -> Self {
        Self {
            context,
            memory,
            packed,
            edits: Edits::new(look),
            verdicts: Vec::new(),
            diversions: HashMap::new(),
            users: BTreeMap::new(),
            group_links: Vec::new(),
            examined: BTreeSet::new(),
            sealed: BTreeSet::new(),
        }
    }

    /// False if the change cannot share an update with those before it.
    pub async fn add(
        &mut self,
        Queued { number, lineage, change }: &Queued,
    ) -> Result<bool, Error> {
        let (asked, to) = change.ends();
        let earlier = self
            .diversions
            .get(lineage)
            .cloned()
            .unwrap_or_else(|| self.memory.diversion(*lineage));
        let path = earlier
            .as_ref()
            .filter(|earlier| earlier.from == asked)
            .map_or(asked, |earlier| &earlier.to);
        if !std::iter::once(path).chain(to).all(|path| self.fits(change, path)) {
            return Ok(false);
        }
        self.group_links.push(self.verdicts.len());
        change.paths().chain([path]).for_each(|path| self.join_group(path));

        let (landed, refusal) = match self.apply(change, path).await {
            Ok(landed) => (landed, None),
            Err(Error::Refused(refusal)) => (Destination::Wanted, Some(refusal)),
            Err(error) => return Err(error),
        };
        let diversion = match landed {
            Destination::Wanted => None,
            Destination::Conflict(conflict) => {
                Some(Diversion { from: to.unwrap_or(asked).to_owned(), to: conflict })
            }
        };
        let leaves_path =
            refusal.is_none() && matches!(change, Change::Remove { .. } | Change::Rename { .. });
        if diversion.is_some() || leaves_path {
            self.diversions.insert(*lineage, diversion.clone());
        }
        self.verdicts.push(Verdict {
            number: *number,
            lineage: *lineage,
            group: 0,
            refusal,
            diversion,
            leaves_path,
        });
        Ok(true)
    }

    /// One request cannot set a path and also something beneath it, and its sources are all from
    /// before the request.
    fn fits(&self, change: &Change, path: &str) -> bool {
        let edits = &self.edits.by_path;
        let is_replaced =
            |path: &str| edits.get(path).is_some_and(|edit| !matches!(edit, Edit::MakeDir));
        let is_unused =
            || !self.users.contains_key(path) && self.users.range(beneath(path)).next().is_none();
        if self.sealed.contains(path)
            || path::ancestors(path).any(|dir| self.sealed.contains(dir) || is_replaced(dir))
        {
            return false;
        }
        match change {
            Change::SetMeta { .. } => true,
            Change::MakeDir { .. } | Change::RemoveDir { .. } => !is_replaced(path),
            Change::RenameDir { .. } | Change::Exchange { .. } => is_unused(),
            _ => self.edits.after.dir(path).is_none() || is_unused(),
        }
    }

    fn join_group(&mut self, path: &str) {
        let current = self.verdicts.len();
        if let Some(earlier) = self.users.insert(path.to_owned(), current) {
            let last = self.last_of_group(earlier);
            self.group_links[last] = current;
        }
    }

    fn last_of_group(&mut self, change: usize) -> usize {
        let mut last = change;
        while self.group_links[last] != last {
            self.group_links[last] = self.group_links[self.group_links[last]];
            last = self.group_links[last];
        }
        last
    }

    /// What is at a path by now. The update will require that it started out as we saw it.
    fn examine(&mut self, path: &str) -> Result<Option<Node>, NotADirectory> {
        let deciding =
            path::ancestors(path).find(|dir| self.edits.before.file(dir).is_some()).unwrap_or(path);
        self.join_group(deciding);
        self.examined.insert(deciding.to_owned());
        self.edits.after.find(path)
    }

    async fn apply(&mut self, change: &Change, path: &str) -> Result<Destination, Error> {
        match change {
            Change::Write { content, base, meta, .. } => {
                return self.write(path, content, base, meta).await;
            }
            Change::Append { tail, meta, .. } => return Ok(self.append(path, tail, meta)),
            Change::Rename { to, base, .. } => return self.rename(path, to, base).await,
            Change::Remove { seen, .. } => {
                if let Ok(Some(Node::File(file))) = self.examine(path)
                    && self.same_bytes(seen, &file.extents).await?
                {
                    self.edits.take(path);
                }
            }
            Change::MakeDir { exclusive, meta, .. } => match self.examine(path) {
                Ok(None) => self.edits.make_dir(path, meta),
                Ok(Some(Node::Dir(_))) if !exclusive => {}
                Ok(Some(_)) => return Err(Refusal::Exists.into()),
                Err(NotADirectory) => return Err(Refusal::NotADirectory.into()),
            },
            Change::RemoveDir { .. } => self.remove_dir(path)?,
            Change::RenameDir { to, exclusive, .. } => self.rename_dir(path, to, *exclusive)?,
            Change::Exchange { other, .. } => self.exchange(path, other)?,
            Change::SetMeta { patch, .. } => self.edits.set_meta(path, patch),
        }
        Ok(Destination::Wanted)
    }

    fn extents(&self, content: &Content) -> Extents {
        let packed = || self.packed.map(|packed| packed.extents(content));
        content.extents().or_else(packed).expect("contents are stored or packed before planning")
    }

    async fn same_bytes(&self, ours: &Content, theirs: &Extents) -> Result<bool, Error> {
        self.memory.same_bytes(self.context, ours, theirs).await
    }

    /// Decides where a file with `content` may go, so that nothing unseen is overwritten.
    async fn destination(
        &mut self,
        path: &str,
        content: &Content,
        base: &Base,
    ) -> Result<Destination, Error> {
        let policy = self.context.options.on_conflict;
        let free = match (self.examine(path), base) {
            // A change outlives a concurrent deletion.
            (Ok(None), _) => true,
            (Ok(Some(_)), Base::Exclusive) => return Err(Refusal::Exists.into()),
            (Err(NotADirectory), Base::Exclusive) => return Err(Refusal::NotADirectory.into()),
            (Ok(Some(Node::File(theirs))), _) => {
                policy == OnConflict::Overwrite
                    || matches!(base, Base::File(seen) if self.same_bytes(seen, &theirs.extents).await?)
                    || self.same_bytes(content, &theirs.extents).await?
            }
            (Ok(Some(Node::Dir(_))) | Err(NotADirectory), _) => false,
        };
        match policy {
            _ if free => Ok(Destination::Wanted),
            OnConflict::Reject => Err(Refusal::Clash.into()),
            _ => Ok(self.beside(path)),
        }
    }

    fn beside(&mut self, path: &str) -> Destination {
        let conflict = conflict_path(&self.edits.after, path);
        self.join_group(&conflict);
        self.examined.insert(conflict.clone());
        Destination::Conflict(conflict)
    }

    async fn write(
        &mut self,
        path: &str,
        content: &Content,
        base: &Base,
        meta: &Meta,
    ) -> Result<Destination, Error> {
        let destination = self.destination(path, content, base).await?;
        let file = File { extents: self.extents(content), meta: meta.clone() };
        self.edits.put(destination.path(path), file);
        Ok(destination)
    }

    fn append(&mut self, path: &str, tail: &Content, meta: &Meta) -> Destination {
        let (destination, mut file) = match self.examine(path) {
            Ok(Some(Node::File(file))) => (Destination::Wanted, file),
            Ok(None) => (Destination::Wanted, File::default()),
            _ => (self.beside(path), File::default()),
        };
        file.extents.extend(self.extents(tail).iter().cloned());
        file.meta.apply(meta);
        self.edits.put(destination.path(path), file);
        destination
    }

    async fn rename(&mut self, from: &str, to: &str, base: &Base) -> Result<Destination, Error> {
        let Ok(Some(Node::File(file))) = self.examine(from) else {
            return Err(Refusal::NotFound.into());
        };
        let destination = self.destination(to, &Content::from(&file.extents), base).await?;
        if let Some(taken) = self.edits.take(from) {
            self.edits.give(destination.path(to), taken);
        }
        Ok(destination)
    }

    fn remove_dir(&mut self, path: &str) -> Result<(), Refusal> {
        // The verdict rests on the earlier changes that emptied the directory.
        let used: Vec<_> = self.users.range(beneath(path)).map(|(path, _)| path.clone()).collect();
        for inner in used {
            self.join_group(&inner);
        }
        match self.examine(path) {
            Ok(Some(Node::Dir(dir))) if !dir.is_empty() => return Err(Refusal::NotEmpty),
            Ok(Some(Node::File(_))) => return Err(Refusal::NotADirectory),
            _ => self.edits.take(path),
        };
        self.sealed.insert(path.to_owned());
        Ok(())
    }

    fn rename_dir(&mut self, from: &str, to: &str, exclusive: bool) -> Result<(), Refusal> {
        let Ok(Some(Node::Dir(_))) = self.examine(from) else { return Err(Refusal::NotFound) };
        match self.examine(to) {
            Ok(Some(_)) if exclusive => return Err(Refusal::Exists),
            Ok(Some(Node::Dir(dir))) if !dir.is_empty() => return Err(Refusal::NotEmpty),
            Ok(Some(Node::File(_))) | Err(NotADirectory) => return Err(Refusal::NotADirectory),
            Ok(_) => {}
        }
        let taken = self.edits.take(from).ok_or(Refusal::NotFound)?;
        self.edits.give(to, taken);
        self.sealed.extend([from.to_owned(), to.to_owned()]);
        Ok(())
    }

    fn exchange(&mut self, one: &str, other: &str) -> Result<(), Refusal> {
        let (Ok(Some(_)), Ok(Some(_))) = (self.examine(one), self.examine(other)) else {
            return Err(Refusal::NotFound);
        };
        if let (Some(first), Some(second)) = (self.edits.take(one), self.edits.take(other)) {
            self.edits.give(other, first);
            self.edits.give(one, second);
        }
        self.sealed.extend([one.to_owned(), other.to_owned()]);
        Ok(())
    }

    pub fn finish(mut self) -> Plan {
        let mut groups = Vec::new();
        let mut group_of_last = HashMap::new();
        for change in 0..self.verdicts.len() {
            self.verdicts[change].group =
                *group_of_last.entry(self.last_of_group(change)).or_insert_with(|| {
                    groups.push(BTreeMap::new());
                    groups.len() - 1
                });
        }
        for path in &self.examined {
            let precondition = match self.edits.before.get(path) {
                Some(Node::Dir(_)) if !self.edits.destroys(path) => Precondition::Directory,
                seen => Precondition::unchanged(seen.as_ref()),
            };
            groups[self.verdicts[self.users[path]].group]
                .insert(path::absolute(path), precondition);
        }
        Plan { edits: self.edits, groups, verdicts: self.verdicts }
    }
}

impl Destination {
    fn path<'a>(&'a self, wanted: &'a str) -> &'a str {
        match self {
            Self::Wanted => wanted,
            Self::Conflict(conflict) => conflict,
        }
    }
}
