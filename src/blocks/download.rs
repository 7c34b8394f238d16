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
use crate::arvados::md5::Hasher;
use crate::manifest::{Digest, Locator};

/// How far a download to disk may run ahead of its hash.
const BACKLOG: usize = PAGE;

/// Where the pages of a block go.
trait Destination: Send {
    fn restart(&mut self);
    fn take(&mut self, page: Bytes) -> impl Future<Output = ()> + Send;
}

impl Destination for Vec<Bytes> {
    fn restart(&mut self) {
        self.clear();
    }

    async fn take(&mut self, page: Bytes) {
        self.push(page);
    }
}

/// After a failure it takes the rest of the block in vain.
impl Destination for io::Result<Partial> {
    fn restart(&mut self) {
        self.iter_mut().for_each(Partial::restart);
    }

    async fn take(&mut self, page: Bytes) {
        if let Ok(partial) = self
            && let Err(error) = partial.append(page).await
        {
            *self = Err(error);
        }
    }
}

struct Receiver<D> {
    size: usize,
    received: usize,
    backlog: usize,
    page: Option<Buffer>,
    hasher: Hasher,
    destination: D,
}

impl<D: Destination> Sink for Receiver<D> {
    fn restart(&mut self) {
        (self.received, self.page, self.hasher) = (0, None, Hasher::default());
        self.destination.restart();
    }

    async fn write(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let room = (PAGE - self.received % PAGE).min(self.size - self.received);
            let (now, later) = bytes.split_at(room.min(bytes.len()));
            self.page.get_or_insert_with(|| Buffer::new(room)).extend(now);
            (self.received, bytes) = (self.received + now.len(), later);
            if let Some(page) = self.page.take_if(|_| now.len() == room) {
                let page =
                    if self.backlog == BACKLOG { page.freeze() } else { page.freeze_compactly() };
                self.hasher.update(page.clone());
                self.destination.take(page).await;
                self.hasher.catch_up(self.backlog).await;
            }
        }
    }

    async fn digest(&mut self) -> Digest {
        std::mem::take(&mut self.hasher).finish().await
    }
}

impl Blocks {
    pub(super) fn key(&self, locator: &Locator) -> Key {
        Key { id: locator.id(), audience: self.0.keep.audience(locator) }
    }

    /// A disk that fails costs speed, never the read.
    pub(super) async fn download(&self, locator: &Locator) -> Result<Block, Error> {
        if let Some(disk) = &self.0.disk {
            match self.download_to_disk(disk, locator).await {
                Err(error @ Error::Cache(..)) => disk.complain(&error),
                outcome => return outcome.map(Block::Disk),
            }
        }
        self.download_to_ram(locator).await.map(Block::Ram)
    }

    pub(super) async fn download_to_ram(&self, locator: &Locator) -> Result<Pages, Error> {
        let reservation = self.0.ram.reserve(locator.id().size as usize).await;
        let pages = Pages(self.receive(locator, Vec::new(), usize::MAX).await?.into());
        drop(reservation);
        self.0.ram.insert(locator.id(), pages.clone());
        Ok(pages)
    }

    pub(super) async fn download_to_disk(
        &self,
        disk: &Arc<Disk>,
        locator: &Locator,
    ) -> Result<Arc<Entry>, Error> {
        let failed = |error| Error::Cache(disk.dir.clone(), Arc::new(error));
        let partial = match disk.claim(self.key(locator)).await.map_err(failed)? {
            Claim::Cached(entry) => return Ok(entry),
            Claim::Ours(partial) => partial,
        };
        let _reservation =
            self.0.ram.reserve((BACKLOG + PAGE).min(locator.id().size as usize)).await;
        let partial = self.receive(locator, Ok(partial), BACKLOG).await?.map_err(failed)?;
        disk.publish(partial).await.map_err(failed)
    }

    async fn receive<D: Destination>(
        &self,
        locator: &Locator,
        destination: D,
        backlog: usize,
    ) -> Result<D, Error> {
        let size = locator.id().size as usize;
        let hasher = Hasher::default();
        let mut receiver = Receiver { size, received: 0, backlog, page: None, hasher, destination };
        let outcome = self.0.keep.get(locator, &mut receiver).await;
        outcome.map(|()| receiver.destination).map_err(|cause| Error::Get(locator.id(), cause))
    }
}
