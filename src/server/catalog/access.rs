//! Who may do what. A user manages what they own, and has on anything else the highest level that
//! was granted to them on it or on a project above it.

use crate::server::db::{Session, Sql, now, sql};
use crate::server::{Caller, Error, Result, Server, ids};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Read = 1,
    Write = 2,
    Manage = 3,
}

/// Narrows a query that [`Server::with_reach`] opened.
pub const OUTSIDE_TRASH: &str = " AND (trash_at IS NULL OR trash_at > (SELECT now FROM me))
    AND owner_uuid NOT IN (SELECT uuid FROM trashed)";

/// A user's standing with one object.
pub struct Standing {
    level: i64,
    /// A project above it is in the trash.
    pub under_trash: bool,
}

impl Standing {
    pub async fn of(session: &mut Session, user: &str, uuid: &str, owner: &str) -> Result<Self> {
        if owner == user {
            return Ok(Self { level: Level::Manage as i64, under_trash: false });
        }
        let select = sql!(
            "WITH RECURSIVE above (uuid) AS (
                 SELECT uuid FROM users WHERE uuid = ? UNION SELECT uuid FROM projects WHERE uuid = ?
                 UNION SELECT p.owner_uuid FROM projects p JOIN above ON p.uuid = above.uuid)
             SELECT (SELECT count(*) FROM above WHERE uuid = ?),
                 (SELECT max(level) FROM grants WHERE user_uuid = ?
                     AND (uuid = ? OR uuid IN (SELECT uuid FROM above))),
                 (SELECT min(trash_at) FROM projects WHERE uuid IN (SELECT uuid FROM above))",
            owner,
            owner,
            user,
            user,
            uuid
        );
        let row = session.fetch_one(select).await?;
        let granted = row.get::<Option<i64>>(1)?.unwrap_or(0);
        Ok(Self {
            level: if row.get::<i64>(0)? > 0 { Level::Manage as i64 } else { granted },
            under_trash: is_past(row.get(2)?),
        })
    }

    pub fn allows(&self, level: Level) -> bool {
        self.level >= level as i64
    }

    pub fn require(&self, level: Level, uuid: &str) -> Result<()> {
        let verb = if level == Level::Manage { "share" } else { "write to" };
        if !self.allows(Level::Read) {
            Err(Error::not_found(uuid))
        } else if !self.allows(level) {
            Err(Error::forbidden(format!("you have no permission to {verb} {uuid}")))
        } else {
            Ok(())
        }
    }
}

pub fn is_past(time: Option<i64>) -> bool {
    time.is_some_and(|time| time <= now())
}

/// Checks the caller's level on a collection, project or user that is not in the trash.
pub async fn require(
    session: &mut Session,
    caller: &Caller,
    uuid: &str,
    level: Level,
) -> Result<()> {
    match standing_with(session, caller, uuid).await? {
        standing if standing.under_trash => Err(Error::not_found(uuid)),
        standing => standing.require(level, uuid),
    }
}

/// Here the object's own place in the trash counts as well.
pub async fn standing_with(session: &mut Session, caller: &Caller, uuid: &str) -> Result<Standing> {
    let select = match ids::infix(uuid) {
        Some(ids::COLLECTION) => "SELECT owner_uuid, trash_at FROM collections WHERE uuid = ?",
        Some(ids::GROUP) => "SELECT owner_uuid, trash_at FROM projects WHERE uuid = ?",
        Some(ids::USER) => "SELECT uuid, CAST(NULL AS BIGINT) FROM users WHERE uuid = ?",
        _ => return Err(Error::not_found(uuid)),
    };
    let row = session.fetch_optional(sql!(select, uuid)).await?;
    let row = row.ok_or_else(|| Error::not_found(uuid))?;
    let standing = Standing::of(session, &caller.user_uuid, uuid, row.get(0)?).await?;
    Ok(Standing { under_trash: standing.under_trash || is_past(row.get(1)?), ..standing })
}

impl Server {
    /// Checks the caller's level on a collection or project: 404 if they cannot read it or it is
    /// in the trash, and 403 if they can only do less.
    pub async fn authorize(&self, caller: &Caller, uuid: &str, level: Level) -> Result<()> {
        require(&mut self.db.query(), caller, uuid, level).await
    }

    /// Opens a query over many records. `reach` is all that the caller owns or was granted, with the
    /// projects beneath, and `trashed` the projects in the trash or beneath one that is.
    pub(super) fn with_reach(&self, caller: &Caller) -> Sql {
        sql!(
            "WITH RECURSIVE me (uuid, now, cluster_id) AS (SELECT ?, ?, ?),
             reach (uuid, level) AS (
                 SELECT uuid, CAST(3 AS BIGINT) FROM users WHERE uuid = (SELECT uuid FROM me)
                 UNION SELECT uuid, level FROM grants WHERE user_uuid = (SELECT uuid FROM me)
                 UNION SELECT p.uuid, level FROM projects p JOIN reach ON p.owner_uuid = reach.uuid),
             trashed (uuid) AS (
                 SELECT uuid FROM projects WHERE trash_at <= (SELECT now FROM me)
                 UNION SELECT p.uuid FROM projects p JOIN trashed ON p.owner_uuid = trashed.uuid) ",
            &caller.user_uuid,
            now(),
            &self.facts.cluster_id
        )
    }
}
