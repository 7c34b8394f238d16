//! A token's [`Table`] in the database, with a row for each owner.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::sessions::clock;
use crate::server::db::{Db, Notice, Session, sql};
use crate::server::{Caller, Error, Result};
use crate::tokens::{Claim, Holder, OwnerId, Table};

const TOPIC: &str = "token";

/// What a row holds of a claim: the lock, the ticket, and whether it is granted.
type Part = (Holder, u64, bool);

pub struct Token {
    /// A hash, since a name may be long and may hold any character.
    id: String,
    pub collection: Option<String>,
}

impl Token {
    /// Without a collection, it is the caller's own.
    pub fn named(caller: &Caller, collection: Option<&str>, name: &str) -> Self {
        let scope = collection.unwrap_or(&caller.user_uuid);
        let id = hex::encode(Sha256::digest(format!("{scope}/{name}")));
        Self { id, collection: collection.map(str::to_owned) }
    }

    /// Those of which the session claims something.
    pub async fn claimed_by(db: &Db, session: &str) -> Result<Vec<Self>> {
        let select =
            sql!("SELECT DISTINCT token, collection FROM token_claims WHERE session = ?", session);
        let rows = db.query().fetch(select).await?;
        rows.iter().map(|row| Ok(Self { id: row.get(0)?, collection: row.get(1)? })).collect()
    }

    /// Whether the notice says that a wait of this session for this token is over.
    pub fn is_called(&self, session: &str, notice: &Notice) -> bool {
        notice.topic == TOPIC && notice.subject == self.id && notice.body.contains(session)
    }

    pub async fn load(&self, session: &mut Session) -> Result<Stored<'_>> {
        let select = sql!("SELECT session, owner, claims, expires_at - ").append(clock(session));
        let select = select.append(sql!(
            " FROM token_claims LEFT JOIN token_sessions ON id = session WHERE token = ?",
            &self.id
        ));
        let (mut claims, mut ended, mut soonest) = (Vec::new(), HashSet::new(), i64::MAX);
        for row in session.fetch(select).await? {
            let owner = OwnerId { session: row.get(0)?, owner: row.get::<i64>(1)? as u64 };
            match row.get::<Option<i64>>(3)? {
                Some(left) => soonest = soonest.min(left),
                None => drop(ended.insert(owner.session.clone())),
            }
            let parts: Vec<Part> = postcard::from_bytes(row.get(2)?)
                .map_err(|_| Error::Damaged("a token's claims are unreadable".into()))?;
            claims.extend(parts.into_iter().map(|(lock, ticket, granted)| Claim {
                owner: owner.clone(),
                lock,
                ticket,
                granted,
            }));
        }
        let saved = Table::from_iter(claims);
        let mut table = saved.clone();
        table.expire(|session| ended.contains(session));
        table.advance();
        Ok(Stored {
            token: self,
            table,
            saved,
            good_for: Duration::from_micros(soonest.max(0) as u64),
        })
    }

    /// Loads it to be changed, and keeps other writers out until the transaction ends.
    pub async fn lock(&self, transaction: &mut Session) -> Result<Stored<'_>> {
        transaction.lock(&self.id);
        self.load(transaction).await
    }
}

pub struct Stored<'a> {
    token: &'a Token,
    /// Without the claims of sessions that have ended.
    pub table: Table,
    saved: Table,
    /// The time until the first lease runs out. If it is zero, a session awaits reaping.
    pub good_for: Duration,
}

impl Stored<'_> {
    /// Whether the table is what the database holds. Nobody may be told of a grant before that.
    pub fn is_saved(&self) -> bool {
        self.table == self.saved
    }

    /// Serves the queue, writes the rows that have changed, and calls those whose wait is over.
    pub fn save(&mut self, transaction: &mut Session) -> Result<()> {
        self.table.advance();
        let (old, new) = (rows(&self.saved), rows(&self.table));
        let (id, mut called) = (&self.token.id, Vec::new());
        for (owner, parts) in &old {
            let now = new.get(owner);
            if parts.iter().any(|part| !part.2 && now.is_none_or(|now| !now.contains(part))) {
                called.push(&*owner.session);
            }
            if now.is_none() {
                transaction.defer(sql!(
                    "DELETE FROM token_claims WHERE token = ? AND session = ? AND owner = ?",
                    id,
                    &owner.session,
                    owner.owner as i64
                ));
            }
        }
        for (owner, parts) in new.iter().filter(|(owner, parts)| old.get(*owner) != Some(parts)) {
            transaction.defer(sql!(
                "INSERT INTO token_claims (token, session, owner, collection, claims)
                 VALUES (?, ?, ?, ?, ?)
                 ON CONFLICT (token, session, owner) DO UPDATE SET claims = excluded.claims",
                id,
                &owner.session,
                owner.owner as i64,
                self.token.collection.clone(),
                postcard::to_stdvec(parts).map_err(|error| Error::Damaged(error.to_string()))?
            ));
        }
        if !called.is_empty() {
            transaction.notify(Notice { body: called.join(" "), ..Notice::new(TOPIC, id) });
        }
        Ok(())
    }
}

fn rows(table: &Table) -> HashMap<&OwnerId, Vec<Part>> {
    let mut rows = HashMap::<_, Vec<_>>::new();
    for Claim { owner, lock, ticket, granted } in table.claims() {
        rows.entry(owner).or_default().push((lock.clone(), *ticket, *granted));
    }
    rows
}
