//! The octal escapes of names in a manifest.

use std::borrow::Cow;
use std::fmt::Write;

fn push_octal(out: &mut String, bytes: &[u8]) {
    for byte in bytes {
        let _ = write!(out, "\\{byte:03o}");
    }
}

/// Unicode spaces are escaped too: written raw, one makes Arvados's Python SDK refuse the manifest.
pub(super) fn escape(out: &mut String, name: &str) {
    let special = |c: char| c <= ' ' || c == ':' || c == '\\' || c.is_whitespace();
    let mut done = 0;
    for (at, found) in name.match_indices(special) {
        out.push_str(&name[done..at]);
        push_octal(out, found.as_bytes());
        done = at + found.len();
    }
    out.push_str(&name[done..]);
}

/// `None` for a raw control character or a stray backslash.
///
/// No file name can hold NUL or bytes that are not UTF-8, so those keep their escapes as visible
/// text. A replacement character would make two such files one.
pub(super) fn unescape(text: &str) -> Option<Cow<'_, str>> {
    if text.bytes().any(|byte| byte < b' ') {
        return None;
    }
    let Some((first, escapes)) = text.split_once('\\') else { return Some(Cow::Borrowed(text)) };
    let mut bytes = first.as_bytes().to_vec();
    for part in escapes.split('\\') {
        let [a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] = part.as_bytes() else {
            return None;
        };
        match (a - b'0') << 6 | (b - b'0') << 3 | (c - b'0') {
            0 => bytes.extend_from_slice(b"\\000"),
            byte => bytes.push(byte),
        }
        bytes.extend_from_slice(rest);
    }
    let mut name = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        name.push_str(chunk.valid());
        push_octal(&mut name, chunk.invalid());
    }
    Some(Cow::Owned(name))
}
