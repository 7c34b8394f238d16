//! The flags that say who grants tokens.

use std::sync::Arc;

use url::Url;

use super::etcd::Etcd;
use super::remote::{CREDENTIAL, Remote};
use super::service::Service;
use super::{Error, http, wire};
use crate::arvados::Api;

const SCHEMES: &str = "--token-service starts with etcd://, etcd+https:// or https://";

#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[group(id = "tokens")]
pub struct Options {
    /// Who grants tokens: etcd://HOST:PORT or etcd+https://HOST:PORT for each member of an etcd
    /// cluster, or https://HOST for a keepfs server [default: the cluster, if it is a keepfs server]
    #[arg(long = "token-service", value_name = "URL", value_parser = parse_url)]
    pub services: Vec<Url>,

    /// How tokens are granted [default: primary_consensus with etcd, else head_only]
    #[arg(id = "token_request_mode", long = "token-request-mode", value_name = "MODE")]
    pub mode: Option<RequestMode>,

    /// How long a holder that has died keeps its tokens [default: 10]
    #[arg(
        long = "token-lease",
        value_name = "SECONDS",
        env = "KEEPFS_TOKEN_LEASE",
        value_parser = clap::value_parser!(u64).range(wire::LEASE_SECONDS),
    )]
    pub lease: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum RequestMode {
    /// By one keepfs server's database
    HeadOnly,
    /// By a majority of an etcd cluster
    PrimaryConsensus,
    /// By etcd while it has a majority, else by the next service that answers
    BasicConsensus,
}

fn parse_url(text: &str) -> Result<Url, String> {
    text.parse().map_err(|error| format!("{error}; {SCHEMES}"))
}

fn invalid<T>(why: impl Into<String>) -> Result<T, Error> {
    Err(Error::Invalid(why.into()))
}

impl Options {
    /// The services to ask, in order. None means that there is nobody to ask.
    pub(super) fn connect(&self, api: &Api) -> Result<Vec<Arc<dyn Service>>, Error> {
        let (members, mut servers) = self.endpoints()?;
        let default =
            if members.is_empty() { RequestMode::HeadOnly } else { RequestMode::PrimaryConsensus };
        let mode = self.mode.unwrap_or(default);
        if servers.is_empty() && mode != RequestMode::PrimaryConsensus && api.cluster().extensions {
            servers.push(api.settings().base_url.clone());
        }
        match (mode, members.len(), servers.len()) {
            (RequestMode::HeadOnly, 1.., _) => {
                return invalid("--token-request-mode head_only asks a keepfs server, not etcd");
            }
            (RequestMode::HeadOnly, _, 2..) => {
                return invalid(
                    "--token-request-mode head_only has one authority: give one --token-service, \
                     such as the load balancer of several servers",
                );
            }
            (RequestMode::HeadOnly, _, 0) if self.mode.is_some() => {
                return invalid(
                    "--token-request-mode head_only needs a --token-service, since this cluster \
                     grants no tokens",
                );
            }
            (RequestMode::PrimaryConsensus | RequestMode::BasicConsensus, 0, _) => {
                return invalid("a consensus of etcd needs --token-service etcd://HOST:PORT");
            }
            (RequestMode::PrimaryConsensus, _, 1..) => {
                return invalid(
                    "primary_consensus asks only etcd: to fall back on a keepfs server, give \
                     --token-request-mode basic_consensus",
                );
            }
            (RequestMode::BasicConsensus, _, 0) => {
                return invalid(
                    "--token-request-mode basic_consensus needs a keepfs server to fall back on: \
                     add --token-service https://HOST",
                );
            }
            _ => {}
        }
        let mut services = Vec::<Arc<dyn Service>>::new();
        if let Some(first) = members.first() {
            if members.iter().any(|member| member.scheme() != first.scheme()) {
                return invalid("--token-service mixes etcd:// with etcd+https://");
            }
            let client = http::client(first)?;
            services.push(Arc::new(Etcd::new(client, members, &api.cluster().uuid_prefix)));
        }
        for url in servers {
            services.push(Arc::new(server(api, url)?));
        }
        Ok(services)
    }

    /// The HTTP addresses of the etcd members, and of the keepfs servers.
    fn endpoints(&self) -> Result<(Vec<Url>, Vec<Url>), Error> {
        let (mut members, mut servers) = (Vec::new(), Vec::new());
        for url in &self.services {
            let (list, scheme) = match url.scheme() {
                "etcd" => (&mut members, "http"),
                "etcd+https" => (&mut members, "https"),
                scheme @ ("http" | "https") => (&mut servers, scheme),
                _ => return invalid(SCHEMES),
            };
            if url.scheme().starts_with("etcd") && url.port().is_none() {
                return invalid("--token-service needs etcd's port, which is usually 2379");
            }
            let rest = &url[url::Position::BeforeUsername..];
            match Url::parse(&format!("{scheme}://{rest}")) {
                Ok(url) if url.as_str() == url.origin().ascii_serialization() + "/" => {
                    list.push(url)
                }
                _ => return invalid("--token-service takes a host and a port, and nothing else"),
            }
        }
        Ok((members, servers))
    }
}

/// The cluster's API token goes to the cluster alone.
fn server(api: &Api, base_url: Url) -> Result<Remote, Error> {
    if base_url.origin() == api.settings().base_url.origin() {
        if !api.cluster().extensions {
            return invalid("--token-service names the cluster, which grants no tokens");
        }
        let (client, credential) = (api.client().clone(), api.settings().token.expose().to_owned());
        return Ok(Remote { client, base_url, credential, foreign_to: None });
    }
    let host = base_url.authority();
    if base_url.scheme() == "http" && !http::is_this_host(&base_url) {
        return invalid(format!("--token-service {host} needs https://, or etcd:// if it is etcd"));
    }
    let credential = std::env::var(CREDENTIAL).unwrap_or_default().trim().to_owned();
    if credential.is_empty() {
        return invalid(format!(
            "--token-service {host} is not the cluster: put an API token of that keepfs server in \
             {CREDENTIAL}, or write etcd:// if it is etcd"
        ));
    }
    Ok(Remote {
        client: http::client(&base_url)?,
        base_url,
        credential,
        foreign_to: Some(api.cluster().uuid_prefix.clone()),
    })
}
