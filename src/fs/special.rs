//! Files that no collection holds: they can be opened by name, and are not listed.

use bytes::Bytes;
use serde::Serialize;
use serde_json::Value;
use serde_json::ser::{PrettyFormatter, Serializer};

use super::inodes::{Body, Id, Inodes};
use super::{Caching, Error, Fs, Ino, Opened};
use crate::manifest::RECORD_FILE;

/// In every directory: the mount's [`super::Status`], as JSON.
pub const STATUS_FILE: &str = ".keepfs#status";
/// In every directory: opening it waits for all commits. It is empty, or says what is not stored.
pub const SYNC_FILE: &str = ".keepfs#sync";
/// In every directory: opening it takes in all that others have stored. It is empty, or says why not.
pub const REFRESH_FILE: &str = ".keepfs#refresh";

#[derive(Clone, Copy)]
pub(super) enum Special {
    Status,
    Sync,
    Refresh,
    Record,
}

impl Special {
    pub fn named(name: &str, in_collection_root: bool) -> Option<Self> {
        match name {
            STATUS_FILE => Some(Self::Status),
            SYNC_FILE => Some(Self::Sync),
            REFRESH_FILE => Some(Self::Refresh),
            RECORD_FILE if in_collection_root => Some(Self::Record),
            _ => None,
        }
    }
}

/// An API record as arv-mount shows it.
pub(super) fn record_text(record: &Value) -> Bytes {
    let (mut record, mut text) = (record.clone(), Vec::new());
    record.sort_all_objects();
    let mut serializer =
        Serializer::with_formatter(&mut text, PrettyFormatter::with_indent(b"    "));
    record.serialize(&mut serializer).expect("any JSON value can be written to memory");
    text.push(b'\n');
    text.into()
}

fn failure_text(outcome: Result<(), Error>) -> Bytes {
    outcome.err().map(|error| format!("{error}\n").into()).unwrap_or_default()
}

impl Inodes {
    /// The inode of a text file, which keeps its last text unless there is a new one.
    pub fn text(
        &mut self,
        dir: Id,
        name: &str,
        text: Option<Bytes>,
        special: Option<Special>,
    ) -> Id {
        let known = self[dir].as_dir().and_then(|dir| dir.children.get(name).copied());
        if let Some(id) = known
            && let Body::Text(old, _) = &mut self[id].body
        {
            *old = text.unwrap_or_else(|| old.clone());
            return id;
        }
        self.insert(Some(dir), name, false, Body::Text(text.unwrap_or_default(), special))
    }
}

impl Fs {
    /// None if this is no text file.
    pub(super) async fn open_text(&self, ino: Ino, writes: bool) -> Result<Option<Opened>, Error> {
        let found = self.with(|inodes| {
            let id = inodes.id(ino).ok()?;
            let Body::Text(text, special) = &inodes[id].body else { return None };
            Some((text.clone(), *special, inodes.volume(id).cloned()))
        });
        let text = match found {
            None => return Ok(None),
            Some(_) if writes => return Err(Error::NotPermitted),
            Some((_, Some(Special::Status), _)) => record_text(&serde_json::json!(self.status())),
            Some((_, Some(Special::Sync), _)) => {
                let saved = self.save_all(None, false).await;
                failure_text(saved.and(self.collections.settle().await.map_err(Error::Store)))
            }
            Some((_, Some(Special::Refresh), _)) => {
                let refreshed = self.collections.refresh().await;
                self.wait_for_kernel().await;
                failure_text(refreshed.map_err(Error::Store))
            }
            Some((_, Some(Special::Record), Some(volume))) => {
                Box::pin(self.save_all(Some(&volume), false)).await?;
                volume.collection.tree().await?;
                record_text(&volume.collection.record().await.map_err(Error::Store)?)
            }
            Some((text, ..)) => text,
        };
        self.with(|inodes| {
            let (id, handle) = (inodes.id(ino)?, inodes.new_handle());
            if let Body::Text(last, _) = &mut inodes[id].body {
                last.clone_from(&text);
            }
            inodes.outdate_attributes(id);
            inodes.texts.insert(handle, text);
            Ok(Some(Opened { handle, caching: Caching::None, needs_flush: false }))
        })
    }
}
