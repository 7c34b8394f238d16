//! Block signatures. They have Arvados's shape; what is signed is the server's own affair.

use std::fmt::Write;

use hmac::{Hmac, KeyInit, Mac};
use sha1::Sha1;
use subtle::ConstantTimeEq;

use super::db::{SECOND, now};
use super::{Caller, Server};
use crate::manifest::{BlockId, Locator, Signature};

/// The key of one API token, with which a signature costs two rounds of SHA-1.
pub struct TokenKey(Hmac<Sha1>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadSignature {
    #[error("has no valid signature for this API token")]
    Invalid,
    #[error("has an expired signature")]
    Expired,
}

fn keyed(key: &[u8]) -> Hmac<Sha1> {
    Hmac::new_from_slice(key).expect("HMAC takes a key of any length")
}

impl TokenKey {
    pub fn derive(signing_key: &[u8], token: &[u8]) -> Self {
        Self(keyed(&keyed(signing_key).chain_update(token).finalize().into_bytes()))
    }

    fn sign(&self, block: BlockId, expires: u32) -> Signature {
        let mut mac = self.0.clone();
        mac.update(&block.md5.0);
        mac.update(&block.size.to_be_bytes());
        mac.update(&expires.to_be_bytes());
        Signature { mac: mac.finalize().into_bytes().into(), expires }
    }

    pub fn verify(&self, locator: &Locator) -> Result<(), BadSignature> {
        let given = locator.signature().ok_or(BadSignature::Invalid)?;
        if !bool::from(self.sign(locator.id(), given.expires).mac.ct_eq(&given.mac)) {
            Err(BadSignature::Invalid)
        } else if i64::from(given.expires) * SECOND < now() {
            Err(BadSignature::Expired)
        } else {
            Ok(())
        }
    }
}

/// Signs for one caller until one time. Make it before reading what it will sign: garbage
/// collection counts on a signature's life having started while the block was referenced.
#[derive(Clone)]
pub struct Signer {
    caller: Caller,
    expires: u32,
}

impl Server {
    pub fn signer(&self, caller: &Caller) -> Signer {
        let expires = now() / SECOND + i64::from(self.signature_ttl);
        Signer { caller: caller.clone(), expires: expires.try_into().unwrap_or(u32::MAX) }
    }
}

impl Signer {
    /// Access to a collection's blocks ends when it goes to the trash.
    pub(super) fn until(mut self, trash_at: Option<i64>) -> Self {
        let end = trash_at.and_then(|at| u32::try_from(at.max(0) / SECOND).ok());
        self.expires = self.expires.min(end.unwrap_or(u32::MAX));
        self
    }

    pub fn sign(&self, block: BlockId) -> Locator {
        Locator::new(block, Some(self.caller.key.sign(block, self.expires)))
    }

    pub(super) fn write(&self, out: &mut String, locator: &Locator) {
        let signature = self.caller.key.sign(locator.id(), self.expires);
        let _ = write!(out, "{}", locator.with_signature(Some(signature)));
    }
}
