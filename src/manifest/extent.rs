//! A file's content as ranges of blocks.

use std::ops::Deref;
use std::sync::Arc;

use md5::{Digest as _, Md5};

use super::{Digest, Locator};

/// A range of one block. Two are equal when they name the same bytes, whatever their signatures.
#[derive(Clone, Debug)]
pub struct Extent {
    pub block: Arc<Locator>,
    pub offset: u32,
    pub len: u32,
}

impl PartialEq for Extent {
    fn eq(&self, other: &Self) -> bool {
        (self.block.id(), self.offset, self.len) == (other.block.id(), other.offset, other.len)
    }
}

impl Eq for Extent {}

impl Extent {
    pub fn whole(block: Arc<Locator>) -> Self {
        Self { offset: 0, len: block.id().size, block }
    }

    /// Grows by `next` if that continues this range.
    pub fn absorb(&mut self, next: &Extent) -> bool {
        let continues = self.block.id() == next.block.id() && self.offset + self.len == next.offset;
        if continues {
            self.len += next.len;
        }
        continues
    }
}

/// The extents of one file in canonical form: none is empty and none continues the one before.
/// Cheap to clone.
#[derive(Clone, Debug, Default)]
pub struct Extents(Storage);

/// Most files are one extent, and need no allocation of their own.
#[derive(Clone, Debug, Default)]
enum Storage {
    #[default]
    Empty,
    One(Extent),
    Many(Arc<Vec<Extent>>),
}

impl Extents {
    pub fn push(&mut self, next: Extent) {
        if next.len == 0 {
            return;
        }
        match &mut self.0 {
            Storage::Empty => self.0 = Storage::One(next),
            Storage::One(only) => {
                if !only.absorb(&next) {
                    self.0 = Storage::Many(Arc::new(vec![only.clone(), next]));
                }
            }
            Storage::Many(many) => {
                let many = Arc::make_mut(many);
                if !many.last_mut().is_some_and(|last| last.absorb(&next)) {
                    many.push(next);
                }
            }
        }
    }

    /// The size of the file in bytes.
    pub fn size(&self) -> u64 {
        self.iter().map(|extent| u64::from(extent.len)).sum()
    }

    /// Names this version of the file, for preconditions and as its HTTP entity tag.
    pub fn tag(&self) -> Digest {
        let mut hash = Md5::new();
        for extent in self.iter() {
            hash.update(extent.block.id().md5.0);
            hash.update(extent.offset.to_le_bytes());
            hash.update(extent.len.to_le_bytes());
        }
        Digest(hash.finalize().into())
    }

    /// Whether this is `earlier` with nothing but appends.
    pub fn extends(&self, earlier: &Extents) -> bool {
        let Some((last, before)) = earlier.split_last() else { return true };
        self.starts_with(before)
            && self.get(before.len()).is_some_and(|ours| {
                (ours.block.id(), ours.offset) == (last.block.id(), last.offset)
                    && ours.len >= last.len
            })
    }

    /// Takes the signatures of `fresh`, a later reading of the same extents.
    pub fn renew(&self, fresh: &Extents) {
        for (ours, theirs) in self.iter().zip(fresh.iter()) {
            ours.block.renew(&theirs.block);
        }
    }
}

impl Deref for Extents {
    type Target = [Extent];

    fn deref(&self) -> &[Extent] {
        match &self.0 {
            Storage::Empty => &[],
            Storage::One(only) => std::slice::from_ref(only),
            Storage::Many(many) => many,
        }
    }
}

impl PartialEq for Extents {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq::<[Extent]>(&**self, &**other) || **self == **other
    }
}

impl Eq for Extents {}

impl Extend<Extent> for Extents {
    fn extend<I: IntoIterator<Item = Extent>>(&mut self, extents: I) {
        extents.into_iter().for_each(|extent| self.push(extent));
    }
}

impl FromIterator<Extent> for Extents {
    fn from_iter<I: IntoIterator<Item = Extent>>(extents: I) -> Self {
        let mut all = Self::default();
        all.extend(extents);
        all
    }
}
