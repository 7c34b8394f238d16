//! `keepfs sync`: waits for a mount's commits, or sends the journals that dead mounts left.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{bail, ensure};

use super::connect::{Connect, Use, state_dir};
use super::place::Place;
use super::status::read_control_file;
use crate::commit::Journals;
use crate::fs::SYNC_FILE;

#[derive(clap::Args)]
pub struct Args {
    /// Any directory in a mount; or keep:UUID, to send the journals that dead mounts of that
    /// collection left on this host
    #[arg(value_name = "DIR|keep:UUID", value_parser = Place::parser())]
    place: Place,

    /// Also send the journals that this host left in a shared home directory. Its jobs must have ended
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    from_host: Vec<String>,

    #[command(flatten)]
    connect: Connect,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    match &args.place {
        Place::Local(dir) => {
            let has_flags = !args.from_host.is_empty() || !args.connect.is_default();
            ensure!(!has_flags, "flags apply to keep:UUID only: a mount has its own");
            wait(dir)?;
        }
        Place::Stored(address) => send_journals(&args, &address.id).await?,
        Place::New(_) => bail!("expected a directory in a mount, or keep:UUID"),
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns once all that the mount has accepted is stored.
pub fn wait(dir: &Path) -> anyhow::Result<()> {
    let failure = read_control_file(dir, SYNC_FILE)?;
    ensure!(failure.is_empty(), "{}", String::from_utf8_lossy(&failure).trim_end());
    Ok(())
}

async fn send_journals(args: &Args, id: &str) -> anyhow::Result<()> {
    let journals = Journals { state_dir: &state_dir()?, collection: id };
    let (adopted, left): (Vec<_>, _) =
        journals.other_hosts().into_iter().partition(|host| args.from_host.contains(host));
    adopted.iter().try_for_each(|host| journals.adopt(host))?;
    let connection = args.connect.open(Use { writable: true, ..Use::default() }).await?;
    let collections = connection.collections.clone();
    let opened = collections.open(id).await;
    connection.close().await?;
    opened?;
    let stats = collections.stats();
    eprintln!("keepfs: sent {} changes to {id}", stats.committed);
    ensure!(stats.errors == 0, "not every journal could be sent: see above");
    ensure!(
        journals.count() == 0,
        "a mount that still runs on this host has unsent changes: use `keepfs sync DIR`"
    );
    ensure!(
        left.is_empty(),
        "other hosts have journals of {id}. Once their jobs have ended, send those with --from-host {}",
        left.join(",")
    );
    Ok(())
}
