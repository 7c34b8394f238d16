//! A directory whose entries are given when the mount starts.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;

use crate::fs::{Entry, Error, View};
use crate::manifest::now_nanos;

pub struct Fixed {
    entries: BTreeMap<String, Entry>,
    mtime: i64,
}

impl Fixed {
    pub fn entry(entries: impl IntoIterator<Item = (String, Entry)>) -> Entry {
        Entry::View(Arc::new(Self { entries: entries.into_iter().collect(), mtime: now_nanos() }))
    }
}

#[async_trait]
impl View for Fixed {
    async fn lookup(&self, name: &str) -> Result<Entry, Error> {
        self.entries.get(name).cloned().ok_or(Error::NotFound)
    }

    async fn list(&self) -> Result<Vec<(String, Entry)>, Error> {
        Ok(self.entries.clone().into_iter().collect())
    }

    fn mtime(&self) -> i64 {
        self.mtime
    }
}
