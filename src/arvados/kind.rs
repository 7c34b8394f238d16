//! What a uuid says of its record: the kind, in its middle part, and the cluster.

pub const COLLECTION: &str = "4zz18";
pub const GROUP: &str = "j7d0g";
pub const LINK: &str = "o0j2j";
pub const USER: &str = "tpzed";

pub fn cluster_of(uuid: &str) -> &str {
    uuid.split_once('-').map_or("", |(cluster, _)| cluster)
}

/// `None` if it is no uuid.
pub fn of(uuid: &str) -> Option<&str> {
    let fits = |(at, byte): (usize, u8)| match at {
        5 | 11 => byte == b'-',
        _ => byte.is_ascii_digit() || byte.is_ascii_lowercase(),
    };
    (uuid.len() == 27 && uuid.bytes().enumerate().all(fits)).then(|| &uuid[6..11])
}
