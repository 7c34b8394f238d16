-- A session has ended once its row is gone, and then its claims and locks count for nothing.
CREATE TABLE token_sessions (
    id TEXT COLLATE "C" PRIMARY KEY,
    user_uuid TEXT COLLATE "C" NOT NULL,
    lease BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    epoch BIGINT NOT NULL
);

-- All that one owner claims of one token.
CREATE TABLE token_claims (
    -- A hash of the token's scope and name.
    token TEXT COLLATE "C" NOT NULL,
    session TEXT COLLATE "C" NOT NULL,
    owner BIGINT NOT NULL,
    collection TEXT COLLATE "C",
    claims BYTEA NOT NULL,
    PRIMARY KEY (token, session, owner)
);
CREATE INDEX token_claims_by_session ON token_claims (session);

CREATE TABLE webdav_locks (
    session TEXT COLLATE "C" PRIMARY KEY,
    collection TEXT COLLATE "C" NOT NULL,
    -- With a slash at each end, so that what lies beneath a path starts with it.
    path TEXT COLLATE "C" NOT NULL,
    shared BIGINT NOT NULL,
    deep BIGINT NOT NULL,
    -- The client's description of itself, as XML.
    owner BYTEA NOT NULL
);
CREATE INDEX webdav_locks_by_collection ON webdav_locks (collection);
