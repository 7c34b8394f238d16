//! What a cluster says of itself in its discovery document.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use url::Url;

use super::{Error, kind};

/// Arvados 3.0, the first to lock a collection during `replace_files` and to know `current/`.
const FIRST_WRITABLE_REVISION: &str = "20240627";
const EXTENSIONS_VERSION: u64 = 1;

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Discovery")]
pub struct Cluster {
    pub uuid_prefix: String,
    /// The API's revision, a date as `YYYYMMDD`.
    pub revision: String,
    pub signature_ttl: Duration,
    pub default_replication: u32,
    pub max_request_size: usize,
    pub replace_segments: bool,
    /// Whether this is a keepfs server with its extensions on.
    pub extensions: bool,
    /// Whether its Keep takes a block whose MD5 the sender has not computed.
    pub hashes_blocks: bool,
    pub websocket_url: Option<Url>,
}

impl Cluster {
    /// Whether the record is this cluster's. It also shows those of clusters that it federates
    /// with, but they cannot name the blocks or own the collections that are stored here.
    pub fn is_home_of(&self, uuid: &str) -> bool {
        kind::cluster_of(uuid) == self.uuid_prefix
    }

    pub fn check_writable(&self) -> Result<(), Error> {
        if self.revision.as_str() < FIRST_WRITABLE_REVISION {
            return Err(Error::TooOld { revision: self.revision.clone() });
        }
        Ok(())
    }
}

/// The few fields that we use of a document of some 200 KB. The rest is skipped, not built.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Discovery {
    uuid_prefix: String,
    #[serde(default)]
    revision: String,
    blob_signature_ttl: Option<u64>,
    default_collection_replication: Option<u32>,
    /// Zero means no limit.
    max_request_size: Option<usize>,
    websocket_url: Option<String>,
    #[serde(default)]
    keepfs: Value,
    #[serde(default)]
    resources: Resources,
}

#[derive(Default, Deserialize)]
struct Resources {
    #[serde(default)]
    collections: Resource,
}

#[derive(Default, Deserialize)]
struct Resource {
    methods: Methods,
}

#[derive(Default, Deserialize)]
struct Methods {
    #[serde(default)]
    update: Update,
}

#[derive(Default, Deserialize)]
struct Update {
    parameters: Parameters,
}

#[derive(Default, Deserialize)]
struct Parameters {
    replace_segments: Option<Box<RawValue>>,
}

impl From<Discovery> for Cluster {
    /// What is absent gets the value that Arvados's Python client assumes.
    fn from(document: Discovery) -> Self {
        let update = document.resources.collections.methods.update;
        Self {
            uuid_prefix: document.uuid_prefix,
            revision: document.revision,
            signature_ttl: Duration::from_secs(document.blob_signature_ttl.unwrap_or(7200)),
            default_replication: document.default_collection_replication.unwrap_or(2),
            max_request_size: document
                .max_request_size
                .filter(|size| *size > 0)
                .unwrap_or(usize::MAX),
            replace_segments: update.parameters.replace_segments.is_some(),
            extensions: document.keepfs["version"] == EXTENSIONS_VERSION,
            hashes_blocks: document.keepfs["hashes_blocks"] == true,
            websocket_url: document.websocket_url.and_then(|url| url.parse().ok()),
        }
    }
}
