-- Step 2 of the fleet's schema: attempts share only the cost of their input, and a repeat needs no retry header.

-- The part of a standing entry's `cost` that is not for output. Weights are in millionths.
CREATE FUNCTION tollgate.input_cost(e tollgate.entries, cost bigint, window_ms bigint) RETURNS bigint
LANGUAGE sql STABLE AS $$
    SELECT greatest($2 - ceil(sum(output_tokens) * e.output_weight * e.context_weight / 1000000000000), 0)::bigint
      FROM tollgate.entries
     WHERE call = e.call AND tenant || '' = e.tenant AND host + 0 = e.host AND
           outcome NOT IN ('granted', 'refunded') AND abs(admitted_at - e.admitted_at) <= window_ms
$$;

-- Apply a standalone host's rule for retries to all hosts' attempts in the retry group of `e`: up to three attempts
-- pay for the largest input once, and each for its own output. The order of replication does not matter.
CREATE OR REPLACE FUNCTION tollgate.correct_attempts(e tollgate.entries, window_ms bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    attempt record;
    keyed boolean := e.attempt_group <> e.digest;
    attempt_count int := 0;
    input_cost bigint;
    input_paid bigint := 0;
    ended_at bigint;
    completed boolean := false;
BEGIN
    FOR attempt IN
        WITH attempts AS (SELECT call, admitted_at FROM tollgate.entries
                           WHERE attempt_group = e.attempt_group AND attempt_group <> 0 AND at > e.at - 4 * window_ms AND
                                 tenant || '' = e.tenant AND digest = e.digest AND host <> 0 LIMIT 100)
        SELECT s.* FROM (SELECT call, min(admitted_at) AS admitted_at FROM attempts GROUP BY call) calls,
                        tollgate.standing_entry(e.tenant, call, admitted_at, window_ms) s
         WHERE (SELECT count(*) FROM attempts) < 100 ORDER BY admitted_at, call
    LOOP
        -- Without a key, a first attempt that overlaps the previous one is a separate call.
        IF attempt_count = 3 OR (attempt.last).admitted_at - ended_at > window_ms OR
           (NOT keyed AND (completed OR ((attempt.last).attempt = 1 AND (attempt.last).admitted_at < ended_at))) THEN
            attempt_count := 0;
            input_paid := 0;
        END IF;
        input_cost := tollgate.input_cost(attempt.last, attempt.cost, window_ms);
        IF (attempt.last).at >= e.at - window_ms THEN
            PERFORM tollgate.correct_call(attempt.last,
                                          least(attempt.cost - least(input_cost, input_paid), attempt.charged), window_ms);
        END IF;
        CONTINUE WHEN (attempt.last).outcome IN ('failed', 'rejected');
        attempt_count := attempt_count + 1;
        input_paid := greatest(input_paid, input_cost);
        ended_at := (attempt.last).at;
        completed := (attempt.last).outcome = 'completed';
    END LOOP;
END $$;

-- A host cannot know that a call without a key repeats one that was abandoned on another host, so it leaves the call
-- in no retry group. Move such calls into the group, whose id is their digest, whichever entry was replicated first.
CREATE FUNCTION tollgate.group_repeats(me int, after_seq bigint, window_ms bigint) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    e tollgate.entries;
    repeat tollgate.entries;
BEGIN
    FOR e IN SELECT * FROM tollgate.entries own
              WHERE host = me AND seq > after_seq AND digest <> 0 AND correction = 0 AND
                    (SELECT true FROM tollgate.entries
                      WHERE attempt_group = own.digest AND attempt_group <> 0 AND at > own.admitted_at - window_ms LIMIT 1)
              ORDER BY seq
    LOOP
        repeat := e;
        IF e.attempt_group = e.digest THEN
            -- Bounded, because a host that reconnects may be thousands of calls behind.
            SELECT * INTO repeat FROM (SELECT * FROM tollgate.entries
                                        WHERE hashtext(tenant) = hashtext(e.tenant) AND at >= e.at
                                        ORDER BY at LIMIT 1000) later
             WHERE tenant = e.tenant AND digest = e.digest AND host NOT IN (0, me) AND correction = 0 AND
                   admitted_at >= e.at ORDER BY at LIMIT 1;
        END IF;
        CONTINUE WHEN repeat.attempt_group IS DISTINCT FROM 0;
        PERFORM FROM tollgate.outboxes WHERE host = 0 FOR UPDATE;
        IF (SELECT outcome IN ('aborted', 'interrupted') AND host <> repeat.host AND at <= repeat.admitted_at
              FROM tollgate.entries
             WHERE attempt_group = e.digest AND attempt_group <> 0 AND tenant || '' = e.tenant AND host + 0 <> 0 AND
                   at > repeat.admitted_at - window_ms ORDER BY at DESC LIMIT 1) THEN
            UPDATE tollgate.entries SET attempt_group = digest, attempt = 2 WHERE host = repeat.host AND seq = repeat.seq;
        END IF;
    END LOOP;
END $$;

ALTER FUNCTION tollgate.compare RENAME TO correct_duplicates;

CREATE FUNCTION tollgate.compare(me int, window_ms bigint) RETURNS void LANGUAGE sql AS $$
    SELECT tollgate.group_repeats(me, compared, window_ms) FROM tollgate.outboxes WHERE host = me;
    SELECT tollgate.correct_duplicates(me, window_ms);
$$;
