//! Uuids and secrets.

pub use crate::arvados::kind::{COLLECTION, GROUP, LINK, USER, of as infix};

pub const API_TOKEN: &str = "gj3su";
pub const LOG: &str = "57u5n";

const ALPHABET: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyz";

pub fn random_word(length: usize) -> String {
    (0..length).map(|_| char::from(ALPHABET[rand::random_range(..ALPHABET.len())])).collect()
}

pub fn new_uuid(cluster_id: &str, infix: &str) -> String {
    format!("{cluster_id}-{infix}-{}", random_word(15))
}
