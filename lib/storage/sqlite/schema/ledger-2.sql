-- No statement reads `entries`, so the migration time does not depend on the size of the ledger.
ALTER TABLE ledger ADD COLUMN folded INTEGER NOT NULL DEFAULT 0;
ALTER TABLE ledger ADD COLUMN trusted_at INTEGER NOT NULL DEFAULT 0;
UPDATE ledger SET trusted_at = 1000 * strftime('%s');
CREATE TABLE folios (segment INTEGER, tenant TEXT, abstracted INTEGER, abstract BLOB, rest BLOB,
  entries BLOB, UNIQUE (segment, tenant));
CREATE TABLE folded_segments (segment INTEGER PRIMARY KEY, first_at INTEGER, last_at INTEGER);

ALTER TABLE refusals ADD COLUMN first_at INTEGER;
ALTER TABLE refusals ADD COLUMN last_at INTEGER;
ALTER TABLE refusals ADD COLUMN seq INTEGER;
CREATE INDEX refusals_by_seq ON refusals (seq) WHERE seq IS NOT NULL;
ALTER TABLE ledger ADD COLUMN refusals_seq INTEGER NOT NULL DEFAULT 0;

CREATE TABLE refused_calls (seq INTEGER PRIMARY KEY AUTOINCREMENT, call TEXT, tenant TEXT, key_id TEXT,
  model TEXT, requested_model TEXT, type TEXT, session TEXT, task TEXT, parent TEXT, trace TEXT,
  code TEXT, scope TEXT, dimension TEXT, at INTEGER, cost INTEGER, depth INTEGER, digest INTEGER);
CREATE INDEX refused_by_tenant ON refused_calls (tenant, at);
CREATE INDEX refused_by_call ON refused_calls (call);
CREATE INDEX refused_by_session ON refused_calls (session) WHERE session IS NOT NULL;
CREATE INDEX refused_by_task ON refused_calls (task) WHERE task IS NOT NULL;
CREATE INDEX refused_by_trace ON refused_calls (trace) WHERE trace IS NOT NULL;

CREATE TABLE journal (seq INTEGER PRIMARY KEY AUTOINCREMENT, at INTEGER, kind TEXT, name TEXT,
  action TEXT, who TEXT, why TEXT, detail TEXT);
CREATE INDEX journal_by_name ON journal (kind, name);
CREATE INDEX periods_by_time ON journal (at) WHERE kind = 'period';

CREATE TABLE runs (run INTEGER PRIMARY KEY, compensation TEXT, revokes INTEGER, outcome TEXT,
  size INTEGER, applied INTEGER, UNIQUE (compensation, revokes));
CREATE TABLE shares (run INTEGER, tenant TEXT, position INTEGER, amount INTEGER, period_start INTEGER,
  period_end INTEGER, PRIMARY KEY (run, tenant, position)) WITHOUT ROWID;

CREATE TABLE open_periods (period_end INTEGER, tenant TEXT, period_start INTEGER,
  PRIMARY KEY (period_end, tenant, period_start)) WITHOUT ROWID;
INSERT INTO open_periods SELECT period_end, tenant, period_start FROM balances
  WHERE period_end > 1000 * strftime('%s');
CREATE TRIGGER period_opens AFTER INSERT ON balances BEGIN
  INSERT INTO open_periods VALUES (new.period_end, new.tenant, new.period_start); END;
