//! `keepfs sync`: waits for a mount's commits, or sends the journals that dead mounts left.

use std::process::ExitCode;

use anyhow::{bail, ensure};

use super::connect::{Connect, Use, state_dir};
use super::control;
use super::place::Place;
use super::progress::counted;
use crate::commit::Journals;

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
            control::sync(dir)?;
        }
        Place::Stored(address) => send_journals(&args, &address.id).await?,
        Place::New(_) => bail!("expected a directory in a mount, or keep:UUID"),
    }
    Ok(ExitCode::SUCCESS)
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
    eprintln!("keepfs: sent {} to {id}", counted(stats.committed, "change"));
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
