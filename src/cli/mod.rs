//! The command line: flags, wiring and progress.

mod admin;
mod child;
mod connect;
mod control;
mod cp;
mod generate;
mod lock;
mod logging;
mod mount;
mod mounts;
mod place;
mod progress;
mod run;
mod serve;
mod signals;
mod status;
mod sync;
mod unmount;
mod values;
mod warm;

use std::env;
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;

/// Mount Arvados collections, or serve them.
#[derive(Parser)]
#[command(name = "keepfs", version)]
enum Command {
    /// Mount a cluster's collections and projects, or a local store
    Mount(Box<mount::Args>),
    /// Finish a mount's commits, and unmount it
    Unmount(unmount::Args),
    /// Wait until all that was written is stored
    Sync(sync::Args),
    /// Show what a mount is doing
    Status(status::Args),
    /// Copy files and trees into and out of collections, with no mount
    Cp(cp::Args),
    /// Fill this host's block cache
    Warm(warm::Args),
    /// Mount, run a job, commit its output, and unmount
    Run(run::Args),
    /// Run a command while holding a token
    Lock(lock::Args),
    /// Run an Arvados-compatible server
    Serve(serve::Args),
    /// Manage the users, API tokens and blocks of a store
    Admin(admin::Args),
    /// Write the man pages and shell completions
    Generate(generate::Args),
}

/// Mount Arvados collections and projects. This is `keepfs mount`.
#[derive(Parser)]
#[command(name = "arv-mount", version)]
struct ArvMount {
    #[command(flatten)]
    args: mount::Args,
}

pub fn main() -> ExitCode {
    let program = env::args_os().next().unwrap_or_default();
    let outcome = match Path::new(&program).ends_with("arv-mount") {
        true => mount::run(&ArvMount::parse().args, mount::Name::ArvMount),
        false => run(Command::parse()),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("keepfs: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    // A mount has flags for its log.
    if !matches!(command, Command::Mount(_)) {
        logging::start(false, None)?;
    }
    match command {
        Command::Mount(args) => mount::run(&args, mount::Name::Keepfs),
        Command::Unmount(args) => unmount::run(args),
        Command::Sync(args) => block_on(sync::run(args)),
        Command::Status(args) => block_on(status::run(args)),
        Command::Cp(args) => block_on(cp::run(args)),
        Command::Warm(args) => block_on(warm::run(args)),
        Command::Run(args) => block_on(run::run(args)),
        Command::Lock(args) => block_on(lock::run(args)),
        Command::Serve(args) => block_on(serve::run(args)),
        Command::Admin(args) => block_on(admin::run(args)),
        Command::Generate(args) => generate::run::<Command>(args),
    }
}

/// A command has finished all that matters when it returns, so no stuck thread is waited for.
fn block_on(command: impl Future<Output = anyhow::Result<ExitCode>>) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(command);
    runtime.shutdown_background();
    outcome
}
