//! Committing what was written to a file.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{OptionFuture, join_all};
use tokio::sync::OwnedRwLockReadGuard;

use super::active::{Access, Unsaved};
use super::inodes::{Id, Inodes, Link};
use super::locks::LockKind;
use super::volume::{Hold, Volume};
use super::{Error, Fs, Ino};
use crate::blocks::Content;
use crate::commit::{self, Base, Change, Lineage, Refusal};
use crate::manifest::Meta;

/// More than this is uploaded before its change is queued, so that it holds up no other file.
const UPLOADED_FIRST: u64 = 4 << 20;

/// A file as it was when its commit began.
struct Snapshot {
    lineage: Lineage,
    path: String,
    content: Content,
    unsaved: Unsaved,
    patch: Meta,
    change: Change,
}

impl Fs {
    /// One descriptor of a handle was closed by the process `lock_owner`.
    pub async fn flush(&self, ino: Ino, handle: u64, lock_owner: u64) -> Result<(), Error> {
        let access =
            self.with(|inodes| inodes.file_at(ino)?.handle(handle).map(|handle| handle.access));
        let saved = if matches!(access, Ok(Access::Write | Access::ReadWrite)) {
            self.save_for_writer(ino, handle, false).await
        } else {
            Ok(())
        };
        let released = self
            .release_locks(ino, |held| held.kind == LockKind::Range && held.key.owner == lock_owner)
            .await;
        saved.and(released)
    }

    pub async fn fsync(&self, ino: Ino, handle: u64) -> Result<(), Error> {
        self.save_for_writer(ino, handle, true).await?;
        self.sync(ino).await
    }

    /// Commits a file for a caller who hears the result, and also tells it of bytes that were given up
    /// during another's call.
    async fn save_for_writer(
        &self,
        ino: Ino,
        handle: u64,
        clears_failure: bool,
    ) -> Result<(), Error> {
        let saved = self.save_now(ino).await;
        let failure = self.with(|inodes| {
            let id = inodes.id(ino).ok()?;
            let file = inodes.file(id).ok()?;
            if let Err(Error::Store(error)) = &saved
                && file.has_unsaved()
            {
                file.reported = Some(error.clone());
            }
            let failure = &mut file.handles.iter_mut().find(|open| open.number == handle)?.failure;
            if clears_failure { failure.take() } else { failure.clone() }
        });
        saved.and(failure.map_or(Ok(()), |error| Err(error.into())))
    }

    /// Returns once a file, or all that was done in a directory, is stored.
    pub(super) async fn sync(&self, ino: Ino) -> Result<(), Error> {
        self.save_now(ino).await?;
        let (volume, deferred) = self.with(|inodes| {
            let id = inodes.id(ino)?;
            Ok::<_, Error>((
                inodes.volume(id).cloned(),
                inodes.file(id).ok().and_then(|file| file.deferred.clone()),
            ))
        })?;
        if let Some(volume) = volume {
            volume.collection.sync().await?;
        }
        Ok(OptionFuture::from(deferred).await.unwrap_or(Ok(()))?)
    }

    /// Commits a file if anything is unsaved, and waits for a commit that is under way.
    pub(super) async fn save_now(&self, ino: Ino) -> Result<(), Error> {
        let mut hold = Hold::new(self);
        let id = self.with(|inodes| {
            let id = inodes
                .id(ino)
                .ok()
                .filter(|id| inodes[*id].is_local() && inodes[*id].link != Link::Unlinked)?;
            inodes.file(id).ok()?;
            hold.pin(inodes, id);
            Some(id)
        });
        let Some(id) = id else { return Ok(()) };
        let (volume, paths) = self.volume_to_change(ino).await?;
        self.save(&volume, id, &paths).await
    }

    /// The same for a pinned file.
    pub(super) async fn save(
        &self,
        volume: &Volume,
        id: Id,
        _paths: &OwnedRwLockReadGuard<()>,
    ) -> Result<(), Error> {
        let turn = self.with(|inodes| inodes.file(id).map(|file| file.turn.clone()))?;
        let _turn = turn.lock().await;
        self.save_in_turn(volume, id).await
    }

    /// The caller has pinned the file, and holds its turn and the volume's paths.
    pub(super) async fn save_in_turn(&self, volume: &Volume, id: Id) -> Result<(), Error> {
        self.settle_doubt(volume, id).await?;
        let mut hold = Hold::new(self);
        let snapshot = self.with(|inodes| {
            hold.pin(inodes, id);
            self.snapshot(inodes, id)
        });
        let Some(Snapshot { lineage, path, mut content, unsaved, patch, mut change }) = snapshot
        else {
            return Ok(());
        };
        if let Change::Write { content: written, .. } = &mut change {
            content = volume.collection.defragment(content).await;
            written.clone_from(&content);
        }
        let submitted = match self.upload_if_large(volume, &change).await {
            Ok(()) => volume.submit(lineage, change.clone()).await,
            Err(error) => Err(error),
        };
        // Trying again cannot end a clash, and might make an append twice.
        let is_final = match &submitted {
            Err(commit::Error::InDoubt(_)) => unsaved == Unsaved::Appended,
            Err(error) => matches!(error, commit::Error::Refused(Refusal::Clash)),
            Ok(_) => false,
        };
        self.with(|inodes| {
            let file = inodes.file(id)?;
            match &submitted {
                Ok(_) if unsaved == Unsaved::Attributes => {}
                Ok(_) => {
                    (file.saved_len, file.base, file.seen) =
                        (content.len(), Some(content.clone()), None)
                }
                Err(error) if is_final => {
                    let writers =
                        file.handles.iter_mut().filter(|handle| handle.access != Access::Read);
                    writers.for_each(|handle| handle.failure = Some(error.clone()));
                    file.saved_len = content.len();
                    inodes.supersede(id);
                }
                Err(error) => {
                    let later = std::mem::replace(&mut file.patch, patch);
                    file.patch.apply(&later);
                    let is_rewrite = unsaved == Unsaved::Rewritten;
                    file.in_doubt = Some(change)
                        .filter(|_| is_rewrite && matches!(error, commit::Error::InDoubt(_)));
                    file.unsaved = file.unsaved.max(unsaved);
                }
            }
            Ok::<_, Error>(())
        })?;
        if let (Err(error), true) = (&submitted, is_final) {
            volume.collection.save_locally(&path, &content, error, true).await;
        }
        hold.until(submitted?);
        Ok(())
    }

    async fn settle_doubt(&self, volume: &Volume, id: Id) -> Result<(), Error> {
        let doubted = self.with(|inodes| {
            let path = inodes.path(id);
            let file = inodes.file(id).ok()?;
            Some((file.lineage, file.in_doubt.clone().filter(|change| change.ends().0 == path)?))
        });
        let Some((lineage, change)) = doubted else { return Ok(()) };
        let content = change.content().cloned();
        let is_stored = match volume.collection.commit(lineage, change).await {
            Err(commit::Error::Refused(_)) => false,
            result => result.map(|()| true)?,
        };
        self.with(|inodes| {
            let file = inodes.file(id)?;
            file.in_doubt = None;
            if is_stored {
                (file.base, file.seen) = (content, None);
            }
            Ok(())
        })
    }

    fn snapshot(&self, inodes: &mut Inodes, id: Id) -> Option<Snapshot> {
        let (path, link) = (inodes.path(id), inodes[id].link);
        let file = inodes.file(id).ok().filter(|_| link != Link::Unlinked)?;
        let (unsaved, patch) = (
            std::mem::replace(&mut file.unsaved, Unsaved::Nothing),
            std::mem::take(&mut file.patch),
        );
        let content = file.content();
        let change = match unsaved {
            Unsaved::Nothing => return None,
            // The name is another file's by now.
            Unsaved::Attributes if link == Link::Superseded => return None,
            Unsaved::Attributes => Change::SetMeta { path: path.clone(), patch: patch.clone() },
            Unsaved::Appended => Change::Append {
                path: path.clone(),
                tail: content.slice(file.saved_len..content.len()),
                meta: patch.clone(),
            },
            Unsaved::Rewritten => {
                // Once a lock is lost, the next holder may have read what we would overwrite.
                let may_overwrite = !file.locks.take_loss(self.collections.tokens());
                let base =
                    file.base.clone().filter(|_| may_overwrite).map_or(Base::Absent, Base::File);
                Change::Write {
                    path: path.clone(),
                    content: content.clone(),
                    base,
                    meta: file.meta.clone(),
                }
            }
        };
        Some(Snapshot { lineage: file.lineage, path, content, unsaved, patch, change })
    }

    async fn upload_if_large(&self, volume: &Volume, change: &Change) -> Result<(), commit::Error> {
        /// What is not uploaded by then goes into the journal.
        const PATIENCE: Duration = Duration::from_secs(3);
        let Some(content) =
            change.content().filter(|content| content.unstored_len() > UPLOADED_FIRST).cloned()
        else {
            return Ok(());
        };
        let (blocks, placement) =
            (self.collections.blocks().clone(), volume.collection.placement().await?);
        let upload = self.runtime.spawn(async move { blocks.store(&[&content], &placement).await });
        if volume.collection.defers() {
            let _ = tokio::time::timeout(PATIENCE, upload).await;
            return Ok(());
        }
        Ok(upload.await.map_err(|_| commit::Error::Closed)??)
    }

    /// Commits a file for which there will be no other chance, or else saves its bytes on this host.
    /// A close that has failed is not tried again: its caller may have acted on that.
    pub(super) async fn save_for_good(&self, ino: Ino) {
        let reported = self.with(|inodes| inodes.file_at(ino).ok()?.reported.clone());
        let (cause, was_told) = match reported {
            Some(cause) => (cause, true),
            None => match self.save_now(ino).await {
                Err(Error::Store(cause)) => (cause, false),
                _ => return,
            },
        };
        let unsaved = self.with(|inodes| {
            let id = inodes.id(ino).ok()?;
            let (volume, path) = (inodes.volume(id)?.clone(), inodes.path(id));
            let file = inodes.file(id).ok()?;
            let has_bytes =
                std::mem::replace(&mut file.unsaved, Unsaved::Nothing) > Unsaved::Attributes;
            let content = file.content();
            file.reported = None;
            inodes.supersede(id);
            has_bytes.then_some((volume, path, content))
        });
        if let Some((volume, path, content)) = unsaved {
            volume.collection.save_locally(&path, &content, &cause, was_told).await;
        }
    }

    /// Commits the open files of one volume, or of all.
    pub(super) async fn save_all(
        &self,
        only: Option<&Arc<Volume>>,
        for_good: bool,
    ) -> Result<(), Error> {
        let inos: Vec<Ino> = self.with(|inodes| {
            let is_wanted = |id: &&Id| {
                only.is_none_or(|only| {
                    inodes.volume(**id).is_some_and(|volume| Arc::ptr_eq(volume, only))
                })
            };
            inodes.active.iter().filter(is_wanted).map(|id| inodes.ino(*id)).collect()
        });
        let saves = inos.into_iter().map(|ino| async move {
            if for_good {
                self.save_for_good(ino).await;
                return Ok(());
            }
            // Its close has failed, and its release is dealing with it.
            let has_failed = self.with(|inodes| {
                let file = inodes.file_at(ino).ok()?;
                Some(file.reported.is_some() && !file.has_writers())
            }) == Some(true);
            if has_failed { Ok(()) } else { self.save_now(ino).await }
        });
        join_all(saves).await.into_iter().collect()
    }
}
