//! What changed in a collection since a version, for a client or a cached tree that catches up.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::entry::{self, Entry};
use super::head::Head;
use crate::manifest::{DeltaWriter, Dir, File, Locator, Meta, is_portable_data_hash};
use crate::server::db::{MAX_SNAPSHOTS, Session, Sql, sql};
use crate::server::signing::Signer;
use crate::server::{Caller, Error, Result, Server};

/// How many entries of a long list are sent at a time.
const PART: usize = 2048;

/// A client that stops reading may not hold a database connection for longer.
const SEND_TIMEOUT: Duration = Duration::from_secs(60);

/// What leads from one version to a later one: first remove, then write.
#[derive(Default)]
pub struct Changes {
    /// Each with all beneath it.
    pub removed: Vec<String>,
    /// Parents first.
    pub written: Vec<Entry>,
}

impl Changes {
    pub async fn since(session: &mut Session, collection: i64, version: i64) -> Result<Self> {
        let removals = sql!(
            "SELECT paths FROM removals WHERE collection = ? AND version > ?",
            collection,
            version
        );
        let rows =
            session.fetch_each(vec![removals, entry::select_since(collection, version)]).await?;
        let mut removed = BTreeSet::new();
        for row in &rows[0] {
            removed.extend(
                String::from_utf8_lossy(row.get(0)?).split_terminator('\0').map(String::from),
            );
        }
        let mut written = rows[1].iter().map(Entry::from_row).collect::<Result<Vec<_>>>()?;
        written.sort_unstable_by(|one, other| one.path.cmp(&other.path));
        Ok(Self { removed: Vec::from_iter(removed), written })
    }

    pub fn apply(&self, tree: &mut Dir) -> Result<()> {
        for path in &self.removed {
            tree.remove(path);
        }
        self.written.iter().try_for_each(|entry| entry.clone().put_into(tree))
    }

    pub fn to_text(&self, version: i64, signer: &Signer) -> String {
        let mut writer =
            DeltaWriter::new(version as u64, false, |out: &mut String, block: &Locator| {
                signer.write(out, block)
            });
        self.removed.iter().for_each(|path| writer.removed(path));
        self.written.iter().for_each(|entry| write_entry(&mut writer, entry.clone()));
        writer.finish()
    }
}

fn write_entry(writer: &mut DeltaWriter<impl FnMut(&mut String, &Locator)>, entry: Entry) {
    let Entry { path, meta, extents } = entry;
    match extents {
        Some(extents) => writer.file(&path, &File { extents, meta }),
        None => writer.directory(&path, &meta),
    }
}

/// A long list keeps its snapshot for as long as the client takes to read, so few run at once.
pub struct FullListTurns(Arc<Semaphore>);

impl Default for FullListTurns {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_SNAPSHOTS * 2 / 3)))
    }
}

/// A list of all entries.
struct FullList {
    session: Session,
    collection: i64,
    version: i64,
    /// Takes the place of each entry's attributes.
    uniform: Option<Meta>,
    signer: Signer,
}

impl FullList {
    async fn send(mut self, parts: &mpsc::Sender<Result<String>>) -> Result<()> {
        let send = async |part| {
            parts.send_timeout(Ok(part), SEND_TIMEOUT).await.map_err(|_| Error::Interrupted)
        };
        let signer = self.signer;
        let sign = move |out: &mut String, block: &Locator| signer.write(out, block);
        let mut writer = DeltaWriter::new(self.version as u64, true, sign);
        let mut rows = self
            .session
            .stream(entry::select_at(self.collection, self.version, Sql::default))
            .await?;
        let mut count = 0;
        while let Some(row) = rows.try_next().await? {
            let mut entry = Entry::from_row(&row)?;
            if let Some(uniform) = &self.uniform {
                entry.meta = uniform.clone();
            }
            write_entry(&mut writer, entry);
            count += 1;
            if count % PART == 0 {
                send(writer.take()).await?;
            }
        }
        send(writer.finish()).await
    }

    fn into_stream(self, turn: Option<OwnedSemaphorePermit>) -> BoxStream<'static, Result<String>> {
        let (sender, mut receiver) = mpsc::channel(4);
        tokio::spawn(async move {
            let sent = self.send(&sender).await;
            drop(turn);
            if let Err(error) = sent {
                let _ = sender.send(Err(error)).await;
            }
        });
        futures::stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
    }
}

impl Server {
    /// The changes since a version, or else everything, of a collection named by uuid or hash.
    pub(in crate::server) async fn changes(
        &self,
        caller: &Caller,
        id: &str,
        since: Option<i64>,
    ) -> Result<BoxStream<'static, Result<String>>> {
        let signer = self.signer(caller);
        if let Some(since) = since.filter(|_| !is_portable_data_hash(id)) {
            let whole = |text| futures::stream::iter([Ok(text)]).boxed();
            if Head::readable(&mut self.db.query(), caller, id).await?.version == since {
                return Ok(whole(Changes::default().to_text(since, &signer)));
            }
            let mut session = self.db.snapshot().await?;
            let head = Head::readable(&mut session, caller, id).await?;
            if head.knows_changes_since(since) {
                let changes = Changes::since(&mut session, head.id, since).await?;
                return Ok(whole(changes.to_text(head.version, &signer.until(head.trash_at))));
            }
        }
        let (mut list, files) = self.full_list(caller, id).await?;
        let mut turn = None;
        if files > PART as i64 {
            turn = self.full_list_turns.0.clone().try_acquire_owned().ok();
            if turn.is_none() {
                drop(list);
                turn = self.full_list_turns.0.clone().acquire_owned().await.ok();
                (list, _) = self.full_list(caller, id).await?;
            }
        }
        Ok(list.into_stream(turn))
    }

    /// Also returns about how many files it has.
    async fn full_list(&self, caller: &Caller, id: &str) -> Result<(FullList, i64)> {
        let signer = self.signer(caller);
        let mut session = self.db.snapshot().await?;
        let (collection, version, uniform, trash_at, files) = if is_portable_data_hash(id) {
            let named = self.resolve(&mut session, caller, id).await?;
            (named.id, named.version, Some(named.meta()), named.trash_at, named.files)
        } else {
            let head = Head::readable(&mut session, caller, id).await?;
            (head.id, head.version, None, head.trash_at, head.file_count)
        };
        Ok((
            FullList { session, collection, version, uniform, signer: signer.until(trash_at) },
            files,
        ))
    }
}
