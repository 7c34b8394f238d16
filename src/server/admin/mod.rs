//! What an operator does to a store, while servers may be running on it.

mod check;
mod relocate;

use jiff::Timestamp;

pub use self::check::Checked;
use super::db::{Sql, now, sql};
use super::{Error, Result, Store, ids};

const MAX_NAME_BYTES: usize = 255;

pub struct UserInfo {
    pub uuid: String,
    pub username: String,
    pub email: String,
}

pub struct TokenInfo {
    pub uuid: String,
    pub username: String,
    pub expires_at: Option<Timestamp>,
}

pub(super) fn insert_user(uuid: &str, username: &str, email: Option<&str>) -> Sql {
    sql!(
        "INSERT INTO users (uuid, username, email, created_at) VALUES (?, ?, ?, ?)
         ON CONFLICT (username) DO NOTHING",
        uuid,
        username,
        email.map_or_else(|| format!("{username}@localhost"), Into::into),
        now()
    )
}

impl Store {
    /// Returns the new user's uuid.
    pub async fn add_user(&self, username: &str, email: Option<&str>) -> Result<String> {
        let is_name = username.starts_with(char::is_alphabetic)
            && username.chars().all(|letter| letter.is_alphanumeric() || "._-".contains(letter));
        if !is_name || username.len() > MAX_NAME_BYTES {
            let rule =
                "starts with a letter, and goes on with letters, digits, \".\", \"_\" or \"-\"";
            return Err(Error::invalid(format!(
                "a user's name {rule}, for up to {MAX_NAME_BYTES} bytes"
            )));
        }
        if email.is_some_and(|email| !email.contains('@') || email.contains(char::is_control)) {
            return Err(Error::invalid("that is not an email address"));
        }
        let uuid = self.new_uuid(ids::USER);
        match self.db.execute(insert_user(&uuid, username, email)).await? {
            0 => Err(Error::invalid(format!("there is already a user named {username:?}"))),
            _ => Ok(uuid),
        }
    }

    pub async fn users(&self) -> Result<Vec<UserInfo>> {
        let select = sql!("SELECT uuid, username, email FROM users ORDER BY username");
        let rows = self.db.query().fetch(select).await?;
        rows.iter()
            .map(|row| {
                Ok(UserInfo { uuid: row.get(0)?, username: row.get(1)?, email: row.get(2)? })
            })
            .collect()
    }

    /// Returns the whole token, for the user with this name or uuid.
    pub async fn create_token(&self, user: &str, expires_at: Option<Timestamp>) -> Result<String> {
        let select = sql!("SELECT uuid FROM users WHERE uuid = ? OR username = ?", user, user);
        let row = self.db.query().fetch_optional(select).await?;
        let row = row.ok_or_else(|| Error::invalid(format!("there is no user {user:?}")))?;
        let (uuid, secret) =
            self.issue_token(row.get(0)?, expires_at.map(Timestamp::as_microsecond)).await?;
        Ok(format!("v2/{uuid}/{secret}"))
    }

    pub async fn tokens(&self) -> Result<Vec<TokenInfo>> {
        let select = sql!(
            "SELECT t.uuid, username, expires_at FROM api_tokens t JOIN users u ON u.uuid = t.owner_uuid
             ORDER BY t.created_at"
        );
        let rows = self.db.query().fetch(select).await?;
        rows.iter()
            .map(|row| {
                let expires_at =
                    row.get::<Option<i64>>(2)?.and_then(|at| Timestamp::from_microsecond(at).ok());
                Ok(TokenInfo { uuid: row.get(0)?, username: row.get(1)?, expires_at })
            })
            .collect()
    }
}
