//! Blocks as files. One is written under another name, synced, and then renamed.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;

use super::Chunks;
use crate::blocks::page::{PAGE, read_uncached, write_uncached};
use crate::server::store::{make_private_dir, sync_dir};
use crate::server::{Error, Result};

const INCOMING: &str = "incoming";
/// An upload that stalls ends much sooner.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

pub struct Directory(pub PathBuf);

pub struct NewFile<'a> {
    root: &'a Path,
    file: Option<NamedTempFile>,
    /// A last piece waits for the sync, so that a small block takes one hand-off.
    tail: Bytes,
    written: u64,
}

fn unless_absent<T>(outcome: io::Result<T>, path: &Path) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some).map_err(Error::at(path)),
    }
}

/// Only a small block is worth its place in the page cache: clients cache what they read.
fn first_piece(mut file: &File) -> io::Result<Bytes> {
    if file.metadata()?.len() > PAGE as u64 {
        return read_uncached(file, 0);
    }
    let mut whole = Vec::new();
    file.read_to_end(&mut whole).map(|_| whole.into())
}

impl Directory {
    pub fn new_file(&self) -> NewFile<'_> {
        NewFile { root: &self.0, file: None, tail: Bytes::new(), written: 0 }
    }

    pub async fn get(&self, name: &str) -> Result<Option<Chunks>> {
        let path = self.0.join(name);
        let opened = spawn_blocking(move || {
            let file = unless_absent(File::open(&path), &path)?;
            let opened = file.map(|file| Ok((first_piece(&file)?, file))).transpose();
            Ok::<_, Error>((opened.map_err(Error::at(&path))?, path))
        });
        let (Some((first, file)), path) = opened.await?? else { return Ok(None) };
        let start = (file, path, first.len() as u64);
        let rest = stream::try_unfold(start, |(file, path, offset)| async move {
            let read = spawn_blocking(move || (read_uncached(&file, offset), file));
            let (piece, file) = read.await?;
            let piece = piece.map_err(Error::at(&path))?;
            let next = offset + piece.len() as u64;
            Ok((next > offset).then_some((piece, (file, path, next))))
        });
        Ok(Some(stream::iter([Ok(first)]).chain(rest).boxed()))
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        let path = self.0.join(name);
        unless_absent(tokio::fs::remove_file(&path).await, &path).map(drop)
    }

    pub async fn tidy(&self) -> Result<()> {
        let incoming = self.0.join(INCOMING);
        spawn_blocking(move || {
            for entry in unless_absent(fs::read_dir(&incoming), &incoming)?.into_iter().flatten() {
                let path = entry.map_err(Error::at(&incoming))?.path();
                let age = || fs::metadata(&path).ok()?.modified().ok()?.elapsed().ok();
                if age() > Some(ABANDONED_AFTER) {
                    unless_absent(fs::remove_file(&path), &path)?;
                }
            }
            Ok(())
        })
        .await?
    }

    pub async fn space(&self) -> Result<(u64, u64)> {
        let root = self.0.clone();
        let stats = spawn_blocking(move || rustix::fs::statvfs(&root)).await?;
        let stats = stats.map_err(io::Error::from).map_err(Error::at(&self.0))?;
        Ok((stats.f_blocks * stats.f_frsize, stats.f_bavail * stats.f_frsize))
    }
}

impl NewFile<'_> {
    /// Full pages are the fastest.
    pub async fn write(&mut self, chunk: Bytes) -> Result<()> {
        if !self.tail.is_empty() {
            self.write_out(false).await?;
        }
        self.tail = chunk;
        if self.tail.len() >= PAGE { self.write_out(false).await } else { Ok(()) }
    }

    pub async fn flush(&mut self) -> Result<()> {
        self.write_out(true).await
    }

    async fn write_out(&mut self, is_last: bool) -> Result<()> {
        let (file, chunk, offset) =
            (self.file.take(), std::mem::take(&mut self.tail), self.written);
        self.written += chunk.len() as u64;
        let incoming = self.root.join(INCOMING);
        let written = spawn_blocking(move || {
            let file = match file {
                Some(file) => file,
                None => {
                    make_private_dir(&incoming)?;
                    NamedTempFile::new_in(&incoming).map_err(Error::at(&incoming))?
                }
            };
            write_uncached(file.as_file(), &chunk, offset)
                .and_then(|()| if is_last { file.as_file().sync_data() } else { Ok(()) })
                .map_err(Error::at(&incoming))?;
            Ok::<_, Error>(file)
        });
        self.file = Some(written.await??);
        Ok(())
    }

    /// Call after [`NewFile::flush`].
    pub async fn publish(self, name: &str) -> Result<()> {
        let (file, path) = (self.file.ok_or(Error::Interrupted)?, self.root.join(name));
        spawn_blocking(move || {
            let parent = path.parent().unwrap_or(&path);
            make_private_dir(parent)?;
            file.persist(&path).map_err(|failed| Error::at(&path)(failed.error))?;
            sync_dir(parent)
        })
        .await?
    }
}
