//! Sending what dead mounts left in their journals.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::format::{Record, Records};
use super::{Journal, Open, directory, held, hosts, map};
use crate::commit::Error;
use crate::commit::plan::Memory;
use crate::commit::queue::{Barrier, Queue};
use crate::commit::replica::Replica;
use crate::commit::worker::Inheritance;

/// Oldest first. A journal that cannot be sent stays where it is, for the next mount to try.
/// That is logged, and is no failure of this process, which accepted none of those changes.
pub(in crate::commit) async fn replay_abandoned(replica: &Arc<Replica>) {
    for path in hosts::list(&directory(replica)) {
        if let Err(error) = replay(replica, &path).await {
            replica.context.note_error(error.to_string());
        }
    }
}

/// None if its mount is alive, or if another has dealt with it.
fn take_over(path: &Path) -> io::Result<Option<(File, Bytes)>> {
    let file = match File::options().read(true).append(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        result => result?,
    };
    match file.try_lock() {
        Err(std::fs::TryLockError::WouldBlock) => return Ok(None),
        result => result?,
    }
    if file.metadata()?.nlink() == 0 {
        return Ok(None);
    }
    let bytes = map(&file)?;
    Ok(Some((file, bytes)))
}

async fn replay(replica: &Arc<Replica>, path: &Path) -> Result<(), Error> {
    let Some((file, bytes)) = take_over(path).map_err(Error::local(path))? else { return Ok(()) };
    let unreadable = |error| Error::Journal(path.to_owned(), error);
    let mut records = Records::new(bytes).map_err(unreadable)?;
    let (memory, mut changes, mut attempt) = (Arc::new(Memory::default()), BTreeMap::new(), None);
    let damage = loop {
        match records.read() {
            Ok(Some(Record::Change(queued))) => drop(changes.insert(queued.number, queued)),
            Ok(Some(Record::Attempt(sent))) => attempt = Some(sent),
            Ok(Some(Record::Done(numbers))) => {
                changes.retain(|number, _| numbers.binary_search(number).is_err());
                let verdicts = attempt.take().into_iter().flat_map(|sent| sent.verdicts);
                verdicts
                    .filter(|verdict| numbers.binary_search(&verdict.number).is_ok())
                    .for_each(|verdict| memory.learn(&verdict));
            }
            Ok(None) => break None,
            Err(error) => break Some(error),
        }
    };
    if let Some(error) = damage {
        let copy = path.with_extension("damaged");
        std::fs::copy(path, &copy).map_err(Error::local(&copy))?;
        replica.context.note_error(Error::Journal(copy, error).to_string());
    }
    let len = records.position as u64;
    file.set_len(len).map_err(Error::local(path))?;
    let open =
        Open { file, path: path.to_owned(), len, unfinished: changes.keys().copied().collect() };
    let journal = Arc::new(Journal { dir: directory(replica), open: Mutex::new(Some(open)) });
    if changes.is_empty() {
        journal.record_done(Vec::new());
        return Ok(());
    }
    tracing::info!(
        "sending {} changes to {} that an earlier mount left in {path:?}",
        changes.len(),
        replica.id
    );
    let mut changes: Vec<_> = changes.into_values().collect();
    let inheritance = Inheritance { changes: changes.clone(), attempt };
    let placement = replica.placement().await?;
    let queue =
        Queue::start(replica.clone(), memory, placement, Some(journal.clone()), inheritance);
    queue.barrier(Barrier::Settled).await?;
    match &*journal.open.lock() {
        Some(open) => changes.retain(|queued| open.unfinished.contains(&queued.number)),
        None => changes.clear(),
    }
    if changes.is_empty() { Ok(()) } else { Err(held::conclude(replica, path, &changes).await) }
}
