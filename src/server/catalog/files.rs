//! Looking up and listing files, at the cost of what is returned.

use super::entry::{self, Entry};
use super::head::Head;
use crate::manifest::{Meta, is_portable_data_hash, path};
use crate::server::{Caller, Result, Server};

impl Server {
    /// The file or directory at `path` in a collection that is named by uuid or hash. Its locators
    /// are unsigned: see [`Server::signer`].
    pub async fn find_entry(&self, caller: &Caller, id: &str, path: &str) -> Result<Option<Entry>> {
        Ok(self.entries(caller, id, path, false).await?.pop())
    }

    /// What the directory `dir` holds, by name.
    pub async fn list_entries(&self, caller: &Caller, id: &str, dir: &str) -> Result<Vec<Entry>> {
        self.entries(caller, id, dir, true).await
    }

    async fn entries(
        &self,
        caller: &Caller,
        id: &str,
        at: &str,
        children: bool,
    ) -> Result<Vec<Entry>> {
        let range = || if children { entry::children_of(at) } else { entry::exactly(at) };
        let (rows, uniform) = if is_portable_data_hash(id) {
            let mut session = self.db.snapshot().await?;
            let named = self.resolve(&mut session, caller, id).await?;
            let rows = session.fetch(entry::select_at(named.id, named.version, range)).await?;
            (rows, Some(named.meta()))
        } else {
            let mut session = self.db.query();
            let head = Head::readable(&mut session, caller, id).await?;
            (session.fetch(entry::select(head.id, range())).await?, None::<Meta>)
        };
        let mut entries = rows.iter().map(Entry::from_row).collect::<Result<Vec<_>>>()?;
        entries.retain(|entry| !children || path::split(&entry.path).0 == at);
        if let Some(uniform) = uniform {
            if at.is_empty() && !children && entries.is_empty() {
                entries.push(Entry { path: String::new(), meta: Meta::default(), extents: None });
            }
            entries.iter_mut().for_each(|entry| entry.meta = uniform.clone());
        }
        entries.sort_unstable_by(|one, other| one.path.cmp(&other.path));
        Ok(entries)
    }
}
