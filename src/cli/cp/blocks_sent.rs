//! The blocks of large files that are in Keep and not yet in the collection, so that an upload
//! that was interrupted within a file need not start it over.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::arvados::Api;
use crate::manifest::{Digest, Extent, Locator, now_nanos};
use crate::private_dir;

/// A file of lines `OFFSET LOCATOR`. Losing it costs only time, so its errors are not fatal.
pub struct BlocksSent {
    log: PathBuf,
    earlier: Vec<(u64, Arc<Locator>)>,
}

impl BlocksSent {
    pub fn open(state_dir: &Path, api: &Api, collection: &str, path: &str) -> Self {
        // A signature is good for one API token only.
        let key = [api.settings().token.expose(), collection, path].join("\0");
        let log = state_dir.join("uploads").join(Digest::of(key.as_bytes()).to_string());
        // The signature has to last until the rest of the file is sent.
        let needed = now_nanos() / 1_000_000_000 + api.cluster().signature_ttl.as_secs() as i64 / 2;
        let parse = |line: &str| {
            let (offset, locator) = line.strip_suffix('\n')?.split_once(' ')?;
            let locator: Locator = locator.parse().ok()?;
            (i64::from(locator.expires()?) > needed)
                .then_some((offset.parse().ok()?, locator.into()))
        };
        let text = fs::read_to_string(&log).unwrap_or_default();
        Self { earlier: text.split_inclusive('\n').filter_map(parse).collect(), log }
    }

    /// The block that was sent for this offset. The file may have changed since.
    pub fn at(&self, offset: u64) -> Option<Extent> {
        let (_, block) = self.earlier.iter().rfind(|(at, _)| *at == offset)?;
        Some(Extent::whole(block.clone()))
    }

    pub fn note(&self, offset: u64, block: &Locator) {
        if let Err(error) = self.append(&format!("{offset} {block}\n")) {
            tracing::debug!("cannot record progress in {:?}: {error}", self.log);
        }
    }

    fn append(&self, line: &str) -> io::Result<()> {
        private_dir::make(&self.log.with_file_name(""))?;
        File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&self.log)?
            .write_all(line.as_bytes())
    }

    pub fn forget(&self) {
        let _ = fs::remove_file(&self.log);
    }
}
