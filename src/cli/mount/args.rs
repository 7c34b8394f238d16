//! The flags of `keepfs mount`: all of arv-mount's, and our own.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, ensure};
use encoding_rs::Encoding;

use super::layout::Layout;
use crate::cli::connect::Connect;
use crate::cli::values;
use crate::fs::views::Filters;

#[derive(clap::Args)]
#[command(version, infer_long_args = true, args_override_self = true)]
pub struct Args {
    /// The mount point
    #[arg(value_name = "DIR", required_unless_present = "exec")]
    dir: Option<PathBuf>,

    /// Refuse all writes [default, except with --local]
    #[arg(long, overrides_with = "read_write")]
    read_only: bool,

    /// Allow writes
    #[arg(long)]
    read_write: bool,

    /// Let close return once the file is in a journal on this host; fsync still waits until it is stored
    #[arg(long)]
    pub write_back: bool,

    /// The storage classes of new collections
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub storage_classes: Vec<String>,

    /// Let other users in
    #[arg(long)]
    pub allow_other: bool,

    /// Make the filesystem's type fuse.NAME; when unmounting, touch no other type
    #[arg(long, value_name = "NAME")]
    pub subtype: Option<String>,

    /// The encoding of file names
    #[arg(long, value_name = "NAME", value_parser = encoding, default_value = "utf-8")]
    pub encoding: &'static Encoding,

    /// Do not listen for events: see others' changes only after --refresh-time
    #[arg(long)]
    pub disable_event_listening: bool,

    #[command(flatten)]
    pub connect: Connect,

    #[command(flatten, next_help_heading = "What to mount")]
    pub layout: Layout,

    /// Show only what matches these API filters: JSON, a file that holds it, or - for standard input
    #[arg(long, value_name = "JSON_OR_FILE", value_parser = filters)]
    pub filters: Option<Filters>,

    /// What stands for / in the names of projects and collections [default: the cluster's choice, or _]
    #[arg(long, value_name = "TEXT")]
    pub fsns: Option<String>,

    #[command(flatten, next_help_heading = "Starting and stopping")]
    pub life: Life,

    #[command(flatten, next_help_heading = "Logs and statistics")]
    pub reports: Reports,
}

#[derive(clap::Args)]
pub struct Life {
    /// Do not detach once the mount is ready
    #[arg(long)]
    pub foreground: bool,

    /// Mount, run this command, and unmount. Put it last, or end it with -- DIR
    #[arg(long, value_name = "CMD", num_args = 1.., allow_hyphen_values = true)]
    #[arg(conflicts_with_all = ["unmount", "unmount_all"])]
    exec: Vec<OsString>,

    /// First unmount any FUSE mount on DIR
    #[arg(long, group = "unmounting")]
    pub replace: bool,

    /// Unmount DIR, even if it is in use, and exit
    #[arg(long, group = "unmounting")]
    pub unmount: bool,

    /// The same for every mount at or beneath DIR
    #[arg(long, group = "unmounting")]
    pub unmount_all: bool,

    /// How long those three wait for the mount to finish its commits
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, default_value = "2")]
    pub unmount_timeout: Duration,
}

#[derive(clap::Args)]
pub struct Reports {
    /// Log more
    #[arg(long)]
    pub debug: bool,

    /// Log to this file [default: standard error; once detached, ~/.local/state/keepfs/mount.log]
    #[arg(long, value_name = "FILE")]
    pub logfile: Option<PathBuf>,

    /// Write statistics to standard error this often [default: 0, never]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    pub crunchstat_interval: Option<Duration>,

    /// Serve Prometheus metrics at http://ADDR/metrics
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    pub metrics: Option<SocketAddr>,
}

impl Args {
    pub fn is_writable(&self) -> bool {
        self.read_write || (self.connect.local.is_some() && !self.read_only)
    }

    /// The mount point, and the words of `--exec`.
    pub fn dir_and_command(&self) -> Result<(PathBuf, &[OsString]), clap::Error> {
        match (&self.dir, &self.life.exec[..]) {
            (Some(dir), command) => Ok((dir.clone(), command)),
            (None, [command @ .., end, dir]) if end == "--" && !command.is_empty() => {
                Ok((dir.into(), command))
            }
            _ => Err(clap::Error::raw(
                clap::error::ErrorKind::MissingRequiredArgument,
                "name the mount point before --exec, or end the command with -- DIR\n",
            )),
        }
    }
}

/// Python's names, such as `latin-1` and `euc_jp`, differ from the standard ones in punctuation.
fn encoding(name: &str) -> anyhow::Result<&'static Encoding> {
    let spellings = [name.to_owned(), name.replace('_', "-"), name.replace(['_', '-'], "")];
    let known = spellings.iter().find_map(|label| Encoding::for_label(label.as_bytes()));
    let encoding = known.context("expected an encoding, such as utf-8 or latin-1")?;
    ensure!(encoding.is_ascii_compatible(), "file names need an encoding that includes ASCII");
    Ok(encoding)
}

fn filters(text: &str) -> anyhow::Result<Filters> {
    let read = match text.trim_start() {
        "-" => io::read_to_string(io::stdin()),
        json if json.starts_with(['[', '{']) => Ok(json.to_owned()),
        _ => fs::read_to_string(text),
    };
    Ok(read
        .map_err(|error| anyhow::anyhow!("neither a JSON list nor a readable file: {error}"))?
        .parse()?)
}
