//! Writing the records that have no files: projects, links and API tokens.

use axum::http::StatusCode;
use serde_json::Value;

use super::access::{Level, Standing, require, standing_with};
use super::kinds::{API_TOKENS, Kind, Record};
use super::records::{Attributes, log, summary, text, time};
use crate::server::db::{Session, sql};
use crate::server::{Caller, Error, Result, Server, ids};

const PERMISSION: &str = "permission";

fn unwritable(kind: &Kind) -> Error {
    let message = format!("this server does not let clients change {} in this way", kind.resource);
    Error::Refused(StatusCode::FORBIDDEN, message)
}

impl Server {
    /// Updates a project or link, or creates one if there is no `uuid`.
    pub(in crate::server) async fn write_record(
        &self,
        caller: &Caller,
        kind: &Kind,
        uuid: Option<&str>,
        attributes: Attributes,
        include_trash: bool,
    ) -> Result<Record> {
        if !matches!(kind.infix, ids::GROUP | ids::LINK) {
            return Err(unwritable(kind));
        }
        let mut transaction = self.db.write().await?;
        // Two moves at once could make a cycle that neither sees.
        transaction.lock(kind.table);
        let mut old = None;
        if let Some(uuid) = uuid {
            let record = self.record(&mut transaction, caller, kind, uuid, include_trash).await?;
            require_writable(&mut transaction, caller, &record).await?;
            for name in ["group_class", "link_class", "head_uuid", "tail_uuid"] {
                if attributes.values.contains_key(name)
                    && text(&attributes.values, name) != text(&record, name)
                {
                    return Err(Error::invalid(format!("{name} cannot be changed")));
                }
            }
            old = Some(record);
        }
        let mut new = old.clone().unwrap_or_default();
        new.extend(attributes.values.clone());
        match kind.infix {
            ids::GROUP => check_group(&new)?,
            _ => check_link(&mut transaction, caller, &new).await?,
        }
        let uuid = uuid.map_or_else(|| self.new_uuid(kind.infix), Into::into);
        let saved = self
            .save_record(&mut transaction, caller, kind, &uuid, old.as_ref(), attributes)
            .await?;
        log(&mut transaction, &uuid, old.as_ref().map(summary), Some(saved));
        let record = self.load_record(&mut transaction, caller, kind, &uuid).await?;
        transaction.commit().await?;
        Ok(record)
    }

    /// Removes a link, or revokes an API token.
    pub(in crate::server) async fn delete_record(
        &self,
        caller: &Caller,
        kind: &Kind,
        uuid: &str,
    ) -> Result<Record> {
        let record = self.record(&mut self.db.query(), caller, kind, uuid, false).await?;
        match kind.infix {
            ids::API_TOKEN => self.revoke_token(uuid).await?,
            ids::LINK => {
                let mut transaction = self.db.write().await?;
                require_writable(&mut transaction, caller, &record).await?;
                transaction.defer(sql!("DELETE FROM links WHERE uuid = ?", uuid));
                log(&mut transaction, uuid, Some(summary(&record)), None);
                transaction.commit().await?;
            }
            _ => return Err(unwritable(kind)),
        }
        Ok(record)
    }

    /// Another token for the caller, which expires no later than the one that asks for it.
    pub(in crate::server) async fn create_own_token(
        &self,
        caller: &Caller,
        attributes: &Attributes,
    ) -> Result<Record> {
        let values = &attributes.values;
        for (name, value) in values.iter().filter(|(_, value)| !value.is_null()) {
            let is_granted = match name.as_str() {
                "expires_at" => time(values, name).is_some(),
                "owner_uuid" => *value == caller.user_uuid,
                "scopes" => *value == serde_json::json!(["all"]),
                _ => false,
            };
            if !is_granted {
                return Err(Error::invalid(format!(
                    "a new API token cannot have this {name:.50?}"
                )));
            }
        }
        let mut session = self.db.query();
        let own = self.record(&mut session, caller, &API_TOKENS, &caller.token_uuid, false).await?;
        let expires_at =
            time(values, "expires_at").into_iter().chain(time(&own, "expires_at")).min();
        let (uuid, secret) = self.issue_token(&caller.user_uuid, expires_at).await?;
        let mut record = self.record(&mut session, caller, &API_TOKENS, &uuid, false).await?;
        record.insert("api_token".into(), secret.into());
        Ok(record)
    }
}

/// A permission is up to those who manage its head, even in the trash. Another link may be changed
/// by those who can write to its owner or its head.
async fn require_writable(session: &mut Session, caller: &Caller, record: &Record) -> Result<()> {
    let (uuid, head) = (text(record, "uuid"), text(record, "head_uuid"));
    if text(record, "link_class") == PERMISSION {
        return standing_with(session, caller, head).await?.require(Level::Manage, head);
    }
    let standing =
        Standing::of(session, &caller.user_uuid, uuid, text(record, "owner_uuid")).await?;
    if head.is_empty() || standing.allows(Level::Write) {
        standing.require(Level::Write, uuid)
    } else {
        require(session, caller, head, Level::Write).await
    }
}

fn check_group(group: &Record) -> Result<()> {
    match (text(group, "group_class"), group.get("properties").and_then(|all| all.get("filters"))) {
        _ if text(group, "name").is_empty() => Err(Error::invalid("a project needs a name")),
        ("project", _) | ("filter", None) => Ok(()),
        ("filter", Some(Value::Array(filters))) => super::filters::parse(filters).map(drop),
        ("filter", _) => Err(Error::invalid("properties.filters must be an array")),
        _ => Err(Error::invalid("group_class must be \"project\" or \"filter\"")),
    }
}

async fn check_link(session: &mut Session, caller: &Caller, link: &Record) -> Result<()> {
    let (class, head, tail) =
        (text(link, "link_class"), text(link, "head_uuid"), text(link, "tail_uuid"));
    if class.is_empty() || class.len() > 255 || head.is_empty() {
        return Err(Error::invalid("a link needs a link_class and a head_uuid"));
    }
    if !tail.is_empty() && ids::infix(tail).is_none() {
        return Err(Error::invalid("tail_uuid is not a uuid"));
    }
    if class != PERMISSION {
        return require(session, caller, head, Level::Read).await;
    }
    if !matches!(text(link, "name"), "can_read" | "can_write" | "can_manage") {
        return Err(Error::invalid("a permission is named can_read, can_write or can_manage"));
    }
    let user = session.fetch_optional(sql!("SELECT uuid FROM users WHERE uuid = ?", tail)).await?;
    if user.is_none() || ids::infix(head) == Some(ids::USER) {
        return Err(Error::invalid("a permission leads from a user to a project or collection"));
    }
    standing_with(session, caller, head).await?.require(Level::Manage, head)
}
