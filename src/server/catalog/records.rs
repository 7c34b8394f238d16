//! Reading and writing records: what collections, projects and links have in common.

use serde_json::{Value, json};

use super::access::{Level, Standing, is_past, require};
use super::kinds::{Kind, Record, format_time, parse_time};
use crate::manifest::Digest;
use crate::server::db::{Notice, Row, SECOND, Session, Sql, now, sql};
use crate::server::{Caller, Error, Result, Server, ids};

/// How long the trash keeps a record.
pub const TRASH_LIFETIME: i64 = 14 * 24 * 3600 * SECOND;
const MAX_NAME_CHARS: usize = 255;

/// The attributes that a request sets.
#[derive(Default)]
pub struct Attributes {
    pub values: Record,
    pub ensure_unique_name: bool,
}

/// A text attribute, or "" for null.
pub fn text<'a>(record: &'a Record, name: &str) -> &'a str {
    record.get(name).and_then(Value::as_str).unwrap_or_default()
}

pub fn time(record: &Record, name: &str) -> Option<i64> {
    parse_time(text(record, name))
}

/// The part of a record that events carry.
pub fn summary(record: &Record) -> Value {
    let shown = ["name", "owner_uuid", "is_trashed"].into_iter();
    shown.filter_map(|name| Some((name, record.get(name)?.clone()))).collect()
}

/// Records an event. An object is created if it has no `old` summary, and deleted if no `new`.
pub fn log(transaction: &mut Session, uuid: &str, old: Option<Value>, new: Option<Value>) {
    let topic = match (&old, &new) {
        (None, _) => "create",
        (_, None) => "delete",
        _ => "update",
    };
    let owner = new.as_ref().or(old.as_ref()).and_then(|summary| summary["owner_uuid"].as_str());
    let owner_uuid = owner.unwrap_or_default().to_owned();
    let body = json!({"old_attributes": old, "new_attributes": new}).to_string();
    transaction.notify(Notice { owner_uuid, body, ..Notice::new(topic, uuid) });
}

impl Kind {
    /// `SELECT <every column> FROM <table> t`
    pub(super) fn select(&self) -> Sql {
        let columns = Sql::join(self.columns().map(|column| sql!(column.expression)), ", ");
        sql!("SELECT ").append(columns).push(" FROM ").push(self.table).push(" t")
    }

    pub(super) fn record(&self, row: &Row, caller: &Caller) -> Result<Record> {
        let mut record = Record::new();
        for (index, column) in self.columns().enumerate() {
            record.insert(column.name.into(), column.read(row, index)?);
        }
        let state = [text(&record, "uuid"), text(&record, "modified_at")].concat();
        record.insert("etag".into(), Digest::of(state.as_bytes()).to_string().into());
        record.insert("kind".into(), self.label().into());
        if let Some(can_write) = record.get("can_write").and_then(Value::as_bool) {
            let writers = [text(&record, "owner_uuid"), &caller.user_uuid];
            let writers = json!(writers[..1 + usize::from(can_write)]);
            record.insert("writable_by".into(), writers);
        }
        for (uuid, kind) in
            [("head_uuid", "head_kind"), ("tail_uuid", "tail_kind"), ("object_uuid", "object_kind")]
        {
            if record.contains_key(uuid) {
                let label = Kind::of_uuid(text(&record, uuid)).map(Kind::label);
                record.insert(kind.into(), label.unwrap_or_default().into());
            }
        }
        Ok(record)
    }
}

impl Server {
    /// The record, whether or not the caller may see it.
    pub(super) async fn load_record(
        &self,
        session: &mut Session,
        caller: &Caller,
        kind: &Kind,
        uuid: &str,
    ) -> Result<Record> {
        let select = self.with_reach(caller).append(kind.select());
        let row = session.fetch_optional(select.append(sql!(" WHERE t.uuid = ?", uuid))).await?;
        kind.record(&row.ok_or_else(|| Error::not_found(uuid))?, caller)
    }

    /// Inserts the record `uuid` if there is no `old` one, or else updates it. The caller is known
    /// to be allowed to write to `old`. Returns the new summary.
    pub(super) async fn save_record(
        &self,
        transaction: &mut Session,
        caller: &Caller,
        kind: &Kind,
        uuid: &str,
        old: Option<&Record>,
        attributes: Attributes,
    ) -> Result<Value> {
        let Attributes { mut values, ensure_unique_name } = attributes;
        if kind.has_trash {
            settle_trash(&mut values, old)?;
        }
        self.check_values(kind, &mut values)?;
        if old.is_none() {
            values.entry("owner_uuid").or_insert(caller.user_uuid.as_str().into());
        }
        let mut new = old.cloned().unwrap_or_default();
        new.extend(values.clone());
        let owner = text(&new, "owner_uuid").to_owned();
        if old.is_none_or(|old| text(old, "owner_uuid") != owner) {
            check_move(transaction, caller, uuid, old, &owner).await?;
        }
        if kind.has_trash {
            let trashed = is_past(time(&new, "trash_at"));
            new.insert("is_trashed".into(), trashed.into());
            new.entry("name").or_insert(Value::Null);
            let name = text(&new, "name");
            if !trashed && !name.is_empty() && old.map(summary) != Some(summary(&new)) {
                let name = free_name(transaction, kind, uuid, &owner, name, ensure_unique_name);
                let name = Value::from(name.await?);
                values.insert("name".into(), name.clone());
                new.insert("name".into(), name);
            }
        }

        let at = now();
        let mut fields =
            vec![("modified_at", at.into()), ("modified_by_user_uuid", (&caller.user_uuid).into())];
        for (name, value) in &values {
            let column = kind.column(name)?;
            fields.push((column.name, column.argument(value)?));
        }
        if old.is_some() {
            let fields =
                fields.into_iter().map(|(name, value)| sql!(name).append(sql!(" = ?", value)));
            let update = sql!("UPDATE ").push(kind.table).push(" SET ");
            transaction.defer(
                update.append(Sql::join(fields, ", ")).append(sql!(" WHERE uuid = ?", uuid)),
            );
        } else {
            fields.extend([("uuid", uuid.into()), ("created_at", at.into())]);
            if kind.infix == ids::COLLECTION {
                fields.push(("id", super::head::collection_id(uuid).into()));
            }
            let names = Sql::join(fields.iter().map(|(name, _)| sql!(name)), ", ");
            let insert = sql!("INSERT INTO ").push(kind.table).push(" (").append(names);
            let values = Sql::tuple(fields.into_iter().map(|(_, value)| value));
            transaction.defer(insert.push(") VALUES ").append(values));
        }
        Ok(summary(&new))
    }

    /// Leaves only what can be written, in the form in which it is stored.
    fn check_values(&self, kind: &Kind, values: &mut Record) -> Result<()> {
        const ECHOED: [&str; 6] = ["kind", "etag", "href", "writable_by", "head_kind", "tail_kind"];
        if values.get("frozen_by_uuid").is_some_and(|value| !value.is_null()) {
            return Err(Error::invalid("this server does not freeze projects"));
        }
        for (name, mut value) in std::mem::take(values) {
            // Clients send back whole records, with what they cannot change.
            if ECHOED.contains(&name.as_str()) || !kind.column(&name)?.writable {
                continue;
            }
            let fault = match (name.as_str(), &value) {
                ("owner_uuid" | "preserve_version" | "storage_classes_desired", Value::Null) => {
                    continue;
                }
                ("properties", Value::Null) => {
                    value = json!({});
                    None
                }
                ("name", Value::String(name)) if name.is_empty() => {
                    value = Value::Null;
                    None
                }
                ("name", Value::String(name)) if name.chars().count() > MAX_NAME_CHARS => {
                    Some("is over 255 characters")
                }
                ("name", Value::String(name))
                    if kind.has_trash && (name == "." || name == ".." || name.contains('/')) =>
                {
                    Some("cannot be \".\" or \"..\" or contain \"/\"")
                }
                ("properties", value) if !value.is_object() => Some("must be an object"),
                ("storage_classes_desired", value) if *value != json!(["default"]) => {
                    Some("must be [\"default\"], the one storage class of this server")
                }
                _ => None,
            };
            if let Some(fault) = fault {
                return Err(Error::invalid(format!("{name} {fault}")));
            }
            values.insert(name, value);
        }
        Ok(())
    }
}

/// Turns `is_trashed` into times, and keeps `delete_at` in step with `trash_at`.
fn settle_trash(values: &mut Record, old: Option<&Record>) -> Result<()> {
    let was_trashed = old.is_some_and(|old| is_past(time(old, "trash_at")));
    match values.remove("is_trashed").unwrap_or_default() {
        Value::Bool(true) if !was_trashed => values.insert("trash_at".into(), format_time(now())),
        Value::Bool(false) if was_trashed => values.insert("trash_at".into(), Value::Null),
        Value::Bool(_) | Value::Null => None,
        _ => return Err(Error::invalid("is_trashed must be true or false")),
    };
    if !values.contains_key("trash_at") && !values.contains_key("delete_at") {
        return Ok(());
    }
    let given = |name: &str| match values.get(name).filter(|value| !value.is_null()) {
        Some(value) => match value.as_str().and_then(parse_time) {
            Some(time) => Ok(Some(time)),
            None => Err(Error::invalid(format!("Invalid value for {name}"))),
        },
        None => Ok(None),
    };
    let before = old.and_then(|old| time(old, "trash_at"));
    let trash_at = if values.contains_key("trash_at") { given("trash_at")? } else { before };
    // A time in the past must not shorten the stay in the trash.
    let trash_at = if trash_at == before { before } else { trash_at.map(|at| at.max(now())) };
    let asked = given("delete_at")?;
    let delete_at = trash_at.map(|at| asked.unwrap_or(at + TRASH_LIFETIME).max(at));
    values.insert("trash_at".into(), trash_at.map_or(Value::Null, format_time));
    values.insert("delete_at".into(), delete_at.map_or(Value::Null, format_time));
    Ok(())
}

/// A record goes only from and to an owner that the caller may write to.
async fn check_move(
    transaction: &mut Session,
    caller: &Caller,
    uuid: &str,
    old: Option<&Record>,
    owner: &str,
) -> Result<()> {
    let refusal = |owner: &str| {
        Error::forbidden(format!("owner_uuid: you have no permission to write to {owner:?}"))
    };
    if let Some(from) = old.map(|old| text(old, "owner_uuid"))
        && !Standing::of(transaction, &caller.user_uuid, from, from).await?.allows(Level::Write)
    {
        return Err(refusal(from));
    }
    if owner == caller.user_uuid {
        return Ok(());
    }
    if !matches!(ids::infix(owner), Some(ids::USER | ids::GROUP)) {
        return Err(Error::invalid("owner_uuid must name a user or a project"));
    }
    require(transaction, caller, owner, Level::Write).await.map_err(|error| match error {
        Error::Refused(..) => refusal(owner),
        error => error,
    })?;
    let unfit = sql!(
        "WITH RECURSIVE above (uuid, owner_uuid, group_class) AS (
             SELECT uuid, owner_uuid, group_class FROM projects WHERE uuid = ?
             UNION SELECT p.uuid, p.owner_uuid, p.group_class
                 FROM projects p JOIN above ON p.uuid = above.owner_uuid)
         SELECT uuid FROM above WHERE uuid = ? OR group_class != 'project'",
        owner,
        uuid
    );
    match transaction.fetch_optional(unfit).await? {
        Some(_) => Err(Error::invalid("owner_uuid cannot be a filter group or make a cycle")),
        None => Ok(()),
    }
}

async fn free_name(
    transaction: &mut Session,
    kind: &Kind,
    uuid: &str,
    owner: &str,
    name: &str,
    ensure_unique_name: bool,
) -> Result<String> {
    transaction.lock(&format!("names in {owner}"));
    let rival = sql!("SELECT uuid FROM ").push(kind.table).append(sql!(
        " WHERE owner_uuid = ? AND name = ? AND uuid != ? AND (trash_at IS NULL OR trash_at > ?)",
        owner,
        name,
        uuid,
        now()
    ));
    if transaction.fetch_optional(rival).await?.is_none() {
        Ok(name.to_owned())
    } else if ensure_unique_name {
        let suffix = format!(" ({})", &uuid[12..]);
        Ok(name.chars().take(MAX_NAME_CHARS - suffix.len()).chain(suffix.chars()).collect())
    } else {
        Err(Error::invalid(format!(
            "RecordNotUnique: a {} named {name:?} already exists in {owner}",
            kind.name
        )))
    }
}
