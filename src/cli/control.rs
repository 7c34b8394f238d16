//! Asking a running mount, through the unlisted files that it has in every directory.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};

use crate::fs::{REFRESH_FILE, STATUS_FILE, SYNC_FILE, Status};

pub fn status(dir: &Path) -> anyhow::Result<Status> {
    serde_json::from_slice(&read(dir, STATUS_FILE)?)
        .context("cannot understand the mount's status; is it another version of keepfs?")
}

/// Returns once all that the mount has accepted is stored.
pub fn sync(dir: &Path) -> anyhow::Result<()> {
    let failure = read(dir, SYNC_FILE)?;
    ensure!(failure.is_empty(), "{}", String::from_utf8_lossy(&failure).trim_end());
    Ok(())
}

/// Brings the mount up to date, or says why it may not be. One that is dead or covered shows nothing
/// old either.
pub fn refresh(dir: &Path) -> Option<String> {
    let failure = read(dir, REFRESH_FILE).ok().filter(|failure| !failure.is_empty())?;
    Some(String::from_utf8_lossy(&failure).trim_end().to_owned())
}

fn read(dir: &Path, name: &str) -> anyhow::Result<Vec<u8>> {
    std::fs::read(dir.join(name)).map_err(|error| match error.kind() {
        ErrorKind::NotFound if dir.is_dir() => anyhow!("{dir:?} is not in a keepfs mount"),
        ErrorKind::NotConnected => {
            anyhow!("the mount on {dir:?} has died: clear it with `keepfs unmount`")
        }
        _ => anyhow!("{dir:?}: {error}"),
    })
}
