//! `keepfs sync`: waits for a mount's commits, or sends the journals that dead mounts left.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{bail, ensure};

use super::connect::{Connect, Use};
use super::place::Place;
use super::status::read_control_file;
use crate::fs::SYNC_FILE;

#[derive(clap::Args)]
pub struct Args {
    /// Any directory in a mount; or keep:UUID, to send what is left of that collection's journals
    /// on this host. The flags apply to keep:UUID
    #[arg(value_name = "DIR|keep:UUID", value_parser = Place::parser())]
    place: Place,

    #[command(flatten)]
    connect: Connect,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    match &args.place {
        Place::Local(dir) => wait(dir)?,
        Place::Stored(address) => send_journals(&args.connect, &address.id).await?,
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

async fn send_journals(connect: &Connect, id: &str) -> anyhow::Result<()> {
    let connection = connect.open(Use { writable: true, ..Use::default() }).await?;
    let collections = connection.collections.clone();
    let opened = collections.open(id).await;
    connection.close().await?;
    opened?;
    match collections.stats().committed {
        0 => eprintln!("keepfs: no journal on this host holds unsent changes to {id}"),
        count => eprintln!("keepfs: sent {count} changes to {id}"),
    }
    Ok(())
}
