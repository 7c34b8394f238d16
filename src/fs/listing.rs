//! Reading directories.

use std::sync::Arc;

use super::attributes::Permission;
use super::special::Special;
use super::{Attr, Caller, Entry, Error, Fs, Ino};
use crate::manifest::Name;

/// The kernel fails a whole listing that has a longer name.
const LONGEST_LISTED: usize = 1024;

/// The names that a directory had when a handle began to read it, so that offsets stay valid.
#[derive(Clone)]
pub(super) enum Listing {
    Collection(Arc<[Name]>),
    View(Arc<[(String, Entry)]>),
}

pub struct Listed {
    pub name: Vec<u8>,
    /// Where to go on after this entry.
    pub next: u64,
    pub attr: Attr,
    /// Whether it must be matched by a [`Fs::forget`]: `.` and `..` must not.
    pub is_counted: bool,
}

impl Fs {
    pub fn open_dir(&self, caller: Caller, ino: Ino) -> Result<u64, Error> {
        self.with(|inodes| {
            inodes.permit(caller, inodes.id(ino)?, Permission::Read)?;
            Ok(inodes.new_handle())
        })
    }

    pub fn release_dir(&self, handle: u64) {
        drop(self.with(|inodes| inodes.listings.remove(&handle)));
    }

    /// The entries from `offset` on, for as long as `fits` takes the lengths of their names.
    pub async fn read_dir(
        &self,
        ino: Ino,
        handle: u64,
        offset: u64,
        mut fits: impl FnMut(usize) -> bool,
    ) -> Result<Vec<Listed>, Error> {
        self.volume(ino).await?;
        let begun =
            self.with(|inodes| inodes.listings.get(&handle).filter(|_| offset > 0).cloned());
        let listing = match begun {
            Some(listing) => listing,
            None => self.begin_listing(ino, handle).await?,
        };
        self.with(|inodes| {
            let dir = inodes.id(ino)?;
            let (stored, mut listed) = (inodes.stored_dir(dir), Vec::new());
            let dots = [(".", dir), ("..", inodes[dir].parent.unwrap_or(dir))];
            for position in offset as usize.. {
                let (name, id) = match (position.checked_sub(dots.len()), &listing) {
                    (None, _) => (dots[position].0, Some(dots[position].1)),
                    (Some(index), Listing::Collection(names)) if index < names.len() => {
                        let is_symlink = inodes.shows_as_symlink(dir, &stored, &names[index]);
                        let suffix = if is_symlink { super::SYMLINK_SUFFIX.len() } else { 0 };
                        let name = &names[index];
                        (&name[..name.len() - suffix], inodes.child(dir, &stored, name, is_symlink))
                    }
                    (Some(index), Listing::View(entries)) if index < entries.len() => {
                        let (name, entry) = &entries[index];
                        (
                            name.as_str(),
                            Some(self.inode_for(inodes, Some(dir), name, entry.clone())),
                        )
                    }
                    _ => break,
                };
                let Some(id) = id.filter(|_| Special::named(name, false).is_none()) else {
                    continue;
                };
                let Some(bytes) =
                    self.options.encode(name).filter(|bytes| bytes.len() <= LONGEST_LISTED)
                else {
                    tracing::warn!(
                        "not listing {name:?}: it is too long, or --encoding cannot spell it"
                    );
                    continue;
                };
                if !fits(bytes.len()) {
                    break;
                }
                let is_counted = position >= dots.len();
                let attr = if is_counted {
                    inodes.hand_out(id, ino)
                } else {
                    inodes.attr_as(id, inodes.ino(id))
                };
                listed.push(Listed {
                    name: bytes.into_owned(),
                    next: position as u64 + 1,
                    attr,
                    is_counted,
                });
            }
            Ok(listed)
        })
    }

    async fn begin_listing(&self, ino: Ino, handle: u64) -> Result<Listing, Error> {
        let entries = match self.with(|inodes| inodes.id(ino).map(|id| inodes.view(id)))? {
            Some(view) => Some(view.list().await?),
            None => None,
        };
        self.with(|inodes| {
            let dir = inodes.id(ino)?;
            inodes.dir(dir)?.redirects.clear();
            let listing = match entries {
                Some(entries) => Listing::View(entries.into()),
                None => Listing::Collection(
                    inodes.names(dir, &inodes.stored_dir(dir)).cloned().collect(),
                ),
            };
            inodes.listings.insert(handle, listing.clone());
            Ok(listing)
        })
    }
}
