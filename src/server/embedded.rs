//! The server inside a mount's process.

use std::path::Path;

use super::{Location, Options, Result, Server};
use crate::arvados::Settings;

pub struct Embedded(Server);

impl Embedded {
    /// Opens or makes the store in the directory `store`, which other processes may be using.
    pub async fn start(store: &Path) -> Result<Self> {
        let location = Location { data: Some(store.to_owned()), ..Location::default() };
        Server::start(&location, Options::default(), None).await.map(Self)
    }

    /// The settings of the store's first user.
    pub fn settings(&self) -> Settings {
        self.0.local_settings(self.0.first_token())
    }

    /// The uuid of the collection that was made with the store.
    pub fn default_collection(&self) -> &str {
        &self.0.facts.default_collection
    }

    pub async fn stop(self) {
        self.0.stop().await;
    }
}
