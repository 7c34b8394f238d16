//! Block names: the MD5 and size that identify a block, and the hints that give access to it.

use std::fmt;
use std::str::FromStr;

use md5::{Digest as _, Md5};
use parking_lot::Mutex;

/// The most that one Keep block holds.
pub const MAX_BLOCK_SIZE: usize = 64 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("not a block locator (expected <32 lower-case hex digits>+<size>, then hints)")]
pub struct InvalidLocator;

/// An MD5 sum.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Digest(pub [u8; 16]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Md5::digest(bytes).into())
    }
}

/// What identifies a block: its MD5 and its size.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BlockId {
    pub md5: Digest,
    pub size: u32,
}

impl BlockId {
    /// The block of no bytes, which needs neither a signature nor a server.
    pub const EMPTY: Self =
        Self { md5: Digest(0xd41d8cd98f00b204e9800998ecf8427e_u128.to_be_bytes()), size: 0 };
}

/// A `+A` hint: one token's permission to read a block until `expires`, in Unix seconds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Signature {
    pub mac: [u8; 20],
    pub expires: u32,
}

/// A block's identity with its hints.
///
/// The hints can be renewed in place, so every tree and open file that shares a locator gets a new
/// signature at once. `Display` prints the signature; `Debug` does not, and is the one to log.
pub struct Locator {
    id: BlockId,
    hints: Mutex<Hints>,
}

#[derive(Clone, Default)]
struct Hints {
    signature: Option<Signature>,
    /// Every other hint as it was written, each with its leading `+`.
    others: Box<str>,
}

impl Hints {
    /// Remote (`+R`) signatures end in their expiry just as local ones do.
    fn expires(&self) -> Option<u32> {
        self.signature.map(|signature| signature.expires).or_else(|| {
            let remote = self.others.split('+').find(|hint| hint.starts_with('R'))?;
            u32::from_str_radix(remote.rsplit_once('@')?.1, 16).ok()
        })
    }
}

impl Locator {
    pub fn new(id: BlockId, signature: Option<Signature>) -> Self {
        let others = Box::default();
        Self { id, hints: Mutex::new(Hints { signature, others }) }
    }

    pub fn id(&self) -> BlockId {
        self.id
    }

    pub fn signature(&self) -> Option<Signature> {
        self.hints.lock().signature
    }

    /// When access ends, in Unix seconds, if the locator is signed.
    pub fn expires(&self) -> Option<u32> {
        self.hints.lock().expires()
    }

    /// The hints other than the signature, each with its leading `+`.
    pub fn other_hints(&self) -> Box<str> {
        self.hints.lock().others.clone()
    }

    /// The same locator with another signature, or with none.
    pub fn with_signature(&self, signature: Option<Signature>) -> Self {
        let others = self.other_hints();
        Self { id: self.id, hints: Mutex::new(Hints { signature, others }) }
    }

    /// Takes over the hints of `fresh` if it names the same block and is good for as long.
    pub fn renew(&self, fresh: &Locator) {
        let offered = fresh.hints.lock().clone();
        let mut hints = self.hints.lock();
        if fresh.id == self.id && offered.expires() >= hints.expires() {
            *hints = offered;
        }
    }
}

impl Clone for Locator {
    fn clone(&self) -> Self {
        self.with_signature(self.signature())
    }
}

/// Arvados writes hex in lower case only, and signs the text, so upper case names nothing.
fn from_hex<const N: usize>(text: &str) -> Result<[u8; N], InvalidLocator> {
    let mut bytes = [0; N];
    hex::decode_to_slice(text, &mut bytes).map_err(|_| InvalidLocator)?;
    if text.bytes().any(|byte| byte.is_ascii_uppercase()) {
        return Err(InvalidLocator);
    }
    Ok(bytes)
}

fn write_hex(formatter: &mut fmt::Formatter<'_>, bytes: &[u8]) -> fmt::Result {
    let mut buffer = [0; 40];
    let text = &mut buffer[..bytes.len() * 2];
    hex::encode_to_slice(bytes, text).map_err(|_| fmt::Error)?;
    formatter.write_str(str::from_utf8(text).map_err(|_| fmt::Error)?)
}

/// A number of decimal digits only: `str::parse` would also take a sign.
pub(super) fn decimal<T: FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

impl FromStr for Digest {
    type Err = InvalidLocator;

    fn from_str(text: &str) -> Result<Self, InvalidLocator> {
        from_hex(text).map(Self)
    }
}

impl FromStr for Signature {
    type Err = InvalidLocator;

    fn from_str(hint: &str) -> Result<Self, InvalidLocator> {
        let (mac, expires) =
            hint.strip_prefix('A').and_then(|rest| rest.split_once('@')).ok_or(InvalidLocator)?;
        Ok(Self { mac: from_hex(mac)?, expires: u32::from_be_bytes(from_hex(expires)?) })
    }
}

impl FromStr for Locator {
    type Err = InvalidLocator;

    fn from_str(text: &str) -> Result<Self, InvalidLocator> {
        let mut parts = text.split('+');
        let md5 = parts.next().ok_or(InvalidLocator)?.parse()?;
        let size = parts.next().and_then(decimal::<u32>).ok_or(InvalidLocator)?;
        if size as usize > MAX_BLOCK_SIZE {
            return Err(InvalidLocator);
        }
        let (mut signature, mut others) = (None, String::new());
        for hint in parts {
            if let Ok(parsed) = hint.parse() {
                signature = Some(parsed);
            } else if hint.starts_with(|first: char| first.is_ascii_uppercase())
                && hint.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"@_-".contains(&byte))
            {
                others.extend(["+", hint]);
            } else {
                return Err(InvalidLocator);
            }
        }
        let hints = Mutex::new(Hints { signature, others: others.into() });
        Ok(Self { id: BlockId { md5, size }, hints })
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_hex(formatter, &self.0)
    }
}

impl fmt::Display for BlockId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}+{}", self.md5, self.size)
    }
}

impl fmt::Display for Locator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hints = self.hints.lock();
        write!(formatter, "{}{}", self.id, hints.others)?;
        let Some(signature) = hints.signature else { return Ok(()) };
        formatter.write_str("+A")?;
        write_hex(formatter, &signature.mac)?;
        write!(formatter, "@{:08x}", signature.expires)
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl fmt::Debug for BlockId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl fmt::Debug for Locator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.id, formatter)
    }
}
