//! Writing manifest text, and its portable data hash.

use std::collections::HashMap;
use std::fmt::Write;

use super::escape::escape;
use super::locator::decimal;
use super::{BlockId, Digest, Dir, Locator, Node};

/// The manifest in normal form, with each locator's own hints.
pub fn print(root: &Dir) -> String {
    print_with(root, &mut |out, locator| {
        let _ = write!(out, "{locator}");
    })
}

/// The manifest in normal form, with locators as `write_locator` spells them. A block is listed
/// once on a line, as Arvados's Python SDK does it, so equal trees hash alike in both.
pub fn print_with(root: &Dir, write_locator: &mut dyn FnMut(&mut String, &Locator)) -> String {
    let mut out = String::new();
    if !root.is_empty() {
        print_dir(root, &mut String::from("."), &mut out, write_locator);
    }
    out
}

fn print_dir(
    dir: &Dir,
    stream: &mut String,
    out: &mut String,
    write_locator: &mut dyn FnMut(&mut String, &Locator),
) {
    if dir.is_empty() {
        let _ = writeln!(out, "{stream} {} 0:0:\\056", BlockId::EMPTY);
    } else if dir.entries().any(|(_, node)| node.as_file().is_some()) {
        out.push_str(stream);
        print_files(dir, out, write_locator);
    }
    for (name, node) in dir.entries() {
        if let Node::Dir(child) = node {
            let length = stream.len();
            stream.push('/');
            escape(stream, name);
            print_dir(child, stream, out, write_locator);
            stream.truncate(length);
        }
    }
}

fn print_files(dir: &Dir, out: &mut String, write_locator: &mut dyn FnMut(&mut String, &Locator)) {
    let mut starts = HashMap::<BlockId, u64>::new();
    let mut line_size = 0;
    let mut tokens = String::new();
    for (name, node) in dir.entries() {
        let Node::File(file) = node else { continue };
        let mut push_token = |(start, len): (u64, u64)| {
            let mut number = itoa::Buffer::new();
            tokens.extend([" ", number.format(start), ":"]);
            tokens.extend([number.format(len), ":"]);
            escape(&mut tokens, name);
        };
        let mut range = None;
        for extent in file.extents.iter() {
            let block_start = *starts.entry(extent.block.id()).or_insert_with(|| {
                out.push(' ');
                write_locator(out, &extent.block);
                let start = line_size;
                line_size += u64::from(extent.block.id().size);
                start
            });
            let next = (block_start + u64::from(extent.offset), u64::from(extent.len));
            match &mut range {
                Some((start, len)) if *start + *len == next.0 => *len += next.1,
                _ => range.replace(next).into_iter().for_each(&mut push_token),
            }
        }
        push_token(range.unwrap_or((0, 0)));
    }
    if starts.is_empty() {
        let _ = write!(out, " {}", BlockId::EMPTY);
    }
    out.extend([&tokens, "\n"]);
}

/// Respells every locator of a valid manifest and leaves all else as it is.
pub fn map_locators(text: &str, mut write_locator: impl FnMut(&mut String, &Locator)) -> String {
    let mut out = String::with_capacity(text.len());
    for word in text.split_inclusive(' ') {
        // A locator is never last on its line, so a space always follows it.
        match word.strip_suffix(' ').and_then(|word| word.parse().ok()) {
            Some(locator) => {
                write_locator(&mut out, &locator);
                out.push(' ');
            }
            None => out.push_str(word),
        }
    }
    out
}

/// The hash of a valid manifest as it is spelled, less its hints.
pub fn portable_data_hash(text: &str) -> String {
    let portable = map_locators(text, |out, locator| {
        let _ = write!(out, "{}", locator.id());
    });
    format!("{}+{}", Digest::of(portable.as_bytes()), portable.len())
}

pub fn is_portable_data_hash(text: &str) -> bool {
    text.split_once('+')
        .is_some_and(|(md5, size)| md5.parse::<Digest>().is_ok() && decimal::<u64>(size).is_some())
}
