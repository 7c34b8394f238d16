//! What one commit changes in a collection's tree, and the rows that this writes.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::changes::Changes;
use super::entry::{self, Entry};
use super::head::Head;
use crate::manifest::{Difference, Digest, Dir, path};
use crate::server::Result;
use crate::server::db::{Arg, Session, now, sql};

/// How many entries are held as rows at a time.
const ENCODED_AT_ONCE: usize = 32 << 10;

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
        let among = entry::among(transaction, id);
        let keep = |keys| {
            let insert = sql!(
                "INSERT INTO history (collection, replaced_in, path_key, version, node)
                 SELECT collection, ?, path_key, version, node FROM entries WHERE ",
                version
            );
            insert.append(among(keys))
        };
        transaction.defer_rows(kept, keep).await?;
        let delete = |keys| sql!("DELETE FROM entries WHERE ").append(among(keys));
        transaction.defer_rows(Vec::from_iter(self.dropped.iter().map(key)), delete).await?;
        for entries in written.chunks(ENCODED_AT_ONCE) {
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
