//! Evicted trees whose modes, times and extended attributes exist nowhere else.
//!
//! They share one temporary file, which has no name and so goes with the process.

use std::fmt::Write;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};
use tokio::task::spawn_blocking;

use crate::manifest::{DeltaReader, DeltaWriter, Dir, Node};

static SHELF: Mutex<Weak<File>> = Mutex::new(Weak::new());

/// One tree's part of that file. It has no signatures: the next manifest brings them.
pub(in crate::commit) struct Shelved {
    file: Arc<File>,
    start: u64,
    len: usize,
}

impl Shelved {
    pub async fn write(tree: Dir) -> io::Result<Arc<Self>> {
        spawn_blocking(move || {
            let text = print(tree);
            let mut shelf = SHELF.lock();
            let file = shelf.upgrade().map_or_else(|| tempfile::tempfile().map(Arc::new), Ok)?;
            *shelf = Arc::downgrade(&file);
            let shelved = Self { start: file.metadata()?.len(), len: text.len(), file };
            shelved.file.write_all_at(text.as_bytes(), shelved.start)?;
            Ok(Arc::new(shelved))
        })
        .await?
    }

    pub async fn read(self: Arc<Self>) -> io::Result<Dir> {
        spawn_blocking(move || {
            let (mut text, mut reader) = (vec![0; self.len], DeltaReader::new(Dir::default()));
            self.file.read_exact_at(&mut text, self.start)?;
            let read = reader.feed(&text).and_then(|()| reader.finish());
            read.map(|(_, tree)| tree).map_err(|_| io::ErrorKind::InvalidData.into())
        })
        .await?
    }
}

impl Drop for Shelved {
    fn drop(&mut self) {
        let free = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(&self.file, free, self.start, self.len as u64);
    }
}

fn print(tree: Dir) -> String {
    let mut writer = DeltaWriter::new(0, true, |text, block| _ = write!(text, "{}", block.id()));
    Node::from(tree).walk("", &mut |path, node| match node {
        Node::File(file) => writer.file(path, file),
        Node::Dir(dir) => writer.directory(path, &dir.meta),
    });
    writer.finish()
}
