//! Lists of records, and the contents of projects.

use serde_json::{Value, json};

use super::access::OUTSIDE_TRASH;
use super::filters::{self, Filter};
use super::kinds::{COLLECTIONS, GROUPS, KINDS, Kind, Record, USERS};
use super::manifests::Detail;
use super::records::text;
use crate::server::db::{Session, Sql, sql};
use crate::server::{Caller, Error, Result, Server, ids};

pub const MAX_ITEMS: i64 = 1000;
const DEFAULT_ITEMS: i64 = 100;
/// A page ends early once its manifests are this long.
const MAX_PAGE_BYTES: usize = 128 << 20;
/// Filters and orders can name these, of which a project here holds none.
const FOREIGN_TABLES: [&str; 3] = ["container_requests", "workflows", "container"];

#[derive(Default)]
pub struct Query {
    pub filters: Vec<Value>,
    pub order: Vec<String>,
    pub limit: Option<i64>,
    pub offset: i64,
    pub count: bool,
    /// The attributes of which each combination is to be listed once.
    pub distinct: Option<Vec<String>>,
    pub include_trash: bool,
    pub detail: Detail,
}

pub enum Scope {
    All,
    /// What the caller reaches only because it was shared, and not through a project above it.
    Shared,
    In(String),
    Beneath(String),
}

pub struct Contents {
    pub uuid: Option<String>,
    pub recursive: bool,
    pub exclude_home_project: bool,
}

#[derive(Default)]
pub struct Page {
    pub items: Vec<Record>,
    pub offset: i64,
    pub limit: i64,
    pub available: Option<i64>,
}

impl Query {
    pub fn of_uuids(uuids: &[&str]) -> Self {
        Self {
            filters: vec![json!(["uuid", "in", uuids])],
            limit: Some(MAX_ITEMS),
            ..Self::default()
        }
    }

    fn empty_page(&self) -> Page {
        let limit = self.limit.unwrap_or(DEFAULT_ITEMS).min(MAX_ITEMS);
        Page { items: Vec::new(), offset: self.offset, limit, available: self.count.then_some(0) }
    }
}

/// `attribute` without a prefix that names `kind`, or nothing if its prefix names another.
fn within<'a>(kind: &Kind, attribute: &'a str) -> Option<&'a str> {
    let is_table =
        |name| FOREIGN_TABLES.contains(&name) || KINDS.iter().any(|kind| kind.resource == name);
    match attribute.split_once('.') {
        Some((table, rest)) if is_table(table) => (table == kind.resource).then_some(rest),
        _ => Some(attribute),
    }
}

/// The records of one kind that a list is about.
struct Search<'a> {
    kind: &'static Kind,
    scope: &'a Scope,
    filters: Vec<Filter<'a>>,
    order: Vec<(&'a str, &'static str)>,
    query: &'a Query,
}

impl<'a> Search<'a> {
    fn new(kind: &'static Kind, scope: &'a Scope, query: &'a Query) -> Result<Self> {
        let filters = filters::parse(&query.filters)?.into_iter();
        let filters =
            filters.filter_map(|filter| Some(filter.about(within(kind, filter.attribute)?)));
        let mut order = Vec::new();
        for term in &query.order {
            let (attribute, direction) = filters::order_term(term)?;
            order.extend(within(kind, attribute).map(|attribute| (attribute, direction)));
        }
        if order.is_empty() {
            order.push(("modified_at", " DESC"));
        }
        order.push(("uuid", " DESC"));
        Ok(Self { kind, scope, filters: filters.collect(), order, query })
    }

    fn mentions(&self, attribute: &str) -> bool {
        self.filters.iter().any(|filter| filter.attribute == attribute)
            || self.order.iter().any(|(name, _)| *name == attribute)
            || self.query.distinct.iter().flatten().any(|name| name == attribute)
    }

    /// ` WHERE ...`
    fn condition(&self, postgres: bool) -> Result<Sql> {
        let mut condition = self.kind.visible(self.query.include_trash).append(match self.scope {
            Scope::All => Sql::default(),
            Scope::Shared => sql!(
                " AND owner_uuid != (SELECT uuid FROM me) AND owner_uuid NOT IN (SELECT uuid FROM reach)"
            ),
            Scope::In(owner) => sql!(" AND owner_uuid = ?", owner),
            Scope::Beneath(owner) => sql!(
                " AND (owner_uuid = ? OR owner_uuid IN (WITH RECURSIVE beneath (uuid) AS (
                     SELECT uuid FROM projects WHERE owner_uuid = ?
                     UNION SELECT p.uuid FROM projects p JOIN beneath ON p.owner_uuid = beneath.uuid)
                 SELECT uuid FROM beneath))",
                owner,
                owner
            ),
        });
        for filter in &self.filters {
            condition =
                condition.push(" AND (").append(filter.to_sql(self.kind, postgres)?).push(")");
        }
        let Some(names) = &self.query.distinct else { return Ok(condition) };
        let columns = names.iter().map(|name| Ok(sql!(self.kind.column(name)?.expression)));
        let first_of_each =
            sql!(" WHERE t.uuid IN (SELECT min(t.uuid) FROM ").push(self.kind.table);
        let groups = Sql::join(columns.collect::<Result<Vec<_>>>()?, ", ");
        Ok(first_of_each.push(" t").append(condition).push(" GROUP BY ").append(groups).push(")"))
    }

    fn order(&self) -> Result<Sql> {
        let term = |(name, direction): &(&str, &'static str)| {
            Ok(sql!(self.kind.column(name)?.expression).push(direction))
        };
        Ok(Sql::join(self.order.iter().map(term).collect::<Result<Vec<_>>>()?, ", "))
    }
}

impl Kind {
    /// ` WHERE <the caller sees it>`
    fn visible(&self, include_trash: bool) -> Sql {
        let trash = if self.has_trash && !include_trash { OUTSIDE_TRASH } else { "" };
        sql!(" WHERE ").push(self.readable).push(trash)
    }
}

impl Server {
    /// A record that the caller may read.
    pub(in crate::server) async fn record(
        &self,
        session: &mut Session,
        caller: &Caller,
        kind: &Kind,
        uuid: &str,
        include_trash: bool,
    ) -> Result<Record> {
        if ids::infix(uuid) != Some(kind.infix) {
            return Err(Error::not_found(uuid));
        }
        let select =
            self.with_reach(caller).append(kind.select()).append(kind.visible(include_trash));
        let select =
            select.push(" AND ").push(kind.column("uuid")?.expression).append(sql!(" = ?", uuid));
        kind.record(
            &session.fetch_optional(select).await?.ok_or_else(|| Error::not_found(uuid))?,
            caller,
        )
    }

    pub(in crate::server) async fn list(
        &self,
        caller: &Caller,
        kind: &'static Kind,
        scope: &Scope,
        query: &Query,
    ) -> Result<Page> {
        self.page(caller, vec![Search::new(kind, scope, query)?], query).await
    }

    /// Projects and then collections.
    pub(in crate::server) async fn contents(
        &self,
        caller: &Caller,
        contents: &Contents,
        mut query: Query,
    ) -> Result<Page> {
        let mut scope = if contents.exclude_home_project { Scope::Shared } else { Scope::All };
        if let Some(uuid) = &contents.uuid {
            let kind = if ids::infix(uuid) == Some(ids::USER) { &USERS } else { &GROUPS };
            let owner =
                self.record(&mut self.db.query(), caller, kind, uuid, query.include_trash).await?;
            if text(&owner, "group_class") == "filter" {
                let filters = owner["properties"]["filters"].as_array();
                query.filters.extend(filters.into_iter().flatten().cloned());
            } else {
                scope = if contents.recursive { Scope::Beneath } else { Scope::In }(uuid.clone());
            }
        }
        let mut searches =
            vec![Search::new(&GROUPS, &scope, &query)?, Search::new(&COLLECTIONS, &scope, &query)?];
        searches.retain_mut(|Search { kind, filters, order, .. }| {
            // An order by an attribute that only the other kind has is no fault.
            order.retain(|(name, _)| {
                kind.shows(name) || !(GROUPS.shows(name) || COLLECTIONS.shows(name))
            });
            !filters.iter().any(|filter| filter.rules_out(kind))
        });
        self.page(caller, searches, &query).await
    }

    /// One page of the results of `searches`, end to end.
    async fn page(
        &self,
        caller: &Caller,
        searches: Vec<Search<'_>>,
        query: &Query,
    ) -> Result<Page> {
        if searches.iter().any(|search| search.mentions("portable_data_hash")) {
            self.hash_all(caller, query.include_trash).await?;
        }
        let (mut page, mut skip) = (query.empty_page(), query.offset);
        let mut session = self.db.snapshot().await?;
        for (index, search) in searches.iter().enumerate() {
            let (kind, condition) = (search.kind, search.condition(session.is_postgres())?);
            let select = self.with_reach(caller).append(kind.select()).append(condition.clone());
            let room = page.limit - page.items.len() as i64;
            let select = select.push(" ORDER BY ").append(search.order()?);
            for row in session.fetch(select.append(sql!(" LIMIT ? OFFSET ?", room, skip))).await? {
                page.items.push(kind.record(&row, caller)?);
            }
            if query.count || skip > 0 && index + 1 < searches.len() {
                let count = self.with_reach(caller).push("SELECT count(*) FROM ").push(kind.table);
                let count: i64 =
                    session.fetch_one(count.push(" t").append(condition)).await?.get(0)?;
                page.available = page.available.map(|sum| sum + count);
                skip = (skip - count).max(0);
            }
        }
        drop(session);
        self.describe_collections(caller, &mut page, query.detail).await?;
        Ok(page)
    }

    /// Adds the hashes and manifests that are wanted and not stored.
    async fn describe_collections(
        &self,
        caller: &Caller,
        page: &mut Page,
        detail: Detail,
    ) -> Result<()> {
        let mut bytes = 0;
        for (index, item) in page.items.iter_mut().enumerate() {
            let Some(hash) = item.get("portable_data_hash") else { continue };
            if detail == Detail::Manifest || detail == Detail::Hash && hash.is_null() {
                let described = self.collection(caller, text(item, "uuid"), detail, true).await?;
                *item = described;
            }
            bytes += text(item, "manifest_text").len();
            if bytes > MAX_PAGE_BYTES {
                page.limit = index as i64 + 1;
                break;
            }
        }
        page.items.truncate(page.limit as usize);
        Ok(())
    }

    /// Gives a hash to each collection that the caller can see, so that a search by hash finds it.
    async fn hash_all(&self, caller: &Caller, include_trash: bool) -> Result<()> {
        let select = self.with_reach(caller).push("SELECT t.uuid FROM collections t");
        let select = select
            .append(COLLECTIONS.visible(include_trash))
            .push(" AND portable_data_hash IS NULL");
        for row in self.db.query().fetch(select).await? {
            self.collection(caller, row.get(0)?, Detail::Hash, true).await?;
        }
        Ok(())
    }
}
