//! The table of inodes: what the kernel knows by number, and what has changes that are not stored.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use slab::Slab;

use super::active::Active;
use super::kernel::{Outdated, Round};
use super::listing::Listing;
use super::names::SYMLINK_SUFFIX;
use super::special::Special;
use super::volume::Volume;
use super::{Error, Options, View};
use crate::commit::Collection;
use crate::manifest::{File, Meta, Name, Node};

/// An inode's number for the kernel: 12 bits of alias, 20 of generation and 32 of [`Id`].
///
/// The kernel allows a directory only one parent, yet a collection can be reached through several
/// views. So its directories have one alias for each of those. Files have none, and share their pages.
pub type Ino = u64;

const ALIAS_SHIFT: u32 = 52;
const ALIASES: usize = 1 << (64 - ALIAS_SHIFT);
const GENERATIONS: u32 = 1 << (ALIAS_SHIFT - 32);

/// An inode's place in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Id(NonZeroU32);

pub(super) struct Inode {
    /// None for a view, and for the root of a collection.
    pub parent: Option<Id>,
    /// As the collection has it.
    pub name: Name,
    pub link: Link,
    pub is_symlink: bool,
    /// The kernel may have pages of another version.
    pub has_stale_pages: bool,
    /// Another writer has changed its size, so the kernel may have an earlier one.
    pub was_resized: bool,
    generation: u32,
    pub lookups: u32,
    /// Changes to it that are being made, or are queued.
    pub pins: u32,
    pub times: Option<Box<Times>>,
    pub body: Body,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Link {
    Named,
    /// Another writer replaced or removed it. Changes are still committed, and may clash.
    Superseded,
    /// This mount removed it. Changes go nowhere.
    Unlinked,
}

/// Times that no server keeps. Without them, all of an inode's times are its mtime.
#[derive(Default)]
pub(super) struct Times {
    pub atime: Option<i64>,
    pub ctime: Option<i64>,
}

pub(super) enum Body {
    File(File),
    /// A file that is open, or pinned.
    Active(Box<Active>),
    Dir(Box<Directory>),
    /// The bytes are those last read, if it is a special file.
    Text(Bytes, Option<Special>),
}

#[derive(Default)]
pub(super) struct Directory {
    pub role: Role,
    pub meta: Meta,
    /// When this mount changed the listing, until the tree has a new time.
    pub touched: Option<i64>,
    /// The file that was made then, if its arrival in the tree is still to come.
    pub expected: Option<Name>,
    pub children: HashMap<Name, Id>,
    /// How many inodes have this as their parent, whether or not they are still named.
    dependants: u32,
    /// Names whose removal is queued, and how often.
    pub hidden: HashMap<Name, u32>,
    /// For a name that this mount just lost in a clash, the name of its own copy.
    pub redirects: HashMap<Name, (Name, Instant)>,
    /// For each alias, the view through which it was reached.
    pub reached_from: Vec<Ino>,
}

#[derive(Default)]
pub(super) enum Role {
    #[default]
    Inner,
    Root(Arc<Volume>),
    View(Arc<dyn View>),
}

impl Directory {
    /// For a name that this mount has removed, or given to something else.
    pub fn forget_redirects(&mut self, name: &str) {
        self.redirects.retain(|lost, (own, _)| lost != name && own != name);
    }
}

/// Two entries are the same if they lead to the same collection or view in memory.
fn address<T: ?Sized>(shared: &Arc<T>) -> usize {
    Arc::as_ptr(shared).addr()
}

impl Role {
    fn address(&self) -> Option<usize> {
        match self {
            Self::Inner => None,
            Self::Root(volume) => Some(address(&volume.collection)),
            Self::View(view) => Some(address(view)),
        }
    }
}

pub(super) struct Inodes {
    pub options: Options,
    table: Slab<Inode>,
    next_generation: u32,
    /// Views and the roots of collections, by [`address`].
    tops: HashMap<usize, Id>,
    pub active: HashSet<Id>,
    pub listings: HashMap<u64, Listing>,
    /// What each open handle of a text file reads.
    pub texts: HashMap<u64, Bytes>,
    last_handle: u64,
    maybe_unused: Vec<Id>,
    pub outdated: Vec<Outdated>,
    pub round: Round,
}

impl From<&Node> for Body {
    fn from(node: &Node) -> Self {
        match node {
            Node::File(file) => Self::File(file.clone()),
            Node::Dir(dir) => Self::directory(Role::Inner, dir.meta.clone()),
        }
    }
}

impl Body {
    pub fn directory(role: Role, meta: Meta) -> Self {
        Self::Dir(Box::new(Directory { role, meta, ..Directory::default() }))
    }
}

impl Inode {
    pub fn as_dir(&self) -> Option<&Directory> {
        if let Body::Dir(dir) = &self.body { Some(dir) } else { None }
    }

    pub fn shown_name(&self) -> &str {
        self.name.strip_suffix(SYMLINK_SUFFIX).filter(|_| self.is_symlink).unwrap_or(&self.name)
    }

    /// Whether it has changes that the tree does not show yet.
    pub fn is_local(&self) -> bool {
        self.pins > 0 || matches!(&self.body, Body::Active(file) if file.has_unsaved())
    }

    pub fn times(&mut self) -> &mut Times {
        self.times.get_or_insert_default()
    }

    fn is_unused(&self) -> bool {
        let is_needed = match &self.body {
            Body::Active(_) => true,
            Body::Dir(dir) => dir.dependants > 0 || !dir.hidden.is_empty(),
            Body::File(_) | Body::Text(..) => false,
        };
        !is_needed && self.lookups == 0 && self.pins == 0
    }
}

impl Id {
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

impl Index<Id> for Inodes {
    type Output = Inode;

    fn index(&self, id: Id) -> &Inode {
        &self.table[id.index()]
    }
}

impl IndexMut<Id> for Inodes {
    fn index_mut(&mut self, id: Id) -> &mut Inode {
        &mut self.table[id.index()]
    }
}

impl Inodes {
    pub fn new(options: Options) -> Self {
        Self {
            options,
            table: Slab::new(),
            next_generation: 0,
            tops: HashMap::new(),
            active: HashSet::new(),
            listings: HashMap::new(),
            texts: HashMap::new(),
            last_handle: 0,
            maybe_unused: Vec::new(),
            outdated: Vec::new(),
            round: Round::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn new_handle(&mut self) -> u64 {
        self.last_handle += 1;
        self.last_handle
    }

    pub fn id(&self, ino: Ino) -> Result<Id, Error> {
        let id = NonZeroU32::new(ino as u32).map(Id).ok_or(Error::Stale)?;
        let inode = self.table.get(id.index()).ok_or(Error::Stale)?;
        if inode.generation == (ino >> 32) as u32 % GENERATIONS {
            Ok(id)
        } else {
            Err(Error::Stale)
        }
    }

    /// The number of a file, or of a directory's first alias.
    pub fn ino(&self, id: Id) -> Ino {
        u64::from(self[id].generation) << 32 | u64::from(id.0.get())
    }

    /// The number of an inode that was reached from `via`, which is its parent or itself.
    pub fn ino_via(&mut self, id: Id, via: Ino) -> Ino {
        let ino = self.ino(id);
        let alias = match &mut self[id].body {
            Body::Dir(dir) if matches!(dir.role, Role::Inner) || via as u32 == ino as u32 => {
                via >> ALIAS_SHIFT
            }
            Body::Dir(dir) => {
                dir.reached_from.iter().position(|from| *from == via).unwrap_or_else(|| {
                    dir.reached_from.truncate(ALIASES - 1);
                    dir.reached_from.push(via);
                    dir.reached_from.len() - 1
                }) as u64
            }
            _ => 0,
        };
        alias << ALIAS_SHIFT | ino
    }

    /// Every number by which the kernel may know an inode.
    pub fn inos(&self, id: Id) -> impl Iterator<Item = Ino> + use<> {
        let top = self[id].as_dir().and_then(|_| self[self.top(id)].as_dir());
        let (ino, aliases) = (self.ino(id), top.map_or(1, |top| top.reached_from.len().max(1)));
        (0..aliases as u64).map(move |alias| alias << ALIAS_SHIFT | ino)
    }

    pub fn dir(&mut self, id: Id) -> Result<&mut Directory, Error> {
        if let Body::Dir(dir) = &mut self[id].body { Ok(dir) } else { Err(Error::NotADirectory) }
    }

    /// The inode, its parent, and so on up to a view or the root of a collection.
    pub fn ancestry(&self, id: Id) -> impl Iterator<Item = Id> {
        std::iter::successors(Some(id), |id| self[*id].parent)
    }

    pub fn top(&self, id: Id) -> Id {
        self.ancestry(id).last().unwrap_or(id)
    }

    pub fn root_of(&self, collection: &Arc<Collection>) -> Option<Id> {
        self.tops.get(&address(collection)).copied()
    }

    pub fn inode_of_view(&self, view: &Arc<dyn View>) -> Option<Id> {
        self.tops.get(&address(view)).copied()
    }

    /// None outside collections.
    pub fn volume(&self, id: Id) -> Option<&Arc<Volume>> {
        if let Role::Root(volume) = &self[self.top(id)].as_dir()?.role {
            Some(volume)
        } else {
            None
        }
    }

    pub fn view(&self, id: Id) -> Option<Arc<dyn View>> {
        if let Role::View(view) = &self[id].as_dir()?.role { Some(view.clone()) } else { None }
    }

    /// The path within its collection.
    pub fn path(&self, id: Id) -> String {
        let mut names: Vec<&str> = self.ancestry(id).map(|id| self[id].name.as_str()).collect();
        names.pop();
        names.reverse();
        names.join("/")
    }

    /// The inode lasts only until the lock is released, unless it is looked up, pinned or opened.
    pub fn insert(&mut self, parent: Option<Id>, name: &str, is_symlink: bool, body: Body) -> Id {
        let generation = self.next_generation;
        self.next_generation = (generation + 1) % GENERATIONS;
        let address = if let Body::Dir(dir) = &body { dir.role.address() } else { None };
        let is_active = matches!(body, Body::Active(_));
        let index = self.table.insert(Inode {
            parent: None,
            name: Name::default(),
            link: Link::Named,
            is_symlink,
            has_stale_pages: false,
            was_resized: false,
            generation,
            lookups: 0,
            pins: 0,
            times: None,
            body,
        });
        let id = Id(NonZeroU32::MIN.saturating_add(index as u32));
        self.tops.extend(address.map(|address| (address, id)));
        self.active.extend(is_active.then_some(id));
        if let Some(parent) = parent {
            self.attach(id, parent, name.into());
        }
        self.let_go(id);
        id
    }

    pub fn insert_top(&mut self, role: Role) -> Id {
        self.insert(None, "", false, Body::directory(role, Meta::default()))
    }

    /// Gives an inode a name, which it takes from any other that has it.
    pub fn attach(&mut self, id: Id, parent: Id, name: Name) {
        self.detach(id, Link::Named);
        if let Some(holder) = self[parent].as_dir().and_then(|dir| dir.children.get(&name)) {
            self.detach(*holder, Link::Superseded);
        }
        if let Ok(dir) = self.dir(parent) {
            dir.children.insert(name.clone(), id);
            dir.dependants += 1;
        }
        self[id].name = name;
        if let Some(old) = self[id].parent.replace(parent) {
            self.lose_dependant(old);
        }
    }

    /// Takes an inode out of its directory. It remembers where it was.
    pub fn detach(&mut self, id: Id, link: Link) {
        let (parent, name) = (self[id].parent, self[id].name.clone());
        if std::mem::replace(&mut self[id].link, link) == Link::Named
            && let Some(Ok(dir)) = parent.map(|parent| self.dir(parent))
        {
            dir.children.remove(&name);
        }
    }

    fn lose_dependant(&mut self, id: Id) {
        if let Ok(dir) = self.dir(id) {
            dir.dependants -= 1;
        }
        self.let_go(id);
    }

    /// Marks an inode to be dropped if nothing holds it any more.
    pub fn let_go(&mut self, id: Id) {
        self.maybe_unused.push(id);
    }

    pub fn drop_unused(&mut self) {
        while let Some(id) = self.maybe_unused.pop() {
            if self.table.get(id.index()).is_some_and(Inode::is_unused) {
                self.detach(id, Link::Unlinked);
                let inode = self.table.remove(id.index());
                if let Some(address) = inode.as_dir().and_then(|dir| dir.role.address()) {
                    self.tops.remove(&address);
                }
                inode.parent.into_iter().for_each(|parent| self.lose_dependant(parent));
            }
        }
    }
}
