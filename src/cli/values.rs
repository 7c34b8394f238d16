//! Parsers for the values of flags.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytesize::ByteSize;

/// Over a century, and still safe to add to a clock.
const FOR_EVER: Duration = Duration::from_secs(u32::MAX as u64);

pub fn seconds(text: &str) -> anyhow::Result<Duration> {
    let seconds = text.trim().parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    Ok(seconds.context("expected a number of seconds, such as 15 or 0.5")?.min(FOR_EVER))
}

pub fn bytes(text: &str) -> anyhow::Result<u64> {
    let size = text.trim().parse::<ByteSize>();
    Ok(size.map_err(|_| anyhow!("expected a size, such as 268435456 or 256MiB"))?.as_u64())
}

/// Made absolute, since a mount that detaches leaves its working directory.
pub fn path(text: &str) -> std::io::Result<PathBuf> {
    std::path::absolute(text)
}

pub fn address(text: &str) -> anyhow::Result<SocketAddr> {
    text.to_socket_addrs().context("expected HOST:PORT")?.next().context("no such host")
}

/// The items of a list that was typed with spaces or a trailing comma.
pub fn tidy_list(items: &[String]) -> Vec<String> {
    items.iter().map(|item| item.trim().to_owned()).filter(|item| !item.is_empty()).collect()
}
