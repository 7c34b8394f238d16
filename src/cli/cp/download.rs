//! Copying out of collections.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, ensure};
use parking_lot::Mutex;

use super::entries::Entry;
use super::local::{Partial, Root, read_at, set_meta};
use super::transfer::{Thread, Transfer};
use crate::manifest::{Extent, Extents, MAX_BLOCK_SIZE, path};

/// So many small files of one block make a job, so that the threads share a block of many.
const BUNDLE: usize = 1000;

enum Job<'a> {
    Files(Vec<&'a Entry>),
    /// About a block's worth of a large file, and its offset.
    Piece(Arc<Large<'a>>, u64, Extents),
}

/// A file that several threads write. It is open only from its first piece to its last.
struct Large<'a> {
    entry: &'a Entry,
    state: Mutex<State<'a>>,
}

struct State<'a> {
    partial: Option<Arc<Partial<'a>>>,
    pieces_left: usize,
    has_failed: bool,
}

struct Download<'a> {
    transfer: &'a Transfer,
    root: &'a Root,
}

pub fn run(transfer: &Transfer, root: &Root, entries: &[Entry]) {
    let download = Download { transfer, root };
    let (mut dirs, mut files, mut last_dir) = (Vec::new(), Vec::new(), None);
    let mut blocked = None;
    for entry in entries {
        if blocked.is_some_and(|dir| path::beneath(&entry.path, dir).is_some()) {
            continue;
        } else if !entry.is_dir() {
            files.push(entry);
            continue;
        }
        let made = root.slot(&entry.path, &mut last_dir).and_then(|it| it.make_dir(&entry.meta));
        match download.check(entry, made) {
            Some(()) => dirs.push(entry),
            None => blocked = Some(entry.path.as_str()),
        }
    }

    let (large, small): (Vec<_>, _) =
        files.into_iter().partition(|entry| entry.len() > MAX_BLOCK_SIZE as u64);
    let mut jobs = download.missing(large).into_iter().flat_map(piece_jobs).collect::<Vec<_>>();
    jobs.extend(bundle_jobs(small));
    transfer.in_parallel(jobs, |thread: &mut Thread, job| match job {
        Job::Files(files) => {
            for entry in files.into_iter().take_while(|_| !transfer.stop.is_cancelled()) {
                download.check(entry, download.small(entry, thread));
                transfer.advance(entry.len());
            }
        }
        Job::Piece(large, offset, extents) => {
            let written = download.piece(&large, offset, &extents, thread);
            if download.check(large.entry, written).is_none() {
                large.state.lock().has_failed = true;
            }
            transfer.advance(extents.size());
        }
    });

    for entry in dirs.into_iter().rev().take_while(|_| !transfer.stop.is_cancelled()) {
        let slot = root.slot(&entry.path, &mut last_dir);
        download.check(entry, slot.and_then(|slot| Ok(set_meta(&slot.open()?, &entry.meta)?)));
    }
}

/// Cuts a file between extents, so that no two pieces need the same block.
fn pieces(entry: &Entry) -> Vec<(u64, Extents)> {
    let (mut pieces, mut offset) = (Vec::<(u64, Extents)>::new(), 0);
    for extent in entry.extents().iter().cloned() {
        let end = offset + u64::from(extent.len);
        match pieces.last_mut() {
            Some((start, piece)) if end - *start <= MAX_BLOCK_SIZE as u64 => piece.push(extent),
            _ => pieces.push((offset, Extents::from_iter([extent]))),
        }
        offset = end;
    }
    pieces
}

fn piece_jobs(entry: &Entry) -> impl Iterator<Item = Job<'_>> {
    let pieces = pieces(entry);
    let state = State { partial: None, pieces_left: pieces.len(), has_failed: false };
    let large = Arc::new(Large { entry, state: Mutex::new(state) });
    pieces.into_iter().map(move |(offset, extents)| Job::Piece(large.clone(), offset, extents))
}

/// The files that start in one block are written one after another, while it is in the cache.
fn bundle_jobs(files: Vec<&Entry>) -> Vec<Job<'_>> {
    let (mut groups, mut group_of_block) = (Vec::new(), HashMap::new());
    for entry in files {
        let block = entry.extents().first().map(|first| first.block.id());
        let group = *group_of_block.entry(block).or_insert_with(|| {
            groups.push(Vec::new());
            groups.len() - 1
        });
        groups[group].push(entry);
    }
    for group in &mut groups {
        group.sort_by_key(|entry| entry.extents().first().map(|first| first.offset));
    }
    groups.iter().flat_map(|group| group.chunks(BUNDLE)).map(|it| Job::Files(it.to_vec())).collect()
}

impl<'a> Download<'a> {
    fn check<T>(&self, entry: &Entry, outcome: anyhow::Result<T>) -> Option<T> {
        self.transfer
            .check(outcome.with_context(|| format!("{:?}", self.root.path.join(&entry.path))))
    }

    fn holds(
        &self,
        file: &File,
        offset: u64,
        stored: &[Extent],
        thread: &mut Thread,
    ) -> anyhow::Result<bool> {
        let len = stored.iter().map(|extent| extent.len as usize).sum();
        let local = read_at(file, offset, len, &mut thread.buffer)?;
        self.transfer.wait(thread.fetcher.is_same(local, stored))
    }

    /// The large files that are not there yet.
    fn missing(&self, files: Vec<&'a Entry>) -> Vec<&'a Entry> {
        let differs: Vec<_> = files.iter().map(|_| Mutex::new(false)).collect();
        let jobs = files.iter().zip(&differs).flat_map(|(entry, differs)| {
            pieces(entry).into_iter().map(move |piece| (*entry, differs, piece))
        });
        self.transfer.in_parallel(
            jobs.collect(),
            |thread: &mut Thread, (entry, differs, piece)| {
                let mut compare = || {
                    let file =
                        self.root.slot(&entry.path, &mut thread.last_dir)?.existing(entry.len())?;
                    file.map_or(Ok(false), |file| self.holds(&file, piece.0, &piece.1, thread))
                };
                // An error here comes up again when the file is written.
                if !*differs.lock() && !compare().unwrap_or(false) {
                    *differs.lock() = true;
                }
            },
        );
        let mut differs = differs.into_iter().map(Mutex::into_inner);
        let (missing, present) = files.into_iter().partition(|_| differs.next() == Some(true));
        for entry in Vec::into_iter(present).take_while(|_| !self.transfer.stop.is_cancelled()) {
            let slot = self.root.slot(&entry.path, &mut None);
            self.check(entry, slot.and_then(|slot| self.keep(entry, &slot.open()?)));
            self.transfer.advance(entry.len());
        }
        missing
    }

    fn keep(&self, entry: &Entry, file: &File) -> anyhow::Result<()> {
        set_meta(file, &entry.meta)?;
        self.transfer.count_skipped();
        Ok(())
    }

    fn small(&self, entry: &Entry, thread: &mut Thread) -> anyhow::Result<()> {
        let (slot, len) = (self.root.slot(&entry.path, &mut thread.last_dir)?, entry.len());
        let fetch = |thread: &mut Thread| self.transfer.wait(thread.fetcher.read(entry.extents()));
        if entry.is_link {
            let target = fetch(thread)?.concat();
            ensure!(!target.contains(&0), "the target of the symlink has a NUL in it");
            match slot.make_link(&target, &entry.meta)? {
                true => self.transfer.count_copied(len),
                false => self.transfer.count_skipped(),
            }
            return Ok(());
        }
        if let Some(file) = slot.existing(len)?
            && self.holds(&file, 0, entry.extents(), thread)?
        {
            return self.keep(entry, &file);
        }
        let (chunks, partial) = (fetch(thread)?, slot.partial(&entry.meta)?);
        partial.write(0, &chunks)?;
        self.finish(entry, &partial)
    }

    fn piece(
        &self,
        large: &Large<'a>,
        offset: u64,
        extents: &Extents,
        thread: &mut Thread,
    ) -> anyhow::Result<()> {
        let entry = large.entry;
        let partial = match &mut *large.state.lock() {
            State { has_failed: true, .. } => return Ok(()),
            State { partial: Some(partial), .. } => partial.clone(),
            State { partial, .. } => {
                let slot = self.root.slot(&entry.path, &mut thread.last_dir)?;
                slot.existing(entry.len())?;
                partial.insert(slot.partial(&entry.meta)?.into()).clone()
            }
        };
        let len = extents.size();
        if offset + len > partial.inherited
            || !self.holds(&partial.file, offset, extents, thread)?
        {
            partial.write(offset, &self.transfer.wait(thread.fetcher.read(extents))?)?;
        }
        let mut state = large.state.lock();
        state.pieces_left -= 1;
        if state.pieces_left == 0 { self.finish(entry, &partial) } else { Ok(()) }
    }

    fn finish(&self, entry: &Entry, partial: &Partial) -> anyhow::Result<()> {
        partial.finish(entry.len(), &entry.meta)?;
        self.transfer.count_copied(entry.len());
        Ok(())
    }
}
