//! A request's parameters, merged from its query and its form or JSON body.
//!
//! They stay text until they are asked for, each as its own type: a general JSON tree would take
//! many times the memory of the request.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use axum::body::Body;
use axum::http::request::Parts;
use axum::http::{Method, header};
use serde::Deserialize;
use serde::de::{self, DeserializeOwned, MapAccess};
use serde_json::value::RawValue;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::server::catalog::kinds::{Kind, Record, has_nul};
use crate::server::catalog::records::Attributes;
use crate::server::http::Incoming;
use crate::server::{Error, Result, Server, compute};

/// As in Arvados.
pub const MAX_REQUEST_BYTES: usize = 128 << 20;
/// For everything but a manifest and the edits to one.
const MAX_VALUE_BYTES: usize = 1 << 20;
const MAX_FIELDS: usize = 100;

/// What a body without a wrapper can hold beside attributes.
const NOT_ATTRIBUTES: [&str; 13] = [
    "_method",
    "select",
    "ensure_unique_name",
    "include_trash",
    "cluster_id",
    "replace_files",
    "replace_segments",
    "preconditions",
    "make_directories",
    "attributes",
    "idempotency_key",
    "changes_since",
    "blocks",
];

/// Large requests take turns, so that together they stay within a bound.
pub struct BodyBudget(Arc<Semaphore>);

impl Default for BodyBudget {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(2 * MAX_REQUEST_BYTES)))
    }
}

/// A JSON object whose values are not yet parsed.
#[derive(Default)]
struct Fields(BTreeMap<String, Box<RawValue>>);

#[derive(Default)]
pub struct Params {
    /// From the query or a form, where arrays and objects are JSON text.
    plain: BTreeMap<String, String>,
    json: Fields,
    _turn: Option<OwnedSemaphorePermit>,
}

impl Params {
    pub async fn read(server: &Server, parts: &Parts, body: Body) -> Result<Self> {
        let mut body = Incoming::new(&parts.headers, body, "the request", MAX_REQUEST_BYTES)?;
        let mut params = Self::default();
        params.add_form(parts.uri.query().unwrap_or_default().as_bytes())?;
        if body.expected > MAX_VALUE_BYTES {
            params._turn =
                server.bodies.0.clone().acquire_many_owned(body.expected as u32).await.ok();
        }
        let mut bytes = Vec::new();
        while let Some(chunk) = body.next().await? {
            bytes.extend_from_slice(&chunk);
        }
        let content_type = parts.headers.get(header::CONTENT_TYPE);
        let is_json =
            content_type.is_some_and(|name| name.as_bytes().starts_with(b"application/json"));
        compute(bytes.len(), move || {
            let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
            // `curl -d` calls every body a form.
            if text.starts_with(b"{") || is_json && !text.is_empty() {
                params.json = parse("the request's body", text)?;
            } else {
                params.add_form(text)?;
            }
            Ok(params)
        })
        .await?
    }

    fn add_form(&mut self, form: &[u8]) -> Result<()> {
        for (name, value) in url::form_urlencoded::parse(form) {
            self.plain.insert(name.into_owned(), value.into_owned());
            if self.plain.len() > MAX_FIELDS {
                return Err(Error::bad_request(format!("there are over {MAX_FIELDS} parameters")));
            }
        }
        Ok(())
    }

    pub fn method(&self, parts: &Parts) -> Result<String> {
        let in_header = || Some(parts.headers.get("X-Http-Method-Override")?.to_str().ok()?.into());
        let named =
            self.text("_method")?.or_else(in_header).filter(|_| parts.method == Method::POST);
        Ok(named.unwrap_or_else(|| parts.method.to_string()).to_ascii_uppercase())
    }

    /// The parameter as a query would spell it. Empty and null mean absent.
    fn spelling(&self, name: &str) -> Result<Option<std::borrow::Cow<'_, str>>> {
        let spelling = match self.json.0.get(name).map(|raw| raw.get()) {
            Some(quoted) if quoted.starts_with('"') => {
                Some(parse::<String>(name, quoted.as_bytes())?.into())
            }
            Some(other) => Some(other.into()),
            None => self.plain.get(name).map(Into::into),
        };
        Ok(spelling.filter(|text: &std::borrow::Cow<str>| !matches!(&**text, "" | "null")))
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        match self.spelling(name)? {
            Some(text) if text.len() > MAX_VALUE_BYTES => {
                Err(Error::too_large(name, MAX_VALUE_BYTES))
            }
            Some(text) if text.contains('\0') => Err(Error::invalid(format!("{name} holds a NUL"))),
            text => Ok(text.map(Into::into)),
        }
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.spelling(name)?.map(|text| parse(name, text.as_bytes())).transpose()
    }

    /// As [`Params::get`], for a type that takes much more memory than its text.
    pub fn small<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.text(name)?.map(|text| parse(name, text.as_bytes())).transpose()
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.text(name)?.is_some_and(|text| text != "0" && !text.eq_ignore_ascii_case("false")))
    }

    /// An array of strings, or one string with commas.
    pub fn words(&self, name: &str) -> Result<Vec<String>> {
        let words: Vec<String> = match self.text(name)? {
            Some(text) if text.starts_with('[') => parse(name, text.as_bytes())?,
            Some(text) => {
                text.trim_matches('"').split(',').map(|word| word.trim().into()).collect()
            }
            None => Vec::new(),
        };
        if words.len() > MAX_FIELDS {
            return Err(Error::invalid(format!("{name} has over {MAX_FIELDS} items")));
        }
        Ok(words)
    }

    /// The attributes, which are under the kind's name or else the whole body, and `manifest_text`,
    /// which may be null.
    pub fn attributes(&self, kind: &Kind) -> Result<(Attributes, Option<Option<String>>)> {
        let wrapped = self.get::<Fields>(kind.wrapper)?;
        let is_attribute = |name: &str| {
            wrapped.is_some() || name != kind.wrapper && !NOT_ATTRIBUTES.contains(&name)
        };
        let (mut values, mut manifest) = (Record::new(), None);
        for (name, raw) in &wrapped.as_ref().unwrap_or(&self.json).0 {
            let raw = raw.get().as_bytes();
            match name.as_str() {
                "manifest_text" if kind.shows(name) => manifest = Some(parse(name, raw)?),
                "unsigned_manifest_text" => {}
                name if !is_attribute(name) => {}
                name if raw.len() > MAX_VALUE_BYTES => {
                    return Err(Error::too_large(&format!("{name:.50?}"), MAX_VALUE_BYTES));
                }
                name => drop(values.insert(name.into(), parse(name, raw)?)),
            }
        }
        if values.values().any(has_nul) {
            return Err(Error::invalid("an attribute holds a NUL"));
        }
        let ensure_unique_name = self.flag("ensure_unique_name")?;
        Ok((Attributes { values, ensure_unique_name }, manifest))
    }
}

/// The message gives a position and quotes nothing, since the text may hold a signature.
fn parse<T: DeserializeOwned>(name: &str, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| {
        let fault = if error.is_data() { "has the wrong shape" } else { "is not valid JSON" };
        let (line, column) = (error.line(), error.column());
        Error::bad_request(format!("{name:.50} {fault} (line {line}, column {column})"))
    })
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> de::Visitor<'de> for Fields {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "an object of at most {MAX_FIELDS} fields")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = map.next_entry()? {
            self.0.insert(name, value);
            if self.0.len() > MAX_FIELDS {
                return Err(de::Error::invalid_length(self.0.len(), &self));
            }
        }
        Ok(self)
    }
}
