CREATE TABLE ledger (
  host TEXT NOT NULL, secret BLOB NOT NULL, indexed INTEGER NOT NULL, balanced INTEGER NOT NULL, rolled_up INTEGER NOT NULL);
INSERT INTO ledger VALUES (lower(hex(randomblob(8))), randomblob(16), 0, 0, 0);

CREATE TABLE entries (seq INTEGER PRIMARY KEY, call TEXT, tenant TEXT, key_id TEXT, model TEXT,
  requested_model TEXT, type TEXT, session TEXT, task TEXT, parent TEXT, trace TEXT, outcome TEXT,
  at INTEGER, admitted_at INTEGER, period_start INTEGER, period_end INTEGER,
  input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
  input_weight INTEGER, cached_weight INTEGER, output_weight INTEGER, context_weight INTEGER,
  cost INTEGER, charged INTEGER, granted INTEGER, correction INTEGER, provisional INTEGER,
  estimated INTEGER, lowered INTEGER, depth INTEGER, attempt_group INTEGER, attempt INTEGER, digest INTEGER);

CREATE TABLE marks (seq INTEGER PRIMARY KEY, kind INTEGER, name TEXT, at INTEGER, expires INTEGER,
  v0 INTEGER, v1 INTEGER, v2 INTEGER, v3 INTEGER, v4 INTEGER);

CREATE TABLE refusals (minute INTEGER, tenant TEXT, model TEXT, code TEXT, scope TEXT, dimension TEXT,
  mode TEXT, count INTEGER, cost INTEGER,
  PRIMARY KEY (minute, tenant, model, code, scope, dimension, mode)) WITHOUT ROWID;

CREATE TABLE segments (segment INTEGER PRIMARY KEY, last_at INTEGER);
CREATE INDEX segments_by_time ON segments (last_at);
CREATE TABLE entry_ids (segment INTEGER, hash INTEGER, seq INTEGER, PRIMARY KEY (segment, hash, seq)) WITHOUT ROWID;

CREATE TABLE balances (tenant TEXT, period_start INTEGER, period_end INTEGER, first_at INTEGER,
  used INTEGER, granted INTEGER, PRIMARY KEY (tenant, period_start DESC)) WITHOUT ROWID;

CREATE TABLE rollups (day INTEGER, tenant TEXT, period_start INTEGER, key_id TEXT, model TEXT, type TEXT,
  outcome TEXT, entries INTEGER, calls INTEGER, input_tokens INTEGER, cached_tokens INTEGER,
  output_tokens INTEGER, cost INTEGER, charged INTEGER, granted INTEGER,
  PRIMARY KEY (day, tenant, period_start, key_id, model, type, outcome)) WITHOUT ROWID;
