//! `keepfs warm`: fills this node's block cache ahead of a job.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use bytesize::ByteSize;
use futures::{StreamExt, TryStreamExt, stream};
use walkdir::WalkDir;

use super::connect::{Connect, Use};
use super::control;
use super::place::{Address, Place};
use super::progress::{self, counted};
use crate::commit::Collections;

const AT_ONCE: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// keep:ID/path; or a path in a mount, which fills that mount's cache
    #[arg(value_name = "PATH", required = true, value_parser = Place::parser())]
    places: Vec<Place>,

    #[command(flatten)]
    connect: Connect,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let is_stored = |place: &Place| matches!(place, Place::Stored(_));
    ensure!(
        args.connect.is_default() || args.places.iter().any(is_stored),
        "flags apply to keep:ID only: a mount has its own"
    );
    let mut addresses = Vec::new();
    for place in &args.places {
        match place {
            Place::Local(path) => read_through_mount(path).await?,
            Place::Stored(address) => addresses.push(address),
            Place::New(_) => bail!("expected keep:ID/path, or a path in a mount"),
        }
    }
    if !addresses.is_empty() {
        ensure!(args.connect.local.is_none(), "a local store is on this host already");
        ensure!(
            args.connect.cache_dir()?.is_some(),
            "there is no disk cache to fill: pass --disk-cache"
        );
        let connection = args.connect.open(Use::default()).await?;
        let fetched = fetch(&connection.collections, &addresses).await;
        fetched.and(connection.close().await)?;
    }
    Ok(ExitCode::SUCCESS)
}

async fn fetch(collections: &Collections, addresses: &[&Address]) -> anyhow::Result<()> {
    let mut blocks = HashMap::new();
    for address in addresses {
        let tree = collections.open(&address.id).await?.tree().await?;
        let node = tree.get(&address.path);
        node.with_context(|| format!("{address}: no such file or directory"))?.walk(
            "",
            &mut |_, node| {
                let extents = node.as_file().into_iter().flat_map(|file| file.extents.iter());
                blocks.extend(extents.map(|extent| (extent.block.id(), extent.block.clone())));
            },
        );
    }
    let (count, bytes) = (blocks.len(), blocks.keys().map(|id| u64::from(id.size)).sum());
    let check_room = || {
        let room = collections.blocks().disk_cache_size();
        ensure!(
            bytes <= room,
            "{} do not fit in a cache of {}: raise --file-cache, here and for the jobs, or free its disk",
            ByteSize(bytes),
            ByteSize(room)
        );
        Ok(())
    };
    check_room()?;
    let bar = &progress::bar(bytes);
    let fetches = stream::iter(&blocks).map(|(id, block)| async move {
        collections.blocks().warm(block).await.map(|_| bar.inc(id.size.into()))
    });
    let fetched: Result<(), _> = fetches.buffer_unordered(AT_ONCE).try_collect().await;
    bar.finish_and_clear();
    fetched?;
    check_room()?;
    eprintln!("The cache has {} ({}).", counted(count as u64, "block"), ByteSize(bytes));
    Ok(())
}

async fn read_through_mount(path: &Path) -> anyhow::Result<()> {
    let path = path.canonicalize().with_context(|| format!("{path:?}"))?;
    control::status(path.parent().filter(|_| !path.is_dir()).unwrap_or(&path))?;
    let mut files: Vec<_> = WalkDir::new(&path).into_iter().collect::<Result<_, _>>()?;
    files.retain(|found| found.file_type().is_file());
    let bytes = files.iter().filter_map(|file| file.metadata().ok()).map(|it| it.len()).sum();
    let (count, bar) = (files.len(), progress::bar(bytes));
    let reads = stream::iter(files).map(|found| {
        let mut sink = bar.wrap_write(io::sink());
        let read = move || {
            let copied = File::open(found.path()).and_then(|file| {
                io::copy(&mut io::BufReader::with_capacity(1 << 20, file), &mut sink)
            });
            copied.map(drop).with_context(|| format!("{:?}", found.path()))
        };
        async { tokio::task::spawn_blocking(read).await? }
    });
    let read: anyhow::Result<()> = reads.buffer_unordered(AT_ONCE).try_collect().await;
    bar.finish_and_clear();
    read?;
    eprintln!("Read {} ({}) through the mount.", counted(count as u64, "file"), ByteSize(bytes));
    Ok(())
}
