//! Reading manifest text.

use std::collections::HashMap;
use std::sync::Arc;

use super::escape::unescape;
use super::locator::decimal;
use super::{BlockId, Dir, Extent, Extents, Locator, Node, path};

/// The most extents that one manifest may describe. Tokens can each span all blocks of their line,
/// so the length of the text does not bound them.
pub const MAX_EXTENTS: usize = 16_000_000;

/// It names the line and never quotes a locator, which may carry a signature.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct ParseError {
    pub line: usize,
    pub problem: Problem,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("no newline at the end")]
    NoFinalNewline,
    #[error("the line does not start with \".\" or \"./directory\"")]
    BadStream,
    #[error("no block locator")]
    NoLocator,
    /// Arvados's grammar admits such a word, but no signature for it is valid.
    #[error("word {0} is not a block locator with a lower-case hash and a size of at most 64 MiB")]
    UnusableLocator(usize),
    #[error("no file")]
    NoFile,
    #[error("word {0} is not position:length:name")]
    BadToken(usize),
    #[error("word {0} has an empty, \".\" or \"..\" name, a control character or a bad escape")]
    BadName(usize),
    #[error("{0:?} reaches past the end of the line's blocks")]
    PastEnd(String),
    #[error("{0:?} uses one name for both a file and a directory")]
    FileAndDirectory(String),
    #[error("a path has over {} components or {} bytes", path::MAX_DEPTH, path::MAX_LENGTH)]
    PathTooLong,
    #[error("the manifest describes over {MAX_EXTENTS} extents")]
    TooManyExtents,
}

/// Parses a manifest as strictly as Arvados's API server and its Go library together.
pub fn parse(text: &str) -> Result<Dir, ParseError> {
    let mut parser = Parser::default();
    let mut root = Dir::default();
    for (index, line) in text.split_inclusive('\n').enumerate() {
        line.strip_suffix('\n')
            .ok_or(Problem::NoFinalNewline)
            .and_then(|line| parser.line(line, &mut root))
            .map_err(|problem| ParseError { line: index + 1, problem })?;
    }
    Ok(root)
}

#[derive(Default)]
struct Parser<'a> {
    /// Packed blocks recur from line to line.
    known: HashMap<&'a str, Arc<Locator>>,
    /// The line's blocks, each with the position at which it ends.
    blocks: Vec<(u64, Arc<Locator>)>,
    extents: usize,
}

impl<'a> Parser<'a> {
    fn line(&mut self, line: &'a str, root: &mut Dir) -> Result<(), Problem> {
        let mut words = (1..).zip(line.split(' ')).peekable();
        let stream = match words.next() {
            Some((_, ".")) => "".into(),
            Some((_, word)) => name(word.strip_prefix("./").ok_or(Problem::BadStream)?, 1)?,
            None => return Err(Problem::BadStream),
        };
        self.blocks.clear();
        while let Some((number, word)) = words.next_if(|(_, word)| starts_with_hash(word)) {
            self.block(word).ok_or(Problem::UnusableLocator(number))?;
        }
        if self.blocks.is_empty() {
            return Err(Problem::NoLocator);
        }
        words.peek().ok_or(Problem::NoFile)?;
        if !path::is_within_limits(&stream) {
            return Err(Problem::PathTooLong);
        }
        let dir =
            root.make_dir(&stream).map_err(|_| Problem::FileAndDirectory(stream.to_string()))?;
        words
            .filter(|(_, word)| !matches!(*word, "0:0:." | "0:0:\\056"))
            .try_for_each(|(number, word)| self.token(number, word, &stream, dir))
    }

    fn block(&mut self, word: &'a str) -> Option<()> {
        // Sharing is only worth a table entry for blocks that hold more than one small file.
        const SHARED_FROM: u32 = 64 << 10;
        let locator: Locator = word.parse().ok()?;
        let BlockId { size, .. } = locator.id();
        let locator = if size < SHARED_FROM {
            Arc::new(locator)
        } else {
            self.known.entry(word).or_insert_with(|| Arc::new(locator)).clone()
        };
        self.blocks.push((self.line_size() + u64::from(size), locator));
        Some(())
    }

    fn line_size(&self) -> u64 {
        self.blocks.last().map_or(0, |(end, _)| *end)
    }

    fn token(
        &mut self,
        number: usize,
        word: &str,
        stream: &str,
        dir: &mut Dir,
    ) -> Result<(), Problem> {
        let mut fields = word.splitn(3, ':');
        let (Some(start), Some(len), Some(relative)) = (
            fields.next().and_then(decimal::<u64>),
            fields.next().and_then(decimal),
            fields.next(),
        ) else {
            return Err(Problem::BadToken(number));
        };
        let relative = name(relative, number)?;
        let full = || path::join(stream, &relative);
        // No component is shorter than one byte and its slash.
        if stream.len() + relative.len() >= path::MAX_DEPTH && !path::is_within_limits(&full()) {
            return Err(Problem::PathTooLong);
        }
        let end = start
            .checked_add(len)
            .filter(|end| *end <= self.line_size())
            .ok_or_else(|| Problem::PastEnd(full()))?;
        let (parent, leaf) = path::split(&relative);
        let node =
            dir.make_dir(parent).map(|dir| dir.child_or_insert(leaf, || Extents::default().into()));
        let Ok(Node::File(file)) = node else { return Err(Problem::FileAndDirectory(full())) };

        let first = self.blocks.partition_point(|(block_end, _)| *block_end <= start);
        let mut position = start;
        for (block_end, block) in &self.blocks[first..] {
            if position == end {
                break;
            }
            self.extents += 1;
            let offset = block.id().size - (block_end - position) as u32;
            let len = (end.min(*block_end) - position) as u32;
            file.extents.push(Extent { block: block.clone(), offset, len });
            position += u64::from(len);
        }
        if self.extents > MAX_EXTENTS { Err(Problem::TooManyExtents) } else { Ok(()) }
    }
}

fn starts_with_hash(word: &str) -> bool {
    let (hash, rest) = word.as_bytes().split_at_checked(32).unwrap_or((b"?", b""));
    hash.iter().all(u8::is_ascii_hexdigit) && matches!(rest.first(), None | Some(b'+'))
}

fn name(escaped: &str, word: usize) -> Result<std::borrow::Cow<'_, str>, Problem> {
    unescape(escaped)
        .filter(|name| !name.is_empty() && path::is_clean(name))
        .ok_or(Problem::BadName(word))
}
