//! The bytes of a journal file.
//!
//! ```text
//! keepfs journal <version>\n
//! then for each record, little-endian:
//!   u32 length of the record   u64 length of its data   u32 CRC of both   u32 CRC of the two lengths and that CRC
//!   the record, in postcard    the file data that it refers to
//! ```

use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use crate::blocks::{Content, Part};
use crate::commit::change::{Change, Lineage, Queued};
use crate::commit::plan::Attempt;
use crate::manifest::{Extent, Locator};

const MAGIC: &str = "keepfs journal ";
const VERSION: u32 = 1;
const FRAME: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum JournalError {
    #[error("it is not a keepfs journal")]
    Foreign,
    #[error(
        "it has format version {0}, and this keepfs reads version {VERSION}: use a newer keepfs"
    )]
    Newer(u32),
    #[error("it is damaged at byte {0}, and the changes after that were not sent")]
    Damaged(usize),
}

pub(in crate::commit) enum Record {
    Change(Queued),
    /// An update is about to be sent.
    Attempt(Attempt),
    /// The last attempt's fate is known, and these changes need no more.
    Done(Vec<u64>),
}

#[derive(Serialize, Deserialize)]
enum Stored {
    Change { number: u64, lineage: Lineage, change: Change<Vec<Piece>> },
    Attempt(Attempt),
    Done(Vec<u64>),
}

#[derive(Clone, Serialize, Deserialize)]
enum Piece {
    Block {
        locator: String,
        offset: u32,
        len: u32,
    },
    /// The next bytes of the record's data.
    Data(usize),
    Zeros(u64),
}

pub(super) fn header() -> String {
    format!("{MAGIC}{VERSION}\n")
}

pub(super) fn encode(record: &Record) -> Vec<Bytes> {
    let mut chunks = vec![Bytes::new()];
    let mut piece = |part| match part {
        Part::Stored(Extent { block, offset, len }) => {
            Piece::Block { locator: block.to_string(), offset, len }
        }
        Part::Zeros(len) => Piece::Zeros(len),
        Part::Bytes(bytes) => {
            let len = bytes.len();
            chunks.push(bytes);
            Piece::Data(len)
        }
    };
    let stored = match record {
        Record::Change(Queued { number, lineage, change }) => {
            let change =
                change.map(|content| content.parts().into_iter().map(&mut piece).collect());
            Stored::Change { number: *number, lineage: *lineage, change }
        }
        Record::Attempt(attempt) => Stored::Attempt(attempt.clone()),
        Record::Done(numbers) => Stored::Done(numbers.clone()),
    };
    let body = postcard::to_stdvec(&stored).expect("records hold only what postcard can write");
    let mut crc = crc32fast::Hasher::new();
    crc.update(&body);
    chunks.iter().for_each(|chunk| crc.update(chunk));

    let mut head = Vec::with_capacity(FRAME + body.len());
    head.put_u32_le(body.len() as u32);
    head.put_u64_le(chunks.iter().map(|chunk| chunk.len() as u64).sum());
    head.put_u32_le(crc.finalize());
    head.put_u32_le(crc32fast::hash(&head));
    head.extend(body);
    chunks[0] = head.into();
    chunks
}

/// The records of a file up to the first fault. A last record that is cut short is no fault: its
/// `close` never returned.
pub(super) struct Records {
    file: Bytes,
    /// How much of the file is whole records.
    pub position: usize,
}

impl Records {
    pub fn new(file: Bytes) -> Result<Self, JournalError> {
        let line = file.split_inclusive(|byte| *byte == b'\n').next().unwrap_or_default();
        let version = str::from_utf8(line)
            .ok()
            .and_then(|line| line.strip_prefix(MAGIC)?.strip_suffix('\n')?.parse().ok());
        match version {
            Some(VERSION) => Ok(Self { position: line.len(), file }),
            Some(newer) if newer > VERSION => Err(JournalError::Newer(newer)),
            _ => Err(JournalError::Foreign),
        }
    }

    pub fn read(&mut self) -> Result<Option<Record>, JournalError> {
        let damaged = JournalError::Damaged(self.position);
        let mut rest = self.file.slice(self.position..);
        let Some(checked) = rest.get(..FRAME).map(|frame| crc32fast::hash(&frame[..FRAME - 4]))
        else {
            return Ok(None);
        };
        let (body_len, data_len, crc) =
            (rest.get_u32_le() as usize, rest.get_u64_le() as usize, rest.get_u32_le());
        if rest.get_u32_le() != checked {
            return Err(damaged);
        }
        let Some(whole) = rest.get(..body_len.saturating_add(data_len)) else { return Ok(None) };
        if crc32fast::hash(whole) != crc {
            return Err(damaged);
        }
        let stored = postcard::from_bytes(&whole[..body_len]).map_err(|_| damaged)?;
        let record = decode(stored, rest.slice(body_len..body_len + data_len)).ok_or(damaged)?;
        self.position += FRAME + body_len + data_len;
        Ok(Some(record))
    }
}

fn decode(stored: Stored, mut data: Bytes) -> Option<Record> {
    let (number, lineage, change) = match stored {
        Stored::Change { number, lineage, change } => (number, lineage, change),
        Stored::Attempt(attempt) => return Some(Record::Attempt(attempt)),
        Stored::Done(numbers) => return Some(Record::Done(numbers)),
    };
    let mut part = |piece: &Piece| match *piece {
        Piece::Block { ref locator, offset, len } => {
            let block: Arc<Locator> = Arc::new(locator.parse().ok()?);
            (offset.checked_add(len)? <= block.id().size)
                .then(|| Part::Stored(Extent { block, offset, len }))
        }
        Piece::Data(len) => (len <= data.len()).then(|| Part::Bytes(data.split_to(len))),
        Piece::Zeros(len) => Some(Part::Zeros(len)),
    };
    let mut is_whole = true;
    let change = change.map(|pieces| {
        let content: Option<Content> = pieces.iter().map(&mut part).collect();
        is_whole &= content.is_some();
        content.unwrap_or_default()
    });
    is_whole.then_some(Record::Change(Queued { number, lineage, change }))
}

/// Reads a journal file through, and counts its records.
pub fn check_journal(file: Bytes) -> Result<usize, JournalError> {
    let mut records = Records::new(file)?;
    std::iter::from_fn(|| records.read().transpose())
        .try_fold(0, |count, record| record.map(|_| count + 1))
}
