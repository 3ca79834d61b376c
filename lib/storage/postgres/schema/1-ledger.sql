-- Step 1 of the fleet's schema: taking in what hosts send, retries that crossed hosts, and retention.

CREATE VIEW tollgate.grants AS
SELECT call, tenant, period_start, period_end, granted, correction FROM tollgate.entries
 WHERE outcome IN ('granted', 'refunded')
UNION ALL
SELECT call, tenant, period_start, period_end, granted, correction FROM tollgate.old_grants;

CREATE FUNCTION tollgate.add_to_balances(me int, after_seq bigint) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    any_revocation boolean;
BEGIN
    WITH sums AS (
        SELECT tenant, period_start, min(period_end) AS period_end, sum(charged) AS charged, sum(granted) AS granted,
               bool_or(granted <> 0 AND correction = 1) AS revokes
          FROM tollgate.entries WHERE host = me AND seq > after_seq GROUP BY 1, 2),
    added AS (
        INSERT INTO tollgate.balances AS b SELECT tenant, period_start, me, period_end, charged, granted FROM sums
        ON CONFLICT (tenant, period_start, host) DO UPDATE
           SET period_end = least(b.period_end, excluded.period_end), used = b.used + excluded.used,
               granted = b.granted + excluded.granted)
    SELECT bool_or(revokes) INTO any_revocation FROM sums;
    IF any_revocation AND me <> 0 THEN
        PERFORM tollgate.revoke_once(me, after_seq);
    END IF;
END $$;

-- However many hosts revoke a grant, as one that leaves does with its own, corrections of host 0 keep the sum at
-- nothing. They are in the transaction that brings the host's entries, so nobody sees it taken back twice.
CREATE FUNCTION tollgate.revoke_once(me int, after_seq bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    last bigint;
    d record;
    fix tollgate.entries;
    made bigint := 0;
BEGIN
    SELECT entries INTO last FROM tollgate.outboxes WHERE host = 0 FOR UPDATE;
    FOR d IN SELECT DISTINCT ON (call, tenant, period_start) e AS entry, net.granted
               FROM tollgate.entries e,
                    LATERAL (SELECT sum(granted) AS granted FROM tollgate.grants
                              WHERE call = e.call AND tenant = e.tenant AND period_start = e.period_start) net
              WHERE host = me AND seq > after_seq AND correction = 1 AND e.granted <> 0 AND net.granted <> 0 LOOP
        made := made + 1;
        fix := d.entry;
        SELECT 0, last + made, 1, -d.granted INTO fix.host, fix.seq, fix.correction, fix.granted;
        INSERT INTO tollgate.entries SELECT fix.*;
    END LOOP;
    UPDATE tollgate.outboxes SET entries = last + made WHERE host = 0;
    PERFORM tollgate.add_to_balances(0, last);
END $$;

-- What a host had rolled up before it joined. Each row has the `period_end` too.
CREATE FUNCTION tollgate.take_rollups(rows json) RETURNS void LANGUAGE sql AS $$
    INSERT INTO tollgate.rollups SELECT * FROM json_populate_recordset(NULL::tollgate.rollups, rows);
    INSERT INTO tollgate.balances AS b
    SELECT tenant, period_start, host, min(period_end), sum(charged), sum(granted)
      FROM json_to_recordset(rows) AS (tenant text, period_start bigint, host int, period_end bigint,
                                       charged bigint, granted bigint)
     GROUP BY 1, 2, 3
    ON CONFLICT (tenant, period_start, host) DO UPDATE
       SET used = b.used + excluded.used, granted = b.granted + excluded.granted;
$$;

-- Add a correction of host 0 so that a call's entries add up to those of one host, but for what is `due`.
CREATE FUNCTION tollgate.correct_call(chosen tollgate.entries, due bigint, window_ms bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    d record;
    fix tollgate.entries := chosen;
BEGIN
    fix.repeated := NULL;
    UPDATE tollgate.entries SET repeated = host <> chosen.host
     WHERE call = chosen.call AND tenant || '' = chosen.tenant AND outcome NOT IN ('granted', 'refunded') AND
           abs(admitted_at - chosen.admitted_at) <= window_ms AND correction = 0 AND
           (repeated IS TRUE) <> (host <> chosen.host);
    FOR d IN SELECT period_start, min(period_end) AS period_end,
                    -coalesce(sum(input_tokens) FILTER (WHERE host <> chosen.host), 0) AS input_tokens,
                    -coalesce(sum(cached_tokens) FILTER (WHERE host <> chosen.host), 0) AS cached_tokens,
                    -coalesce(sum(output_tokens) FILTER (WHERE host <> chosen.host), 0) AS output_tokens,
                    -coalesce(sum(cost) FILTER (WHERE host <> chosen.host), 0) AS cost,
                    CASE WHEN period_start = chosen.period_start THEN due ELSE 0 END - sum(charged) AS charged
               FROM tollgate.entries
              WHERE call = chosen.call AND tenant || '' = chosen.tenant AND outcome NOT IN ('granted', 'refunded') AND
                    abs(admitted_at - chosen.admitted_at) <= window_ms
              GROUP BY period_start LOOP
        CONTINUE WHEN d.charged = 0 AND d.cost = 0;
        UPDATE tollgate.outboxes SET entries = entries + 1 WHERE host = 0 RETURNING entries INTO fix.seq;
        SELECT 0, 1, greatest(tollgate.clock(), chosen.at), d.period_start, d.period_end, d.input_tokens,
               d.cached_tokens, d.output_tokens, d.cost, d.charged
          INTO fix.host, fix.correction, fix.at, fix.period_start, fix.period_end, fix.input_tokens,
               fix.cached_tokens, fix.output_tokens, fix.cost, fix.charged;
        INSERT INTO tollgate.entries SELECT fix.*;
        PERFORM tollgate.add_to_balances(0, fix.seq - 1);
    END LOOP;
END $$;

-- A call that several hosts have charged counts as the first of them to settle it did. This is that host's last
-- entry for it, and the sums of its entries.
CREATE FUNCTION tollgate.standing_entry(whose text, id text, near bigint, window_ms bigint,
                                        OUT last tollgate.entries, OUT cost bigint, OUT charged bigint)
LANGUAGE sql STABLE AS $$
    SELECT * FROM (SELECT (array_agg(e ORDER BY seq DESC))[1] AS last, sum(e.cost)::bigint, sum(e.charged)::bigint
                     FROM tollgate.entries e
                    WHERE call = id COLLATE "C" AND tenant || '' = whose AND host <> 0 AND
                          outcome NOT IN ('granted', 'refunded') AND abs(admitted_at - near) <= window_ms
                    GROUP BY host) each_host
     ORDER BY (last).provisional, (last).at, (last).host LIMIT 1
$$;

-- Apply a lone host's rule for retries to the attempts that all hosts have made at one piece of work. It gives
-- the same result whatever the order in which their entries came.
CREATE FUNCTION tollgate.correct_attempts(e tollgate.entries, window_ms bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    attempt record;
    keyed boolean := e.attempt_group <> e.digest;
    count int := 0;
    costliest bigint := 0;
    ended_at bigint;
    completed boolean := false;
BEGIN
    FOR attempt IN
        WITH made AS (SELECT call, admitted_at FROM tollgate.entries
                       WHERE attempt_group = e.attempt_group AND attempt_group <> 0 AND at > e.at - 4 * window_ms AND
                             tenant || '' = e.tenant AND digest = e.digest AND host <> 0 LIMIT 100)
        SELECT s.* FROM (SELECT call, min(admitted_at) AS admitted_at FROM made GROUP BY call) calls,
                        tollgate.standing_entry(e.tenant, call, admitted_at, window_ms) s
         WHERE (SELECT count(*) FROM made) < 100 ORDER BY admitted_at, call
    LOOP
        IF count = 3 OR (attempt.last).admitted_at - ended_at > window_ms OR
           (NOT keyed AND (completed OR (attempt.last).attempt = 1)) THEN
            count := 0;
            costliest := 0;
        END IF;
        IF (attempt.last).at >= e.at - window_ms THEN
            PERFORM tollgate.correct_call(attempt.last, least(greatest(attempt.cost - costliest, 0), attempt.charged),
                                          window_ms);
        END IF;
        CONTINUE WHEN (attempt.last).outcome IN ('failed', 'rejected');
        count := count + 1;
        costliest := greatest(costliest, attempt.cost);
        ended_at := (attempt.last).at;
        completed := (attempt.last).outcome = 'completed';
    END LOOP;
END $$;

-- Compare a host's new entries with those of the others. It follows their commit, so that of two hosts that
-- send at once, at least one sees the entries of both.
CREATE FUNCTION tollgate.compare(me int, window_ms bigint) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    box tollgate.outboxes;
    e tollgate.entries;
    standing record;
BEGIN
    SELECT * INTO box FROM tollgate.outboxes WHERE host = me FOR UPDATE;
    FOR e IN SELECT * FROM tollgate.entries own
              WHERE host = me AND seq > box.compared AND outcome NOT IN ('granted', 'refunded') AND
                    ((SELECT true FROM tollgate.entries
                       WHERE call = own.call AND outcome NOT IN ('granted', 'refunded') AND host + 0 <> me AND
                             tenant || '' = own.tenant LIMIT 1) OR
                     (attempt_group <> 0 AND
                      (SELECT true FROM tollgate.entries
                        WHERE attempt_group = own.attempt_group AND attempt_group <> 0 AND host + 0 <> me AND
                              at + 0 > own.admitted_at - window_ms LIMIT 1)))
    LOOP
        PERFORM FROM tollgate.outboxes WHERE host = 0 FOR UPDATE;
        standing := tollgate.standing_entry(e.tenant, e.call, e.admitted_at, window_ms);
        IF (standing.last).attempt_group = 0 THEN
            PERFORM tollgate.correct_call(standing.last, standing.charged, window_ms);
        ELSE
            PERFORM tollgate.correct_attempts(standing.last, window_ms);
        END IF;
    END LOOP;
    UPDATE tollgate.outboxes SET compared = entries WHERE host = me;
END $$;

-- Roll up some of a host's entries that are past retention. Returns how many.
CREATE FUNCTION tollgate.roll_up(whose int, cutoff bigint) RETURNS bigint LANGUAGE sql AS $$
    WITH gone AS (
        DELETE FROM tollgate.entries
         WHERE host = whose AND at + 0 < cutoff AND
               seq < (SELECT seq + 16384 FROM (SELECT seq, at FROM tollgate.entries WHERE host = whose
                                                ORDER BY seq LIMIT 1) oldest WHERE at < cutoff)
        RETURNING *),
    kept AS (
        INSERT INTO tollgate.old_grants
        SELECT call, tenant, period_start, period_end, granted, correction FROM gone WHERE granted <> 0),
    added AS (
        INSERT INTO tollgate.rollups AS r
        SELECT whose, admitted_at / 86400000 * 86400000, tenant, period_start, coalesce(key_id, ''),
               coalesce(model, ''), coalesce(type, ''), outcome, count(*),
               count(*) FILTER (WHERE correction = 0 AND repeated IS NOT TRUE), sum(input_tokens),
               sum(cached_tokens), sum(output_tokens), sum(cost), sum(charged), sum(granted)
          FROM gone GROUP BY 2, 3, 4, 5, 6, 7, 8
        ON CONFLICT ON CONSTRAINT rollups_pkey DO UPDATE
           SET entries = r.entries + excluded.entries, calls = r.calls + excluded.calls,
               input_tokens = r.input_tokens + excluded.input_tokens,
               cached_tokens = r.cached_tokens + excluded.cached_tokens,
               output_tokens = r.output_tokens + excluded.output_tokens, cost = r.cost + excluded.cost,
               charged = r.charged + excluded.charged, granted = r.granted + excluded.granted)
    SELECT count(*) FROM gone
$$;

-- Each host looks after its own rows, and one after those that are nobody's. Returns whether more is due.
CREATE FUNCTION tollgate.tidy(me int, retention_ms bigint) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    cutoff bigint := tollgate.clock() - retention_ms;
    caretaker boolean := me = (SELECT min(id) FROM tollgate.hosts
                                WHERE state = 'active' AND seen_at > tollgate.clock() - 60000);
    box tollgate.outboxes;
    rolled bigint := 0;
BEGIN
    FOR box IN SELECT o.* FROM tollgate.outboxes o JOIN tollgate.hosts h ON h.id = o.host
                WHERE h.id = me OR (caretaker AND h.state <> 'active') LOOP
        rolled := rolled + tollgate.roll_up(box.host, cutoff);
        DELETE FROM tollgate.refused_calls WHERE host = box.host AND seq <= box.refused_calls - 262144;
        DELETE FROM tollgate.refused_calls WHERE host = box.host AND at + 0 < cutoff AND
               seq < (SELECT min(seq) + 4096 FROM tollgate.refused_calls WHERE host = box.host);
    END LOOP;
    IF caretaker THEN
        DELETE FROM tollgate.refusals WHERE minute < cutoff - 60000;
        DELETE FROM tollgate.journal WHERE kind = 'period' AND at < cutoff;
        DELETE FROM tollgate.leases WHERE period_end < tollgate.clock() - 86400000 AND
                                          host IN (SELECT id FROM tollgate.hosts WHERE state <> 'active');
    END IF;
    RETURN rolled > 0;
END $$;

-- The last two periods in which a tenant has entries, with the other hosts' part in them: for `only_tenant`, or
-- if that is null for the next few hundred after `after_tenant`.
CREATE FUNCTION tollgate.last_periods(me int, only_tenant text, after_tenant text)
RETURNS TABLE (tenant text, period_start bigint, period_end bigint, used numeric, granted numeric)
LANGUAGE sql STABLE SET enable_seqscan = off SET jit = off AS $$
    WITH RECURSIVE names (name) AS (
        SELECT coalesce(only_tenant COLLATE "C",
                        (SELECT min(tenant) FROM tollgate.balances WHERE tenant > after_tenant COLLATE "C"))
        UNION ALL
        SELECT (SELECT min(tenant) FROM tollgate.balances WHERE tenant > name)
          FROM names WHERE name IS NOT NULL AND only_tenant IS NULL)
    SELECT name, periods.* FROM (SELECT name FROM names LIMIT 512) page, LATERAL (
        SELECT period_start, min(period_end), coalesce(sum(used) FILTER (WHERE host <> me), 0),
               coalesce(sum(granted) FILTER (WHERE host <> me), 0)
          FROM tollgate.balances WHERE tenant = name AND period_start <= (SELECT tollgate.clock())
         GROUP BY 1 ORDER BY 1 DESC LIMIT 2) periods
     ORDER BY 1, 2 DESC
$$;

-- A host that joins brings compensations whose ids it had no fleet to claim in.
CREATE FUNCTION tollgate.claim_noted() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tollgate.claims
    VALUES (new.name || CASE new.action WHEN 'running' THEN ' start' ELSE '' END, new.host,
            CASE new.action WHEN 'running' THEN 'apply' ELSE new.detail END)
    ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;
CREATE TRIGGER claims AFTER INSERT ON tollgate.journal FOR EACH ROW
    WHEN (new.kind = 'compensation' AND new.action IN ('scheduled', 'running'))
    EXECUTE FUNCTION tollgate.claim_noted();

-- Each host reads the compensations again when there is a new note of one, or a host's claims have been freed.
CREATE FUNCTION tollgate.turn_docket() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tollgate.fleet SET docket = docket + 1;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER docket AFTER INSERT ON tollgate.journal INITIALLY DEFERRED FOR EACH ROW
    WHEN (new.kind = 'compensation') EXECUTE FUNCTION tollgate.turn_docket();
CREATE TRIGGER docket AFTER UPDATE ON tollgate.hosts FOR EACH ROW
    WHEN (new.state = 'written_off' AND old.state <> new.state) EXECUTE FUNCTION tollgate.turn_docket();
