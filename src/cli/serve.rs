//! `keepfs serve`: runs the server, and writes the settings that lead a client to it.

use std::env;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use super::values;
use crate::server::{Certificate, DEFAULT_SIGNATURE_TTL, Listener, Location, Options, Server};

const MAX_SIGNATURE_TTL: i64 = 366 * 24 * 3600;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: StoreArgs,
    /// The address to listen on; port 0 picks a free port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8443", value_parser = values::address)]
    listen: SocketAddr,
    /// Once ready, write the settings for a client of the first user here
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// The certificate chain, in PEM format; needed on any address but loopback
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM format
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Turn every extension off, to give clients what an Arvados cluster does
    #[arg(long)]
    stock: bool,
    /// How long a block's signature lasts, and so how long unused blocks are kept
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_SIGNATURE_TTL)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_SIGNATURE_TTL))]
    signature_ttl: u32,
}

#[derive(clap::Args)]
pub(super) struct StoreArgs {
    /// The store's directory, which holds its database and blocks unless those are elsewhere
    #[arg(long, value_name = "STORE", global = true)]
    data: Option<PathBuf>,
    /// Keep the catalog in PostgreSQL: postgres://USER@HOST/DATABASE
    #[arg(
        long,
        value_name = "URL",
        global = true,
        env = "KEEPFS_DATABASE",
        hide_env_values = true
    )]
    database: Option<String>,
    /// Keep the blocks at s3://BUCKET[/PREFIX] or file:///PATH [without --data: $KEEPFS_BLOCKS]
    #[arg(long, value_name = "URL", global = true)]
    blocks: Option<String>,
}

impl StoreArgs {
    pub fn location(self) -> anyhow::Result<Location> {
        let Self { data, database, blocks } = self;
        // A variable that names one store must not divert a command that names another.
        let blocks = blocks.or_else(|| env::var("KEEPFS_BLOCKS").ok().filter(|_| data.is_none()));
        let location = Location { data, database, blocks };
        let is_diverted =
            location.database.is_some() && location.database == env::var("KEEPFS_DATABASE").ok();
        anyhow::ensure!(
            !(is_diverted && location.has_embedded_database()),
            "--data names a store with its own database, and KEEPFS_DATABASE another: drop one"
        );
        Ok(location)
    }
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let certificate =
        args.tls_cert.zip(args.tls_key).map(|(chain, key)| Certificate { chain, key });
    let listener = Listener::bind(args.listen, certificate.as_ref()).await?;
    let address = listener.address();
    let options = Options { stock: args.stock, signature_ttl: args.signature_ttl };
    let server = Server::start(&args.store.location()?, options, Some(listener)).await?;
    if let Some(path) = &args.settings {
        let settings = settings(address, server.first_token(), certificate.is_none());
        write_privately(path, &settings).with_context(|| format!("cannot write {path:?}"))?;
    }
    tracing::info!("listening on {address}");
    sd_notify::notify(&[NotifyState::Ready]).context("cannot notify the service manager")?;
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    server.stop().await;
    Ok(ExitCode::SUCCESS)
}

fn settings(address: SocketAddr, token: &str, is_self_signed: bool) -> String {
    let host = if address.ip().is_unspecified() {
        format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), address.port())
    } else {
        address.to_string()
    };
    // WebDAV clients would stumble over the certificate, which loopback does not need.
    let scheme = if is_self_signed { "http" } else { "https" };
    format!(
        "ARVADOS_API_HOST={host}\nARVADOS_API_TOKEN={token}\n\
         ARVADOS_API_HOST_INSECURE={is_self_signed}\nKEEPFS_WEBDAV_URL={scheme}://{host}\n"
    )
}

/// The file appears whole, with mode 0600.
fn write_privately(path: &Path, text: &str) -> anyhow::Result<()> {
    let path = std::path::absolute(path)?;
    let directory = path.parent().context("it is not a file's name")?;
    std::fs::create_dir_all(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(text.as_bytes())?;
    // It may hold the only copy of a token for a real cluster.
    let earlier = std::fs::read(&path).unwrap_or_default();
    if !earlier.is_empty() && !String::from_utf8_lossy(&earlier).contains("KEEPFS_WEBDAV_URL=") {
        let kept = path.with_added_extension(format!("{}.old", jiff::Timestamp::now().as_second()));
        std::fs::rename(&path, &kept)?;
        tracing::warn!("the settings that were in {path:?} are now in {kept:?}");
    }
    file.persist(&path).map_err(|failure| failure.error)?;
    Ok(())
}
