//! The kinds of record in the API: their attributes, and who sees which.
//!
//! The SQL here runs after [`Server::with_reach`](crate::server::Server), with the table as `t`.

use serde_json::{Map, Value};

use crate::server::db::{Arg, Row};
use crate::server::{Error, Result, ids};

/// A record as the API shows it.
pub type Record = Map<String, Value>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Type {
    Text,
    Int,
    Bool,
    Time,
    Json,
}

pub struct Column {
    pub name: &'static str,
    pub of: Type,
    pub expression: &'static str,
    pub writable: bool,
}

pub struct Kind {
    /// As in `arvados#collection`.
    pub name: &'static str,
    /// The parameter that wraps the attributes of a request.
    pub wrapper: &'static str,
    /// As in `/arvados/v1/collections`.
    pub resource: &'static str,
    pub infix: &'static str,
    pub table: &'static str,
    /// The columns that other kinds have too, and the rest.
    shared: &'static [&'static [Column]],
    particular: &'static [Column],
    /// The condition under which the caller sees a record.
    pub readable: &'static str,
    pub has_trash: bool,
}

use Type::{Bool, Int, Json, Text, Time};

const fn writable(name: &'static str, of: Type) -> Column {
    Column { name, of, expression: name, writable: true }
}

const fn read_only(name: &'static str, of: Type) -> Column {
    derived(name, of, name)
}

const fn derived(name: &'static str, of: Type, expression: &'static str) -> Column {
    Column { name, of, expression, writable: false }
}

macro_rules! flag {
    ($condition:literal) => {
        concat!("CAST(CASE WHEN ", $condition, " THEN 1 ELSE 0 END AS BIGINT)")
    };
}

const NO_TEXT: &str = "CAST(NULL AS TEXT)";
const NO_NUMBER: &str = "CAST(NULL AS BIGINT)";
const ONE: &str = "CAST(1 AS BIGINT)";
const SYSTEM_USER: &str = "((SELECT cluster_id FROM me) || '-tpzed-000000000000000')";
const CAN_WRITE: Column =
    derived("can_write", Bool, flag!("t.uuid IN (SELECT uuid FROM reach WHERE level >= 2)"));
const CAN_MANAGE: Column =
    derived("can_manage", Bool, flag!("t.uuid IN (SELECT uuid FROM reach WHERE level = 3)"));

/// Of all that users make and name.
const NAMED: &[Column] = &[
    read_only("uuid", Text),
    writable("owner_uuid", Text),
    read_only("created_at", Time),
    read_only("modified_at", Time),
    read_only("modified_by_user_uuid", Text),
    writable("name", Text),
    writable("properties", Json),
];

/// Of what a project holds.
const PROJECT_MEMBER: &[Column] = &[
    writable("description", Text),
    writable("trash_at", Time),
    writable("delete_at", Time),
    derived("is_trashed", Bool, flag!("trash_at <= (SELECT now FROM me)")),
];

pub const COLLECTIONS: Kind = Kind {
    name: "collection",
    wrapper: "collection",
    resource: "collections",
    infix: ids::COLLECTION,
    table: "collections",
    shared: &[NAMED, PROJECT_MEMBER],
    particular: &[
        read_only("portable_data_hash", Text),
        read_only("file_count", Int),
        read_only("file_size_total", Int),
        writable("replication_desired", Int),
        derived("replication_confirmed", Int, NO_NUMBER),
        derived("replication_confirmed_at", Time, NO_NUMBER),
        writable("storage_classes_desired", Json),
        derived("storage_classes_confirmed", Json, "CAST('[]' AS TEXT)"),
        derived("storage_classes_confirmed_at", Time, NO_NUMBER),
        writable("preserve_version", Bool),
        derived("version", Int, ONE),
        derived("current_version_uuid", Text, "t.uuid"),
    ],
    readable: "(owner_uuid IN (SELECT uuid FROM reach) OR t.uuid IN (SELECT uuid FROM reach))",
    has_trash: true,
};

pub const GROUPS: Kind = Kind {
    name: "group",
    wrapper: "group",
    resource: "groups",
    infix: ids::GROUP,
    table: "projects",
    shared: &[NAMED, PROJECT_MEMBER],
    particular: &[
        writable("group_class", Text),
        derived("frozen_by_uuid", Text, NO_TEXT),
        CAN_WRITE,
        CAN_MANAGE,
    ],
    readable: "t.uuid IN (SELECT uuid FROM reach)",
    has_trash: true,
};

const LINKS: Kind = Kind {
    name: "link",
    wrapper: "link",
    resource: "links",
    infix: ids::LINK,
    table: "links",
    shared: &[NAMED],
    particular: &[
        writable("link_class", Text),
        writable("head_uuid", Text),
        writable("tail_uuid", Text),
    ],
    // A permission shows to its holder and to those who manage its head; a tag, with its head.
    readable: "(link_class = 'permission' AND tail_uuid = (SELECT uuid FROM me)
        OR link_class != 'permission' AND owner_uuid IN (SELECT uuid FROM reach)
        OR EXISTS (SELECT 1 FROM reach WHERE (level = 3 OR link_class != 'permission')
            AND reach.uuid IN (head_uuid, (SELECT owner_uuid FROM collections WHERE uuid = head_uuid))))",
    has_trash: false,
};

pub const USERS: Kind = Kind {
    name: "user",
    wrapper: "user",
    resource: "users",
    infix: ids::USER,
    table: "users",
    shared: &[],
    particular: &[
        read_only("uuid", Text),
        derived("owner_uuid", Text, SYSTEM_USER),
        read_only("created_at", Time),
        derived("modified_at", Time, "created_at"),
        derived("modified_by_user_uuid", Text, SYSTEM_USER),
        read_only("username", Text),
        read_only("email", Text),
        derived("first_name", Text, "username"),
        derived("last_name", Text, "CAST('' AS TEXT)"),
        derived("full_name", Text, "username"),
        derived("identity_url", Text, "CAST('' AS TEXT)"),
        derived("prefs", Json, "CAST('{}' AS TEXT)"),
        derived("is_active", Bool, ONE),
        derived("is_invited", Bool, ONE),
        derived("is_admin", Bool, "CAST(0 AS BIGINT)"),
        CAN_WRITE,
        CAN_MANAGE,
    ],
    // Users see each other, or they could not share.
    readable: "1 = 1",
    has_trash: false,
};

pub const API_TOKENS: Kind = Kind {
    name: "apiClientAuthorization",
    wrapper: "api_client_authorization",
    resource: "api_client_authorizations",
    infix: ids::API_TOKEN,
    table: "api_tokens",
    shared: &[],
    particular: &[
        read_only("uuid", Text),
        read_only("owner_uuid", Text),
        read_only("created_at", Time),
        derived("modified_at", Time, "created_at"),
        read_only("expires_at", Time),
        derived("scopes", Json, "CAST('[\"all\"]' AS TEXT)"),
    ],
    readable: "owner_uuid = (SELECT uuid FROM me)",
    has_trash: false,
};

const LOGS: Kind = Kind {
    name: "log",
    wrapper: "log",
    resource: "logs",
    infix: ids::LOG,
    table: "notices",
    shared: &[],
    particular: &[
        derived(
            "uuid",
            Text,
            "((SELECT cluster_id FROM me) || '-57u5n-'
                || substr(CAST(1000000000000000 + id AS TEXT), 2))",
        ),
        read_only("id", Int),
        read_only("owner_uuid", Text),
        read_only("created_at", Time),
        derived("modified_at", Time, "created_at"),
        derived("event_at", Time, "created_at"),
        derived("event_type", Text, "topic"),
        derived("object_uuid", Text, "subject"),
        derived("object_owner_uuid", Text, "owner_uuid"),
        derived("properties", Json, "body"),
    ],
    readable: "(topic IN ('create', 'update', 'delete')
        AND (owner_uuid IN (SELECT uuid FROM reach) OR subject IN (SELECT uuid FROM reach)))",
    has_trash: false,
};

pub const KINDS: [&Kind; 6] = [&COLLECTIONS, &GROUPS, &LINKS, &USERS, &API_TOKENS, &LOGS];

impl Kind {
    pub fn of_uuid(uuid: &str) -> Option<&'static Kind> {
        KINDS.into_iter().find(|kind| Some(kind.infix) == ids::infix(uuid))
    }

    pub fn columns(&self) -> impl Iterator<Item = &'static Column> + use<> {
        self.shared.iter().copied().flatten().chain(self.particular)
    }

    pub fn label(&self) -> String {
        format!("arvados#{}", self.name)
    }

    /// Whether a record of this kind has the attribute, as a column or otherwise.
    pub fn shows(&self, name: &str) -> bool {
        let column = match name {
            "kind" | "etag" => "uuid",
            "manifest_text" | "unsigned_manifest_text" => "portable_data_hash",
            "writable_by" => "can_write",
            "head_kind" | "tail_kind" => "head_uuid",
            "object_kind" => "object_uuid",
            name => name,
        };
        self.columns().any(|known| known.name == column)
    }

    pub fn column(&self, name: &str) -> Result<&'static Column> {
        let found = self.columns().find(|column| column.name == name);
        found.ok_or_else(|| {
            Error::invalid(format!("Invalid attribute {name:.50?} for a {}", self.name))
        })
    }
}

pub fn format_time(micros: i64) -> Value {
    jiff::Timestamp::from_microsecond(micros).map_or(Value::Null, |at| format!("{at:.9}").into())
}

/// Takes RFC 3339, or a date and time with no zone, which is UTC.
pub fn parse_time(text: &str) -> Option<i64> {
    let in_utc = || jiff::tz::Offset::UTC.to_timestamp(text.parse().ok()?).ok();
    text.parse().ok().or_else(in_utc).map(jiff::Timestamp::as_microsecond)
}

impl Column {
    pub fn read(&self, row: &Row, index: usize) -> Result<Value> {
        let value = match self.of {
            Text => row.get::<Option<String>>(index)?.map(Value::from),
            Int => row.get::<Option<i64>>(index)?.map(Value::from),
            Bool => row.get::<Option<i64>>(index)?.map(|flag| Value::from(flag != 0)),
            Time => row.get::<Option<i64>>(index)?.map(format_time),
            Json => row.get::<Option<&str>>(index)?.and_then(|text| text.parse().ok()),
        };
        Ok(value.unwrap_or_default())
    }

    pub fn argument(&self, value: &Value) -> Result<Arg> {
        let argument = match (self.of, value) {
            (Text | Json, Value::Null) => Some(Arg::Text(None)),
            (_, Value::Null) => Some(Arg::Int(None)),
            (Text, Value::String(text)) => Some(text.into()),
            (Json, _) => Some(value.to_string().into()),
            (Int, Value::Number(number)) => number.as_i64().map(Arg::from),
            (Int, Value::String(text)) => text.parse::<i64>().ok().map(Arg::from),
            (Bool, Value::Bool(flag)) => Some((*flag).into()),
            (Bool, Value::String(text)) => text.parse::<bool>().ok().map(Arg::from),
            (Time, Value::String(text)) => parse_time(text).map(Arg::from),
            _ => None,
        };
        argument.ok_or_else(|| Error::invalid(format!("Invalid value for {}", self.name)))
    }
}

/// PostgreSQL can store no NUL in text.
pub fn has_nul(value: &Value) -> bool {
    match value {
        Value::String(text) => text.contains('\0'),
        Value::Array(items) => items.iter().any(has_nul),
        Value::Object(map) => map.iter().any(|(key, value)| key.contains('\0') || has_nul(value)),
        _ => false,
    }
}
