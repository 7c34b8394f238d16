//! What the server says of itself. Arvados's Python client builds its methods from this.

use axum::Json;
use axum::extract::State;
use serde_json::{Map, Value, json};

use super::params::MAX_REQUEST_BYTES;
use crate::server::Server;
use crate::server::catalog::kinds::{KINDS, Kind};
use crate::server::catalog::listing::MAX_ITEMS;
use crate::server::catalog::records::TRASH_LIFETIME;
use crate::server::db::SECOND;
use crate::server::http::Origin;

/// That of Arvados 3.2.
const REVISION: &str = "20250402";

type Parameters = &'static [(&'static str, &'static str)];

const EVERY: Parameters = &[("select", "array"), ("cluster_id", "string")];
const TRASH: Parameters = &[("include_trash", "boolean"), ("include_old_versions", "boolean")];
const LIST: Parameters = &[
    ("filters", "array"),
    ("where", "object"),
    ("order", "array"),
    ("distinct", "boolean"),
    ("limit", "integer"),
    ("offset", "integer"),
    ("count", "string"),
];
const INCLUDE: Parameters = &[("include", "array")];
const CONTENTS: Parameters =
    &[("uuid", "string"), ("recursive", "boolean"), ("exclude_home_project", "boolean")];
const NAMING: Parameters = &[("ensure_unique_name", "boolean")];
const EDITS: Parameters = &[("replace_files", "object"), ("replace_segments", "object")];
const EXTENSIONS: Parameters = &[
    ("preconditions", "array"),
    ("make_directories", "array"),
    ("attributes", "object"),
    ("idempotency_key", "string"),
    ("changes_since", "integer"),
];

fn method(
    resource: &str,
    name: &str,
    verb: &str,
    path: &str,
    parameters: &[Parameters],
) -> (String, Value) {
    let declared = parameters.iter().chain([&EVERY]).copied().flatten();
    let mut parameters: Map<_, _> = declared
        .map(|(name, of)| ((*name).to_owned(), json!({"type": of, "location": "query"})))
        .collect();
    if path.contains("{uuid}") {
        parameters
            .insert("uuid".into(), json!({"type": "string", "location": "path", "required": true}));
    }
    let mut method = json!({
        "id": format!("arvados.{resource}.{name}"),
        "path": format!("{resource}{path}"),
        "httpMethod": verb,
        "parameters": parameters,
        "response": {"$ref": "Record"},
    });
    if matches!(name, "create" | "update") {
        method["request"] = json!({"$ref": "Record"});
    }
    (name.to_owned(), method)
}

fn methods(kind: &Kind, stock: bool) -> Map<String, Value> {
    let only = |wanted: bool, parameters: Parameters| if wanted { parameters } else { &[] };
    let method = |name, verb, path, parameters: &[Parameters]| {
        method(kind.resource, name, verb, path, parameters)
    };
    let is_collection = kind.resource == "collections";
    let (trash, edits) = (only(kind.has_trash, TRASH), only(is_collection, EDITS));
    let extensions = only(is_collection && !stock, EXTENSIONS);
    let mut methods =
        vec![method("get", "GET", "/{uuid}", &[trash]), method("list", "GET", "", &[LIST, trash])];
    if !matches!(kind.resource, "users" | "logs") {
        methods.extend([
            method("create", "POST", "", &[NAMING, edits]),
            method("update", "PUT", "/{uuid}", &[NAMING, edits, extensions]),
            method("delete", "DELETE", "/{uuid}", &[]),
        ]);
    }
    if kind.has_trash {
        methods.push(method("trash", "POST", "/{uuid}/trash", &[]));
        methods.push(method("untrash", "POST", "/{uuid}/untrash", &[NAMING]));
    }
    match kind.resource {
        "users" | "api_client_authorizations" => {
            methods.push(method("current", "GET", "/current", &[]))
        }
        "groups" => methods.extend([
            method("contents", "GET", "/contents", &[LIST, TRASH, INCLUDE, CONTENTS]),
            method("shared", "GET", "/shared", &[LIST, TRASH, INCLUDE]),
        ]),
        _ => {}
    }
    Map::from_iter(methods)
}

impl Origin {
    fn url(&self, scheme: &str, path: &str) -> String {
        format!("{scheme}{}://{}{path}", if self.encrypted { "s" } else { "" }, self.authority)
    }
}

pub async fn document(State(server): State<Server>, origin: Origin) -> Json<Value> {
    let mut resources = json!({
        "configs": {"methods": Map::from_iter([method("config", "get", "GET", "", &[])])},
        "keep_services": {"methods": Map::from_iter([
            method("keep_services", "accessible", "GET", "/accessible", &[]),
            method("keep_services", "list", "GET", "", &[]),
        ])},
    });
    for kind in KINDS {
        resources[kind.resource] = json!({"methods": methods(kind, server.stock)});
    }
    let mut document = json!({
        "kind": "discovery#restDescription",
        "discoveryVersion": "v1",
        "id": "arvados:v1",
        "name": "arvados",
        "version": "v1",
        "revision": REVISION,
        "protocol": "rest",
        "rootUrl": origin.url("http", "/"),
        "baseUrl": origin.url("http", super::PREFIX),
        "basePath": super::PREFIX,
        "servicePath": super::PREFIX.trim_start_matches('/'),
        "websocketUrl": origin.url("ws", "/websocket"),
        "keepWebServiceUrl": origin.url("http", "/"),
        "uuidPrefix": server.facts.cluster_id,
        "defaultCollectionReplication": 1,
        "defaultTrashLifetime": TRASH_LIFETIME / SECOND,
        "blobSignatureTtl": server.signature_ttl,
        "maxRequestSize": MAX_REQUEST_BYTES,
        "maxItemsPerResponse": MAX_ITEMS,
        "parameters": {"alt": {"type": "string", "default": "json", "location": "query"}},
        "schemas": {"Record": {"id": "Record", "type": "object", "properties": {}}},
        "resources": resources,
    });
    if !server.stock {
        document["keepfs"] = json!({"version": 1, "hashes_blocks": true});
    }
    Json(document)
}

pub async fn config(State(server): State<Server>, origin: Origin) -> Json<Value> {
    let web = json!({"ExternalURL": origin.url("http", "/")});
    Json(json!({
        "ClusterID": server.facts.cluster_id,
        "API": {"MaxRequestSize": MAX_REQUEST_BYTES, "MaxItemsPerResponse": MAX_ITEMS},
        "Collections": {
            "BlobSigning": true,
            "BlobSigningTTL": format!("{}s", server.signature_ttl),
            "CollectionVersioning": false,
            "DefaultReplication": 1,
            "DefaultTrashLifetime": format!("{}s", TRASH_LIFETIME / SECOND),
            "ForwardSlashNameSubstitution": "",
        },
        "StorageClasses": {"default": {"Default": true, "Priority": 0}},
        "Services": {
            "Controller": web,
            "WebDAV": web,
            "WebDAVDownload": web,
            "Websocket": {"ExternalURL": origin.url("ws", "/websocket")},
        },
    }))
}

pub fn keep_services(server: &Server, origin: &Origin) -> Value {
    let service = json!({
        "kind": "arvados#keepService",
        "uuid": format!("{}-bi6l4-000000000000000", server.facts.cluster_id),
        "service_host": origin.authority.host().trim_matches(['[', ']']),
        "service_port": origin.authority.port_u16().unwrap_or(443),
        "service_ssl_flag": !origin.is_direct,
        "service_type": "disk",
        "read_only": false,
    });
    json!({"kind": "arvados#keepServiceList", "items": [service], "items_available": 1})
}
