//! The text in which a keepfs server sends a collection's changes, or all of it, with attributes.
//!
//! ```text
//! changes <version> since|all
//! b <locator>                                     the next block number, from 0
//! d <path> <mtime> <mode> <xattrs>                a directory; the root is "/"
//! f <path> <mtime> <mode> <xattrs> <block>:<offset>:<length>...
//! x <path>                                        removed
//! end
//! ```
//!
//! Paths are absolute and escaped as in a manifest. An absent attribute is `-`. A directory comes
//! before what it holds.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;

use super::escape::{escape, unescape};
use super::{BlockId, Dir, Extent, File, Locator, Meta, Node, path};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {0} of the server's list of changes is malformed or missing")]
pub struct DeltaError(usize);

pub struct DeltaWriter<W> {
    text: String,
    blocks: HashMap<BlockId, usize>,
    write_locator: W,
}

impl<W: FnMut(&mut String, &Locator)> DeltaWriter<W> {
    /// With `all`, the reader starts from an empty tree.
    pub fn new(version: u64, all: bool, write_locator: W) -> Self {
        let text = format!("changes {version} {}\n", if all { "all" } else { "since" });
        Self { text, blocks: HashMap::new(), write_locator }
    }

    pub fn directory(&mut self, path: &str, meta: &Meta) {
        self.entry('d', path);
        self.meta(meta);
        self.text.push('\n');
    }

    pub fn file(&mut self, path: &str, file: &File) {
        for extent in file.extents.iter() {
            let number = self.blocks.len();
            self.blocks.entry(extent.block.id()).or_insert_with(|| {
                self.text.push_str("b ");
                (self.write_locator)(&mut self.text, &extent.block);
                self.text.push('\n');
                number
            });
        }
        self.entry('f', path);
        self.meta(&file.meta);
        for Extent { block, offset, len } in file.extents.iter() {
            let _ = write!(self.text, " {}:{offset}:{len}", self.blocks[&block.id()]);
        }
        self.text.push('\n');
    }

    pub fn removed(&mut self, path: &str) {
        self.entry('x', path);
        self.text.push('\n');
    }

    /// The text written since the last call, for sending a long list in parts.
    pub fn take(&mut self) -> String {
        std::mem::take(&mut self.text)
    }

    pub fn finish(self) -> String {
        self.text + "end\n"
    }

    fn entry(&mut self, kind: char, path: &str) {
        self.text.extend([kind, ' ', '/']);
        escape(&mut self.text, path);
    }

    fn meta(&mut self, meta: &Meta) {
        let _ = match meta.mtime {
            Some(mtime) => write!(self.text, " {mtime}"),
            None => write!(self.text, " -"),
        };
        let _ = match meta.mode {
            Some(mode) => write!(self.text, " {mode:o} "),
            None => write!(self.text, " - "),
        };
        match meta.xattrs.as_ref().and_then(|xattrs| serde_json::to_string(xattrs).ok()) {
            Some(json) => escape(&mut self.text, &json),
            None => self.text.push('-'),
        }
    }
}

/// Applies a list of changes to a tree as its bytes arrive.
pub struct DeltaReader {
    tree: Dir,
    version: u64,
    blocks: Vec<Arc<Locator>>,
    partial_line: Vec<u8>,
    lines: usize,
    ended: bool,
}

impl DeltaReader {
    pub fn new(tree: Dir) -> Self {
        Self {
            tree,
            version: 0,
            blocks: Vec::new(),
            partial_line: Vec::new(),
            lines: 0,
            ended: false,
        }
    }

    pub fn feed(&mut self, mut bytes: &[u8]) -> Result<(), DeltaError> {
        let mut line = std::mem::take(&mut self.partial_line);
        while let Some(end) = memchr::memchr(b'\n', bytes) {
            line.extend_from_slice(&bytes[..end]);
            bytes = &bytes[end + 1..];
            self.lines += 1;
            str::from_utf8(&line)
                .ok()
                .and_then(|line| self.line(line))
                .ok_or(DeltaError(self.lines))?;
            line.clear();
        }
        line.extend_from_slice(bytes);
        self.partial_line = line;
        Ok(())
    }

    /// The new version and its tree.
    pub fn finish(self) -> Result<(u64, Dir), DeltaError> {
        if self.ended { Ok((self.version, self.tree)) } else { Err(DeltaError(self.lines + 1)) }
    }

    fn line(&mut self, line: &str) -> Option<()> {
        let mut words = line.split(' ');
        match words.next()? {
            "changes" => {
                self.version = words.next()?.parse().ok()?;
                if words.next()? == "all" {
                    self.tree = Dir::default();
                }
            }
            "b" => self.blocks.push(Arc::new(words.next()?.parse().ok()?)),
            "end" => self.ended = true,
            kind => {
                let absolute = unescape(words.next()?)?;
                self.entry(kind, path::from_absolute(&absolute)?, words)?;
            }
        }
        Some(())
    }

    fn entry<'a>(
        &mut self,
        kind: &str,
        path: &str,
        mut words: impl Iterator<Item = &'a str>,
    ) -> Option<()> {
        if kind == "x" {
            self.tree.remove(path);
            return Some(());
        }
        let meta = Meta {
            mtime: optional(words.next()?, |word| word.parse().ok())?,
            mode: optional(words.next()?, |word| u16::from_str_radix(word, 8).ok())?,
            xattrs: optional(words.next()?, |word| serde_json::from_str(&unescape(word)?).ok())?,
        };
        match kind {
            "d" => {
                if self.tree.file(path).is_some() {
                    self.tree.remove(path);
                }
                self.tree.make_dir(path).ok()?.meta = meta;
                Some(())
            }
            "f" => {
                let extents = words.map(|word| self.extent(word)).collect::<Option<_>>()?;
                self.tree.insert(path, Node::File(File { extents, meta })).ok()
            }
            _ => None,
        }
    }

    fn extent(&self, word: &str) -> Option<Extent> {
        let mut numbers = word.split(':').map(|number| number.parse::<u32>().ok());
        let block = self.blocks.get(numbers.next()?? as usize)?.clone();
        let (offset, len) = (numbers.next()??, numbers.next()??);
        (offset.checked_add(len)? <= block.id().size).then_some(Extent { block, offset, len })
    }
}

fn optional<T>(word: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<Option<T>> {
    if word == "-" { Some(None) } else { parse(word).map(Some) }
}
