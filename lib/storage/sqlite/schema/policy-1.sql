CREATE TABLE objects (kind TEXT, name TEXT, fields TEXT NOT NULL, PRIMARY KEY (kind, name)) WITHOUT ROWID;
CREATE TABLE versions (version INTEGER PRIMARY KEY, at INTEGER, who TEXT, what TEXT, changes INTEGER);
CREATE TABLE changes (version INTEGER, kind TEXT, name TEXT, before TEXT, after TEXT);
CREATE INDEX changes_by_version ON changes (version);
CREATE TABLE keys (id TEXT PRIMARY KEY, tenant TEXT NOT NULL, hash TEXT NOT NULL, created_at INTEGER,  revoked_at INTEGER);
