//! What the back ends that speak HTTP have in common.

use std::{env, fs};

use reqwest::{Certificate, Client, Identity, redirect};
use url::{Host, Url};

use super::Error;
use super::service::Fault;
use crate::arvados::root_cause;

const INSECURE: &str = "KEEPFS_TOKEN_SERVICE_INSECURE";
const AUTHORITIES: &str = "KEEPFS_TOKEN_SERVICE_CA";
const IDENTITY: &str = "KEEPFS_TOKEN_SERVICE_IDENTITY";

/// A client for a service that is not the cluster, and so has TLS settings of its own.
pub(super) fn client(url: &Url) -> Result<Client, Error> {
    // A redirect could take a credential or a claim elsewhere.
    let mut builder = Client::builder().redirect(redirect::Policy::none());
    if url.scheme() == "http" || is_this_host(url) {
        builder = builder.no_proxy();
    }
    let authorities = read(AUTHORITIES, Certificate::from_pem_bundle)?;
    if env::var(INSECURE).is_ok_and(|value| matches!(&*value, "1" | "true" | "yes")) {
        builder = builder.tls_danger_accept_invalid_certs(true);
    } else if authorities.is_some() || url.scheme() == "http" {
        builder = builder.tls_certs_only(authorities.unwrap_or_default());
    }
    if let Some(identity) = read(IDENTITY, Identity::from_pem)? {
        builder = builder.identity(identity);
    }
    builder
        .build()
        .map_err(|error| Error::Invalid(format!("--token-service: {}", root_cause(&error))))
}

/// Parses the file that `variable` names, if it is set.
fn read<T>(variable: &str, parse: fn(&[u8]) -> reqwest::Result<T>) -> Result<Option<T>, Error> {
    let Some(path) = env::var_os(variable).filter(|path| !path.is_empty()) else { return Ok(None) };
    let invalid = |why: String| Error::Invalid(format!("{variable}: cannot use {path:?}: {why}"));
    let pem = fs::read(&path).map_err(|error| invalid(error.to_string()))?;
    parse(&pem).map(Some).map_err(|error| invalid(root_cause(&error)))
}

pub(super) fn unanswered(endpoint: &Url, error: reqwest::Error) -> Fault {
    Fault::Unanswered(format!("{}: {}", endpoint.authority(), root_cause(&error)))
}

/// Whether the URL means this machine, wherever it is read.
pub(super) fn is_this_host(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback() || address.is_unspecified(),
        Some(Host::Ipv6(address)) => address.is_loopback() || address.is_unspecified(),
        host => host == Some(Host::Domain("localhost")),
    }
}
