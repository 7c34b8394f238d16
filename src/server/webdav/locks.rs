//! WebDAV locks in the database. Each is a session of the token service, whose lease is its
//! timeout, and holds the token that `flock` on the same path would take.

use std::time::Duration;

use axum::http::StatusCode;
use dav_server::davpath::DavPath;
use dav_server::ls::DavLock;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use xmltree::{Element, Namespace};

use crate::manifest::path;
use crate::server::db::{Db, Row, Session, Sql, sql};
use crate::server::tokens::{self, Token, sessions};
use crate::server::{Caller, Error, Result};
use crate::tokens::{Holder, Key, Mode, OwnerId, Status, WHOLE, wire};

const SCHEME: &str = "urn:keepfs:lock:";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Lock {
    pub session: String,
    pub user_uuid: String,
    pub path: String,
    pub shared: bool,
    pub deep: bool,
    /// The client's description of itself, as XML.
    pub owner: Vec<u8>,
    pub time_left: Duration,
}

/// What a client that asks for this timeout is given.
pub fn timeout(wanted: Option<Duration>) -> Duration {
    let longest = Duration::from_secs(*wire::LEASE_SECONDS.end());
    wanted.unwrap_or(DEFAULT_TIMEOUT).clamp(Duration::from_secs(1), longest)
}

pub fn owner_as_xml(owner: &Element) -> Option<Vec<u8>> {
    let (mut owner, mut xml) = (owner.clone(), Vec::new());
    // dav-server has given it this prefix, which the client may not have declared.
    owner.namespaces.get_or_insert_with(Namespace::empty).force_put("D", "DAV:");
    owner.write(&mut xml).ok().map(|()| xml)
}

fn enclosed(path: &str) -> String {
    if path.is_empty() { "/".into() } else { format!("/{path}/") }
}

/// The condition for a lock above, at or beneath any of the paths.
pub fn overlapping<'a>(paths: impl Iterator<Item = &'a str>) -> Sql {
    let overlaps = paths.map(enclosed).map(|path| {
        sql!(
            "substr(?, 1, length(path)) = path OR substr(path, 1, length(?)) = ?",
            &path,
            &path,
            &path
        )
    });
    sql!("(").append(Sql::join(overlaps, " OR ")).push(")")
}

/// Selects a collection's live locks that meet `condition`.
pub fn select(session: &Session, uuid: &str, condition: Sql) -> Sql {
    sql!("SELECT session, user_uuid, path, shared, deep, owner, expires_at - ")
        .append(sessions::clock(session))
        .push(" FROM webdav_locks JOIN token_sessions ON id = session WHERE expires_at > ")
        .append(sessions::clock(session))
        .append(sql!(" AND collection = ? AND (", uuid))
        .append(condition)
        .push(")")
}

pub async fn load<'a>(
    session: &mut Session,
    uuid: &str,
    paths: impl Iterator<Item = &'a str>,
) -> Result<Vec<Lock>> {
    let select = select(session, uuid, overlapping(paths));
    session.fetch(select).await?.iter().map(Lock::from_row).collect()
}

impl Lock {
    pub fn from_row(row: &Row) -> Result<Self> {
        Ok(Self {
            session: row.get(0)?,
            user_uuid: row.get(1)?,
            path: row.get::<&str>(2)?.trim_matches('/').to_owned(),
            shared: row.get::<i64>(3)? != 0,
            deep: row.get::<i64>(4)? != 0,
            owner: row.get(5)?,
            time_left: Duration::from_micros(row.get::<i64>(6)?.max(0) as u64),
        })
    }

    pub fn token(&self) -> String {
        [SCHEME, &self.session].concat()
    }

    pub fn covers(&self, path: &str) -> bool {
        path::beneath(path, &self.path).is_some_and(|rest| self.deep || rest.is_empty())
    }

    pub fn conflicts_with(&self, other: &Self) -> bool {
        !(self.shared && other.shared) && (self.covers(&other.path) || other.covers(&self.path))
    }

    pub fn for_dav(&self, prefix: &str) -> DavLock {
        let names = path::components(prefix).chain(path::components(&self.path));
        let url = String::from_iter(
            names.map(|name| format!("/{}", utf8_percent_encode(name, NON_ALPHANUMERIC))),
        );
        DavLock {
            token: self.token(),
            path: Box::new(DavPath::new(&url).expect("the path came from a URL")),
            principal: None,
            owner: Element::parse(&self.owner[..]).ok().map(Box::new),
            timeout_at: None,
            timeout: Some(self.time_left),
            shared: self.shared,
            deep: self.deep,
        }
    }

    pub async fn take(&self, db: &Db, caller: &Caller, uuid: &str) -> Result<()> {
        let token = Token::named(caller, Some(uuid), &Key::flock(uuid, &self.path, 0).name);
        let (mut transaction, mut stored) = tokens::begin(db, &token).await?;
        // A commit looks for new locks under this one.
        transaction.lock(uuid);
        let others = load(&mut transaction, uuid, std::iter::once(&*self.path)).await?;
        let owner = OwnerId { session: self.session.clone(), owner: 0 };
        let mode = if self.shared { Mode::Shared } else { Mode::Exclusive };
        if others.iter().any(|other| other.conflicts_with(self))
            || stored.table.declare(&owner, &[Holder { range: WHOLE, mode }], false)
                != [Status::Granted]
        {
            return Err(Error::Refused(StatusCode::LOCKED, format!("{:?} is locked", self.path)));
        }
        sessions::open(&mut transaction, caller, &self.session, self.time_left);
        stored.save(&mut transaction)?;
        transaction.defer(sql!(
            "INSERT INTO webdav_locks (session, collection, path, shared, deep, owner)
             VALUES (?, ?, ?, ?, ?, ?)",
            &self.session,
            uuid,
            enclosed(&self.path),
            self.shared,
            self.deep,
            &self.owner[..]
        ));
        transaction.commit().await
    }
}
