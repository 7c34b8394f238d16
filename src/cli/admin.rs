//! `keepfs admin`: the users, API tokens and upkeep of a store.

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Context;
use bytesize::ByteSize;
use clap::Subcommand;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};

use super::serve::StoreArgs;
use crate::server::{Checked, Location, Store, TokenInfo, UserInfo};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: StoreArgs,
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Add and list users
    #[command(subcommand)]
    User(UserTask),
    /// Create, list and revoke API tokens
    #[command(subcommand)]
    Token(TokenTask),
    /// Empty the trash of what is due, and remove the blocks that nothing can name any more
    Gc,
    /// Verify every collection and each block that it names
    Check,
    /// Copy an embedded store to PostgreSQL and another place for blocks
    Move {
        /// An empty database: postgres://USER@HOST/DATABASE
        #[arg(long, value_name = "URL")]
        to_database: String,
        /// s3://BUCKET[/PREFIX] or file:///PATH
        #[arg(long, value_name = "URL")]
        to_blocks: String,
    },
}

#[derive(Subcommand)]
enum UserTask {
    /// Add a user, and print their uuid
    Add {
        /// Starts with a letter, and may have digits, ".", "_" and "-"
        name: String,
        /// The user's email address
        #[arg(long)]
        email: Option<String>,
    },
    /// Print each user's uuid, name and email address
    List,
}

#[derive(Subcommand)]
enum TokenTask {
    /// Create a token for a user, and print it
    Create {
        /// The user's name or uuid
        user: String,
        /// How long it lasts, such as "12h", "90 days" or "1 year"
        #[arg(long, value_name = "TIME")]
        expires_in: Option<Span>,
    },
    /// Print each token's uuid, user and expiry
    List,
    /// Revoke a token, on every server by the time this returns
    Revoke {
        /// The token's uuid, as `token list` prints it
        uuid: String,
    },
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let store = Store::open(&args.store.location()?).await?;
    let outcome = perform(&store, args.task).await;
    store.close().await;
    let (lines, code) = outcome?;
    lines.iter().try_for_each(|line| writeln!(stdout(), "{line}"))?;
    Ok(code)
}

/// Returns the lines to print.
async fn perform(store: &Store, task: Task) -> anyhow::Result<(Vec<String>, ExitCode)> {
    let lines = match task {
        Task::User(UserTask::Add { name, email }) => {
            vec![store.add_user(&name, email.as_deref()).await?]
        }
        Task::User(UserTask::List) => {
            let line = |UserInfo { uuid, username, email }| format!("{uuid}\t{username}\t{email}");
            store.users().await?.into_iter().map(line).collect()
        }
        Task::Token(TokenTask::Create { user, expires_in }) => {
            anyhow::ensure!(
                expires_in.is_none_or(|span| span.is_positive()),
                "--expires-in must be positive"
            );
            let now = Timestamp::now().to_zoned_datetime(TimeZone::UTC);
            let expiry = expires_in.map(|span| now.checked_add(span)).transpose();
            let expiry = expiry.context("--expires-in is too long")?;
            vec![store.create_token(&user, expiry.map(|at| at.timestamp())).await?]
        }
        Task::Token(TokenTask::List) => {
            let line = |TokenInfo { uuid, username, expires_at }| {
                let expiry = expires_at.map_or("never".into(), |at| format!("{at:.0}"));
                format!("{uuid}\t{username}\t{expiry}")
            };
            store.tokens().await?.into_iter().map(line).collect()
        }
        Task::Token(TokenTask::Revoke { uuid }) => {
            store.revoke_token(&uuid).await?;
            Vec::new()
        }
        Task::Gc => vec![store.collect_garbage().await?.to_string()],
        Task::Check => {
            let Checked { collections, blocks, bytes, mut faults } = store.check().await?;
            let (size, count) = (ByteSize(bytes), faults.len());
            faults.push(format!(
                "checked {collections} collections and {blocks} blocks ({size}): {count} faults"
            ));
            return Ok((faults, if count == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }));
        }
        Task::Move { to_database, to_blocks } => {
            let to = Location { data: None, database: Some(to_database), blocks: Some(to_blocks) };
            store.copy_to(&to).await?;
            vec!["The store is copied. Serve it with the new --database and --blocks.".into()]
        }
    };
    Ok((lines, ExitCode::SUCCESS))
}
