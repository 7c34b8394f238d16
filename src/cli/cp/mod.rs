//! `keepfs cp`: copies trees in, out and between collections, with no mount.
//!
//! A copy compares bytes to tell what is already there, so running it again finishes it.

mod blocks_sent;
mod download;
mod entries;
mod fetcher;
mod local;
mod transfer;
mod upload;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use futures::StreamExt;
use rustix::process::Signal;

use self::entries::{Source, Target};
use self::transfer::Transfer;
use self::upload::Upload;
use super::connect::{Connect, Use};
use super::place::{Address, NewCollections, Place};
use super::signals::{self, killed_by};
use crate::commit::Collections;

#[derive(clap::Args)]
#[command(after_help = "Directories are copied with all that is in them. DST becomes the copy, \
    unless it ends in / or is a collection's root, or there are several sources: then they go into \
    it. SRC/. stands for the contents of SRC. Files that are already there are skipped.")]
pub struct Args {
    /// A local path, or keep:ID/path
    #[arg(value_name = "SRC", required = true, value_parser = Place::parser())]
    sources: Vec<Place>,

    /// A local path, keep:UUID/path, or new:NAME to make a collection and print its uuid
    #[arg(value_name = "DST", value_parser = Place::parser())]
    destination: Place,

    /// Copy what local symlinks point to, in place of the links
    #[arg(short = 'L', long)]
    dereference: bool,

    /// Print nothing but errors
    #[arg(short, long)]
    quiet: bool,

    #[command(flatten)]
    new: NewCollections,

    #[command(flatten)]
    connect: Connect,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let is_download = matches!(args.destination, Place::Local(_));
    args.new.check_used(matches!(args.destination, Place::New(_)))?;
    ensure!(
        !is_download || !args.sources.iter().any(|source| matches!(source, Place::Local(_))),
        "a source and the destination are both local: write a collection as keep:ID/path"
    );
    let connection =
        args.connect.open(Use { writable: !is_download, one_pass: true, ..Use::default() }).await?;
    let collections = connection.collections.clone();
    let outcome = async {
        let mut sources = Vec::new();
        for place in &args.sources {
            sources.push(Source::find(place, &collections).await?);
        }
        match &args.destination {
            Place::Local(path) => copy_out(&args, &collections, &sources, path).await,
            Place::Stored(address) => copy_in(&args, &collections, &sources, address).await,
            Place::New(name) => {
                let uuid = args.new.make(collections.api(), name).await?;
                println!("{uuid}");
                copy_in(&args, &collections, &sources, &Address::root(uuid)).await
            }
        }
    };
    let outcome = outcome.await;
    let closed = connection.close().await;
    outcome.and_then(|status| closed.map(|()| status))
}

/// Whether a destination is spelled as a directory to copy into.
fn names_container(spelling: &str) -> bool {
    matches!(spelling.rsplit('/').next(), Some("" | "." | ".."))
}

async fn copy_in(
    args: &Args,
    collections: &Collections,
    sources: &[Source],
    to: &Address,
) -> anyhow::Result<ExitCode> {
    let collection = collections.open(&to.id).await?;
    ensure!(!collection.is_immutable(), "{to} is named by its hash, so it cannot change");
    let (tree, placement) = (collection.tree().await?, collection.placement().await?);
    let is_dir = tree.dir(&to.path).is_some();
    let target = Target::new(&to.path, names_container(&to.spelling), is_dir, sources);
    supervise(args, collections, |transfer| {
        let entries = entries::list(sources, &target, args.dereference, transfer);
        let (tree, placement, plain_markers) = (&tree, &placement, upload::plain_markers(&entries));
        Upload { transfer, collections, collection: &collection, tree, placement, plain_markers }
            .run(&entries);
    })
    .await
}

async fn copy_out(
    args: &Args,
    collections: &Collections,
    sources: &[Source],
    to: &Path,
) -> anyhow::Result<ExitCode> {
    let mut target = Target::new("", names_container(&to.to_string_lossy()), to.is_dir(), sources);
    // The user's own symlinks are followed as far as the destination, and none beneath it.
    let resolved = to.canonicalize().or_else(|_| std::path::absolute(to))?;
    let mut root = resolved.as_path();
    if !target.is_container && !to.is_dir() {
        root = if sources[0].is_link() { to } else { root };
        let (Some(parent), Some(name)) = (root.parent(), root.file_name()) else {
            bail!("{to:?} is not the name of a file");
        };
        target.path = name.to_str().with_context(|| format!("{to:?} is not UTF-8"))?.to_owned();
        root = parent;
    }
    let root = local::Root::make(root).with_context(|| format!("cannot write to {to:?}"))?;
    supervise(args, collections, |transfer| {
        download::run(transfer, &root, &entries::list(sources, &target, false, transfer));
    })
    .await
}

/// Runs the blocking work of a copy. A signal makes it stop without abandoning an update.
async fn supervise(
    args: &Args,
    collections: &Collections,
    work: impl FnOnce(&Transfer),
) -> anyhow::Result<ExitCode> {
    let transfer = Transfer::new(collections.blocks().clone(), args.quiet);
    let mut signals = signals::catch(&[Signal::HUP, Signal::INT, Signal::TERM])?;
    let stop = transfer.stop.clone();
    let interrupted = tokio::spawn(async move {
        let signal = signals.next().await;
        signal.inspect(|_| stop.cancel())
    });
    tokio::task::block_in_place(|| work(&transfer));
    interrupted.abort();
    let signal = interrupted.await.ok().flatten();
    Ok(match (transfer.conclude(), signal) {
        (true, _) => ExitCode::SUCCESS,
        (false, Some(signal)) => killed_by(signal.as_raw()).into(),
        (false, None) => ExitCode::FAILURE,
    })
}
