//! One version of a file's bytes, wherever they are: a manifest of one file, in memory.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use imbl::OrdMap;

use super::cell::{Cell, State};
use super::page::PAGE;
use super::zeros;
use crate::manifest::{BlockId, Extent, Extents, Locator};

/// Cloning takes constant time, and changing a range takes logarithmic time.
#[derive(Clone, Default)]
pub struct Content {
    /// By their offsets in the file. None is empty, and they leave no gaps.
    pieces: OrdMap<u64, Piece>,
    len: u64,
}

/// A stretch of a [`Content`], as it is at this moment.
#[derive(Clone, Debug)]
pub enum Part {
    Stored(Extent),
    Bytes(Bytes),
    Zeros(u64),
}

#[derive(Clone)]
pub(super) enum Piece {
    Stored(Extent),
    Written {
        cell: Arc<Cell>,
        offset: u32,
        len: u32,
    },
    /// The parts of a hole share one block of zeros, chosen for its first length.
    Hole {
        block: Arc<OnceLock<Arc<Locator>>>,
        id: BlockId,
        len: u64,
    },
}

impl Piece {
    pub fn written(bytes: Bytes) -> Self {
        Self::Written { offset: 0, len: bytes.len() as u32, cell: Cell::new(bytes) }
    }

    fn hole(len: u64) -> Self {
        Self::Hole { block: Arc::default(), id: zeros::block_for(len), len }
    }

    fn len(&self) -> u64 {
        match self {
            Self::Stored(Extent { len, .. }) | Self::Written { len, .. } => u64::from(*len),
            Self::Hole { len, .. } => *len,
        }
    }

    fn slice(&self, range: Range<u64>) -> Self {
        let mut piece = self.clone();
        match &mut piece {
            Self::Stored(Extent { offset, len, .. }) | Self::Written { offset, len, .. } => {
                *offset += range.start as u32;
                *len = (range.end - range.start) as u32;
            }
            Self::Hole { len, .. } => *len = range.end - range.start,
        }
        piece
    }

    /// Bytes that no snapshot has seen get a cell for each side, so that a side which is then
    /// overwritten is never uploaded.
    fn split(self, at: u64) -> [Self; 2] {
        let is_private =
            matches!(&self, Self::Written { cell, .. } if Arc::strong_count(cell) == 1);
        match self.part() {
            Part::Bytes(mut bytes) if is_private => {
                [Self::written(bytes.split_to(at as usize)), Self::written(bytes)]
            }
            _ => [self.slice(0..at), self.slice(at..self.len())],
        }
    }

    pub fn part(&self) -> Part {
        match self {
            Self::Stored(extent) => Part::Stored(extent.clone()),
            Self::Hole { len, .. } => Part::Zeros(*len),
            &Self::Written { ref cell, offset, len } => match &*cell.state.lock() {
                State::Dirty(bytes) | State::Uploading(bytes, _) => {
                    Part::Bytes(bytes.slice(offset as usize..(offset + len) as usize))
                }
                State::Stored(whole) => {
                    Part::Stored(Extent { offset: whole.offset + offset, len, ..whole.clone() })
                }
            },
        }
    }
}

impl Content {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many bytes storing it would still upload.
    pub fn unstored_len(&self) -> u64 {
        let unstored = |piece: &Piece| match piece {
            Piece::Stored(_) => false,
            Piece::Written { cell, .. } => !matches!(*cell.state.lock(), State::Stored(_)),
            Piece::Hole { block, .. } => block.get().is_none(),
        };
        self.pieces().filter(|piece| unstored(piece)).map(Piece::len).sum()
    }

    /// How many bytes are in memory with no upload under way.
    pub(super) fn dirty_len(&self) -> u64 {
        self.cells().filter_map(|cell| cell.dirty_bytes()).map(|bytes| bytes.len() as u64).sum()
    }

    /// Where Keep has it, once all of it is stored.
    pub fn extents(&self) -> Option<Extents> {
        self.extents_with(|_| None)
    }

    /// `place` may say where a cell is about to be stored.
    pub(super) fn extents_with(
        &self,
        place: impl Fn(&Arc<Cell>) -> Option<Extent>,
    ) -> Option<Extents> {
        let mut extents = Extents::default();
        for piece in self.pieces() {
            match (piece, piece.part()) {
                (_, Part::Stored(extent)) => extents.push(extent),
                (Piece::Hole { block, len, .. }, _) => {
                    extents.extend(zeros::extents(block.get()?, *len))
                }
                (Piece::Written { cell, offset, len }, _) => {
                    let whole = place(cell)?;
                    extents.push(Extent { offset: whole.offset + offset, len: *len, ..whole });
                }
                (Piece::Stored(_), _) => return None,
            }
        }
        Some(extents)
    }

    /// The part of `range` that lies within it.
    pub fn slice(&self, range: Range<u64>) -> Content {
        let mut slice = Self::default();
        self.within(range).for_each(|piece| slice.push(piece));
        slice
    }

    pub fn parts(&self) -> Vec<Part> {
        self.parts_within(0..self.len)
    }

    /// Neighbours in one block come as one part.
    pub(super) fn parts_within(&self, range: Range<u64>) -> Vec<Part> {
        let mut parts = Vec::new();
        for part in self.within(range).map(|piece| piece.part()) {
            if let (Some(Part::Stored(last)), Part::Stored(next)) = (parts.last_mut(), &part)
                && last.absorb(next)
            {
                continue;
            }
            parts.push(part);
        }
        parts
    }

    /// The blocks that hold the stored parts of `range`, with repeats.
    pub(super) fn blocks_within(&self, range: Range<u64>) -> impl Iterator<Item = Arc<Locator>> {
        self.within(range).filter_map(|piece| match piece.part() {
            Part::Stored(extent) => Some(extent.block),
            _ => None,
        })
    }

    pub(super) fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.pieces.values()
    }

    pub(super) fn cells(&self) -> impl Iterator<Item = &Arc<Cell>> {
        self.pieces().filter_map(|piece| match piece {
            Piece::Written { cell, .. } => Some(cell),
            _ => None,
        })
    }

    fn within(&self, range: Range<u64>) -> impl Iterator<Item = Piece> {
        let (from, to) = (range.start, range.end.min(self.len));
        let first = self.pieces.get_prev(&from).filter(|_| from < to).map(|(start, _)| *start);
        first.into_iter().flat_map(move |first| self.pieces.range(first..to)).map(
            move |(start, piece)| {
                piece.slice(from.saturating_sub(*start)..piece.len().min(to - start))
            },
        )
    }

    fn push(&mut self, piece: Piece) {
        let len = piece.len();
        if len > 0 {
            self.pieces.insert(self.len, piece);
            self.len += len;
        }
    }

    /// Puts `piece` over whatever is at `offset`, after a hole if that is past the end.
    pub(super) fn overwrite(&mut self, offset: u64, piece: Piece) {
        if offset >= self.len {
            self.set_len(offset);
            return self.push(piece);
        }
        let end = offset + piece.len();
        self.remove(offset..end);
        self.pieces.insert(offset, piece);
        self.len = self.len.max(end);
    }

    pub(super) fn splice(&mut self, offset: u64, other: &Content) {
        for (start, piece) in &other.pieces {
            self.overwrite(offset + start, piece.clone());
        }
    }

    pub(super) fn set_len(&mut self, len: u64) {
        if len < self.len {
            self.remove(len..self.len);
            self.len = len;
        } else if len > self.len {
            self.push(Piece::hole(len - self.len));
        }
    }

    fn remove(&mut self, range: Range<u64>) {
        self.cut(range.start);
        self.cut(range.end);
        while let Some((&start, _)) = self.pieces.get_next(&range.start)
            && start < range.end
        {
            self.pieces.remove(&start);
        }
    }

    /// Makes a piece start at `offset`.
    fn cut(&mut self, offset: u64) {
        if offset < self.len
            && let Some((&start, _)) = self.pieces.get_prev(&offset)
            && start < offset
            && let Some(piece) = self.pieces.remove(&start)
        {
            self.pieces.extend([start, offset].into_iter().zip(piece.split(offset - start)));
        }
    }
}

impl FromIterator<Part> for Content {
    fn from_iter<I: IntoIterator<Item = Part>>(parts: I) -> Self {
        let mut content = Self::default();
        for part in parts {
            match part {
                Part::Stored(extent) => content.push(Piece::Stored(extent)),
                Part::Zeros(len) => content.push(Piece::hole(len)),
                Part::Bytes(bytes) => {
                    for page in bytes.chunks(PAGE) {
                        content.push(Piece::written(bytes.slice_ref(page)));
                    }
                }
            }
        }
        content
    }
}

impl From<&Extents> for Content {
    fn from(extents: &Extents) -> Self {
        extents.iter().cloned().map(Part::Stored).collect()
    }
}

impl From<Bytes> for Content {
    fn from(bytes: Bytes) -> Self {
        Self::from_iter([Part::Bytes(bytes)])
    }
}

impl fmt::Debug for Content {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Content({} bytes in {} pieces)", self.len, self.pieces.len())
    }
}
