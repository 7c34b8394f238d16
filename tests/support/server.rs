//! `keepfs serve` as a child process.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use tempfile::TempDir;

use super::{Endpoint, Postgres, Process, Run, S3, free_port, keepfs, scratch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    Ours,
    /// With `--stock`.
    Stock,
}

/// Where servers keep their state: SQLite and a directory, unless changed. Clones are one store.
#[derive(Clone)]
pub struct Store {
    scratch: Arc<TempDir>,
    data: Option<PathBuf>,
    flags: Vec<String>,
    env: Vec<(&'static str, String)>,
}

impl Default for Store {
    fn default() -> Self {
        Self { scratch: Arc::new(scratch()), data: None, flags: Vec::new(), env: Vec::new() }
    }
}

impl Store {
    pub fn at(data: impl Into<PathBuf>) -> Self {
        Self { data: Some(data.into()), ..Self::default() }
    }

    /// In a new database.
    pub fn on_postgres(mut self, postgres: &Postgres) -> Self {
        self.flags.extend(["--database".to_owned(), postgres.new_database()]);
        self
    }

    /// In a new bucket.
    pub fn on_s3(mut self, s3: &S3) -> Self {
        self.flags.extend(["--blocks".to_owned(), s3.new_bucket()]);
        self.env.extend(s3.env());
        self
    }

    /// The value of `--data`.
    pub fn path(&self) -> PathBuf {
        self.data.clone().unwrap_or_else(|| self.scratch.path().join("store"))
    }

    /// `keepfs`, these words, and then the flags that name this store.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = keepfs();
        command.args(words).arg("--data").arg(self.path()).args(&self.flags).envs(self.env.clone());
        command
    }
}

/// It dereferences to its [`Endpoint`], which a restart does not change.
pub struct Server {
    pub process: Process,
    pub store: Store,
    endpoint: Endpoint,
    settings: PathBuf,
}

impl Server {
    /// On a store of its own.
    pub fn start(flavor: Flavor) -> Self {
        Self::on(&Store::default(), flavor)
    }

    pub fn on(store: &Store, flavor: Flavor) -> Self {
        Self::with(store, flavor, |command| command)
    }

    /// `adjust` adds flags or variables.
    pub fn with(
        store: &Store,
        flavor: Flavor,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Self {
        let port = free_port();
        let settings = store.scratch.path().join(format!("settings-{port}.conf"));
        let mut command = store.command(&["serve"]);
        command.args(["--listen", &format!("127.0.0.1:{port}"), "--settings"]).arg(&settings);
        adjust(command.args((flavor == Flavor::Stock).then_some("--stock")));
        let mut process = Process::spawn(&format!("the server on port {port}"), command);
        process.wait_until_ready(|| settings.exists());
        let endpoint = Endpoint::from_settings(&settings);
        Self { process, store: store.clone(), endpoint, settings }
    }

    /// Kills it if it still runs, and starts it again on the same port.
    pub fn restart(&mut self) {
        fs::remove_file(&self.settings).unwrap();
        self.process.respawn();
        self.process.wait_until_ready(|| self.settings.exists());
    }

    /// Returns the user's uuid, and the endpoint with a token of theirs.
    pub fn new_user(&self, name: &str) -> (String, Endpoint) {
        let admin = |words: [&str; 3]| self.store.command(&["admin"]).args(words).succeeds();
        let uuid = admin(["user", "add", name]).trim().to_owned();
        (uuid, self.with_token(admin(["token", "create", name]).trim()))
    }

    pub fn settings_file(&self) -> &Path {
        &self.settings
    }

    /// To be followed by `/c=UUID/path`.
    pub fn webdav_url(&self) -> String {
        setting(&self.settings, "KEEPFS_WEBDAV_URL")
    }
}

impl Deref for Server {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

pub(super) fn setting(file: &Path, key: &str) -> String {
    let text = fs::read_to_string(file).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    value.unwrap_or_else(|| panic!("the settings file has no {key}")).to_owned()
}
