//! One block's way from Keep into a cache, hashed as it arrives.

use std::io;
use std::sync::Arc;

use bytes::Bytes;

use super::disk::{Claim, Disk, Entry, Key, Partial};
use super::fetch::Block;
use super::memory::Buffer;
use super::page::PAGE;
use super::ram::Pages;
use super::{Blocks, Error};
use crate::arvados::Sink;
use crate::arvados::md5::{BACKLOG, Hasher};
use crate::manifest::{BlockId, Digest, Locator};

/// Takes a block into memory, to disk, or both.
struct Receiver {
    size: usize,
    received: usize,
    page: Option<Buffer>,
    hasher: Hasher,
    pages: Option<Vec<Bytes>>,
    file: Option<io::Result<Partial>>,
}

impl Sink for Receiver {
    fn restart(&mut self) {
        (self.received, self.page, self.hasher) = (0, None, Hasher::default());
        self.pages.iter_mut().for_each(Vec::clear);
        self.file.iter_mut().flatten().for_each(Partial::restart);
    }

    async fn write(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let room = (PAGE - self.received % PAGE).min(self.size - self.received);
            let (now, later) = bytes.split_at(room.min(bytes.len()));
            self.page.get_or_insert_with(|| Buffer::new(room)).extend(now);
            (self.received, bytes) = (self.received + now.len(), later);
            if let Some(page) = self.page.take_if(|_| now.len() == room) {
                self.pass_on(page.freeze_compactly()).await;
            }
        }
    }

    async fn digest(&mut self) -> Digest {
        std::mem::take(&mut self.hasher).finish().await
    }
}

impl Receiver {
    async fn pass_on(&mut self, page: Bytes) {
        self.hasher.update(page.clone());
        if let Some(Ok(partial)) = &mut self.file
            && let Err(error) = partial.append(page.clone()).await
        {
            self.file = Some(Err(error));
        }
        match &mut self.pages {
            Some(pages) => pages.push(page),
            None => self.hasher.catch_up().await,
        }
    }
}

/// What becomes of a block besides going to the disk cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    /// It stays in memory if there is room, which saves reading it back.
    Soon,
    Sometime,
}

impl Blocks {
    pub(super) fn key(&self, locator: &Locator) -> Key {
        Key { id: locator.id(), audience: self.0.keep.audience(locator) }
    }

    /// Whether every reader could have a few such blocks in memory.
    pub(super) fn fits_in_memory(&self, id: BlockId) -> bool {
        3 * u64::from(id.size) <= self.share_of(self.0.memory.left_by_writers() as u64)
    }

    /// A disk that fails costs speed, never the read.
    pub(super) async fn download(&self, locator: &Locator, usage: Use) -> Result<Block, Error> {
        if let Some(disk) = &self.0.disk {
            let is_kept = usage == Use::Soon && self.fits_in_memory(locator.id());
            let outcome = self.download_to_disk(disk, locator, is_kept).await;
            if let Err(error @ Error::Cache(..)) = &outcome {
                disk.complain(error);
            }
            match (self.0.ram.get(locator.id()), outcome) {
                (Some(pages), _) => return Ok(Block::Ram(pages)),
                (None, Err(Error::Cache(..))) => {}
                (None, outcome) => return outcome.map(Block::Disk),
            }
        }
        self.download_to_ram(locator).await.map(Block::Ram)
    }

    pub(super) async fn download_to_ram(&self, locator: &Locator) -> Result<Pages, Error> {
        self.receive(locator, true, None).await?.0.ok_or(Error::Aborted)
    }

    pub(super) async fn download_to_disk(
        &self,
        disk: &Arc<Disk>,
        locator: &Locator,
        is_kept: bool,
    ) -> Result<Arc<Entry>, Error> {
        let failed = |error| Error::Cache(disk.dir.clone(), Arc::new(error));
        let partial = match disk.claim(self.key(locator)).await.map_err(failed)? {
            Claim::Cached(entry) => return Ok(entry),
            Claim::Ours(partial) => partial,
        };
        let written =
            self.receive(locator, is_kept, Some(partial)).await?.1.ok_or(Error::Aborted)?;
        disk.publish(written.map_err(failed)?).await.map_err(failed)
    }

    async fn receive(
        &self,
        locator: &Locator,
        is_kept: bool,
        file: Option<Partial>,
    ) -> Result<(Option<Pages>, Option<io::Result<Partial>>), Error> {
        let (id, size) = (locator.id(), locator.id().size as usize);
        let reservation =
            self.0.ram.reserve(if is_kept { size } else { size.min(BACKLOG + PAGE) }).await;
        let (pages, file, hasher) = (is_kept.then(Vec::new), file.map(Ok), Hasher::default());
        let mut receiver = Receiver { size, received: 0, page: None, hasher, pages, file };
        self.0.keep.get(locator, &mut receiver).await.map_err(|cause| Error::Get(id, cause))?;
        drop(reservation);
        let pages = receiver.pages.map(|pages| Pages(pages.into()));
        pages.iter().for_each(|pages| self.0.ram.insert(id, pages.clone()));
        Ok((pages, receiver.file))
    }
}
