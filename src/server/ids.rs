//! Uuids and secrets.

pub const COLLECTION: &str = "4zz18";
pub const GROUP: &str = "j7d0g";
pub const USER: &str = "tpzed";
pub const LINK: &str = "o0j2j";
pub const API_TOKEN: &str = "gj3su";
pub const LOG: &str = "57u5n";

const ALPHABET: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyz";

pub fn random_word(length: usize) -> String {
    (0..length).map(|_| char::from(ALPHABET[rand::random_range(..ALPHABET.len())])).collect()
}

pub fn new_uuid(cluster_id: &str, infix: &str) -> String {
    format!("{cluster_id}-{infix}-{}", random_word(15))
}

/// The part of a well-formed uuid that gives its type.
pub fn infix(uuid: &str) -> Option<&str> {
    let fits = |(at, byte): (usize, u8)| match at {
        5 | 11 => byte == b'-',
        _ => ALPHABET.contains(&byte),
    };
    (uuid.len() == 27 && uuid.bytes().enumerate().all(fits)).then(|| &uuid[6..11])
}
