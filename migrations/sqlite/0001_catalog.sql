-- Times are microseconds since the Unix epoch.

CREATE TABLE store (
    cluster_id TEXT NOT NULL,
    signing_key BLOB NOT NULL,
    first_user TEXT NOT NULL,
    first_token TEXT NOT NULL,
    default_collection TEXT NOT NULL,
    -- Also written in the volume, so that a wrong one is noticed. Null until then.
    volume_id TEXT,
    -- In seconds, the most that any process has signed for: garbage collection waits this long.
    longest_signature_ttl BIGINT NOT NULL,
    collected_at BIGINT NOT NULL
);

CREATE TABLE users (
    uuid TEXT PRIMARY KEY,
    username TEXT NOT NULL UNIQUE,
    email TEXT NOT NULL,
    created_at BIGINT NOT NULL
);

CREATE TABLE api_tokens (
    uuid TEXT PRIMARY KEY,
    owner_uuid TEXT NOT NULL,
    secret_hash BLOB NOT NULL UNIQUE,
    created_at BIGINT NOT NULL,
    expires_at BIGINT
);

CREATE TABLE projects (
    uuid TEXT PRIMARY KEY,
    owner_uuid TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    modified_at BIGINT NOT NULL,
    modified_by_user_uuid TEXT NOT NULL,
    name TEXT,
    description TEXT,
    properties TEXT NOT NULL DEFAULT '{}',
    trash_at BIGINT,
    delete_at BIGINT,
    group_class TEXT NOT NULL
);
CREATE INDEX projects_by_name ON projects (owner_uuid, name);
CREATE INDEX projects_in_trash ON projects (trash_at) WHERE trash_at IS NOT NULL;

CREATE TABLE links (
    uuid TEXT PRIMARY KEY,
    owner_uuid TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    modified_at BIGINT NOT NULL,
    modified_by_user_uuid TEXT NOT NULL,
    name TEXT,
    properties TEXT NOT NULL DEFAULT '{}',
    link_class TEXT NOT NULL,
    head_uuid TEXT NOT NULL,
    tail_uuid TEXT
);
CREATE INDEX links_by_head ON links (head_uuid);
CREATE INDEX links_by_tail ON links (tail_uuid);
CREATE INDEX links_by_name ON links (link_class, name);

CREATE VIEW grants AS
SELECT tail_uuid AS user_uuid, head_uuid AS uuid,
    CAST(CASE name WHEN 'can_manage' THEN 3 WHEN 'can_write' THEN 2 ELSE 1 END AS BIGINT) AS level
FROM links WHERE link_class = 'permission';

CREATE TABLE collections (
    id INTEGER PRIMARY KEY,
    uuid TEXT NOT NULL UNIQUE,
    owner_uuid TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    modified_at BIGINT NOT NULL,
    modified_by_user_uuid TEXT NOT NULL,
    name TEXT,
    description TEXT,
    properties TEXT NOT NULL DEFAULT '{}',
    trash_at BIGINT,
    delete_at BIGINT,
    replication_desired BIGINT,
    storage_classes_desired TEXT NOT NULL DEFAULT '["default"]',
    preserve_version BIGINT NOT NULL DEFAULT 0,
    file_count BIGINT NOT NULL DEFAULT 0,
    file_size_total BIGINT NOT NULL DEFAULT 0,
    -- Null from an edit until somebody asks for it.
    portable_data_hash TEXT,
    tree_version BIGINT NOT NULL DEFAULT 0,
    -- The latest version that a hash names. Entries this old go to the history when they change.
    hashed_version BIGINT NOT NULL DEFAULT 0,
    -- The oldest version since which all removals are still known.
    horizon BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX collections_by_name ON collections (owner_uuid, name);
CREATE INDEX collections_by_owner ON collections (owner_uuid, uuid);

-- A row for each file and directory.
CREATE TABLE entries (
    collection BIGINT NOT NULL,
    path_key BLOB NOT NULL,
    version BIGINT NOT NULL,
    node BLOB NOT NULL,
    PRIMARY KEY (collection, path_key)
) WITHOUT ROWID;
CREATE INDEX entries_by_version ON entries (collection, version);

-- Former entries that a hash still names.
CREATE TABLE history (
    collection BIGINT NOT NULL,
    replaced_in BIGINT NOT NULL,
    path_key BLOB NOT NULL,
    version BIGINT NOT NULL,
    node BLOB NOT NULL,
    PRIMARY KEY (collection, replaced_in, path_key)
) WITHOUT ROWID;

-- The paths that one version removed, each followed by a zero byte.
CREATE TABLE removals (
    collection BIGINT NOT NULL,
    version BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    paths BLOB NOT NULL,
    PRIMARY KEY (collection, version)
) WITHOUT ROWID;

-- Every portable data hash that a client was told. The manifest is there if a client spelled it.
CREATE TABLE hashes (
    hash TEXT NOT NULL,
    collection BIGINT NOT NULL,
    version BIGINT NOT NULL,
    retired_at BIGINT,
    manifest TEXT,
    PRIMARY KEY (hash, collection)
);
CREATE INDEX hashes_by_collection ON hashes (collection, version);

-- No entry older than this version names the block, which bounds the search of a repack.
CREATE TABLE first_uses (
    md5 BLOB NOT NULL,
    collection BIGINT NOT NULL,
    version BIGINT NOT NULL,
    PRIMARY KEY (md5, collection)
) WITHOUT ROWID;

-- A null answer marks a fence.
CREATE TABLE idempotency_keys (
    collection BIGINT NOT NULL,
    name TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    refused TEXT,
    PRIMARY KEY (collection, name)
) WITHOUT ROWID;

CREATE TABLE blocks (
    md5 BLOB PRIMARY KEY,
    size BIGINT NOT NULL,
    crc BIGINT NOT NULL,
    stored_at BIGINT NOT NULL,
    -- Set if the block came with a commit and has not moved to the volume.
    bytes BLOB
);
CREATE INDEX blocks_to_move ON blocks (stored_at) WHERE bytes IS NOT NULL AND size > 16384;

-- The MD5 sums, end to end, of blocks that lost a reference while a signature may be about.
CREATE TABLE releases (
    created_at BIGINT NOT NULL,
    md5s BLOB NOT NULL
);

-- Events for clients, and notices between server processes.
CREATE TABLE notices (
    id INTEGER PRIMARY KEY,
    origin BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    topic TEXT NOT NULL,
    subject TEXT NOT NULL,
    owner_uuid TEXT NOT NULL,
    body TEXT NOT NULL
);
