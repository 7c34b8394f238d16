//! `flock` and `fcntl` locks. Each is a token on the file's path, so it holds across mounts.

use std::ops::RangeInclusive;
use std::pin::pin;
use std::sync::Arc;

use super::kernel::ALL_DATA;
use super::volume::Volume;
use super::{Error, Fs, Ino};
use crate::manifest::Node;
use crate::tokens::{self, Holder, Key, Mode, Tokens, WHOLE};

/// As on Linux, the two kinds do not see each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockKind {
    Flock,
    Range,
}

#[derive(Clone, Debug)]
pub struct Lock {
    pub kind: LockKind,
    pub handle: u64,
    pub owner: u64,
    pub range: RangeInclusive<u64>,
}

#[derive(Clone)]
pub(super) struct Held {
    pub kind: LockKind,
    pub key: Key,
    /// The handle through which it was first taken.
    pub handle: u64,
    mode: Mode,
}

#[derive(Default)]
pub(super) struct Locks {
    held: Vec<Held>,
    /// The path that names the tokens. It stays through a rename for as long as any is held.
    path: String,
    /// Programs that lock a file expect to see it change under their open handles.
    pub were_used: bool,
    has_seen_loss: bool,
    /// Held while a close releases locks, whose owner's name the next open file may already have.
    releasing: Arc<tokio::sync::Mutex<()>>,
}

impl Locks {
    pub fn are_held(&self) -> bool {
        !self.held.is_empty()
    }

    /// Whether a lock was lost since the last call.
    pub fn take_loss(&mut self, tokens: &Tokens) -> bool {
        let is_lost = self.held.iter().any(|held| tokens.is_lost(&held.key));
        !std::mem::replace(&mut self.has_seen_loss, is_lost) && is_lost
    }
}

impl Fs {
    /// None where nobody can write, so that locks have nothing to keep apart.
    fn token_for(&self, ino: Ino, lock: &Lock) -> Option<(Arc<Volume>, Key, Option<Mode>)> {
        self.with(|inodes| {
            let id = inodes.id(ino).ok()?;
            let (volume, path) = (
                inodes.volume(id).filter(|volume| volume.collection.is_writable())?.clone(),
                inodes.path(id),
            );
            let locks = &mut inodes.file(id).ok()?.locks;
            if !locks.are_held() {
                locks.path = path;
            }
            locks.were_used = true;
            let mut key = Key::flock(volume.collection.id(), &locks.path, lock.owner);
            if lock.kind == LockKind::Range {
                key.name = format!("fcntl:{}", locks.path);
            }
            if let Some(scratch) = key.collection.take_if(|_| volume.collection.is_scratch()) {
                key.name = format!("{scratch}:{}", key.name);
            }
            let held = locks.held.iter().find(|held| held.key == key).map(|held| held.mode);
            Some((volume, key, held))
        })
    }

    /// Takes a lock, and then shows the file as its last holder left it. It waits its turn until
    /// `give_up` is ready; with none, it fails if the lock is taken.
    pub async fn lock(
        &self,
        ino: Ino,
        lock: Lock,
        mode: Mode,
        give_up: Option<impl Future<Output = ()>>,
    ) -> Result<(), Error> {
        let releasing = self.with(|inodes| Some(inodes.file_at(ino).ok()?.locks.releasing.clone()));
        if let Some(releasing) = releasing {
            drop(releasing.lock().await);
        }
        let Some((volume, key, held)) = self.token_for(ino, &lock) else { return Ok(()) };
        let tokens = self.collections.tokens();
        // A change of mode may let others in.
        self.store_before_others_look(&volume, ino, held.is_some()).await?;
        if lock.kind == LockKind::Flock && held == Some(Mode::Shared) && mode == Mode::Exclusive {
            // As on Linux, where two who both convert do not wait for each other.
            self.release_locks(ino, |held| held.key == key).await?;
        }
        let acquired = tokens.acquire(&key, lock.range.clone(), mode, give_up.is_some());
        let mut give_up = pin!(async {
            match give_up {
                Some(give_up) => give_up.await,
                None => std::future::pending().await,
            }
        });
        let acquired = tokio::select! {
            biased;
            acquired = acquired => acquired,
            () = &mut give_up => return Err(Error::Interrupted),
        };
        match acquired {
            Err(tokens::Error::Denied(_)) => return Ok(()),
            acquired => acquired?,
        }
        let were_held = self.with(|inodes| {
            let locks = &mut inodes.file_at(ino)?.locks;
            let were_held = locks.are_held();
            match locks.held.iter_mut().find(|held| held.key == key) {
                Some(held) => held.mode = mode,
                None => locks.held.push(Held {
                    kind: lock.kind,
                    key: key.clone(),
                    handle: lock.handle,
                    mode,
                }),
            }
            Ok::<_, Error>(were_held)
        })?;
        if were_held && !tokens.is_shared() {
            return Ok(());
        }
        let mut shown = self.show_latest(&volume, ino).await;
        if shown.is_ok() {
            // Another program's slow call can make this a long wait too.
            shown = tokio::select! {
                biased;
                () = self.wait_for_kernel() => Ok(()),
                () = give_up => Err(Error::Interrupted),
            };
        }
        if shown.is_err() && held.is_none() {
            self.give_back(ino, &key, WHOLE).await;
        }
        shown
    }

    async fn show_latest(&self, volume: &Volume, ino: Ino) -> Result<(), Error> {
        let turn = self.with(|inodes| inodes.file_at(ino).map(|file| file.turn.clone()))?;
        let has_stale_pages = {
            let _not_frozen = volume.paths.read().await;
            let _no_commit = turn.lock().await;
            volume.collection.refresh().await?;
            self.with(|inodes| {
                let id = inodes.id(ino)?;
                let stored = inodes
                    .stored(id)
                    .flatten()
                    .filter(|_| inodes[id].link != super::inodes::Link::Unlinked);
                let file = inodes.file(id)?;
                let is_queued = file.deferred.as_ref().is_some_and(|outcome| {
                    futures::FutureExt::now_or_never(outcome.clone()).is_none()
                });
                if let Some(Node::File(stored)) =
                    stored.filter(|_| !file.has_unsaved() && !is_queued)
                {
                    let has_other_bytes = !file.matches(&stored.extents);
                    inodes.adopt(id, &stored, false);
                    inodes[id].has_stale_pages |= has_other_bytes;
                }
                Ok::<_, Error>(inodes[id].has_stale_pages)
            })?
        };
        if has_stale_pages {
            self.forget_data(ino, ALL_DATA).await;
            self.with(|inodes| inodes.id(ino).map(|id| inodes[id].has_stale_pages = false))?;
        }
        Ok(())
    }

    /// Commits the file. Under write-back, a holder also waits for all else that it did.
    async fn store_before_others_look(
        &self,
        volume: &Volume,
        ino: Ino,
        is_holder: bool,
    ) -> Result<(), Error> {
        let is_local = self.with(|inodes| inodes.id(ino).map(|id| inodes[id].is_local()))?;
        match volume.collection.defers()
            && !volume.collection.is_scratch()
            && (is_holder || is_local)
        {
            true => self.sync(ino).await,
            false => self.save_now(ino).await,
        }
    }

    pub async fn unlock(&self, ino: Ino, lock: Lock) -> Result<(), Error> {
        let Some((volume, key, Some(_))) = self.token_for(ino, &lock) else { return Ok(()) };
        let stored = self.store_before_others_look(&volume, ino, true).await;
        self.give_back(ino, &key, lock.range).await;
        stored
    }

    /// Releases whole locks, as closing a file does.
    pub(super) async fn release_locks(
        &self,
        ino: Ino,
        is_wanted: impl Fn(&Held) -> bool,
    ) -> Result<(), Error> {
        let found = self.with(|inodes| {
            let id = inodes.id(ino).ok()?;
            let locks = &inodes.file(id).ok()?.locks;
            let held: Vec<Held> =
                locks.held.iter().filter(|held| is_wanted(held)).cloned().collect();
            let releasing = held.first().map(|_| locks.releasing.clone())?;
            Some((inodes.volume(id)?.clone(), held, releasing))
        });
        let Some((volume, held, releasing)) = found else { return Ok(()) };
        let _releasing = releasing.lock().await;
        let stored = self.store_before_others_look(&volume, ino, true).await;
        for Held { key, .. } in held {
            self.give_back(ino, &key, WHOLE).await;
        }
        stored
    }

    async fn give_back(&self, ino: Ino, key: &Key, range: RangeInclusive<u64>) {
        let tokens = self.collections.tokens();
        tokens.release(key, range).await;
        self.with(|inodes| {
            let id = inodes.id(ino).ok()?;
            inodes.file(id).ok()?.locks.held.retain(|held| held.key != *key || tokens.holds(key));
            Some(inodes.refresh(id))
        });
    }

    /// A lock of another owner that is in the way of this one.
    pub async fn blocker(&self, ino: Ino, lock: Lock, mode: Mode) -> Result<Option<Holder>, Error> {
        let Some((_, key, _)) = self.token_for(ino, &lock) else { return Ok(None) };
        match self.collections.tokens().blocker(&key, lock.range, mode).await {
            Err(tokens::Error::Denied(_)) => Ok(None),
            blocker => Ok(blocker?),
        }
    }
}
