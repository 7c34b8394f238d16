//! Which Keep servers there are, and the order in which to try them for a block.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::OnceCell;
use url::Url;

use super::{Api, Error};
use crate::manifest::Digest;

/// How long a server that did not answer is tried last, so that not every block waits for it.
const SHUNNED_FOR: Duration = Duration::from_secs(60);
/// How long a list is trusted in the face of failures.
const FRESH_FOR: Duration = Duration::from_secs(1);

pub(super) struct Service {
    pub uuid: String,
    pub url: Url,
    kind: String,
    read_only: bool,
    silent_at: Mutex<Option<Instant>>,
}

impl Service {
    /// A disk server stores one copy for all we know; a proxy stores as many as it is asked to.
    pub fn is_disk(&self) -> bool {
        self.kind == "disk"
    }

    pub fn is_writable(&self) -> bool {
        !self.read_only
    }

    pub fn note<T>(&self, outcome: &Result<T, Error>) {
        let is_silent = matches!(outcome, Err(Error::Unreachable { .. } | Error::Silent { .. }));
        *self.silent_at.lock() = is_silent.then(Instant::now);
    }

    fn is_shunned(&self) -> bool {
        self.silent_at.lock().is_some_and(|then| then.elapsed() < SHUNNED_FOR)
    }

    fn weight(&self, md5: Digest) -> Digest {
        let suffix = self.uuid.get(self.uuid.len().saturating_sub(15)..).unwrap_or(&self.uuid);
        Digest::of(format!("{md5}{suffix}").as_bytes())
    }
}

struct List {
    services: Vec<Arc<Service>>,
    /// When the cluster was asked, unless the settings gave the list.
    loaded_at: Option<Instant>,
}

pub(super) struct Services {
    api: Api,
    list: OnceCell<Mutex<List>>,
    default_classes: OnceCell<Vec<String>>,
}

impl Services {
    pub fn new(api: &Api, proxies: &[Url]) -> Self {
        let services = proxies.iter().enumerate().map(|(index, url)| {
            Arc::new(Service {
                uuid: format!("00000-bi6l4-{index:015}"),
                url: url.clone(),
                kind: "proxy".to_owned(),
                read_only: false,
                silent_at: Mutex::default(),
            })
        });
        let given = List { services: services.collect(), loaded_at: None };
        let list = OnceCell::new_with((!proxies.is_empty()).then(|| Mutex::new(given)));
        Self { api: api.with_retries(0), list, default_classes: OnceCell::new() }
    }

    /// The servers that `hints` name, then the others in rendezvous order.
    ///
    /// A hint that names another cluster is not followed: that would send the token to a host of
    /// the manifest's choosing.
    pub async fn order(&self, md5: Digest, hints: &str) -> Result<Vec<Arc<Service>>, Error> {
        let load = async || discover(&self.api).await.map(Mutex::new);
        let mut services = self.list.get_or_try_init(load).await?.lock().services.clone();
        let is_hinted = |service: &Service| {
            hints.split('+').any(|hint| hint.strip_prefix("K@") == Some(&service.uuid))
        };
        services.retain(|service| !service.kind.starts_with("gateway:") || is_hinted(service));
        services.sort_by_cached_key(|service| {
            (service.is_shunned(), !is_hinted(service), Reverse(service.weight(md5)))
        });
        Ok(services)
    }

    /// Asks for the list again, in case servers have moved. The old one stays if that fails.
    pub async fn reload(&self) {
        let Some(list) = self.list.get() else { return };
        match &mut list.lock().loaded_at {
            Some(then) if then.elapsed() > FRESH_FOR => *then = Instant::now(),
            _ => return,
        }
        let Ok(fresh) = discover(&self.api).await else { return };
        let mut list = list.lock();
        for service in &fresh.services {
            if let Some(known) = list.services.iter().find(|known| known.url == service.url) {
                *service.silent_at.lock() = *known.silent_at.lock();
            }
        }
        *list = fresh;
    }

    /// The storage classes of a collection that names none. Told nothing, a Keep server would
    /// use any of its volumes.
    pub async fn default_classes(&self) -> Result<&[String], Error> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        struct Config {
            storage_classes: BTreeMap<String, Class>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        struct Class {
            default: bool,
        }
        let load = async || {
            let classes = match self.api.get::<Config>("config", json!({})).await {
                Err(error) if error.status() == Some(404) => BTreeMap::new(),
                config => config?.storage_classes,
            };
            Ok(classes
                .into_iter()
                .filter(|(_, class)| class.default)
                .map(|(name, _)| name)
                .collect())
        };
        self.default_classes.get_or_try_init(load).await.map(Vec::as_slice)
    }
}

async fn discover(api: &Api) -> Result<List, Error> {
    #[derive(Deserialize)]
    struct Accessible {
        items: Vec<Record>,
    }
    #[derive(Deserialize)]
    struct Record {
        uuid: String,
        service_host: String,
        service_port: u16,
        service_ssl_flag: bool,
        service_type: String,
        #[serde(default)]
        read_only: bool,
    }
    let accessible: Accessible = api.get("keep_services/accessible", json!({})).await?;
    let services = accessible.items.into_iter().filter_map(|record| {
        let scheme = if record.service_ssl_flag { "https" } else { "http" };
        let host = record.service_host.trim_matches(['[', ']']);
        let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
        Some(Arc::new(Service {
            uuid: record.uuid,
            url: format!("{scheme}://{host}:{}/", record.service_port).parse().ok()?,
            kind: record.service_type,
            read_only: record.read_only,
            silent_at: Mutex::default(),
        }))
    });
    Ok(List { services: services.collect(), loaded_at: Some(Instant::now()) })
}
