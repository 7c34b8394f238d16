//! API tokens: who is calling.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::FromRequestParts;
use axum::http::header;
use axum::http::request::Parts;
use base64::Engine;
use parking_lot::Mutex;
use sha2::{Digest as _, Sha256};

use super::db::{Session, now, sql};
use super::ids::random_word;
use super::signing::TokenKey;
use super::{Error, Result, Server, Store, ids, is_webdav};

/// How long a process trusts a token that it has looked up. A revocation waits this out before it
/// returns, so no process honours the token afterwards.
const TRUST: Duration = Duration::from_millis(200);

type SecretHash = [u8; 32];

/// The holder of a valid API token. As an extractor it answers 401 to everybody else.
#[derive(Clone)]
pub struct Caller(Arc<Identity>);

pub struct Identity {
    pub user_uuid: String,
    pub token_uuid: String,
    pub(super) key: TokenKey,
    secret_hash: SecretHash,
}

impl std::ops::Deref for Caller {
    type Target = Identity;

    fn deref(&self) -> &Identity {
        &self.0
    }
}

pub(super) struct KnownTokens {
    recent: Mutex<HashMap<SecretHash, (Instant, Caller)>>,
    /// The token of the process itself, which never leaves it.
    pub own_secret: String,
    own: Caller,
}

impl KnownTokens {
    pub fn new() -> Self {
        let own_secret = random_word(50);
        let secret_hash = secret_hash(&own_secret);
        let key = TokenKey::derive(own_secret.as_bytes(), &secret_hash);
        let (user_uuid, token_uuid) = Default::default();
        let own = Caller(Arc::new(Identity { user_uuid, token_uuid, key, secret_hash }));
        Self { recent: Mutex::default(), own_secret, own }
    }
}

/// The token in an `Authorization` header: Bearer, OAuth2, or for WebDAV the password of Basic. A
/// browser remembers that one, and would add it to a form or websocket from any other site.
fn token_in(parts: &Parts) -> Option<String> {
    let (scheme, value) =
        parts.headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" | "oauth2" => Some(value.trim().to_owned()),
        "basic" if is_webdav(parts.uri.path()) => {
            let pair = base64::prelude::BASE64_STANDARD.decode(value.trim()).ok()?;
            Some(str::from_utf8(&pair).ok()?.split_once(':')?.1.to_owned())
        }
        _ => None,
    }
}

impl FromRequestParts<Server> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, server: &Server) -> Result<Self> {
        let in_query = || {
            let mut pairs = url::form_urlencoded::parse(parts.uri.query()?.as_bytes());
            Some(pairs.find(|(name, _)| name == "api_token")?.1.into_owned())
        };
        let token = token_in(parts).or_else(in_query).ok_or_else(Error::unauthorized)?;
        server.authenticate(&token).await
    }
}

pub(super) fn secret_hash(secret: &str) -> SecretHash {
    Sha256::digest(secret).into()
}

/// Makes a token, of which the database keeps only a hash, and returns its secret.
pub(super) fn issue_token(
    transaction: &mut Session,
    uuid: &str,
    user_uuid: &str,
    expires_at: Option<i64>,
) -> String {
    let secret = random_word(50);
    transaction.defer(sql!(
        "INSERT INTO api_tokens (uuid, owner_uuid, secret_hash, created_at, expires_at)
         VALUES (?, ?, ?, ?, ?)",
        uuid,
        user_uuid,
        &secret_hash(&secret)[..],
        now(),
        expires_at
    ));
    secret
}

impl Store {
    /// Returns the new token's uuid and secret.
    pub(super) async fn issue_token(
        &self,
        user_uuid: &str,
        expires_at: Option<i64>,
    ) -> Result<(String, String)> {
        let uuid = self.new_uuid(ids::API_TOKEN);
        let mut transaction = self.db.write().await?;
        let secret = issue_token(&mut transaction, &uuid, user_uuid, expires_at);
        transaction.commit().await?;
        Ok((uuid, secret))
    }

    pub async fn revoke_token(&self, uuid: &str) -> Result<()> {
        if self.db.execute(sql!("DELETE FROM api_tokens WHERE uuid = ?", uuid)).await? == 0 {
            // What was given may be the token itself, so it is not quoted.
            return Err(Error::invalid("no API token has that uuid"));
        }
        tokio::time::sleep(TRUST).await;
        Ok(())
    }
}

impl Server {
    /// The process itself, which is no user: it can store blocks, and read those that it signs.
    pub(super) fn own_caller(&self) -> Caller {
        self.known_tokens.own.clone()
    }

    /// Takes a bare secret or `v2/<uuid>/<secret>`.
    pub async fn authenticate(&self, token: &str) -> Result<Caller> {
        let (uuid, secret) =
            token.strip_prefix("v2/").and_then(|rest| rest.split_once('/')).unzip();
        let caller = self.look_up(secret_hash(secret.unwrap_or(token))).await?;
        if uuid.is_some_and(|uuid| uuid != caller.token_uuid) {
            return Err(Error::unauthorized());
        }
        Ok(caller)
    }

    /// For a connection that outlives its request: fails once the token is revoked or has expired.
    pub async fn reauthenticate(&self, caller: &Caller) -> Result<()> {
        self.look_up(caller.secret_hash).await.map(drop)
    }

    async fn look_up(&self, secret_hash: SecretHash) -> Result<Caller> {
        if secret_hash == self.known_tokens.own.secret_hash {
            return Ok(self.own_caller());
        }
        let asked = Instant::now();
        if let Some((until, caller)) = self.known_tokens.recent.lock().get(&secret_hash)
            && asked < *until
        {
            return Ok(caller.clone());
        }
        let select = sql!(
            "SELECT uuid, owner_uuid, expires_at FROM api_tokens WHERE secret_hash = ?",
            &secret_hash[..]
        );
        let row = self.db.query().fetch_optional(select).await?.ok_or_else(Error::unauthorized)?;
        let left = row.get::<Option<i64>>(2)?.unwrap_or(i64::MAX).saturating_sub(now());
        let left = Duration::from_micros(left.try_into().map_err(|_| Error::unauthorized())?);
        let key = TokenKey::derive(&self.facts.signing_key, &secret_hash);
        let identity =
            Identity { token_uuid: row.get(0)?, user_uuid: row.get(1)?, key, secret_hash };
        let caller = Caller(Arc::new(identity));
        let mut known = self.known_tokens.recent.lock();
        known.retain(|_, (until, _)| asked < *until);
        known.insert(secret_hash, (asked + TRUST.min(left), caller.clone()));
        Ok(caller)
    }
}
