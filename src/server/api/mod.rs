//! The Arvados API: from a request to the call into the catalog that answers it.

mod collections;
mod discovery;
mod params;

use axum::body::Body;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use axum::{Json, Router};
use serde_json::{Value, json};

pub use self::params::BodyBudget;
use self::params::Params;
use super::catalog::kinds::{API_TOKENS, COLLECTIONS, GROUPS, KINDS, Kind, Record, USERS};
use super::catalog::listing::{Contents, Page, Query, Scope};
use super::catalog::manifests::Detail;
use super::catalog::records::{Attributes, text};
use super::http::Origin;
use super::{Caller, Error, Result, Server};

const PREFIX: &str = "/arvados/v1/";

pub fn routes(server: &Server) -> Router<Server> {
    let router = Router::new()
        .route("/discovery/v1/apis/arvados/v1/rest", get(discovery::document))
        .route("/arvados/v1/config", get(discovery::config))
        .route("/arvados/v1/{*rest}", any(handle));
    if server.stock { router } else { router.route("/keepfs/v1/space", get(space)) }
}

async fn space(State(server): State<Server>, _: Caller) -> Result<Json<Value>> {
    let (total, free) = server.volume.space().await?;
    Ok(Json(json!({"total": total, "free": free})))
}

/// A POST can stand for any method, so the routing happens once the parameters are read.
async fn handle(State(server): State<Server>, request: Request) -> Result<Response> {
    let (mut parts, body) = request.into_parts();
    let caller = Caller::from_request_parts(&mut parts, &server).await?;
    let params = Params::read(&server, &parts, body).await?;
    let path = parts.uri.path().strip_prefix(PREFIX).unwrap_or_default().trim_end_matches('/');
    let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy().replace(' ', "+");
    let method = params.method(&parts)?;
    let (resource, rest) = path.split_once('/').unwrap_or((&path, ""));
    let (id, action) = rest.split_once('/').unwrap_or((rest, ""));
    let unknown = || Error::Refused(StatusCode::NOT_FOUND, "Path not found".into());
    if (method.as_str(), resource) == ("GET", "keep_services") && matches!(rest, "" | "accessible")
    {
        return Ok(Json(discovery::keep_services(&server, &Origin::of(&parts)?)).into_response());
    }
    let kind = KINDS.into_iter().find(|kind| kind.resource == resource).ok_or_else(unknown)?;
    let select = Selection::new(&params)?;
    let call = Call { server, caller, kind, params, select };
    let record = match (method.as_str(), resource, id, action) {
        ("GET", "collections", id, "changes") if !call.server.stock => {
            let since = call.params.get("since")?;
            let text = call.server.changes(&call.caller, id, since).await?;
            let headers = [(header::CONTENT_TYPE, "text/plain; charset=utf-8")];
            return Ok((headers, Body::from_stream(text)).into_response());
        }
        ("GET", _, "", "") => call.list(Scope::All).await?,
        ("GET", "groups", "shared", "") => call.list(Scope::Shared).await?,
        ("GET", "groups", "contents", "") => call.contents(call.params.text("uuid")?).await?,
        ("GET", "groups", id, "contents") => call.contents(Some(id.to_owned())).await?,
        ("GET", "users", "current", "") => call.get(&call.caller.user_uuid).await?,
        ("GET", "api_client_authorizations", "current", "") => {
            call.get(&call.caller.token_uuid).await?
        }
        ("GET", _, id, "") => call.get(id).await?,
        ("POST", _, "", "") => call.save(None).await?,
        ("PUT" | "PATCH", _, id, "") => call.save(Some(id)).await?,
        ("POST", _, id, "trash") | ("DELETE", _, id, "") if kind.has_trash => {
            call.set_trashed(id, true).await?
        }
        ("POST", _, id, "untrash") if kind.has_trash => call.set_trashed(id, false).await?,
        ("DELETE", _, id, "") => call.server.delete_record(&call.caller, kind, id).await?,
        _ => return Err(unknown()),
    };
    Ok(Json(record).into_response())
}

/// The attributes that a reply is to show, unless it is all of them.
struct Selection(Option<Vec<String>>);

impl Selection {
    fn new(params: &Params) -> Result<Self> {
        Ok(Self(Some(params.words("select")?).filter(|names| !names.is_empty())))
    }

    fn names(&self, name: &str) -> bool {
        self.0.iter().flatten().any(|selected| selected == name)
    }

    fn check(&self, kinds: &[&Kind]) -> Result<()> {
        let unknown =
            self.0.iter().flatten().find(|name| !kinds.iter().any(|kind| kind.shows(name)));
        unknown.map_or(Ok(()), |name| kinds[0].column(name).map(drop))
    }

    /// How much must be found out about a collection, which is `usual` if nothing is selected.
    fn detail(&self, usual: Detail) -> Detail {
        let needed = |name: &String| match name.as_str() {
            "uuid" => Detail::Uuid,
            "portable_data_hash" => Detail::Hash,
            "manifest_text" | "unsigned_manifest_text" => Detail::Manifest,
            _ => Detail::Record,
        };
        self.0.iter().flatten().map(needed).max().unwrap_or(usual)
    }

    fn apply(&self, mut record: Record) -> Record {
        if self.names("unsigned_manifest_text") && record.contains_key("manifest_text") {
            let unsigned = collections::without_signatures(text(&record, "manifest_text"));
            record.insert("unsigned_manifest_text".into(), unsigned.into());
        }
        if self.0.is_some() {
            record.retain(|name, _| name == "kind" || self.names(name));
            record.entry("etag").or_insert("".into());
        }
        record
    }
}

struct Call {
    server: Server,
    caller: Caller,
    kind: &'static Kind,
    params: Params,
    select: Selection,
}

impl Call {
    fn is_on(&self, kind: &Kind) -> bool {
        self.kind.infix == kind.infix
    }

    async fn get(&self, id: &str) -> Result<Record> {
        self.select.check(&[self.kind])?;
        let Self { server, caller, .. } = self;
        let include_trash = self.params.flag("include_trash")?;
        let detail = self.select.detail(Detail::Manifest);
        Ok(self.select.apply(if !self.is_on(&COLLECTIONS) {
            server.record(&mut server.db.query(), caller, self.kind, id, include_trash).await?
        } else if crate::manifest::is_portable_data_hash(id) {
            server.collection_by_hash(caller, id, detail).await?
        } else {
            server.collection(caller, id, detail, include_trash).await?
        }))
    }

    async fn save(&self, uuid: Option<&str>) -> Result<Record> {
        self.select.check(&[self.kind])?;
        if self.is_on(&COLLECTIONS) {
            return self.save_collection(uuid).await;
        }
        let (attributes, _) = self.params.attributes(self.kind)?;
        let Self { server, caller, .. } = self;
        Ok(self.select.apply(match uuid {
            None if self.is_on(&API_TOKENS) => server.create_own_token(caller, &attributes).await?,
            uuid => server.write_record(caller, self.kind, uuid, attributes, false).await?,
        }))
    }

    async fn set_trashed(&self, uuid: &str, trashed: bool) -> Result<Record> {
        self.select.check(&[self.kind])?;
        let attributes = Attributes {
            values: Record::from_iter([("is_trashed".into(), trashed.into())]),
            ensure_unique_name: self.params.flag("ensure_unique_name")?,
        };
        if self.is_on(&COLLECTIONS) {
            return self.set_collection_trashed(uuid, attributes).await;
        }
        let record =
            self.server.write_record(&self.caller, self.kind, Some(uuid), attributes, true);
        Ok(self.select.apply(record.await?))
    }

    fn query(&self, kinds: &[&Kind]) -> Result<Query> {
        self.select.check(kinds)?;
        let mut filters: Vec<Value> = self.params.small("filters")?.unwrap_or_default();
        for (name, value) in self.params.small::<Record>("where")?.unwrap_or_default() {
            filters.push(json!([name, if value.is_array() { "in" } else { "=" }, value]));
        }
        let count = match self.params.text("count")?.as_deref() {
            None | Some("exact") => true,
            Some("none") => false,
            Some(_) => return Err(Error::invalid("count must be \"exact\" or \"none\"")),
        };
        let number = |name| match self.params.get::<i64>(name) {
            Ok(number) if number.is_none_or(|number| number >= 0) => Ok(number),
            _ => Err(Error::invalid(format!("{name} must be a whole number, 0 or more"))),
        };
        Ok(Query {
            filters,
            order: self.params.words("order")?,
            limit: number("limit")?,
            offset: number("offset")?.unwrap_or(0),
            count,
            distinct: if self.params.flag("distinct")? { self.select.0.clone() } else { None },
            include_trash: self.params.flag("include_trash")?,
            detail: self.select.detail(Detail::Hash),
        })
    }

    async fn list(&self, scope: Scope) -> Result<Record> {
        let page =
            self.server.list(&self.caller, self.kind, &scope, &self.query(&[self.kind])?).await?;
        self.listing(format!("{}List", self.kind.label()), page).await
    }

    async fn contents(&self, uuid: Option<String>) -> Result<Record> {
        let mut query = self.query(&[&GROUPS, &COLLECTIONS])?;
        query.detail = query.detail.min(Detail::Hash);
        let contents = Contents {
            uuid,
            recursive: self.params.flag("recursive")?,
            exclude_home_project: self.params.flag("exclude_home_project")?,
        };
        let page = self.server.contents(&self.caller, &contents, query).await?;
        self.listing("arvados#objectList".into(), page).await
    }

    async fn listing(&self, label: String, page: Page) -> Result<Record> {
        let Page { mut items, offset, limit, available } = page;
        let mut listing = Record::new();
        if self.is_on(&GROUPS) {
            let mut included = Vec::new();
            if self.params.words("include")?.iter().any(|name| name == "owner_uuid") {
                let owners: Vec<_> = items.iter().map(|item| text(item, "owner_uuid")).collect();
                let query = Query::of_uuids(&owners);
                for kind in [&USERS, &GROUPS] {
                    included.extend(
                        self.server.list(&self.caller, kind, &Scope::All, &query).await?.items,
                    );
                }
            }
            listing.insert("included".into(), included.into());
        }
        if self.is_on(&COLLECTIONS) {
            for item in &mut items {
                item.entry("manifest_text").or_insert("".into());
                item.entry("unsigned_manifest_text").or_insert("".into());
            }
        }
        let items: Vec<_> = items.into_iter().map(|item| self.select.apply(item)).collect();
        listing.extend([
            ("kind".into(), label.into()),
            ("items".into(), items.into()),
            ("offset".into(), offset.into()),
            ("limit".into(), limit.into()),
        ]);
        listing.extend(available.map(|count| ("items_available".into(), count.into())));
        Ok(listing)
    }
}
