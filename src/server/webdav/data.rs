//! File data on its way in and out, through the block code that a mount uses.

use std::fmt;
use std::io::SeekFrom;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use bytes::{Buf, Bytes};
use dav_server::fs::{DavDirEntry, DavFile, DavMetaData, FsError, FsFuture, FsResult};
use futures::FutureExt;
use futures::future::{err, ok};
use tokio::sync::OnceCell;

use crate::arvados::{Api, Keep, Placement};
use crate::blocks::{self, Blocks, Content, Reader};
use crate::manifest::{BlockId, Extent, Extents, path};
use crate::server::blocks::MAX_INLINE_BYTES;
use crate::server::catalog::entry::Entry;
use crate::server::db::{SECOND, now};
use crate::server::http::Incoming;
use crate::server::{Error, Result, Server};

const RETRIES: u32 = 2;

/// A client of this process's own Keep. All users share it, and so one budget and one cache; the
/// catalog decides who reaches what.
#[derive(Clone, Default)]
pub struct Data(Arc<OnceCell<Blocks>>);

/// A body that has arrived whole.
#[derive(Default)]
pub struct Upload {
    pub extents: Extents,
    /// A small block that is not in Keep, to be stored with the commit.
    pub inline: Option<(BlockId, Bytes)>,
}

impl Upload {
    /// Garbage collection spares a block that nothing names only while its signature lasts.
    pub fn check_fresh(&self) -> Result<()> {
        let expiries = self.extents.iter().filter_map(|extent| extent.block.expires());
        if expiries.min().is_some_and(|first| i64::from(first) * SECOND < now()) {
            let message = "the upload took longer than the server's --signature-ttl";
            return Err(Error::Refused(StatusCode::REQUEST_TIMEOUT, message.into()));
        }
        Ok(())
    }
}

fn failed(error: blocks::Error) -> Error {
    tracing::error!("a WebDAV transfer failed: {error}");
    let status = match error.is_full() {
        true => StatusCode::INSUFFICIENT_STORAGE,
        false => StatusCode::INTERNAL_SERVER_ERROR,
    };
    Error::Refused(status, error.to_string())
}

impl Data {
    pub async fn blocks(&self, server: &Server) -> Result<&Blocks> {
        let connect = || async {
            let settings = server.own_settings();
            let api = Api::connect(&settings, RETRIES).await;
            let api = api.map_err(|error| Error::Setup(error.to_string()))?;
            let options =
                blocks::Options { memory: blocks::Options::DEFAULT_MEMORY, disk_cache: None };
            Ok(Blocks::new(Keep::new(&api, &settings), options))
        };
        self.0.get_or_try_init(connect).await
    }
}

/// Full blocks go to Keep while the rest arrives.
pub async fn receive(blocks: &Blocks, body: &mut Incoming) -> Result<Upload> {
    let draft = blocks.draft(Content::default(), Placement::default());
    while let Some(piece) = body.next().await? {
        draft.write(draft.len(), &piece).await.map_err(failed)?;
    }
    let content = draft.snapshot();
    if let Some(packed) = blocks.pack_small(&[&content], MAX_INLINE_BYTES) {
        let inline = Some((packed.id(), packed.bytes().clone()));
        return Ok(Upload { extents: packed.extents(&content), inline });
    }
    blocks.store(&[&content], &Placement::default()).await.map_err(failed)?;
    Ok(Upload { extents: content.extents().ok_or(Error::Interrupted)?, inline: None })
}

pub fn entity_tag(extents: &Extents) -> String {
    extents.tag().to_string()
}

impl DavMetaData for Entry {
    fn len(&self) -> u64 {
        self.extents.as_ref().map_or(0, Extents::size)
    }

    /// HTTP's dates start in 1970.
    fn modified(&self) -> FsResult<SystemTime> {
        let nanos = self.meta.mtime.unwrap_or_default().max(0);
        Ok(SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos as u64))
    }

    fn is_dir(&self) -> bool {
        self.extents.is_none()
    }

    fn etag(&self) -> Option<String> {
        self.extents.as_ref().map(entity_tag)
    }
}

impl DavDirEntry for Entry {
    fn name(&self) -> Vec<u8> {
        path::split(&self.path).1.into()
    }

    fn metadata(&self) -> FsFuture<'_, Box<dyn DavMetaData>> {
        ok(Box::new(self.clone()) as _).boxed()
    }
}

/// A file as dav-server reads it. One that it opens to write has no entry, and is given no bytes.
pub struct OpenFile {
    entry: Option<Entry>,
    content: Content,
    reader: Reader,
    position: u64,
}

impl OpenFile {
    pub fn new(server: &Server, blocks: &Blocks, entry: Option<Entry>) -> Self {
        let signer = server.signer(&server.own_caller());
        let stored = entry.iter().flat_map(|entry| &entry.extents).flat_map(|all| all.iter());
        let signed = stored.map(|it| Extent { block: signer.sign(it.block.id()).into(), ..*it });
        let content = Content::from(&Extents::from_iter(signed));
        Self { entry, content, reader: blocks.reader(), position: 0 }
    }
}

impl fmt::Debug for OpenFile {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("OpenFile")
    }
}

impl DavFile for OpenFile {
    fn metadata(&mut self) -> FsFuture<'_, Box<dyn DavMetaData>> {
        self.entry.as_ref().map_or_else(|| err(FsError::NotFound).boxed(), DavDirEntry::metadata)
    }

    fn read_bytes(&mut self, count: usize) -> FsFuture<'_, Bytes> {
        Box::pin(async move {
            let pieces = self.reader.read(&self.content, self.position, count).await;
            let bytes = match &pieces.map_err(failed).or(Err(FsError::GeneralFailure))?[..] {
                // dav-server would make up zeros.
                [] => return Err(FsError::GeneralFailure),
                [only] => only.clone(),
                several => several.concat().into(),
            };
            self.position += bytes.len() as u64;
            Ok(bytes)
        })
    }

    fn seek(&mut self, to: SeekFrom) -> FsFuture<'_, u64> {
        let SeekFrom::Start(position) = to else { return err(FsError::NotImplemented).boxed() };
        self.position = position;
        ok(position).boxed()
    }

    fn write_buf(&mut self, _: Box<dyn Buf + Send>) -> FsFuture<'_, ()> {
        err(FsError::Forbidden).boxed()
    }

    fn write_bytes(&mut self, _: Bytes) -> FsFuture<'_, ()> {
        err(FsError::Forbidden).boxed()
    }

    fn flush(&mut self) -> FsFuture<'_, ()> {
        ok(()).boxed()
    }
}
