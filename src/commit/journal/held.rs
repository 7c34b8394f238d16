//! Changes in a dead mount's journal that name blocks whose signatures the server refuses.
//!
//! A signature holds for one API token and for a time, and only a collection that names the block
//! can give another. Such a change stays in the journal while the others are sent.

use std::collections::BTreeSet;
use std::path::Path;

use crate::blocks::{Content, Part};
use crate::commit::Error;
use crate::commit::change::{Change, Queued};
use crate::commit::clock::now_seconds;
use crate::commit::conflict::save_locally;
use crate::commit::plan::beneath;
use crate::commit::replica::Replica;
use crate::commit::signatures::blocks_of;
use crate::manifest::{Dir, Locator, path};

/// The paths of a refused change, and of the later ones that have to stay with it.
pub(in crate::commit) struct Held {
    tree: Dir,
    paths: BTreeSet<String>,
}

impl Held {
    pub fn behind(refused: &Change, tree: Dir) -> Self {
        Self { tree, paths: refused.paths().map(str::to_owned).collect() }
    }

    /// Whether the next change stays too: it builds on one that does, or it may destroy stored bytes.
    /// Those may be what the refused file was made from, as with `gzip`.
    pub fn takes(&mut self, change: &Change) -> bool {
        let builds_on = |path: &str| {
            path::ancestors(path).chain([path]).any(|path| self.paths.contains(path))
                || self.paths.range(beneath(path)).next().is_some()
        };
        let has_bytes = |path| self.tree.file(path).is_some_and(|file| !file.extents.is_empty());
        let only_adds = matches!(change, Change::Append { .. } | Change::SetMeta { .. });
        let stays = change.paths().any(|path| builds_on(path) || !only_adds && has_bytes(path));
        if stays && !matches!(change, Change::SetMeta { .. }) {
            self.paths.extend(change.paths().map(str::to_owned));
        }
        stays
    }
}

fn has_expired(block: &Locator) -> bool {
    block.expires().is_some_and(|at| i64::from(at) <= now_seconds())
}

/// Says what became of the changes that stayed. Until their signatures expire, the API token that
/// wrote them can still send them. After that, what can be read of them is saved on this host.
pub(super) async fn conclude(replica: &Replica, journal: &Path, held: &[Queued]) -> Error {
    let files = || held.iter().filter_map(|it| Some((it.change.ends().0, it.change.content()?)));
    let is_lost = |content| blocks_of(content).any(|block| has_expired(&block));
    if !files().next().is_some_and(|(_, refused)| is_lost(refused)) {
        return Error::OtherToken { journal: journal.to_owned(), changes: held.len() };
    }
    for (path, content) in files().filter(|(_, content)| !content.is_empty()) {
        let mut missing = 0;
        let readable = content.parts().into_iter().map(|part| match part {
            Part::Stored(extent) if has_expired(&extent.block) => {
                missing += u64::from(extent.len);
                Part::Zeros(extent.len.into())
            }
            part => part,
        });
        let readable: Content = readable.collect();
        let cause = if missing > 0 { Error::Expired { missing } } else { Error::AfterExpired };
        let readable = Some(&readable).filter(|readable| missing < readable.len());
        match save_locally(replica, path, readable, &cause).await {
            Ok(report) => replica.context.note_error(report.to_string()),
            Err(report) => return report,
        }
    }
    let kept = journal.with_extension("expired");
    match std::fs::rename(journal, &kept) {
        Ok(()) => Error::GivenUp { journal: kept, changes: held.len() },
        Err(error) => Error::local(journal)(error),
    }
}
