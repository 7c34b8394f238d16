//! What a mount asks of a collection.

use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use crate::blocks::Content;
use crate::manifest::Meta;

/// Ties together the changes to one file, so that after a clash they follow it to its conflict name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Lineage(u64);

impl Lineage {
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// What the author of a change believes is at the path that it overwrites.
#[derive(Clone, Serialize, Deserialize)]
pub enum Base<C = Content> {
    /// Nothing. Anything else is a clash.
    Absent,
    /// Nothing. Anything else fails the change, as `O_EXCL` does.
    Exclusive,
    /// A file with these bytes. Other bytes are a clash.
    File(C),
}

/// One filesystem operation. The journal holds it with another type of content.
#[derive(Clone, Serialize, Deserialize)]
pub enum Change<C = Content> {
    Write {
        path: String,
        content: C,
        base: Base<C>,
        meta: Meta,
    },
    /// Goes after whatever the file holds by then.
    Append {
        path: String,
        tail: C,
        meta: Meta,
    },
    /// Does nothing if the file no longer holds what was seen.
    Remove {
        path: String,
        seen: C,
    },
    Rename {
        from: String,
        to: String,
        base: Base<C>,
    },
    MakeDir {
        path: String,
        exclusive: bool,
        meta: Meta,
    },
    RemoveDir {
        path: String,
    },
    /// Takes along whatever the directory holds by then.
    RenameDir {
        from: String,
        to: String,
        exclusive: bool,
    },
    Exchange {
        one: String,
        other: String,
    },
    SetMeta {
        path: String,
        patch: Meta,
    },
}

impl<C> Base<C> {
    fn map<D>(&self, convert: &mut impl FnMut(&C) -> D) -> Base<D> {
        match self {
            Self::Absent => Base::Absent,
            Self::Exclusive => Base::Exclusive,
            Self::File(seen) => Base::File(convert(seen)),
        }
    }
}

impl<C> Change<C> {
    /// The path that the change starts from, and the one that it leads to if that is another.
    pub fn ends(&self) -> (&str, Option<&str>) {
        match self {
            Self::Write { path, .. }
            | Self::Append { path, .. }
            | Self::Remove { path, .. }
            | Self::MakeDir { path, .. }
            | Self::RemoveDir { path }
            | Self::SetMeta { path, .. } => (path, None),
            Self::Rename { from, to, .. }
            | Self::RenameDir { from, to, .. }
            | Self::Exchange { one: from, other: to } => (from, Some(to)),
        }
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &str> {
        let (from, to) = self.ends();
        std::iter::once(from).chain(to)
    }

    /// The bytes that must be in Keep first.
    pub fn content(&self) -> Option<&C> {
        match self {
            Self::Write { content, .. } | Self::Append { tail: content, .. } => Some(content),
            _ => None,
        }
    }

    pub(super) fn map<D>(&self, mut convert: impl FnMut(&C) -> D) -> Change<D> {
        let (path, to) = self.ends();
        let (path, to) = (path.to_owned(), to.unwrap_or_default().to_owned());
        match self {
            Self::Write { content, base, meta, .. } => {
                let (content, base) = (convert(content), base.map(&mut convert));
                Change::Write { path, content, base, meta: meta.clone() }
            }
            Self::Append { tail, meta, .. } => {
                Change::Append { path, tail: convert(tail), meta: meta.clone() }
            }
            Self::Remove { seen, .. } => Change::Remove { path, seen: convert(seen) },
            Self::Rename { base, .. } => {
                Change::Rename { from: path, to, base: base.map(&mut convert) }
            }
            Self::MakeDir { exclusive, meta, .. } => {
                Change::MakeDir { path, exclusive: *exclusive, meta: meta.clone() }
            }
            Self::RemoveDir { .. } => Change::RemoveDir { path },
            Self::RenameDir { exclusive, .. } => {
                Change::RenameDir { from: path, to, exclusive: *exclusive }
            }
            Self::Exchange { .. } => Change::Exchange { one: path, other: to },
            Self::SetMeta { patch, .. } => Change::SetMeta { path, patch: patch.clone() },
        }
    }
}

/// A change in a queue.
#[derive(Clone)]
pub(super) struct Queued {
    /// Its place in the queue and in the journal.
    pub number: u64,
    pub lineage: Lineage,
    pub change: Change,
}
