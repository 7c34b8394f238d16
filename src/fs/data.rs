//! Reading and changing the bytes of open files.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::active::Unsaved;
use super::{Error, Fs, Ino};
use crate::blocks::{Content, Draft, Part, Reader};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocate {
    pub keeps_size: bool,
    pub zeroes: bool,
}

/// A change to a file's bytes that is under way. A commit meanwhile leaves the file unsaved.
struct Edit<'a> {
    fs: &'a Fs,
    ino: Ino,
    draft: Draft,
    unsaved: Unsaved,
    /// The kernel will not see this write in pages that another handle reads.
    bypasses_pages: bool,
}

impl Drop for Edit<'_> {
    fn drop(&mut self) {
        self.fs.with(|inodes| {
            let id = inodes.id(self.ino).ok()?;
            let file = inodes.file(id).ok()?;
            file.writes_under_way -= 1;
            file.note_write(self.unsaved);
            inodes[id].times().ctime = file.meta.mtime;
            Some(())
        });
    }
}

fn zeros(len: u64) -> Content {
    [Part::Zeros(len)].into_iter().collect()
}

impl Fs {
    fn edit(&self, ino: Ino, handle: Option<u64>, unsaved: Unsaved) -> Result<Edit<'_>, Error> {
        let (draft, bypasses_pages) = self.with(|inodes| {
            let id = inodes.id(ino)?;
            let file = inodes.file(id)?;
            let is_direct = handle
                .and_then(|handle| file.handle(handle).ok())
                .is_some_and(|handle| handle.is_direct);
            let has_readers = is_direct && file.handles.iter().any(|handle| !handle.is_direct);
            let draft = match &file.draft {
                Some(draft) => draft.clone(),
                None => {
                    let placement = file.placement.clone().ok_or(Error::BadHandle)?;
                    file.draft
                        .insert(self.collections.blocks().draft(file.content(), placement))
                        .clone()
                }
            };
            file.writes_under_way += 1;
            inodes[id].has_stale_pages |= is_direct;
            Ok::<_, Error>((draft, has_readers))
        })?;
        Ok(Edit { fs: self, ino, draft, unsaved, bypasses_pages })
    }

    pub async fn read(
        &self,
        ino: Ino,
        handle: u64,
        offset: u64,
        len: usize,
    ) -> Result<Vec<Bytes>, Error> {
        let chunks = match self.read_once(ino, handle, offset, len).await {
            // Signatures are renewed in good time, unless the host slept through it.
            Err(Error::Store(error)) if error.status() == Some(401) => {
                self.volume(ino).await?.ok_or(Error::Store(error))?.collection.renew().await?;
                self.read_once(ino, handle, offset, len).await
            }
            result => result,
        }?;
        self.counters
            .bytes_read
            .fetch_add(chunks.iter().map(|chunk| chunk.len() as u64).sum(), Relaxed);
        Ok(chunks)
    }

    async fn read_once(
        &self,
        ino: Ino,
        handle: u64,
        offset: u64,
        len: usize,
    ) -> Result<Vec<Bytes>, Error> {
        enum Source {
            Text(Bytes),
            Draft(Arc<Reader>, Draft),
            Base(Arc<Reader>, Content),
        }
        let source = self.with(|inodes| {
            if let Some(text) = inodes.texts.get(&handle) {
                let start = text.len().min(offset as usize);
                return Ok(Source::Text(text.slice(start..text.len().min(start + len))));
            }
            let file = inodes.file_at(ino)?;
            file.handles.iter_mut().for_each(|open| open.is_renewing &= open.number != handle);
            let reader = file.handle(handle)?.reader.clone();
            Ok::<_, Error>(match &file.draft {
                Some(draft) => Source::Draft(reader, draft.clone()),
                None => Source::Base(reader, file.base.clone().unwrap_or_default()),
            })
        })?;
        Ok(match source {
            Source::Text(text) => vec![text],
            Source::Draft(reader, draft) => draft.read(&reader, offset, len).await?,
            Source::Base(reader, base) => reader.read(&base, offset, len).await?,
        })
    }

    /// Writes if that needs no waiting. An append goes to the end that we know, which the kernel
    /// may not know yet.
    pub fn try_write(
        &self,
        ino: Ino,
        handle: u64,
        offset: u64,
        appends: bool,
        data: &[u8],
    ) -> Result<bool, Error> {
        let (edit, at) = self.begin_write(ino, handle, offset, appends)?;
        let is_written = at == offset && !edit.bypasses_pages && edit.draft.try_write(at, data);
        self.counters
            .bytes_written
            .fetch_add(if is_written { data.len() as u64 } else { 0 }, Relaxed);
        Ok(is_written)
    }

    pub async fn write(
        &self,
        ino: Ino,
        handle: u64,
        offset: u64,
        appends: bool,
        data: &[u8],
    ) -> Result<(), Error> {
        let (edit, at) = self.begin_write(ino, handle, offset, appends)?;
        edit.draft.write(at, data).await?;
        self.counters.bytes_written.fetch_add(data.len() as u64, Relaxed);
        if edit.bypasses_pages {
            self.forget_data(ino, at..at + data.len() as u64).await;
        } else if at != offset {
            // This write holds its pages locked until it is answered.
            self.with(|inodes| inodes.outdated.push(super::kernel::Outdated::Data(ino)));
        }
        Ok(())
    }

    fn begin_write(
        &self,
        ino: Ino,
        handle: u64,
        offset: u64,
        appends: bool,
    ) -> Result<(Edit<'_>, u64), Error> {
        let edit = self.edit(
            ino,
            Some(handle),
            if appends { Unsaved::Appended } else { Unsaved::Rewritten },
        )?;
        let at = if appends { edit.draft.len() } else { offset };
        Ok((edit, at))
    }

    /// Clears the set-user-ID and set-group-ID bits, as a write by an ordinary user must.
    pub fn drop_privileges(&self, ino: Ino) {
        self.with(|inodes| {
            let id = inodes.id(ino).ok()?;
            let file = inodes.file(id).ok()?;
            let mode = file.meta.mode.filter(|mode| mode & 0o6000 != 0)?;
            file.set_attributes(&crate::manifest::Meta {
                mode: Some(mode & 0o1777),
                ..Default::default()
            });
            inodes.outdate_attributes(id);
            Some(())
        });
    }

    pub(super) fn truncate(&self, ino: Ino, size: u64) -> Result<(), Error> {
        let mut edit = self.edit(ino, None, Unsaved::Rewritten)?;
        if size == 0 && edit.draft.is_empty() {
            edit.unsaved = Unsaved::Attributes;
        }
        Ok(edit.draft.set_len(size)?)
    }

    /// Keep reserves no space, so this only sets sizes and zeroes.
    pub fn allocate(&self, ino: Ino, offset: u64, len: u64, how: Allocate) -> Result<(), Error> {
        let end = offset.saturating_add(len);
        let size = self.content(ino)?.len();
        let (start, end) = (
            if how.zeroes { offset } else { size },
            if how.keeps_size { end.min(size) } else { end },
        );
        if start < end {
            self.edit(ino, None, Unsaved::Rewritten)?.draft.splice(start, &zeros(end - start))?;
        }
        Ok(())
    }

    fn content(&self, ino: Ino) -> Result<Content, Error> {
        self.with(|inodes| Ok(inodes.file_at(ino).map_err(|_| Error::Unsupported)?.content()))
    }

    /// Copies references to blocks, and no data. Returns how many bytes that makes.
    pub fn copy_range(
        &self,
        from: Ino,
        from_offset: u64,
        to: Ino,
        to_offset: u64,
        len: u64,
    ) -> Result<u64, Error> {
        let source = self.content(from)?;
        let len = len.min(source.len().saturating_sub(from_offset));
        if len > 0 {
            self.edit(to, None, Unsaved::Rewritten)?
                .draft
                .splice(to_offset, &source.slice(from_offset..from_offset + len))?;
        }
        Ok(len)
    }

    /// The first offset from `offset` on that is in a hole, or that is not.
    pub fn seek(&self, ino: Ino, offset: u64, to_hole: bool) -> Result<u64, Error> {
        let content = self.content(ino)?;
        if offset >= content.len() {
            return Err(Error::PastEnd);
        }
        let mut position = offset;
        for part in content.slice(offset..content.len()).parts() {
            if matches!(part, Part::Zeros(_)) == to_hole {
                return Ok(position);
            }
            position += match part {
                Part::Stored(extent) => extent.len.into(),
                Part::Bytes(bytes) => bytes.len() as u64,
                Part::Zeros(len) => len,
            };
        }
        if to_hole { Ok(position) } else { Err(Error::PastEnd) }
    }
}
