//! Names as programs spell them, and as a collection stores them.

use std::borrow::Cow;

use super::special::Special;
use super::{Error, Options};
use crate::commit::is_reserved_name;
use crate::manifest::Name;

/// A symlink is a file whose name ends in this, and which holds its target.
pub const SYMLINK_SUFFIX: &str = ".keepfs-symlink";
pub(super) const MAX_TARGET: u64 = 4095;

/// The most bytes in a new name. Longer ones that other clients made still work.
pub const MAX_NAME: usize = 255;

pub(super) fn stored_name(shown: &str, is_symlink: bool) -> Name {
    let mut name = Name::from(shown);
    if is_symlink {
        name.push_str(SYMLINK_SUFFIX);
    }
    name
}

impl Options {
    pub(super) fn decode<'a>(&self, name: &'a [u8]) -> Result<Cow<'a, str>, Error> {
        let encoding = self.encoding.unwrap_or(encoding_rs::UTF_8);
        encoding.decode_without_bom_handling_and_without_replacement(name).ok_or(Error::InvalidName)
    }

    /// None if the encoding lacks one of its characters.
    pub(super) fn encode<'a>(&self, name: &'a str) -> Option<Cow<'a, [u8]>> {
        let (bytes, _, is_lossy) = self.encoding.unwrap_or(encoding_rs::UTF_8).encode(name);
        (!is_lossy).then_some(bytes)
    }

    /// Decodes a name that is about to be given to something in a collection.
    pub(super) fn decode_new<'a>(&self, bytes: &'a [u8]) -> Result<Cow<'a, str>, Error> {
        let name = self.decode(bytes)?;
        if bytes.len() > MAX_NAME {
            return Err(Error::NameTooLong);
        } else if is_reserved_name(&name)
            || Special::named(&name, false).is_some()
            || self.symlinks && name.ends_with(SYMLINK_SUFFIX)
        {
            tracing::warn!("cannot make {name:?}: keepfs uses such names itself");
            return Err(Error::NotPermitted);
        } else if name.contains(|letter: char| letter.is_whitespace() && !letter.is_ascii()) {
            tracing::warn!(
                "{name:?} has a Unicode space, which keeps Arvados's Python SDK from loading its collection"
            );
        }
        Ok(name)
    }
}
