-- A session has ended once its row is gone, and then its claims and locks count for nothing.
CREATE TABLE token_sessions (
    id TEXT PRIMARY KEY,
    user_uuid TEXT NOT NULL,
    lease INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    epoch INTEGER NOT NULL
) WITHOUT ROWID;

-- All that one owner claims of one token.
CREATE TABLE token_claims (
    -- A hash of the token's scope and name.
    token TEXT NOT NULL,
    session TEXT NOT NULL,
    owner INTEGER NOT NULL,
    collection TEXT,
    claims BLOB NOT NULL,
    PRIMARY KEY (token, session, owner)
) WITHOUT ROWID;
CREATE INDEX token_claims_by_session ON token_claims (session);

CREATE TABLE webdav_locks (
    session TEXT PRIMARY KEY,
    collection TEXT NOT NULL,
    -- With a slash at each end, so that what lies beneath a path starts with it.
    path TEXT NOT NULL,
    shared INTEGER NOT NULL,
    deep INTEGER NOT NULL,
    -- The client's description of itself, as XML.
    owner BLOB NOT NULL
) WITHOUT ROWID;
CREATE INDEX webdav_locks_by_collection ON webdav_locks (collection);
