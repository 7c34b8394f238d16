//! What the top of a mount shows.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, ensure};

use crate::cli::place::{collection_id, project_uuid};
use crate::fs::Entry;
use crate::fs::views::{Fixed, Views};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("mode"))]
pub struct Layout {
    /// home, shared, by_id and by_tag [default, except with --local]
    #[arg(long, group = "mode")]
    all: bool,

    /// Only the directories of the --mount-* flags [default if there are any]
    #[arg(long, group = "mode")]
    custom: bool,

    /// Your home project
    #[arg(long, group = "mode")]
    home: bool,

    /// The projects that are shared with you
    #[arg(long, group = "mode")]
    shared: bool,

    /// Collections and projects, by uuid or portable data hash
    #[arg(long, group = "mode")]
    by_id: bool,

    /// Collections, by portable data hash
    #[arg(long, group = "mode")]
    by_pdh: bool,

    /// Collections, by tag
    #[arg(long, group = "mode")]
    by_tag: bool,

    /// One collection [default with --local: the one named "default"]
    #[arg(long, group = "mode", value_name = "UUID_OR_HASH", value_parser = collection_id)]
    collection: Option<String>,

    /// One project
    #[arg(long, group = "mode", value_name = "UUID", value_parser = project_uuid)]
    project: Option<String>,

    /// Show --home as this directory. Each --mount-* flag may be repeated
    #[arg(long, value_name = "NAME")]
    mount_home: Vec<String>,

    /// Show --shared as this directory
    #[arg(long, value_name = "NAME")]
    mount_shared: Vec<String>,

    /// Show --by-id as this directory
    #[arg(long, value_name = "NAME")]
    mount_by_id: Vec<String>,

    /// Show --by-pdh as this directory
    #[arg(long, value_name = "NAME")]
    mount_by_pdh: Vec<String>,

    /// Show --by-tag as this directory
    #[arg(long, value_name = "NAME")]
    mount_by_tag: Vec<String>,

    /// Show an empty collection that gets no record; its .arvados#collection has the manifest
    #[arg(long, value_name = "NAME")]
    mount_tmp: Vec<String>,
}

#[derive(Clone, Copy)]
enum Part {
    Home,
    Shared,
    ById,
    ByHash,
    ByTag,
    Tmp,
}

impl Layout {
    fn has_mode(&self) -> bool {
        [self.all, self.home, self.shared, self.by_id, self.by_pdh, self.by_tag].contains(&true)
            || self.collection.is_some()
            || self.project.is_some()
    }

    fn parts(&self) -> anyhow::Result<BTreeMap<&str, Part>> {
        let mut parts = BTreeMap::new();
        for (names, part) in [
            (&self.mount_home, Part::Home),
            (&self.mount_shared, Part::Shared),
            (&self.mount_by_id, Part::ById),
            (&self.mount_by_pdh, Part::ByHash),
            (&self.mount_by_tag, Part::ByTag),
            (&self.mount_tmp, Part::Tmp),
        ] {
            for name in names.iter().map(String::as_str) {
                ensure!(!self.has_mode(), "--mount-* flags go only with --custom, or with no mode");
                let is_name = !["", ".", ".."].contains(&name) && !name.contains('/');
                ensure!(is_name, "a --mount-* flag takes one directory name, not {name:?}");
                ensure!(parts.insert(name, part).is_none(), "two --mount-* flags name {name:?}");
            }
        }
        Ok(parts)
    }

    /// Finds what is wrong with the flags before anything is started or replaced.
    pub fn check(&self) -> anyhow::Result<()> {
        self.parts().map(drop)
    }

    /// Makes one request, which also shows that the API token is good. `default` is the collection
    /// to show if no flag says otherwise.
    pub async fn root(&self, views: &Arc<Views>, default: Option<&str>) -> anyhow::Result<Entry> {
        let parts = self.parts()?;
        let is_custom = self.custom || !parts.is_empty();
        let default = default.filter(|_| !self.has_mode() && !is_custom);
        if let Some(id) = self.collection.as_deref().or(default) {
            return Ok(views.collection(id).await?);
        } else if let Some(uuid) = &self.project {
            let project = views.project(uuid).await;
            return project.with_context(|| format!("cannot read project {uuid}"));
        }
        views.user().await?;
        Ok(match self {
            Self { home: true, .. } => views.home().await?,
            Self { shared: true, .. } => views.shared(),
            Self { by_tag: true, .. } => views.by_tag(),
            _ if self.by_id || self.by_pdh => views.by_id_at_top(self.by_pdh),
            _ if is_custom => custom(views, parts).await?,
            _ => views.all().await?,
        })
    }
}

async fn custom(views: &Arc<Views>, parts: BTreeMap<&str, Part>) -> anyhow::Result<Entry> {
    let mut entries = Vec::new();
    for (name, part) in parts {
        let entry = match part {
            Part::Home => views.home().await?,
            Part::Shared => views.shared(),
            Part::ById => views.by_id(false),
            Part::ByHash => views.by_id(true),
            Part::ByTag => views.by_tag(),
            Part::Tmp => views.tmp(),
        };
        entries.push((name.to_owned(), entry));
    }
    Ok(Fixed::entry(entries))
}
