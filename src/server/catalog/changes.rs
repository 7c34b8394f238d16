//! What changed in a collection: as rows to write, and as text for a client that catches up.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::entry::{self, Entry};
use super::head::Head;
use crate::manifest::{
    DeltaWriter, Difference, Digest, Dir, File, Locator, Meta, is_portable_data_hash, path,
};
use crate::server::db::{Arg, MAX_SNAPSHOTS, Session, Sql, now, sql};
use crate::server::signing::Signer;
use crate::server::{Caller, Error, Result, Server};

/// How many entries of a long list are sent at a time.
const PART: usize = 2048;

/// A client that stops reading may not hold a database connection for longer.
const SEND_TIMEOUT: Duration = Duration::from_secs(60);

/// The step from one version to a later one: first remove, then write.
#[derive(Default)]
pub struct Changes {
    /// Each with all beneath it.
    removed: Vec<String>,
    /// Parents first.
    written: Vec<Entry>,
}

/// One commit's changes, with what they displace.
#[derive(Default)]
pub struct Step {
    pub changes: Changes,
    /// Every removed entry, also those beneath a removed directory.
    dropped: Vec<Entry>,
    overwritten: Vec<Entry>,
    /// Whether the manifest changes, and not only attributes.
    pub changes_content: bool,
}

impl Step {
    /// New content and changed listings get `mtime`, unless they bring a time of their own or
    /// `has_own_time` says that they were given one.
    pub fn between(old: &Dir, new: &Dir, mtime: i64, has_own_time: impl Fn(&str) -> bool) -> Self {
        let mut step = Self::default();
        let mut written = BTreeMap::new();
        let mut relisted = BTreeSet::new();
        for Difference { path, old, new } in old.diff(new) {
            match (&old, &new) {
                (Some(old), Some(new)) if old.as_dir().is_some() == new.as_dir().is_some() => {
                    let (old, mut new) = (Entry::new(&path, old), Entry::new(&path, new));
                    if old.extents == new.extents {
                        new.meta.mtime = new.meta.mtime.or(old.meta.mtime);
                        if new.meta == old.meta {
                            continue;
                        }
                    }
                    step.changes_content |= old.extents != new.extents;
                    step.overwritten.push(old);
                    written.insert(path, new);
                }
                _ => {
                    step.changes_content = true;
                    relisted.insert(path::split(&path).0.to_owned());
                    if let Some(new) = new {
                        new.walk(&path, &mut |path, node| {
                            written.insert(path.to_owned(), Entry::new(path, node));
                        });
                    }
                    if let Some(old) = old {
                        old.walk(&path, &mut |path, node| {
                            step.dropped.push(Entry::new(path, node))
                        });
                        step.changes.removed.push(path);
                    }
                }
            }
        }
        for path in relisted.into_iter().filter(|path| !has_own_time(path)) {
            let Some(dir) = old.dir(&path) else { continue };
            let before = Entry { path: path.clone(), meta: dir.meta.clone(), extents: None };
            let entry = written.entry(path).or_insert_with(|| {
                step.overwritten.push(before.clone());
                before
            });
            if entry.meta.mtime == dir.meta.mtime {
                entry.meta.mtime = Some(mtime);
            }
        }
        step.changes.written = written.into_values().collect();
        for entry in &mut step.changes.written {
            entry.meta.mtime.get_or_insert(mtime);
        }
        step
    }

    pub fn is_empty(&self) -> bool {
        self.changes.removed.is_empty() && self.changes.written.is_empty()
    }

    /// Writes the rows of the next version and brings `head` up to it. `hashed` has the paths whose
    /// rows a hash may name.
    pub async fn store(
        &self,
        transaction: &mut Session,
        head: &mut Head,
        hashed: &HashSet<String>,
    ) -> Result<()> {
        head.version += 1;
        let (id, version) = (head.id, head.version);
        let Changes { removed, written } = &self.changes;
        let displaced = || self.dropped.iter().chain(&self.overwritten);
        let size = |entry: &Entry| Some(i64::try_from(entry.extents.as_ref()?.size()).unwrap_or(0));
        for (sign, size) in displaced()
            .filter_map(size)
            .map(|size| (-1, size))
            .chain(written.iter().filter_map(size).map(|size| (1, size)))
        {
            head.file_count += sign;
            head.file_size_total += sign * size;
        }

        let key = |entry: &Entry| [Arg::from(entry::key(&entry.path))];
        let kept: Vec<_> =
            displaced().filter(|entry| hashed.contains(&entry.path)).map(key).collect();
        let keep = |keys| {
            let insert = sql!(
                "INSERT INTO history (collection, replaced_in, path_key, version, node)
                 SELECT collection, ?, path_key, version, node FROM entries
                 WHERE collection = ? AND path_key IN (",
                version,
                id
            );
            insert.append(keys).push(")")
        };
        transaction.defer_rows(kept, keep).await?;
        let delete = |keys| {
            sql!("DELETE FROM entries WHERE collection = ? AND path_key IN (", id)
                .append(keys)
                .push(")")
        };
        transaction.defer_rows(Vec::from_iter(self.dropped.iter().map(key)), delete).await?;
        for entries in written.chunks(16 * PART) {
            let row = |entry: &Entry| {
                let (key, node) = entry.to_row();
                [id.into(), key.into(), version.into(), node.into()]
            };
            let upsert = |rows| {
                sql!("INSERT INTO entries (collection, path_key, version, node) VALUES ")
                    .append(rows)
                    .push(
                        " ON CONFLICT (collection, path_key)
                      DO UPDATE SET version = excluded.version, node = excluded.node",
                    )
            };
            transaction.defer_rows(Vec::from_iter(entries.iter().map(row)), upsert).await?;
        }
        if !removed.is_empty() {
            transaction.defer(sql!(
                "INSERT INTO removals (collection, version, created_at, paths) VALUES (?, ?, ?, ?)",
                id,
                version,
                now(),
                (removed.join("\0") + "\0").into_bytes()
            ));
        }

        let before: BTreeSet<Digest> = displaced().flat_map(Entry::blocks).collect();
        let after: BTreeSet<Digest> = written.iter().flat_map(Entry::blocks).collect();
        release(transaction, before.difference(&after).copied());
        let first_use = |md5: &Digest| [(*md5).into(), id.into(), version.into()];
        let insert = |rows| {
            let insert = sql!("INSERT INTO first_uses (md5, collection, version) VALUES ");
            insert.append(rows).push(" ON CONFLICT DO NOTHING")
        };
        transaction
            .defer_rows(Vec::from_iter(after.difference(&before).map(first_use)), insert)
            .await
    }
}

/// Keeps blocks that lose a reference for as long as a signature given out till now can last.
pub fn release(transaction: &mut Session, blocks: impl IntoIterator<Item = Digest>) {
    let md5s: Vec<u8> = blocks.into_iter().flat_map(|md5| md5.0).collect();
    if !md5s.is_empty() {
        transaction.defer(sql!(
            "INSERT INTO releases (created_at, md5s) VALUES (?, ?)",
            now(),
            md5s
        ));
    }
}

impl Head {
    pub fn knows_changes_since(&self, version: i64) -> bool {
        (self.horizon.max(1)..=self.version).contains(&version)
    }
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
pub struct Listings(Arc<Semaphore>);

impl Default for Listings {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_SNAPSHOTS * 2 / 3)))
    }
}

/// A list of all entries.
struct Listing {
    session: Session,
    collection: i64,
    version: i64,
    /// Takes the place of each entry's attributes.
    uniform: Option<Meta>,
    signer: Signer,
}

impl Listing {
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
        let (mut listing, files) = self.listing(caller, id).await?;
        let mut turn = None;
        if files > PART as i64 {
            turn = self.listings.0.clone().try_acquire_owned().ok();
            if turn.is_none() {
                drop(listing);
                turn = self.listings.0.clone().acquire_owned().await.ok();
                (listing, _) = self.listing(caller, id).await?;
            }
        }
        Ok(listing.into_stream(turn))
    }

    /// Also returns about how many files it has.
    async fn listing(&self, caller: &Caller, id: &str) -> Result<(Listing, i64)> {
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
            Listing { session, collection, version, uniform, signer: signer.until(trash_at) },
            files,
        ))
    }
}
