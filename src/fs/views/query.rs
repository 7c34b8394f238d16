//! The API queries behind the views.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::Views;
use super::changes::Topic;
use crate::arvados::{List, kind};
use crate::fs::Error;

/// The fields that we use of a collection, group, user or link.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    pub uuid: String,
    owner_uuid: Option<String>,
    name: Option<String>,
    first_name: Option<String>,
    last_name: Option<String>,
    head_uuid: Option<String>,
    group_class: Option<String>,
    can_write: Option<bool>,
    modified_at: Option<String>,
}

impl Record {
    pub fn mtime(&self) -> i64 {
        let time = self.modified_at.as_ref().and_then(|text| text.parse::<jiff::Timestamp>().ok());
        time.map_or(0, |time| time.as_nanosecond() as i64)
    }

    fn title(&self) -> Option<String> {
        if kind::of(&self.uuid) != Some(kind::USER) {
            return self.name.clone();
        }
        let names = [&self.first_name, &self.last_name].map(|it| it.as_deref().unwrap_or_default());
        let name = names.join(" ");
        Some(if name.trim().is_empty() { self.uuid.clone() } else { name })
    }

    fn item(&self) -> Option<Item> {
        let target = match kind::of(&self.uuid)? {
            kind::COLLECTION => Target::Collection { id: self.uuid.clone(), mtime: self.mtime() },
            _ => Target::Project(self.into()),
        };
        Some(Item { name: self.title()?, target })
    }
}

/// A project, a filter group, or a user as the owner of a home project.
#[derive(Clone)]
pub(super) struct Owner {
    pub uuid: String,
    pub is_filter: bool,
    pub can_write: bool,
    pub mtime: i64,
}

impl Owner {
    pub fn of(record: &Value) -> Self {
        (&Record::deserialize(record).unwrap_or_default()).into()
    }
}

impl From<&Record> for Owner {
    fn from(record: &Record) -> Self {
        Self {
            uuid: record.uuid.clone(),
            is_filter: record.group_class.as_deref() == Some("filter"),
            can_write: record.can_write == Some(true),
            mtime: record.mtime(),
        }
    }
}

pub(super) fn record_path(uuid: &str) -> String {
    let table = if kind::of(uuid) == Some(kind::USER) { "users" } else { "groups" };
    format!("{table}/{uuid}")
}

#[derive(Clone)]
pub(super) struct Item {
    /// As the cluster spells it.
    pub name: String,
    pub target: Target,
}

#[derive(Clone)]
pub(super) enum Target {
    Collection { id: String, mtime: i64 },
    Project(Owner),
    Tag,
}

/// By file name.
pub(super) type Listing = BTreeMap<String, Item>;

#[derive(Clone)]
pub(super) enum Query {
    Contents(Owner),
    Shared,
    Tags,
    Tagged(String),
}

impl Query {
    /// The changes that may alter the answer.
    pub fn topics(&self, views: &Views) -> Vec<Topic> {
        let mut topics = match self {
            Self::Contents(owner) if owner.is_filter => {
                vec![Topic::Kind(kind::COLLECTION), Topic::Kind(kind::GROUP)]
            }
            Self::Contents(owner) if views.options.filters.is_empty() => {
                vec![Topic::Place(owner.uuid.clone())]
            }
            Self::Contents(owner) => vec![Topic::Contents(owner.uuid.clone())],
            Self::Shared => vec![Topic::Kind(kind::LINK), Topic::Kind(kind::GROUP)],
            Self::Tags | Self::Tagged(_) => vec![Topic::Kind(kind::LINK)],
        };
        topics.push(Topic::Gap);
        topics
    }

    pub async fn list(self, views: Arc<Views>) -> Result<Arc<Listing>, Error> {
        let items = match &self {
            Self::Contents(owner) => all_contents(&views, &owner.uuid).await?,
            Self::Shared => shared(&views).await?,
            Self::Tags => tags(&views, None).await?,
            Self::Tagged(tag) => tagged(&views, tag, None).await?,
        };
        Ok(Arc::new(by_file_name(&views, items).await?))
    }

    /// The item with this file name, without listing the rest. `spelling` is its last known name.
    pub async fn find(
        self,
        views: Arc<Views>,
        name: String,
        spelling: Option<String>,
    ) -> Result<Option<Item>, Error> {
        let names: Vec<_> = spelling.into_iter().chain([name.clone()]).collect();
        if let Some(item) = self.named(&views, &names).await?.remove(&name) {
            return Ok(Some(item));
        }
        let slash = views.slash().await?;
        if slash.is_empty() || !name.contains(slash) {
            return Ok(None);
        }
        Ok(self.named(&views, &[name.replace(slash, "/")]).await?.remove(&name))
    }

    async fn named(&self, views: &Views, names: &[String]) -> Result<Listing, Error> {
        let items = match self {
            Self::Contents(owner) => contents_named(views, &owner.uuid, names).await?,
            Self::Shared => shared(views).await?,
            Self::Tags => tags(views, Some(json!(["name", "in", names]))).await?,
            Self::Tagged(tag) => {
                tagged(views, tag, Some(json!(["head_uuid", "in", names]))).await?
            }
        };
        by_file_name(views, items).await
    }
}

/// Of items with one file name, the winner is a project before a collection, then one whose name
/// needed no change, then the last.
async fn by_file_name(views: &Views, items: Vec<Item>) -> Result<Listing, Error> {
    let mut listing = Listing::new();
    for item in items.into_iter().filter(|item| !item.name.is_empty()) {
        let name = views.file_name(&item.name).await?;
        let rank = |item: &Item| (matches!(item.target, Target::Project(_)), item.name == name);
        if listing.get(&name).is_none_or(|rival| rank(rival) <= rank(&item)) {
            listing.insert(name, item);
        }
    }
    Ok(listing)
}

#[derive(Deserialize)]
struct Page {
    items: Vec<Record>,
}

fn items(records: &[Record]) -> Vec<Item> {
    records.iter().filter_map(Record::item).collect()
}

/// The user's filters for a list of groups, and one that leaves out roles.
fn project_filters(views: &Views) -> Vec<Value> {
    let mut filters = views.options.filters.for_list("groups");
    filters.push(json!(["group_class", "in", ["project", "filter"]]));
    filters
}

/// Contents come type by type, so each type is paged on its own.
async fn all_contents(views: &Views, uuid: &str) -> Result<Vec<Item>, Error> {
    let of_type = |table: &str, name: &str, select: Value| {
        let mut filters = views.options.filters.for_contents(table);
        filters.push(json!(["uuid", "is_a", name]));
        let params = json!({"uuid": uuid, "filters": filters, "select": select});
        views.api().list_all::<Record>("groups/contents", "uuid", params)
    };
    let (groups, collections) = tokio::try_join!(
        of_type("groups", "arvados#group", Value::Null),
        of_type("collections", "arvados#collection", json!(["uuid", "name", "modified_at"])),
    )?;
    Ok([items(&groups.items), items(&collections.items)].concat())
}

async fn contents_named(views: &Views, uuid: &str, names: &[String]) -> Result<Vec<Item>, Error> {
    let mut filters = views.options.filters.for_contents("groups");
    filters.extend(views.options.filters.for_contents("collections"));
    filters.push(json!(["uuid", "is_a", ["arvados#group", "arvados#collection"]]));
    filters.push(json!(["name", "in", names]));
    // In a filter group many may share a name, and the listing shows the last.
    let params = json!({"uuid": uuid, "filters": filters, "order": ["uuid desc"], "count": "none"});
    let mut page: Page = views.api().get("groups/contents", params).await?;
    page.items.reverse();
    Ok(items(&page.items))
}

pub(super) async fn project(views: &Views, uuid: &str) -> Result<Option<Owner>, Error> {
    let mut filters = project_filters(views);
    filters.push(json!(["uuid", "=", uuid]));
    // Unless it is told which cluster to ask, Arvados refuses another's uuid beside other filters.
    let params = json!({"filters": filters, "count": "none", "cluster_id": kind::cluster_of(uuid)});
    let page: Page = views.api().get("groups", params).await?;
    Ok(page.items.first().map(Owner::from))
}

/// The owners of the shared projects, and those projects whose owner is not readable.
async fn shared(views: &Views) -> Result<Vec<Item>, Error> {
    let params = json!({"filters": project_filters(views), "include": ["owner_uuid"]});
    let List::<Record> { items: mut shown, included: owners } =
        views.api().list_all("groups/shared", "uuid", params).await?;
    let readable: HashSet<_> = owners.iter().map(|owner| &owner.uuid).collect();
    shown.retain(|project| project.owner_uuid.as_ref().is_none_or(|it| !readable.contains(it)));
    shown.extend(owners);
    shown.sort_by(|one, other| one.uuid.cmp(&other.uuid));
    Ok(items(&shown))
}

fn tag_filters(views: &Views, more: impl IntoIterator<Item = Value>) -> Vec<Value> {
    let tags = json!(["link_class", "=", "tag"]);
    views.options.filters.for_list("links").into_iter().chain([tags]).chain(more).collect()
}

async fn tags(views: &Views, only: Option<Value>) -> Result<Vec<Item>, Error> {
    let filters = tag_filters(views, only.into_iter().chain([json!(["name", ">", ""])]));
    let params = json!({"filters": filters, "select": ["name"], "distinct": true});
    let links = views.api().list_all::<Record>("links", "name", params).await?;
    let names = links.items.into_iter().filter_map(|link| link.name);
    Ok(names.map(|name| Item { name, target: Target::Tag }).collect())
}

async fn tagged(views: &Views, tag: &str, only: Option<Value>) -> Result<Vec<Item>, Error> {
    let wanted = [json!(["name", "=", tag]), json!(["head_uuid", "is_a", "arvados#collection"])];
    let filters = tag_filters(views, wanted.into_iter().chain(only));
    let params = json!({"filters": filters, "select": ["uuid", "head_uuid", "modified_at"]});
    let links = views.api().list_all::<Record>("links", "uuid", params).await?.items;
    let item = |link: Record| {
        let (mtime, id) = (link.mtime(), link.head_uuid?);
        Some(Item { name: id.clone(), target: Target::Collection { id, mtime } })
    };
    Ok(links.into_iter().filter_map(item).collect())
}
