//! The flags that say where the data is and how to treat it, and the clients that they lead to.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};

use super::{mounts, values};
use crate::arvados::{Api, Events, Keep, Settings};
use crate::blocks::{self, Blocks, DiskCache};
use crate::commit::{self, Collections, OnConflict, PutMode};
use crate::server::Embedded;
use crate::tokens::{self, Tokens};

const DEFAULT_DISK_CACHE: u64 = 8 << 30;

#[derive(Clone, Debug, PartialEq, clap::Args)]
pub struct Connect {
    /// Use the store in this directory, which is made if need be, in place of a cluster
    #[arg(long, value_name = "STORE", value_parser = values::path)]
    pub local: Option<PathBuf>,

    /// How many times to try a failed request again
    #[arg(long, value_name = "N", default_value_t = 10)]
    retries: u32,

    /// The memory for file data, read and written [default: 384MiB]
    #[arg(long, value_name = "BYTES", value_parser = values::bytes, help_heading = "Caches")]
    memory: Option<u64>,

    /// Also cache blocks on disk, for all of this user's mounts [default, except with --local]
    #[arg(long, overrides_with = "ram_cache", help_heading = "Caches")]
    disk_cache: bool,

    /// Cache blocks in memory only
    #[arg(long, help_heading = "Caches")]
    ram_cache: bool,

    /// Where the disk cache is [default: ~/.cache/keepfs]
    #[arg(long, value_name = "DIR", value_parser = values::path, help_heading = "Caches")]
    disk_cache_dir: Option<PathBuf>,

    /// The size of the disk cache; with --ram-cache, the same as --memory [default, or 0: 8GiB]
    #[arg(long, value_name = "BYTES", value_parser = values::bytes, help_heading = "Caches")]
    file_cache: Option<u64>,

    /// The memory for the directory trees of idle collections
    #[arg(long, value_name = "BYTES", value_parser = values::bytes, default_value = "128MiB", help_heading = "Caches")]
    directory_cache: u64,

    /// The age at which a directory is checked again before use
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, default_value = "15", help_heading = "Caches")]
    refresh_time: Duration,

    /// What happens when two writers change one file
    #[arg(
        long,
        value_name = "POLICY",
        default_value = "keep-both",
        help_heading = "Several writers"
    )]
    on_conflict: OnConflict,

    /// How a write makes sure that its file is still as it was
    #[arg(
        long,
        value_name = "MODE",
        default_value = "prefer_token",
        help_heading = "Several writers"
    )]
    conditional_put_mode: PutMode,

    #[command(flatten, next_help_heading = "Several writers")]
    tokens: tokens::Options,
}

/// What a command is going to do with its connection.
#[derive(Clone, Copy, Default)]
pub struct Use {
    pub writable: bool,
    pub write_back: bool,
    pub events: bool,
    /// Each block passes once, so a disk cache would only cost a second write.
    pub one_pass: bool,
}

pub struct Connection {
    pub collections: Collections,
    pub embedded: Option<Embedded>,
}

impl Connect {
    /// Whether no flag changes anything.
    pub fn is_default(&self) -> bool {
        use clap::{Args, FromArgMatches};
        let unset = Self::augment_args(clap::Command::new("")).get_matches_from([""]);
        Self::from_arg_matches(&unset).is_ok_and(|default| default == *self)
    }

    /// Makes one request, for the discovery document, which does not check the API token.
    pub async fn open(&self, purpose: Use) -> anyhow::Result<Connection> {
        let embedded = match &self.local {
            Some(store) => Some(Embedded::start(store).await?),
            None => None,
        };
        let settings = match &embedded {
            Some(embedded) => {
                let store = self.local.as_ref().map(std::fs::canonicalize).transpose()?;
                Settings { store, ..embedded.settings() }
            }
            None => Settings::load()?,
        };
        let api = Api::connect(&settings, self.retries).await?;
        if purpose.writable {
            api.cluster().check_writable()?;
        }
        let options = commit::Options {
            writable: purpose.writable,
            write_back: purpose.write_back,
            on_conflict: self.on_conflict,
            put_mode: self.conditional_put_mode,
            refresh_time: self.refresh_time,
            tree_cache: self.directory_cache as usize,
            state_dir: state_dir()?,
        };
        let blocks = Blocks::new(Keep::new(&api, &settings), self.block_options(purpose)?);
        let tokens = Tokens::new(&api, &self.tokens)?;
        let events = purpose.events.then(|| Events::start(&api));
        let collections = Collections::new(api, blocks, tokens, events, options);
        Ok(Connection { collections, embedded })
    }

    /// A mount on `dir` that needs a file beneath itself would wait for itself.
    pub fn check_not_hidden_by(&self, dir: &Path) -> anyhow::Result<()> {
        let own_dirs = [
            ("store", self.local.clone()),
            ("disk cache", self.cache_dir()?),
            ("state directory", Some(state_dir()?)),
        ];
        for (what, own) in own_dirs.into_iter().filter_map(|(what, own)| Some((what, own?))) {
            let is_hidden = mounts::resolve(&own)?.starts_with(dir);
            ensure!(!is_hidden, "a mount on {dir:?} would hide its own {what}, {own:?}");
        }
        Ok(())
    }

    fn block_options(&self, purpose: Use) -> anyhow::Result<blocks::Options> {
        let file_cache = self.file_cache.filter(|size| *size > 0);
        let size = file_cache.unwrap_or(DEFAULT_DISK_CACHE);
        let disk_cache =
            self.cache_dir()?.filter(|_| !purpose.one_pass || self.asks_for_disk_cache());
        let disk_cache = disk_cache.map(|dir| DiskCache { dir, size });
        let memory = self.memory.or(file_cache.filter(|_| self.ram_cache));
        Ok(blocks::Options {
            memory: memory.unwrap_or(blocks::Options::DEFAULT_MEMORY),
            disk_cache,
        })
    }

    fn asks_for_disk_cache(&self) -> bool {
        self.disk_cache || self.disk_cache_dir.is_some() || self.file_cache.is_some()
    }

    /// A local store's blocks are on this host's disk already.
    pub fn cache_dir(&self) -> anyhow::Result<Option<PathBuf>> {
        if self.ram_cache || (self.local.is_some() && !self.asks_for_disk_cache()) {
            return Ok(None);
        }
        let given = self.disk_cache_dir.clone().or_else(|| directory_in("CACHE_DIRECTORY"));
        given.map_or_else(|| user_dir("XDG_CACHE_HOME", ".cache"), Ok).map(Some)
    }
}

impl Connection {
    /// Waits for every commit, gives up the tokens, and stops the embedded server.
    pub async fn close(self) -> anyhow::Result<()> {
        let settled = self.collections.finish().await;
        self.collections.events().inspect(|events| events.stop());
        if let Some(embedded) = self.embedded {
            embedded.stop().await;
        }
        Ok(settled?)
    }
}

/// Holds journals, rejected files and the log of detached mounts.
pub fn state_dir() -> anyhow::Result<PathBuf> {
    user_dir("XDG_STATE_HOME", ".local/state")
}

fn user_dir(variable: &str, in_home: &str) -> anyhow::Result<PathBuf> {
    let dir = directory_in(variable).or_else(|| Some(env::home_dir()?.join(in_home)));
    let dir = dir.with_context(|| format!("this user has no home directory: set {variable}"))?;
    Ok(dir.join("keepfs"))
}

fn directory_in(variable: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os(variable)?).find(|dir| dir.is_absolute())
}
