//! Where the cluster is and who we are: Arvados's variables, over its `settings.conf`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{env, fmt, fs, io};

use url::{Host, Url};

const HOST: &str = "ARVADOS_API_HOST";
const TOKEN: &str = "ARVADOS_API_TOKEN";
const INSECURE: &str = "ARVADOS_API_HOST_INSECURE";
const KEEP_SERVICES: &str = "ARVADOS_KEEP_SERVICES";
const KEEP_PROXY: &str = "ARVADOS_KEEP_PROXY";
const KEYS: [&str; 5] = [HOST, TOKEN, INSECURE, KEEP_SERVICES, KEEP_PROXY];

/// Messages name a key or a line and never quote it, since it may hold the token.
#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error(
        "{0} is not set. To use an Arvados cluster, set {HOST} and {TOKEN} in the environment or \
         in ~/.config/arvados/settings.conf. To work without a cluster, pass --local STORE"
    )]
    Missing(&'static str),
    #[error("cannot read {path:?}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{origin}: {problem}")]
    Invalid { origin: String, problem: String },
}

/// An API token. `Debug` hides it.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<token>")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub base_url: Url,
    pub token: Secret,
    /// Accept any TLS certificate.
    pub insecure: bool,
    /// Keep proxies to use in place of the services that the cluster lists.
    pub keep_services: Vec<Url>,
    /// The store of an embedded server, which names it in place of its ever-changing port.
    pub store: Option<PathBuf>,
}

/// A value and where it was written.
struct Entry {
    value: String,
    origin: String,
}

impl Settings {
    pub fn new(base_url: Url, token: String) -> Self {
        Self {
            base_url,
            token: Secret(token),
            insecure: false,
            keep_services: Vec::new(),
            store: None,
        }
    }

    /// Reads the environment, and `settings.conf` for whatever that leaves unset.
    pub fn load() -> Result<Self, SettingsError> {
        Self::load_from(|name| env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    /// As [`Settings::load`], with `variable` standing for the environment.
    pub fn load_from(variable: impl Fn(&str) -> Option<String>) -> Result<Self, SettingsError> {
        let variable = |name: &str| variable(name).filter(|value| !value.trim().is_empty());
        let mut entries = find_file(variable).map_or(Ok(HashMap::new()), |path| read(&path))?;
        for key in KEYS {
            if let Some(value) = variable(key) {
                let origin = "the environment".to_owned();
                entries.insert(key, Entry { value: value.trim().to_owned(), origin });
            }
        }
        let keep_services = match value(&entries, KEEP_SERVICES, parse_urls)? {
            None => value(&entries, KEEP_PROXY, parse_urls)?,
            listed => listed,
        };
        Ok(Self {
            base_url: value(&entries, HOST, parse_host)?.ok_or(SettingsError::Missing(HOST))?,
            token: value(&entries, TOKEN, parse_token)?.ok_or(SettingsError::Missing(TOKEN))?,
            insecure: value(&entries, INSECURE, parse_flag)?.unwrap_or(false),
            keep_services: keep_services.unwrap_or_default(),
            store: None,
        })
    }
}

fn value<T>(
    entries: &HashMap<&str, Entry>,
    key: &str,
    parse: fn(&str) -> Result<T, &'static str>,
) -> Result<Option<T>, SettingsError> {
    let Some(entry) = entries.get(key).filter(|entry| !entry.value.is_empty()) else {
        return Ok(None);
    };
    parse(&entry.value).map(Some).map_err(|expected| SettingsError::Invalid {
        origin: entry.origin.clone(),
        problem: format!("{key} must be {expected}"),
    })
}

/// The first `settings.conf` in the places that Arvados's Python clients search.
fn find_file(variable: impl Fn(&str) -> Option<String>) -> Option<PathBuf> {
    let own = variable("CONFIGURATION_DIRECTORY").unwrap_or_default();
    let shared = variable("XDG_CONFIG_DIRS").unwrap_or_else(|| "/etc/xdg".to_owned());
    let roots = (variable("XDG_CONFIG_HOME").map(PathBuf::from).into_iter())
        .chain(variable("HOME").map(|home| Path::new(&home).join(".config")))
        .chain(env::split_paths(&shared));
    env::split_paths(&own)
        .chain(roots.map(|root| root.join("arvados")))
        .map(|dir| dir.join("settings.conf"))
        .find(|path| path.is_absolute() && path.is_file())
}

fn read(path: &Path) -> Result<HashMap<&'static str, Entry>, SettingsError> {
    let bytes = fs::read(path)
        .map_err(|cause| SettingsError::Unreadable { path: path.to_owned(), cause })?;
    let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n");
    let mut entries = HashMap::new();
    for (index, line) in text.trim_start_matches('\u{feff}').split(['\n', '\r']).enumerate() {
        let origin = format!("{path:?}, line {}", index + 1);
        match parse_line(line.trim()) {
            Err(problem) => return Err(SettingsError::Invalid { origin, problem: problem.into() }),
            Ok(None) => {}
            Ok(Some((key, value))) => {
                entries.insert(key, Entry { value: value.to_owned(), origin });
            }
        }
    }
    Ok(entries)
}

/// The setting on a line, if it is one of ours.
fn parse_line(line: &str) -> Result<Option<(&'static str, &str)>, &'static str> {
    const EXPECTED: &str = "expected KEY=value, in UTF-8";
    if line.is_empty() || line.starts_with('#') {
        return Ok(None);
    }
    let (name, rest) = line.split_once('=').ok_or(EXPECTED)?;
    let name = match name.split_whitespace().collect::<Vec<_>>()[..] {
        [name] | ["export", name] if name.bytes().all(|byte| byte.is_ascii_graphic()) => name,
        _ => return Err(EXPECTED),
    };
    let Some(key) = KEYS.into_iter().find(|key| key.eq_ignore_ascii_case(name)) else {
        return Ok(None);
    };
    let rest = rest.trim_start();
    let value = match rest.chars().next() {
        Some(quote @ ('"' | '\'')) => {
            let (value, after) = rest[1..].split_once(quote).ok_or("a quote is not closed")?;
            if !before_comment(after).is_empty() {
                return Err("there is text after the closing quote");
            }
            value.trim()
        }
        _ => before_comment(rest),
    };
    Ok(Some((key, value)))
}

/// No host, token or flag holds a `#`.
fn before_comment(text: &str) -> &str {
    text.split_once('#').map_or(text, |(before, _)| before).trim()
}

fn parse_host(text: &str) -> Result<Url, &'static str> {
    const EXPECTED: &str = "a host name with an optional port, such as zzzzz.example.org:443";
    let scheme = if text.contains("://") { "" } else { "https://" };
    let url = Url::parse(&format!("{scheme}{text}")).map_err(|_| EXPECTED)?;
    let is_name = |name: &str| {
        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
    };
    let origin = url.origin().ascii_serialization();
    if url.as_str().trim_end_matches('/') != origin || !url.domain().is_none_or(is_name) {
        return Err(EXPECTED);
    }
    match url.scheme() {
        "https" => Ok(url),
        "http" if is_loopback(&url) => Ok(url),
        _ => Err("reached by https, or the token would cross the network in the clear"),
    }
}

pub(super) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        name => name == Some(Host::Domain("localhost")),
    }
}

fn parse_token(text: &str) -> Result<Secret, &'static str> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"'".contains(&byte));
    is_plain.then(|| Secret(text.to_owned())).ok_or("one word of ASCII, without quotes or spaces")
}

fn parse_flag(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "t" | "true" | "y" | "yes" => Ok(true),
        "0" | "f" | "false" | "n" | "no" => Ok(false),
        _ => Err("true or false"),
    }
}

fn parse_urls(text: &str) -> Result<Vec<Url>, &'static str> {
    text.split_whitespace()
        .map(|word| Url::parse(word).ok().filter(|url| matches!(url.scheme(), "http" | "https")))
        .collect::<Option<_>>()
        .ok_or("http or https URLs, separated by spaces")
}
