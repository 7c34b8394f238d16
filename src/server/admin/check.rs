//! Checking that a store holds all that its collections name.

use std::collections::{HashMap, HashSet};

use axum::http::StatusCode;
use futures::{StreamExt, TryStreamExt, stream};

use crate::arvados::md5::Hasher;
use crate::manifest::{BlockId, Node, parse};
use crate::server::catalog::entry::load_tree;
use crate::server::catalog::hashes::spelled_text;
use crate::server::catalog::head::Head;
use crate::server::catalog::snapshots::print_unsigned;
use crate::server::db::sql;
use crate::server::gc::referenced;
use crate::server::{Error, Result, Store};

/// How many blocks are read at once, which is how many one core can hash side by side.
pub(super) const PARALLEL: usize = 8;

#[derive(Default)]
pub struct Checked {
    pub collections: usize,
    pub blocks: usize,
    pub bytes: u64,
    /// One line for each.
    pub faults: Vec<String>,
}

impl Store {
    /// Reads every block that is named, and compares each collection's files with its record.
    pub async fn check(&self) -> Result<Checked> {
        let select = sql!("SELECT uuid, id FROM collections ORDER BY uuid");
        let (mut blocks, mut collections) = (HashSet::new(), Vec::new());
        for row in self.db.query().fetch(select).await? {
            let which = sql!(" WHERE collection = ?", row.get::<i64>(1)?);
            let named = referenced(&mut self.db.snapshot().await?, which).await;
            collections.push((row.get::<String>(0)?, named.map(|named| blocks.extend(named))));
        }
        blocks.remove(&BlockId::EMPTY);
        let bytes = blocks.iter().map(|block| u64::from(block.size)).sum();
        let mut checked = Checked { blocks: blocks.len(), bytes, ..Checked::default() };
        let bad: HashMap<_, _> = stream::iter(blocks)
            .map(async |id| Ok::<_, Error>(self.fault_of(id).await?.map(|fault| (id, fault))))
            .buffer_unordered(PARALLEL)
            .try_filter_map(async |fault| Ok(fault))
            .try_collect()
            .await?;
        checked.faults.extend(bad.iter().map(|(id, fault)| format!("block {id} is {fault}")));
        checked.faults.sort();
        for (uuid, readable) in collections {
            match self
                .faults_of_collection(&uuid, &bad)
                .await
                .and_then(|faults| readable.map(|()| faults))
            {
                Ok(faults) => {
                    checked.faults.extend(faults.iter().map(|fault| format!("{uuid}: {fault}")))
                }
                // It was deleted meanwhile.
                Err(Error::Refused(..)) => continue,
                Err(Error::Damaged(fault)) => checked.faults.push(format!("{uuid}: {fault}")),
                Err(error) => return Err(error),
            }
            checked.collections += 1;
        }
        Ok(checked)
    }

    async fn fault_of(&self, id: BlockId) -> Result<Option<&'static str>> {
        let digest = async {
            let (mut chunks, mut hasher) = (self.read_block(id).await?, Hasher::default());
            while let Some(chunk) = chunks.try_next().await? {
                hasher.update(chunk);
                hasher.catch_up().await;
            }
            Ok(hasher.finish().await)
        };
        match digest.await {
            Ok(md5) if md5 == id.md5 => Ok(None),
            Ok(_) | Err(Error::Corrupt(_)) => Ok(Some("corrupt")),
            Err(Error::Refused(StatusCode::NOT_FOUND, _)) => Ok(Some("missing")),
            Err(Error::File { .. }) => Ok(Some("unreadable")),
            Err(error) => Err(error),
        }
    }

    async fn faults_of_collection(
        &self,
        uuid: &str,
        bad: &HashMap<BlockId, &str>,
    ) -> Result<Vec<String>> {
        let mut session = self.db.snapshot().await?;
        let head = Head::load(&mut session, uuid).await?;
        let tree = load_tree(&mut session, head.id, head.version).await?;
        let (mut faults, mut files, mut size) = (Vec::new(), 0, 0);
        Node::from(tree.clone()).walk("", &mut |path, node| {
            let Some(file) = node.as_file() else { return };
            (files, size) = (files + 1, size + file.extents.size() as i64);
            if let Some(id) =
                file.extents.iter().map(|extent| extent.block.id()).find(|id| bad.contains_key(id))
            {
                faults.push(format!("{path:?} needs block {id}"));
            }
        });
        if (files, size) != (head.file_count, head.file_size_total) {
            faults.push("its count or size of files is wrong".into());
        }
        if let Some(hash) = head.hash {
            let expected = match spelled_text(&mut session, head.id, &hash).await? {
                Some(text) => parse(&text).ok().map(|tree| print_unsigned(&tree).hash),
                None => Some(hash),
            };
            if expected != Some(print_unsigned(&tree).hash) {
                faults.push("its files do not match its portable data hash".into());
            }
        }
        Ok(faults)
    }
}
