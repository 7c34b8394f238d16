//! What a manifest cannot hold: modes, times and extended attributes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// User extended attributes by name.
pub type Xattrs = BTreeMap<String, Vec<u8>>;

/// Attributes kept beside the manifest. As a patch, an absent field leaves that attribute alone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Meta {
    /// Nanoseconds since the Unix epoch.
    pub mtime: Option<i64>,
    /// Permission bits.
    pub mode: Option<u16>,
    pub xattrs: Option<Arc<Xattrs>>,
}

impl Meta {
    /// The most that the names and values of one file's extended attributes may add up to.
    pub const MAX_XATTR_BYTES: usize = 64 << 10;

    pub fn modified_at(mtime: i64) -> Self {
        Self { mtime: Some(mtime), ..Self::default() }
    }

    pub fn apply(&mut self, patch: &Meta) {
        self.mtime = patch.mtime.or(self.mtime);
        self.mode = patch.mode.or(self.mode);
        if patch.xattrs.is_some() {
            self.xattrs.clone_from(&patch.xattrs);
        }
    }

    pub fn is_within_limits(&self) -> bool {
        let xattrs = self.xattrs.iter().flat_map(|xattrs| xattrs.iter());
        let bytes: usize = xattrs.map(|(name, value)| name.len() + value.len()).sum();
        bytes <= Self::MAX_XATTR_BYTES && self.mode.is_none_or(|mode| mode <= 0o7777)
    }
}

/// The present, in the unit of [`Meta::mtime`].
pub fn now_nanos() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as i64)
}
