//! Written bytes on their way to Keep.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::upload::Upload;
use crate::manifest::{Extent, Locator};

/// At most a page of bytes that never change. A draft and its snapshots share their cells, so
/// whoever stores one stores it for all, and its memory is free at once.
pub(super) struct Cell {
    pub len: u32,
    pub state: Mutex<State>,
}

pub(super) enum State {
    Dirty(Bytes),
    Uploading(Bytes, Upload),
    Stored(Extent),
}

impl Cell {
    pub fn new(bytes: Bytes) -> Arc<Self> {
        Arc::new(Self { len: bytes.len() as u32, state: Mutex::new(State::Dirty(bytes)) })
    }

    /// Its bytes, unless they are stored or on their way.
    pub fn dirty_bytes(&self) -> Option<Bytes> {
        match &*self.state.lock() {
            State::Dirty(bytes) => Some(bytes.clone()),
            _ => None,
        }
    }
}

/// Records that `block` consists of `cells`. One that is already stored keeps its place.
pub(super) fn mark_stored(cells: &[Arc<Cell>], block: &Arc<Locator>) {
    let mut offset = 0;
    for cell in cells {
        let mut state = cell.state.lock();
        if !matches!(*state, State::Stored(_)) {
            *state = State::Stored(Extent { block: block.clone(), offset, len: cell.len });
        }
        offset += cell.len;
    }
}

/// After a failed upload, leaves the cells for the next one.
pub(super) fn mark_dirty(cells: &[Arc<Cell>]) {
    for cell in cells {
        let mut state = cell.state.lock();
        if let State::Uploading(bytes, _) = &*state {
            *state = State::Dirty(bytes.clone());
        }
    }
}
