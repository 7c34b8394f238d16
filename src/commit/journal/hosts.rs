//! Where journals are. Home directories are often shared between hosts, and locks on them may not
//! be, so each host has its own folder, and only the user can tell that another host is done.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::EXTENSION;
use crate::commit::Error;
use crate::private_dir;

/// One collection's journals.
pub struct Journals<'a> {
    pub state_dir: &'a Path,
    pub collection: &'a str,
}

fn this_host() -> String {
    rustix::system::uname().nodename().to_string_lossy().replace('/', "_")
}

fn entries(dir: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}

/// Oldest first.
pub(super) fn list(dir: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = entries(dir).map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
    paths.sort();
    paths
}

impl Journals<'_> {
    fn dir_of(&self, host: &str) -> PathBuf {
        self.state_dir.join("journal").join(host).join(self.collection)
    }

    pub(super) fn dir(&self) -> PathBuf {
        self.dir_of(&this_host())
    }

    fn unlocked_of(&self, host: &str) -> impl Iterator<Item = PathBuf> {
        let is_unlocked =
            |path: &PathBuf| File::open(path).is_ok_and(|it| it.try_lock_shared().is_ok());
        list(&self.dir_of(host)).into_iter().filter(is_unlocked)
    }

    /// How many this host has, abandoned or not.
    pub fn count(&self) -> usize {
        list(&self.dir()).len()
    }

    /// The other hosts that have a journal which, as far as can be seen from here, is abandoned.
    pub fn other_hosts(&self) -> Vec<String> {
        let names = entries(&self.state_dir.join("journal")).map(|entry| entry.file_name());
        let mut hosts: Vec<_> = names.filter_map(|name| name.into_string().ok()).collect();
        hosts.retain(|host| *host != this_host() && self.unlocked_of(host).next().is_some());
        hosts.sort();
        hosts
    }

    /// Makes those journals of `host` this host's, to be sent when the collection is next opened.
    pub fn adopt(&self, host: &str) -> Result<(), Error> {
        let dir = self.dir();
        private_dir::make(&dir).map_err(Error::local(&dir))?;
        self.unlocked_of(host).try_for_each(|path| {
            let ours = dir.join(path.file_name().unwrap_or_default());
            fs::rename(&path, ours).map_err(Error::local(&path))
        })
    }
}
