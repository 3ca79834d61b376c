-- The keys that a rollback to version ?1 retires or restores. See key_ownership.h.
WITH later AS MATERIALIZED (SELECT version, at, what LIKE 'rollback %' AS is_rollback FROM versions WHERE version > ?1),
-- The later versions at which a name passed to another tenant.
transfers(tenant, version, at) AS (
    SELECT name, version, at FROM later JOIN changes USING (version)
     WHERE kind = 'tenant' AND before IS NULL AND NOT is_rollback
    UNION ALL SELECT tenant, version, at FROM later JOIN keys ON revoked_at = -at
    UNION ALL SELECT tenant, version, at FROM later JOIN keys ON created_at = at WHERE is_rollback),
-- With min(), SQLite takes `at` from the row with the minimum.
first_transfers AS MATERIALIZED (
    SELECT tenant, at, min(version) FROM transfers
     WHERE EXISTS (SELECT 1 FROM objects WHERE kind = 'tenant' AND name = tenant) GROUP BY tenant),
retired AS MATERIALIZED (SELECT keys.* FROM keys JOIN first_transfers USING (tenant) WHERE revoked_at = -at)
SELECT id, tenant, hash, created_at, revoked_at FROM keys
 WHERE revoked_at IS NULL AND tenant IN (SELECT tenant FROM first_transfers)
   AND (tenant, hash) NOT IN (SELECT tenant, hash FROM retired)
UNION ALL
-- Not a key that is active again, or that an operator has revoked since.
SELECT retired.id, retired.tenant, hash, retired.created_at, retired.revoked_at
  FROM retired JOIN keys other USING (hash) GROUP BY retired.id
HAVING NOT max(other.revoked_at IS NULL OR (other.revoked_at > 0 AND other.revision > retired.revision))
