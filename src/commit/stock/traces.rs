//! What mounts keep in a collection while they commit to it.
//!
//! ```text
//! /.keepfs-<id>.claim/<path>          an empty file for each claimed path; itself a file for the root
//! /.keepfs-<id>.done/claim            the claim, moved here by the request that published
//! /.keepfs-<id>.done/<tag><path>      what that request replaced, with the tag that it expected
//! <dir>/.keepfs-<id>                  makes a directory without emptying one that exists
//! ```

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use percent_encoding::{AsciiSet, percent_decode_str, utf8_percent_encode};

use crate::commit::clock;
use crate::manifest::{Digest, Dir, Node, path};

const PREFIX: &str = ".keepfs-";

/// An id is eight hex digits of Unix time, ten that name the mount, and six of a counter.
const ID_LENGTH: usize = 24;

pub(super) fn new_mount_name() -> String {
    format!("{:010x}", rand::random::<u64>() >> 24)
}

pub(super) fn new_id(mount: &str, counter: u32) -> String {
    format!("{}{mount}{:06x}", clock::stamp(), counter & 0xff_ffff)
}

pub(super) fn mount_of(id: &str) -> &str {
    id.get(8..18).unwrap_or_default()
}

pub(super) fn age_of(id: &str) -> Option<Duration> {
    clock::age_of(id).filter(|_| is_id(id))
}

fn is_id(text: &str) -> bool {
    text.len() == ID_LENGTH && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(super) fn claim_name(id: &str) -> String {
    format!("{PREFIX}{id}.claim")
}

pub(super) fn receipt_name(id: &str) -> String {
    format!("{PREFIX}{id}.done")
}

pub(super) fn marker_name(id: &str) -> String {
    format!("{PREFIX}{id}")
}

/// Whether mounts hide and refuse this name.
pub fn is_reserved_name(name: &str) -> bool {
    name.strip_prefix(PREFIX)
        .is_some_and(|rest| is_id(rest) || rest.ends_with(".claim") || rest.ends_with(".done"))
}

/// The name in a receipt for what is at `path`, where the publisher saw `seen`.
pub(super) fn displaced_name(path: &str, seen: &Node) -> String {
    const ESCAPED: &AsciiSet = &AsciiSet::EMPTY.add(b'/').add(b'%');
    format!("{}{}", seen.tag(), utf8_percent_encode(path, ESCAPED))
}

/// The inverse of [`displaced_name`].
pub(super) fn displaced_from(name: &str) -> Option<(Digest, String)> {
    let (tag, path) = name.split_at_checked(32)?;
    let path = percent_decode_str(path).decode_utf8().ok()?;
    (!path.is_empty() && path::is_clean(&path)).then_some((tag.parse().ok()?, path.into_owned()))
}

/// Something that a mount left, and since when we have seen it stand.
#[derive(Clone)]
pub(super) struct Watched<T> {
    pub value: T,
    pub since: Instant,
}

#[derive(Clone, Default)]
pub(super) struct Traces {
    /// The claimed paths, by id.
    pub claims: BTreeMap<String, Watched<Vec<String>>>,
    pub receipts: BTreeMap<String, Watched<Dir>>,
    /// The ids of markers, by path.
    pub markers: BTreeMap<String, Watched<String>>,
}

pub(super) fn overlap(one: &[String], other: &[String]) -> bool {
    one.iter().any(|ours| other.iter().any(|theirs| path::overlap(ours, theirs)))
}

impl Traces {
    /// Takes all traces out of a tree that was just parsed.
    pub fn extract(tree: &mut Dir) -> Self {
        let since = Instant::now();
        let mut traces = Self::default();
        let mut markers = Vec::new();
        find_markers(tree, "", &mut markers);
        for (path, id) in markers {
            tree.remove(&path);
            // Those inside a receipt go with it.
            if !path::components(&path)
                .next()
                .is_some_and(|top| top != path && is_reserved_name(top))
            {
                traces.markers.insert(path, Watched { value: id, since });
            }
        }
        let root = tree.clone();
        for (name, node) in
            root.entries_after(PREFIX).take_while(|(name, _)| name.starts_with(PREFIX))
        {
            let rest = &name[PREFIX.len()..];
            if let Some(id) = rest.strip_suffix(".claim") {
                let mut value = Vec::new();
                node.walk("", &mut |path, node| {
                    value.extend(node.as_file().map(|_| path.to_owned()))
                });
                traces.claims.insert(id.to_owned(), Watched { value, since });
            } else if let Some(id) = rest.strip_suffix(".done") {
                let value = node.as_dir().cloned().unwrap_or_default();
                traces.receipts.insert(id.to_owned(), Watched { value, since });
            } else {
                continue;
            }
            tree.remove(name);
        }
        traces
    }

    /// Keeps the clocks of all that `earlier` had too. A claim's clock starts again when one that
    /// overlaps it goes, since it may only have been waiting its turn.
    pub fn continue_watch(&mut self, earlier: &Traces) {
        fn carry<T>(
            now: &mut BTreeMap<String, Watched<T>>,
            earlier: &BTreeMap<String, Watched<T>>,
        ) {
            for (key, watched) in now {
                watched.since = earlier.get(key).map_or(watched.since, |earlier| earlier.since);
            }
        }
        carry(&mut self.claims, &earlier.claims);
        carry(&mut self.receipts, &earlier.receipts);
        carry(&mut self.markers, &earlier.markers);
        let ended: Vec<_> =
            earlier.claims.iter().filter(|(id, _)| !self.claims.contains_key(*id)).collect();
        let now = Instant::now();
        for claim in self.claims.values_mut() {
            // Only a claim that is no younger can have been ahead of it.
            let was_ahead = |gone: &Watched<Vec<String>>| {
                gone.since <= claim.since && overlap(&gone.value, &claim.value)
            };
            if ended.iter().any(|(_, gone)| was_ahead(gone)) {
                claim.since = now;
            }
        }
    }
}

fn find_markers(dir: &Dir, at: &str, found: &mut Vec<(String, String)>) {
    for (name, node) in dir.entries() {
        match (node, name.strip_prefix(PREFIX)) {
            (Node::Dir(inner), _) => find_markers(inner, &path::join(at, name), found),
            (Node::File(file), Some(id)) if is_id(id) && file.extents.is_empty() => {
                found.push((path::join(at, name), id.to_owned()));
            }
            _ => {}
        }
    }
}
