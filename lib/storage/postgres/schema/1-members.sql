-- Step 1 of the fleet's schema: hosts coming and going, and changes of policy.

CREATE FUNCTION tollgate.clock() RETURNS bigint LANGUAGE sql
RETURN (date_part('epoch', clock_timestamp()) * 1000)::bigint;

-- A host that has not reported for this long is silent.
CREATE FUNCTION tollgate.silence_ms() RETURNS bigint LANGUAGE sql IMMUTABLE RETURN 3000;

CREATE FUNCTION tollgate.count_hosts() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tollgate.fleet
       SET hosts = hosts + (new.state = 'active')::int - (old.state IS NOT DISTINCT FROM 'active')::int;
    RETURN NULL;
END $$;
CREATE TRIGGER joins AFTER INSERT ON tollgate.hosts FOR EACH ROW EXECUTE FUNCTION tollgate.count_hosts();
CREATE TRIGGER leaves AFTER UPDATE ON tollgate.hosts FOR EACH ROW WHEN (new.state <> old.state)
    EXECUTE FUNCTION tollgate.count_hosts();

-- Whether an agent is reporting with this ledger, other than one whose last exchange was `known_turn`. It takes
-- up to a second to tell. One exchange proves nothing: it may be the last of an agent that was killed.
CREATE FUNCTION tollgate.is_running(ledger_id text, known_turn bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    before tollgate.hosts;
BEGIN
    SELECT * INTO before FROM tollgate.hosts WHERE ledger = ledger_id AND turn > known_turn;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    WHILE (SELECT tollgate.clock() - seen_at BETWEEN 0 AND 1000 FROM tollgate.hosts WHERE id = before.id) LOOP
        PERFORM pg_sleep(0.05);
        IF (SELECT turn >= before.turn + 2 FROM tollgate.hosts WHERE id = before.id) THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END $$;

-- A host starts. `known_fleet` is null unless it has been a member. Errors of class TG are for its operator.
CREATE FUNCTION tollgate.enrol(host_name text, ledger_id text, own_secret text, known_fleet uuid, own_build text,
                               known_turn bigint)
RETURNS TABLE (host int, fleet uuid, secret text, hosts int, turn bigint) LANGUAGE plpgsql AS $$
DECLARE
    own tollgate.hosts;
BEGIN
    IF tollgate.is_running(ledger_id, known_turn) THEN
        RAISE SQLSTATE 'TG001' USING MESSAGE = 'this state directory is a copy of that of a host which is running; '
            'a new host needs an empty one, and a name of its own';
    END IF;
    PERFORM pg_advisory_xact_lock(hashtext('tollgate.hosts'));
    IF known_fleet <> (SELECT id FROM tollgate.fleet) THEN
        RAISE SQLSTATE 'TG001' USING MESSAGE = 'this state directory is a member of another fleet; '
            'check the URI, or remove fleet.db from it to join this one';
    END IF;
    SELECT * INTO own FROM tollgate.hosts WHERE ledger = ledger_id;
    IF own.state = 'active' AND own.name <> host_name THEN
        RAISE SQLSTATE 'TG001' USING MESSAGE = format('this state directory is that of host %s; '
            'a new host needs an empty one, and a host is renamed after `tollctl drain`', own.name);
    END IF;
    IF own.state IS DISTINCT FROM 'active' AND
       EXISTS (SELECT FROM tollgate.hosts WHERE name = host_name AND (state = 'active' OR id = 0)) THEN
        RAISE SQLSTATE 'TG001' USING MESSAGE = format('the fleet has a host named %1$s; choose another '
            '--host-name or, if that host is gone, run `tollctl fleet write-off %1$s` on another', host_name);
    END IF;
    INSERT INTO tollgate.hosts AS h (name, ledger, state, build, seen_at)
    VALUES (host_name, ledger_id, 'active', own_build, tollgate.clock())
    ON CONFLICT (ledger) DO UPDATE -- with a gap in the turns, which shuts out an agent that still runs
       SET name = host_name, state = 'active', build = own_build, turn = h.turn + 4294967296
    RETURNING * INTO own;
    INSERT INTO tollgate.outboxes (host) VALUES (own.id) ON CONFLICT DO NOTHING;
    UPDATE tollgate.fleet f SET secret = own_secret WHERE f.secret IS NULL;
    RETURN QUERY SELECT own.id, f.id, f.secret, f.hosts, own.turn FROM tollgate.fleet f;
END $$;

-- For `tollctl fleet leases`, and for people. `leased` is quota that is neither reported as used, nor free.
CREATE VIEW tollgate.holdings AS
SELECT h.name AS host, tenant, l.period_end AS ends_at, greatest(ceiling - greatest(spent, b.used), 0) AS leased,
       held, flight AS places, round((requests).share::numeric, 3) AS request_share,
       round((tokens).share::numeric, 3) AS token_share
  FROM tollgate.leases l LEFT JOIN tollgate.balances b USING (tenant, period_start, host)
  JOIN tollgate.hosts h ON h.id = l.host
 WHERE h.state = 'active' AND l.period_end > (SELECT tollgate.clock());

-- For `tollctl status`, and for people.
CREATE VIEW tollgate.members AS
SELECT h.name,
       CASE WHEN h.state = 'active' AND h.seen_at < now.ms - tollgate.silence_ms() THEN 'silent' ELSE h.state END AS state,
       h.build, h.seen_at, h.policy_version, o.entries, h.unsent,
       CASE WHEN h.state = 'active' AND h.sent_until > 0 THEN greatest(now.ms - h.sent_until, 0) END AS lag_ms,
       h.skew_ms, coalesce(l.leases, 0) AS leases, coalesce(l.leased, 0) AS leased, h.trouble AS error
  FROM tollgate.hosts h
  JOIN tollgate.outboxes o ON o.host = h.id
 CROSS JOIN tollgate.clock() AS now (ms)
  LEFT JOIN (SELECT host, count(*) AS leases, sum(leased) AS leased FROM tollgate.holdings GROUP BY 1) l
    ON l.host = h.name AND h.state = 'active'
 WHERE h.id > 0;

-- Free what a silent host had leased. What it had reported as used stays used.
CREATE FUNCTION tollgate.write_off(host_name text)
RETURNS TABLE (leases bigint, leased numeric, unsent bigint) LANGUAGE plpgsql AS $$
DECLARE
    gone tollgate.hosts;
BEGIN
    SELECT * INTO gone FROM tollgate.hosts WHERE name = host_name AND state = 'active' FOR UPDATE;
    IF NOT FOUND THEN
        RAISE SQLSTATE 'TG001' USING MESSAGE =
            format('the fleet has no active host named %s (`tollctl status` lists them)', host_name);
    ELSIF gone.seen_at >= tollgate.clock() - tollgate.silence_ms() THEN
        RAISE SQLSTATE 'TG001' USING MESSAGE =
            format('host %s is reporting; to retire it, run `tollctl drain` there', host_name);
    END IF;
    RETURN QUERY SELECT m.leases, m.leased, m.unsent FROM tollgate.members m
                  WHERE m.name = host_name AND m.state = 'silent';
    UPDATE tollgate.leases SET ceiling = spent, held = 0, wanting = false WHERE host = gone.id;
    -- A step that it claimed and never reported would stay barred to the others. A key is an id, an id and a
    -- step, or `refund` or `level` and a number, whose terms are the id.
    DELETE FROM tollgate.claims c WHERE host = gone.id AND NOT EXISTS (
        SELECT FROM tollgate.journal j
         WHERE j.kind = 'compensation' AND j.host = gone.id AND
               j.name = CASE WHEN c.key ~ '^(refund|level) \d+$' THEN c.terms ELSE split_part(c.key, ' ', 1) END AND
               (c.key !~ ' ' OR j.action = ANY (CASE WHEN c.key ~ '^level \d+$' THEN '{done}'::text[]
                                                     WHEN c.terms = 'revoke' THEN '{revoking,revoked}'
                                                     ELSE '{running}' END)));
    UPDATE tollgate.hosts SET state = 'written_off' WHERE id = gone.id;
END $$;

-- Claim a key, or learn who has. `host` is null if that is the caller.
CREATE FUNCTION tollgate.claim(me int, wanted text, own_terms text) RETURNS TABLE (host text, terms text)
LANGUAGE sql AS $$
    INSERT INTO tollgate.claims VALUES (wanted, me, own_terms) ON CONFLICT DO NOTHING;
    SELECT CASE WHEN h.id <> me THEN h.name END, c.terms
      FROM tollgate.claims c JOIN tollgate.hosts h ON h.id = c.host WHERE c.key = wanted;
$$;

-- Add rows of policy.db, unless the fleet has moved on from the version or the revision that they follow.
CREATE FUNCTION tollgate.publish(after_version bigint, new_versions json, new_changes json,
                                 after_revision bigint, new_keys json) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    head tollgate.fleet;
BEGIN
    SELECT * INTO head FROM tollgate.fleet FOR UPDATE;
    IF (json_array_length(new_versions) > 0 AND after_version <> head.policy_version) OR
       (json_array_length(new_keys) > 0 AND after_revision <> head.key_revision) THEN
        RETURN false;
    END IF;
    INSERT INTO tollgate.versions SELECT * FROM json_populate_recordset(NULL::tollgate.versions, new_versions);
    INSERT INTO tollgate.changes SELECT * FROM json_populate_recordset(NULL::tollgate.changes, new_changes);
    -- A host that joins brings all its keys: one that the fleet knows stays as it is, unless it is revoked.
    INSERT INTO tollgate.keys AS old (id, tenant, hash, created_at, revoked_at, revision)
    SELECT id, tenant, hash, created_at, revoked_at, greatest(revision, head.key_revision + 1)
      FROM json_populate_recordset(NULL::tollgate.keys, new_keys) new
     WHERE NOT EXISTS (SELECT FROM tollgate.keys k WHERE k.hash = new.hash AND k.id <> new.id AND
                       new.revoked_at IS NULL AND (k.revoked_at IS NULL OR new.revision <= k.revision))
    ON CONFLICT (id) DO UPDATE SET revoked_at = excluded.revoked_at, revision = excluded.revision
        WHERE old.revoked_at IS NULL AND excluded.revoked_at IS NOT NULL;
    UPDATE tollgate.fleet SET policy_version = (SELECT coalesce(max(version), 0) FROM tollgate.versions),
                              key_revision = (SELECT coalesce(max(revision), 0) FROM tollgate.keys);
    RETURN true;
END $$;
