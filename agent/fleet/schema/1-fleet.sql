-- Step 1 of fleet.db. A released step is never edited.
CREATE TABLE membership (one INTEGER PRIMARY KEY, fleet TEXT, secret TEXT, hosts INTEGER, sent INTEGER,
  drained INTEGER, turn INTEGER);
CREATE TABLE leases (tenant TEXT, period_start INTEGER, period_end INTEGER, quota INTEGER, flight INTEGER,
  request_share INTEGER, token_share INTEGER, used_elsewhere INTEGER, granted_elsewhere INTEGER,
  PRIMARY KEY (tenant, period_start)) WITHOUT ROWID;
