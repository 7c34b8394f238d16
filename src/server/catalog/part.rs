//! The part of a collection's tree that one edit needs.

use std::collections::{BTreeSet, HashSet};

use futures::TryStreamExt;

use super::entry::{self, Entry};
use super::head::Head;
use crate::manifest::{Digest, Dir, Footprint, Repack, path};
use crate::server::Result;
use crate::server::db::{CHUNK, Row, Session, Sql, sql};

#[derive(Default)]
pub struct Part {
    pub tree: Dir,
    /// The paths whose rows a hash may name.
    pub hashed: HashSet<String>,
}

/// The statements for `paths` and the directories above them.
fn select_with_ancestors<'a>(
    session: &Session,
    collection: i64,
    paths: impl Iterator<Item = &'a String>,
) -> Vec<Sql> {
    let all = paths.flat_map(|path| path::ancestors(path).chain([path.as_str()]));
    entry::select_paths(session, collection, all.collect::<HashSet<_>>())
}

impl Part {
    /// The statements whose rows [`Part::load`] starts from. Unless an edit touches a whole
    /// directory, it needs no others.
    pub fn select(session: &Session, collection: i64, footprint: &Footprint) -> Vec<Sql> {
        select_with_ancestors(
            session,
            collection,
            footprint.nodes.iter().chain(&footprint.subtrees),
        )
    }

    pub async fn load(
        session: &mut Session,
        head: &Head,
        footprint: &Footprint,
        rows: Vec<Vec<Row>>,
    ) -> Result<Self> {
        let mut part = Self::default();
        part.add_all(head, rows)?;
        for dir in &footprint.subtrees {
            let covered = path::ancestors(dir).any(|above| footprint.subtrees.contains(above));
            if !covered && part.tree.dir(dir).is_some() {
                let mut rows = session.stream(entry::select(head.id, entry::beneath(dir))).await?;
                while let Some(row) = rows.try_next().await? {
                    part.add(head, &row, |entry| path::beneath(&entry.path, dir).is_some())?;
                }
            }
        }
        Ok(part)
    }

    /// Adds the files that use a block of `repack`. Only entries that were written since one of
    /// those blocks first came into the collection are searched.
    pub async fn add_users(
        &mut self,
        session: &mut Session,
        head: &Head,
        repack: &Repack,
    ) -> Result<()> {
        let blocks: HashSet<Digest> = repack.old_blocks().collect();
        let select = |md5s: &[Digest]| {
            sql!("SELECT min(version) FROM first_uses WHERE collection = ? AND md5 IN ", head.id)
                .append(Sql::tuple(md5s.iter().copied()))
        };
        let selects = Vec::from_iter(blocks.iter().copied()).chunks(CHUNK).map(select).collect();
        let mut first = head.version + 1;
        for row in session.fetch_each(selects).await?.iter().flatten() {
            first = first.min(row.get::<Option<i64>>(0)?.unwrap_or(first));
        }
        let mut users = BTreeSet::new();
        let mut rows = session.stream(entry::select_since(head.id, first - 1)).await?;
        while let Some(row) = rows.try_next().await? {
            if entry::blocks_in(row.get(1)?)?.any(|block| blocks.contains(&block.md5)) {
                users.insert(Entry::from_row(&row)?.path);
            }
        }
        drop(rows);
        let selects = select_with_ancestors(session, head.id, users.iter());
        self.add_all(head, session.fetch_each(selects).await?)
    }

    fn add_all(&mut self, head: &Head, rows: Vec<Vec<Row>>) -> Result<()> {
        rows.iter().flatten().try_for_each(|row| self.add(head, row, |_| true))
    }

    fn add(&mut self, head: &Head, row: &Row, wanted: impl Fn(&Entry) -> bool) -> Result<()> {
        let entry = Entry::from_row(row)?;
        if !wanted(&entry) {
            return Ok(());
        }
        if row.get::<i64>(2)? <= head.hashed_version {
            self.hashed.insert(entry.path.clone());
        }
        entry.put_into(&mut self.tree)
    }
}
