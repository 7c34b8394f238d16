//! The command line: flags, wiring and progress.

mod admin;
mod child;
mod generate;
mod lock;
mod serve;
mod signals;
mod values;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::EnvFilter;

/// Mount Arvados collections, or serve them.
#[derive(Parser)]
#[command(name = "keepfs", version)]
enum Command {
    /// Run an Arvados-compatible server
    Serve(serve::Args),
    /// Manage the users, API tokens and blocks of a store
    Admin(admin::Args),
    /// Run a command while holding a token
    Lock(lock::Args),
    /// Write the man pages and shell completions
    Generate(generate::Args),
}

pub fn main() -> ExitCode {
    let command = Command::parse();
    let filter =
        EnvFilter::try_from_env("KEEPFS_LOG").unwrap_or_else(|_| "warn,keepfs=info".into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_ansi(std::io::stderr().is_terminal())
        .with_writer(std::io::stderr)
        .init();
    run(command).unwrap_or_else(|error| {
        eprintln!("keepfs: {error:#}");
        ExitCode::FAILURE
    })
}

#[tokio::main]
async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Serve(args) => serve::run(args).await,
        Command::Admin(args) => admin::run(args).await,
        Command::Lock(args) => lock::run(args).await,
        Command::Generate(args) => generate::run::<Command>(args),
    }
}
