//! How the command line names data: a local path, `keep:ID/path` or `new:NAME`.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use serde::Deserialize;
use serde_json::json;

use super::values;
use crate::arvados::{Api, Method, Resend, kind};
use crate::manifest::{is_portable_data_hash, path};

#[derive(Clone, Debug)]
pub enum Place {
    Local(PathBuf),
    Stored(Address),
    /// The name of a collection that is to be made.
    New(String),
}

/// A path in a collection.
#[derive(Clone, Debug)]
pub struct Address {
    pub id: String,
    pub path: String,
    /// The path as it was typed, whose ending tells `keepfs cp` what is meant.
    pub spelling: String,
}

impl Place {
    pub fn parser() -> impl TypedValueParser<Value = Self> {
        OsStringValueParser::new().try_map(Self::parse)
    }

    fn parse(word: OsString) -> anyhow::Result<Self> {
        ensure!(!word.is_empty(), "the path is empty");
        let after = |prefix: &str| word.as_encoded_bytes().strip_prefix(prefix.as_bytes());
        let text = |bytes| str::from_utf8(bytes).context("names in Arvados must be UTF-8");
        match (after("keep:"), after("new:")) {
            (Some(address), _) => Address::parse(text(address)?).map(Self::Stored),
            (_, Some(name)) => Ok(Self::New(new_name(text(name)?)?)),
            _ => Ok(Self::Local(word.into())),
        }
    }
}

impl Address {
    fn parse(text: &str) -> anyhow::Result<Self> {
        let (id, spelling) = text.split_once('/').unwrap_or((text, ""));
        let names: Vec<_> = path::components(spelling).filter(|name| *name != ".").collect();
        let path = names.join("/");
        ensure!(path::is_clean(&path), "a path in a collection cannot have \"..\" in it");
        Ok(Self { id: collection_id(id)?, path, spelling: spelling.to_owned() })
    }

    pub fn root(id: String) -> Self {
        Self { id, path: String::new(), spelling: String::new() }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:?}", format!("keep:{}", path::join(&self.id, &self.path)))
    }
}

/// A collection's uuid or portable data hash.
pub fn collection_id(text: &str) -> anyhow::Result<String> {
    let id = bare_id(text);
    ensure!(kind::of(id) != Some(kind::GROUP), "{id:?} is a project, and a collection is needed");
    ensure!(
        kind::of(id) == Some(kind::COLLECTION) || is_portable_data_hash(id),
        "expected a collection's uuid (zzzzz-4zz18-0123456789abcde) or portable data hash"
    );
    Ok(id.to_owned())
}

/// A collection that can change.
pub fn collection_uuid(text: &str) -> anyhow::Result<String> {
    let id = collection_id(text)?;
    ensure!(!is_portable_data_hash(&id), "a collection that is named by its hash cannot change");
    Ok(id)
}

/// A user's uuid names their home project.
pub fn project_uuid(text: &str) -> anyhow::Result<String> {
    let uuid = bare_id(text);
    ensure!(
        matches!(kind::of(uuid), Some(kind::GROUP | kind::USER)),
        "expected a project's uuid (zzzzz-j7d0g-0123456789abcde)"
    );
    Ok(uuid.to_owned())
}

fn bare_id(text: &str) -> &str {
    text.trim().trim_start_matches("keep:").trim_end_matches('/')
}

pub fn new_name(name: &str) -> anyhow::Result<String> {
    ensure!(!name.trim().is_empty(), "new: must be followed by the collection's name");
    Ok(name.to_owned())
}

/// The flags for `new:NAME`.
#[derive(clap::Args)]
pub struct NewCollections {
    /// The project for collections that new:NAME makes [default: your home project]
    #[arg(long, value_name = "UUID", value_parser = project_uuid)]
    project: Option<String>,

    /// The storage classes of collections that new:NAME makes [default: the cluster's]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    storage_classes: Vec<String>,
}

impl NewCollections {
    pub fn check_used(&self, is_used: bool) -> anyhow::Result<()> {
        let is_given = self.project.is_some() || !self.storage_classes.is_empty();
        ensure!(is_used || !is_given, "--project and --storage-classes apply to new:NAME only");
        Ok(())
    }

    /// Returns its uuid. If the name is taken, the server adds to it.
    pub async fn make(&self, api: &Api, name: &str) -> anyhow::Result<String> {
        #[derive(Deserialize)]
        struct Made {
            uuid: String,
        }
        let mut collection = json!({ "name": name });
        if let Some(project) = &self.project {
            collection["owner_uuid"] = json!(project);
        }
        let classes = values::tidy_list(&self.storage_classes);
        if !classes.is_empty() {
            collection["storage_classes_desired"] = json!(classes);
        }
        let request = json!({ "collection": collection, "ensure_unique_name": true });
        let made = api.send::<Made>(Method::POST, "collections", &request, Resend::IfUnsent).await;
        Ok(made.with_context(|| format!("cannot make the collection {name:?}"))?.uuid)
    }
}
