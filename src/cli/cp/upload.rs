//! Copying into a collection, from local files or from other collections.

use std::collections::HashSet;
use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;

use super::blocks_sent::BlocksSent;
use super::entries::{Data, Entry, mtime_of};
use super::fetcher::is_whole_block;
use super::local::read_at;
use super::transfer::{Thread, Transfer};
use crate::arvados::Placement;
use crate::blocks::Content;
use crate::commit::{Base, Change, Collection, Collections, Lineage};
use crate::fs::SYMLINK_SUFFIX;
use crate::manifest::{Dir, Extents, MAX_BLOCK_SIZE, Node};

const BLOCK: u64 = MAX_BLOCK_SIZE as u64;
/// The most files in one job, which a copy that is told to stop still commits.
const BUNDLE: usize = 2500;

enum Job<'a> {
    /// Their new bytes fit in one block.
    Entries(&'a [&'a Entry]),
    /// One block of a large file, by its number.
    Piece(Arc<Large<'a>>, usize),
}

struct Large<'a> {
    entry: &'a Entry,
    sent: BlocksSent,
    /// Those that are stored so far. None after a failure.
    pieces: Mutex<Option<Vec<Option<Extents>>>>,
}

pub struct Upload<'a> {
    pub transfer: &'a Transfer,
    pub collections: &'a Collections,
    pub collection: &'a Collection,
    /// The destination when the copy began. A file that has changed since is a clash.
    pub tree: &'a Dir,
    pub placement: &'a Placement,
    /// See [`plain_markers`].
    pub plain_markers: HashSet<&'a str>,
}

/// Its path in a collection, and the path that it would have as the other of file and symlink.
fn stored_paths(entry: &Entry) -> (String, String) {
    let (plain, marker) = (entry.path.clone(), [&entry.path, SYMLINK_SUFFIX].concat());
    if entry.is_link { (marker, plain) } else { (plain, marker) }
}

/// The files that are named like a symlink's and are none, because that name is taken too.
pub fn plain_markers(entries: &[Entry]) -> HashSet<&str> {
    entries.iter().map(|entry| &*entry.path).filter(|path| path.ends_with(SYMLINK_SUFFIX)).collect()
}

fn local_len(entry: &Entry) -> u64 {
    if matches!(entry.data, Data::Stored(_)) { 0 } else { entry.len() }
}

impl Upload<'_> {
    pub fn run(&self, entries: &[Entry]) {
        let transfer = self.transfer;
        let fitting =
            entries.iter().filter(|entry| transfer.check(self.check_room(entry)).is_some());
        let (dirs, files): (Vec<_>, Vec<_>) = fitting.partition(|entry| entry.is_dir());
        let (large, small): (Vec<_>, Vec<_>) = files.iter().partition(|it| local_len(it) > BLOCK);

        let mut jobs: Vec<_> = large.into_iter().flat_map(|entry| self.piece_jobs(entry)).collect();
        jobs.extend(bundles(&small, transfer.threads()).map(Job::Entries));
        transfer.in_parallel(jobs, |thread, job| match job {
            Job::Entries(entries) => drop(transfer.check(self.bundle(entries, thread))),
            Job::Piece(large, number) => {
                if transfer.check(self.piece(&large, number, thread)).is_none() {
                    *large.pieces.lock() = None;
                }
            }
        });
        if !transfer.stop.is_cancelled() {
            transfer.check(self.finish_dirs(&dirs));
        }
    }

    fn check_room(&self, entry: &Entry) -> anyhow::Result<()> {
        match (self.tree.find(&entry.path), entry.is_dir()) {
            (Err(_), _) => bail!("{:?}: a parent is a file in the collection", entry.path),
            (Ok(Some(Node::File(_))), true) => bail!("{:?}: a file is in the way", entry.path),
            (Ok(Some(Node::Dir(_))), false) => bail!("{:?}: a directory is in the way", entry.path),
            _ => Ok(()),
        }
    }

    fn seen(&self, entry: &Entry) -> Option<&Extents> {
        self.tree.file(&stored_paths(entry).0).map(|file| &file.extents)
    }

    fn keeps_meta(&self) -> bool {
        self.collections.api().cluster().extensions
    }

    fn piece_jobs<'a>(&self, entry: &'a Entry) -> impl Iterator<Item = Job<'a>> + use<'a> {
        let count = entry.len().div_ceil(BLOCK) as usize;
        let (state_dir, api) = (&self.collections.options().state_dir, self.collections.api());
        let sent = BlocksSent::open(state_dir, api, self.collection.id(), &entry.path);
        let large = Arc::new(Large { entry, sent, pieces: Mutex::new(Some(vec![None; count])) });
        (0..count).map(move |number| Job::Piece(large.clone(), number))
    }

    fn bundle(&self, entries: &[&Entry], thread: &mut Thread) -> anyhow::Result<()> {
        let total = |len: fn(&Entry) -> u64| entries.iter().map(|entry| len(entry)).sum::<u64>();
        thread.buffer.reserve(total(local_len) as usize);
        let mut contents = Vec::new();
        for entry in entries.iter().take_while(|_| !self.transfer.stop.is_cancelled()) {
            let content = self.transfer.check(self.content(entry, thread));
            contents.extend(content.map(|content| (*entry, content)));
        }
        self.store(&contents.iter().map(|(_, content)| content).collect::<Vec<_>>())?;
        self.transfer.advance(total(Entry::len));
        self.commit_files(contents)
    }

    /// What the collection holds already, if that is the same.
    fn content(&self, entry: &Entry, thread: &mut Thread) -> anyhow::Result<Content> {
        if let Data::Stored(extents) = &entry.data {
            return Ok(extents.into());
        }
        let bytes = read(entry, 0, &mut thread.buffer)?;
        Ok(match self.seen(entry) {
            Some(seen) if self.is_same(&bytes, seen, thread)? => seen.into(),
            _ => bytes.into(),
        })
    }

    fn is_same(
        &self,
        bytes: &Bytes,
        stored: &Extents,
        thread: &mut Thread,
    ) -> anyhow::Result<bool> {
        self.transfer.wait(thread.fetcher.is_same(bytes.clone(), stored))
    }

    fn store(&self, contents: &[&Content]) -> anyhow::Result<()> {
        self.transfer.wait(self.transfer.blocks.store(contents, self.placement))
    }

    fn piece(&self, large: &Large, number: usize, thread: &mut Thread) -> anyhow::Result<()> {
        if large.pieces.lock().is_none() {
            return Ok(());
        }
        let offset = number as u64 * BLOCK;
        let bytes = read(large.entry, offset, &mut thread.buffer)?;
        self.transfer.advance(bytes.len() as u64);
        let extents = self.stored_piece(large, offset, bytes, thread)?;
        let whole: Option<Extents> = large.pieces.lock().as_mut().and_then(|pieces| {
            pieces[number] = Some(extents);
            let is_whole = pieces.iter().rev().all(Option::is_some);
            is_whole.then(|| pieces.iter().flatten().flat_map(|it| it.iter().cloned()).collect())
        });
        if let Some(whole) = whole {
            self.commit_files(vec![(large.entry, Content::from(&whole))])?;
            large.sent.forget();
        }
        Ok(())
    }

    /// Sends a piece, unless the file that it replaces or an interrupted copy has the same bytes.
    fn stored_piece(
        &self,
        large: &Large,
        offset: u64,
        bytes: Bytes,
        thread: &mut Thread,
    ) -> anyhow::Result<Extents> {
        let replaced = self.seen(large.entry).and_then(|seen| {
            let there = Content::from(seen).slice(offset..offset + bytes.len() as u64).extents()?;
            // Fetching blocks to compare them pays only if the whole file may be the same.
            (seen.size() == large.entry.len() || there.iter().all(is_whole_block)).then_some(there)
        });
        let sent = large.sent.at(offset).map(|extent| Extents::from_iter([extent]));
        for candidate in [sent, replaced].into_iter().flatten() {
            if self.is_same(&bytes, &candidate, thread)? {
                return Ok(candidate);
            }
        }
        let content = Content::from(bytes);
        self.store(&[&content])?;
        let extents = content.extents().context("the block was not stored")?;
        extents.iter().for_each(|extent| large.sent.note(offset, &extent.block));
        Ok(extents)
    }

    fn commit_files(&self, files: Vec<(&Entry, Content)>) -> anyhow::Result<()> {
        let mut changes = Vec::new();
        for (entry, content) in files {
            let ((path, twin), meta) = (stored_paths(entry), entry.meta.clone());
            if let Some(other) =
                self.tree.file(&twin).filter(|_| !self.plain_markers.contains(&*twin))
            {
                changes.push((Change::Remove { path: twin, seen: (&other.extents).into() }, None));
            }
            match self.tree.file(&path) {
                Some(seen) if content.extents().as_ref() == Some(&seen.extents) => {
                    self.transfer.count_skipped();
                    changes.extend(self.meta_change(self.tree, path, entry).map(|it| (it, None)));
                }
                seen => {
                    let base = seen.map_or(Base::Absent, |seen| Base::File((&seen.extents).into()));
                    changes.push((Change::Write { path, content, base, meta }, Some(entry.len())));
                }
            }
        }
        self.commit(changes)
    }

    fn meta_change(&self, tree: &Dir, path: String, entry: &Entry) -> Option<Change> {
        let seen = tree.get(&path).filter(|_| self.keeps_meta())?;
        let mut wanted = seen.meta().clone();
        wanted.apply(&entry.meta);
        (wanted != *seen.meta()).then(|| Change::SetMeta { path, patch: entry.meta.clone() })
    }

    /// Files bring their parents along, so only empty directories are made. Times come last,
    /// because a new entry changes them.
    fn finish_dirs(&self, dirs: &[&Entry]) -> anyhow::Result<()> {
        let mut tree = self.transfer.wait(self.collection.tree())?;
        let mut changes = Vec::new();
        for Entry { path, meta, .. } in dirs.iter().rev().copied() {
            if tree.dir(path).is_none() && tree.make_dir(path).is_ok() {
                let (path, meta) = (path.clone(), meta.clone());
                changes.push((Change::MakeDir { path, exclusive: false, meta }, None));
            }
        }
        self.commit(changes)?;
        let tree = self.transfer.wait(self.collection.tree())?;
        let changes = dirs.iter().filter_map(|it| self.meta_change(&tree, it.path.clone(), it));
        self.commit(changes.map(|change| (change, None)).collect())
    }

    /// With each change that copies a file comes its size.
    fn commit(&self, changes: Vec<(Change, Option<u64>)>) -> anyhow::Result<()> {
        self.transfer.wait_to_the_end(async {
            let mut tickets = Vec::new();
            for (change, size) in changes {
                let path = change.ends().0.to_owned();
                tickets.push((
                    self.collection.enqueue(Lineage::unique(), change).await?,
                    path,
                    size,
                ));
            }
            for (ticket, path, size) in tickets {
                let stored =
                    ticket.outcome().await.with_context(|| format!("cannot store {path:?}"));
                if let (Some(()), Some(size)) = (self.transfer.check(stored), size) {
                    self.transfer.count_copied(size);
                }
            }
            Ok(())
        })
    }
}

/// Blocks are smaller than they might be if that gives every thread one.
fn bundles<'a>(
    mut entries: &'a [&'a Entry],
    threads: u64,
) -> impl Iterator<Item = &'a [&'a Entry]> {
    let total: u64 = entries.iter().map(|entry| local_len(entry)).sum();
    let limit = (total / threads).clamp(BLOCK / 4, BLOCK);
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fitting = entries.iter().take(BUNDLE).take_while(|entry| {
            bytes += local_len(entry);
            bytes <= limit
        });
        entries.split_off(..fitting.count().max(1))
    })
}

/// Up to a block of a local file or symlink.
fn read(entry: &Entry, offset: u64, buffer: &mut BytesMut) -> anyhow::Result<Bytes> {
    let (path, len) = match &entry.data {
        Data::LocalFile(path, len) => (path, *len),
        Data::LocalLink(target) => return Ok(target.clone()),
        Data::Dir | Data::Stored(_) => bail!("{:?} is not a local file", entry.path),
    };
    let wanted = (len - offset).min(BLOCK) as usize;
    let mut read = || {
        let file = File::open(path)?;
        let bytes = read_at(&file, offset, wanted, buffer)?;
        // Files in /proc and the like claim to be empty.
        let has_more = len == 0 && !read_at(&file, 0, 1, &mut BytesMut::new())?.is_empty();
        let now = file.metadata()?;
        let is_same = (now.len(), Some(mtime_of(&now))) == (len, entry.meta.mtime);
        ensure!(
            is_same && bytes.len() == wanted && !has_more,
            "it changed while it was being copied"
        );
        Ok(bytes)
    };
    read().with_context(|| format!("{path:?}"))
}
