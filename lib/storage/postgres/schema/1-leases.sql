-- Step 1 of the fleet's schema: the rules of leasing. agent/admission/lease.h says what the members of an ask
-- and of a grant mean. An exchange is one statement, so no lock is held while the network is waited for.

CREATE TYPE tollgate.count_ask AS (cap bigint, used bigint, have bigint, first bigint, need bigint, want bigint);
CREATE TYPE tollgate.rate_ask AS (
    burst float8, rate float8, demand float8, taken float8, owed float8, held float8, usual float8, pressed boolean,
    first float8, need float8, want float8
);
CREATE TYPE tollgate.ask AS (
    tenant text COLLATE "C", kind text, idle boolean, at bigint, period_start bigint, period_end bigint,
    unit_ms bigint, spent bigint,
    quota tollgate.count_ask, flight tollgate.count_ask, requests tollgate.rate_ask, tokens tollgate.rate_ask
);

CREATE TYPE tollgate.rate_grant AS (
    share float8, credit float8, paid bigint, level float8, doubt float8, unmet float8, claim float8,
    pool tollgate.bucket
);
-- Sums over the other hosts' portions. `claimed` is what those that refuse calls have taken since they reported.
CREATE TYPE tollgate.others AS (share float8, credit float8, demand float8, unmet float8, held float8, claimed float8);
CREATE TYPE tollgate.grant AS (
    period_start bigint, period_end bigint, used bigint, granted bigint, held bigint, unreported bigint,
    quota bigint, flight bigint, requests tollgate.rate_grant, tokens tollgate.rate_grant,
    unmet boolean, crowded boolean, closed boolean
);

-- The fleet's period at the time of an ask. Hosts could differ after an edit of the calendar, since a period
-- that is in use runs to its end, and each knows only its own use.
CREATE FUNCTION tollgate.period_of(a tollgate.ask, OUT starts bigint, OUT ends bigint) LANGUAGE plpgsql AS $$
BEGIN
    SELECT period_start, period_end INTO starts, ends
      FROM (SELECT period_start, period_end FROM tollgate.leases
             WHERE tenant = a.tenant AND period_start <= a.at AND period_end > period_start AND ceiling > 0
            UNION ALL
            SELECT period_start, period_end FROM tollgate.balances
             WHERE tenant = a.tenant AND period_start = (SELECT max(period_start) FROM tollgate.balances
                                                          WHERE tenant = a.tenant AND period_start <= a.at)) known
     ORDER BY period_start DESC, period_end LIMIT 1;
    IF starts IS NULL OR ends <= a.at THEN
        starts := greatest(a.period_start, ends);
        ends := a.period_end;
    ELSIF starts = a.period_start THEN
        ends := least(ends, a.period_end);
    ELSIF ends > a.period_end AND ends - starts > a.unit_ms * 3 / 2 THEN -- a shorter unit starts at once
        starts := a.period_start;
        ends := a.period_end;
    END IF;
END $$;

-- What the other hosts have of a period's quota. One that was last seen before `horizon` is silent.
CREATE FUNCTION tollgate.elsewhere(me int, whose text, starts bigint, horizon bigint)
RETURNS TABLE (used bigint, granted bigint, held bigint, unreported bigint, claimed bigint, unmet bigint)
LANGUAGE sql STABLE AS $$
    SELECT least(coalesce(sum(used), 0), 2::numeric ^ 61)::bigint, coalesce(sum(granted), 0)::bigint,
           coalesce(sum(greatest(exposed - used, 0)) FILTER (WHERE heard), 0)::bigint,
           coalesce(sum(greatest(ceiling - used, 0)) FILTER (WHERE NOT heard), 0)::bigint,
           least(coalesce(sum(greatest(ceiling, used)), 0), 2::numeric ^ 61)::bigint,
           coalesce(sum(unmet) FILTER (WHERE heard), 0)::bigint
      FROM (SELECT max(used) AS used, max(granted) AS granted, max(ceiling) AS ceiling, max(exposed) AS exposed,
                   max(unmet) AS unmet, bool_or(heard) AS heard
              FROM (SELECT host, spent AS used, NULL AS granted, ceiling, spent + held AS exposed,
                           quota_unmet AS unmet,
                           (SELECT seen_at >= horizon FROM tollgate.hosts WHERE id = host) AS heard
                      FROM tollgate.leases WHERE tenant = whose COLLATE "C" AND period_start = starts
                    UNION ALL
                    SELECT host, used, granted, NULL, NULL, NULL, NULL
                      FROM tollgate.balances WHERE tenant = whose COLLATE "C" AND period_start = starts) rows
             WHERE host <> me GROUP BY host) each_host
$$;

-- What is needed, or as much as there is room for if the first call fits in that.
CREATE FUNCTION tollgate.needed(room anycompatible, first anycompatible, need anycompatible)
RETURNS anycompatible LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN room >= first THEN least(need, room) ELSE 0 END
$$;

-- A slice of quota. Ahead of need it has at most an eighth of what is free and a fiftieth of the whole, and
-- nothing while another host waits.
CREATE FUNCTION tollgate.slice_quota(q tollgate.count_ask, granted bigint, claimed bigint, others_unmet bigint)
RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    room bigint := q.cap + granted - claimed - q.used;
    base bigint := tollgate.needed(room, q.first, q.need);
BEGIN
    RETURN q.used + base +
           CASE WHEN others_unmet > 0 THEN 0
                ELSE greatest(least(q.want, (room - base) / 8, (q.cap + granted) / 50), 0) END;
END $$;

-- A host's due part of a rate: nine tenths go by demand, and the rest in equal parts.
CREATE FUNCTION tollgate.due_part(demand float8, others_demand float8, others bigint)
RETURNS float8 LANGUAGE sql IMMUTABLE
RETURN 0.9 * demand / greatest(demand + others_demand, 1e-9) + 0.1 / (others + 1);

-- Places for calls in flight. While others wait, a host that has more than its part gives way as its calls end.
CREATE FUNCTION tollgate.slice_flight(f tollgate.count_ask, part float8, claimed bigint, others_unmet bigint)
RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    room bigint := f.cap - claimed - f.used;
    base bigint := tollgate.needed(room, f.first, f.need);
BEGIN
    IF others_unmet > 0 THEN
        RETURN least(f.used + base,
                     greatest(floor(f.cap * part)::bigint, f.cap - claimed - others_unmet, (f.have = 0)::int));
    END IF;
    RETURN f.used + base + greatest(least(f.want, (room - base + 1) / 2), 0);
END $$;

-- Refill a bucket for `seconds`, and take out what a host reports. It took that over the `age` since its last
-- report, so refill for which the bucket had no room meanwhile pays for it, as far as it came later.
CREATE FUNCTION tollgate.draw(b tollgate.bucket, r tollgate.rate_ask, seconds float8, age float8, filled_then float8)
RETURNS tollgate.bucket LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    level float8 := least(b.level + r.rate * seconds, r.burst);
    filled float8 := coalesce(b.filled, 0) + greatest(level - b.level, 0);
    made_up float8 := greatest(least(r.taken - r.owed, coalesce(r.rate * age - (filled - filled_then), 0)), 0);
BEGIN
    RETURN ROW(least(level - r.taken + made_up, r.burst - r.owed), filled + made_up);
END $$;

-- A share of a rate, and credit. Calls that wait are paid for at once. Credit that is too little for a call would
-- only keep it from the others, and debt is spread.
CREATE FUNCTION tollgate.share_rate(r tollgate.rate_ask, idle boolean, b tollgate.bucket, others tollgate.others,
                                    other_hosts bigint)
RETURNS tollgate.rate_grant LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part float8 := CASE WHEN idle THEN 0 ELSE tollgate.due_part(r.demand, others.demand, other_hosts) END;
    share float8 := greatest(least(part, 1 - others.share), 0);
    level float8 := b.level - others.claimed;
    free float8 := level - others.credit;
    paid float8 := floor(tollgate.needed(free + 1e-6, least(r.first, r.burst), least(r.need, r.burst)));
    ahead float8 := least(r.want, (free - paid - others.unmet) * part / 2);
BEGIN
    IF r.burst IS NULL THEN
        RETURN ROW(part, 0::float8, 0::bigint, 0::float8, 0::float8, 0::float8, 0::float8, NULL::tollgate.bucket);
    END IF;
    RETURN ROW(share, CASE WHEN level < 0 THEN level * part WHEN ahead >= r.usual THEN ahead ELSE 0 END, paid::bigint,
               level, others.held + others.claimed, least(r.need, r.burst) - paid,
               CASE WHEN r.pressed AND share * r.burst / 2 >= r.usual THEN least(share * r.rate, r.demand) ELSE 0 END,
               ROW(nullif(b.level - paid, r.burst), b.filled)::tollgate.bucket);
END $$;

-- Rates and calls in flight. A silent host's shares are given out again, or its death would shut tenants out.
CREATE FUNCTION tollgate.share_out(me int, a tollgate.ask, pool tollgate.pools, now_ms bigint, horizon bigint,
                                   INOUT g tollgate.grant) LANGUAGE plpgsql AS $$
DECLARE
    o record;
    seconds float8 := greatest(now_ms - pool.at, 0) / 1000.0;
BEGIN
    SELECT count(*) FILTER (WHERE other) AS hosts,
           coalesce(sum(flight) FILTER (WHERE other), 0)::bigint AS flight,
           coalesce(sum(flight_unmet) FILTER (WHERE other), 0)::bigint AS flight_unmet,
           min(age) FILTER (WHERE NOT other) AS age,
           max((requests).filled) FILTER (WHERE NOT other) AS requests_filled,
           max((tokens).filled) FILTER (WHERE NOT other) AS tokens_filled,
           ROW(coalesce(sum((requests).share) FILTER (WHERE other), 0),
               coalesce(sum(greatest((requests).credit, 0)) FILTER (WHERE other), 0),
               coalesce(sum((requests).demand) FILTER (WHERE other), 0),
               coalesce(sum((requests).unmet) FILTER (WHERE other), 0),
               coalesce(sum((requests).held) FILTER (WHERE other), 0),
               coalesce(sum(least((requests).claim * age, (requests).share * (a.requests).burst / 2))
                        FILTER (WHERE other), 0))::tollgate.others AS requests,
           ROW(coalesce(sum((tokens).share) FILTER (WHERE other), 0),
               coalesce(sum(greatest((tokens).credit, 0)) FILTER (WHERE other), 0),
               coalesce(sum((tokens).demand) FILTER (WHERE other), 0),
               coalesce(sum((tokens).unmet) FILTER (WHERE other), 0),
               coalesce(sum((tokens).held) FILTER (WHERE other), 0),
               coalesce(sum(least((tokens).claim * age, (tokens).share * (a.tokens).burst / 2))
                        FILTER (WHERE other), 0))::tollgate.others AS tokens
      INTO o
      FROM (SELECT *, host <> me AS other, greatest(now_ms - at, 0) / 1000::float8 AS age FROM tollgate.leases
             WHERE tenant = a.tenant AND (SELECT seen_at >= horizon FROM tollgate.hosts WHERE id = host)) heard;
    IF (a.flight).cap IS NOT NULL THEN
        g.flight := tollgate.slice_flight(
            a.flight, tollgate.due_part((a.requests).demand, (o.requests).demand, o.hosts), o.flight, o.flight_unmet);
        g.crowded := g.crowded OR (o.flight_unmet > 0 AND greatest(g.flight, (a.flight).used) < (a.flight).have);
    END IF;
    g.requests := tollgate.share_rate(
        a.requests, a.idle, tollgate.draw(pool.requests, a.requests, seconds, o.age, o.requests_filled), o.requests, o.hosts);
    g.tokens := tollgate.share_rate(
        a.tokens, a.idle, tollgate.draw(pool.tokens, a.tokens, seconds, o.age, o.tokens_filled), o.tokens, o.hosts);
    UPDATE tollgate.pools SET at = greatest(at, now_ms), requests = (g.requests).pool, tokens = (g.tokens).pool
     WHERE tenant = a.tenant;
END $$;

CREATE FUNCTION tollgate.portion_of(r tollgate.rate_ask, g tollgate.rate_grant)
RETURNS tollgate.portion LANGUAGE sql IMMUTABLE
RETURN ROW(g.share, g.credit, r.demand, g.unmet, r.held + g.paid, g.claim, (g.pool).filled)::tollgate.portion;

-- Record a grant. The host may go on using what it had until it hears, so the row shrinks one exchange later.
CREATE FUNCTION tollgate.record_lease(me int, a tollgate.ask, now_ms bigint, INOUT g tollgate.grant)
LANGUAGE plpgsql AS $$
DECLARE
    quota_unmet bigint := CASE WHEN (a.quota).cap >= 0 THEN (a.quota).used + (a.quota).need - g.quota END;
    flight_unmet bigint := CASE WHEN (a.flight).cap >= 0 AND (a.flight).need > 0
                                THEN (a.flight).used + (a.flight).need - g.flight END;
BEGIN
    g.unmet := greatest(quota_unmet, flight_unmet, (g.requests).unmet, (g.tokens).unmet, 0) > 0;
    -- The row stands for the host's use until all of that is in the balances.
    IF a.idle AND (a.quota).have = a.spent THEN
        g.closed := a.spent = coalesce((SELECT used FROM tollgate.balances
                                         WHERE tenant = a.tenant AND period_start = a.period_start AND host = me), 0);
    END IF;
    IF g.closed THEN
        DELETE FROM tollgate.leases WHERE tenant = a.tenant AND host = me AND period_start = a.period_start;
        RETURN;
    END IF;
    INSERT INTO tollgate.leases
    VALUES (a.tenant, me, a.period_start, g.period_end, now_ms, greatest(g.quota, (a.quota).have), a.spent,
            (a.quota).used - a.spent, greatest(quota_unmet, 0), greatest(g.flight, (a.flight).have),
            greatest(flight_unmet, 0),
            tollgate.portion_of(a.requests, g.requests), tollgate.portion_of(a.tokens, g.tokens), g.unmet)
    ON CONFLICT (tenant, host, period_start) DO UPDATE
       SET (period_end, at, ceiling, spent, held, quota_unmet, flight, flight_unmet, requests, tokens, wanting) =
           (excluded.period_end, excluded.at, excluded.ceiling, excluded.spent, excluded.held, excluded.quota_unmet,
            excluded.flight, excluded.flight_unmet, excluded.requests, excluded.tokens, excluded.wanting);
END $$;

CREATE FUNCTION tollgate.answer(me int, a tollgate.ask, at_ms bigint, horizon bigint)
RETURNS tollgate.grant LANGUAGE plpgsql AS $$
DECLARE
    g tollgate.grant := ROW(a.period_start, a.period_end, 0, 0, 0, 0, (a.quota).used, 0, NULL, NULL, false, false, false);
    pool tollgate.pools;
    others record;
    now_ms bigint;
BEGIN
    WHILE a.kind <> 'look' AND pool.tenant IS NULL LOOP
        SELECT * INTO pool FROM tollgate.pools WHERE tenant = a.tenant FOR UPDATE;
        IF NOT FOUND THEN
            INSERT INTO tollgate.pools (tenant) VALUES (a.tenant) ON CONFLICT DO NOTHING;
        END IF;
    END LOOP;
    now_ms := coalesce(at_ms, tollgate.clock());
    IF a.kind <> 'past' AND NOT a.idle THEN
        others := tollgate.period_of(a);
        g.period_start := others.starts;
        g.period_end := others.ends;
    END IF;
    SELECT * INTO others FROM tollgate.elsewhere(me, a.tenant, g.period_start, horizon);
    g.used := others.used;
    g.granted := others.granted;
    g.held := others.held;
    g.unreported := others.unreported;
    IF a.kind = 'look' OR g.period_start <> a.period_start THEN
        RETURN g;
    END IF;
    IF (a.quota).cap IS NOT NULL THEN
        g.quota := tollgate.slice_quota(a.quota, others.granted, others.claimed, others.unmet);
        g.crowded := others.unmet > 0 AND g.quota < (a.quota).have;
    END IF;
    IF coalesce((a.flight).cap, (a.requests).burst, (a.tokens).burst) IS NOT NULL THEN
        g := tollgate.share_out(me, a, pool, now_ms, horizon, g);
    END IF;
    RETURN tollgate.record_lease(me, a, now_ms, g);
END $$;

-- Note a host's report. Returns the time before which the last word of another makes that one silent; a host
-- that is just back from a silence of its own cannot tell who else was kept away with it.
CREATE FUNCTION tollgate.hear(me int, report json, now_ms bigint) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    h tollgate.hosts;
    r record;
    silence bigint := tollgate.silence_ms();
BEGIN
    SELECT * INTO r FROM json_to_record(report) AS (turn bigint, at bigint, lag_ms bigint, unsent bigint,
                                                    policy_version bigint, trouble text, drained boolean);
    UPDATE tollgate.hosts
       SET turn = r.turn, seen_at = now_ms, sent_until = coalesce(now_ms - r.lag_ms, sent_until), unsent = r.unsent,
           skew_ms = r.at - now_ms, policy_version = r.policy_version, trouble = r.trouble,
           state = CASE WHEN r.drained THEN 'drained' ELSE 'active' END,
           left_at = CASE WHEN seen_at < now_ms - silence / 2 THEN seen_at ELSE left_at END,
           back_at = CASE WHEN seen_at < now_ms - silence / 2 THEN now_ms ELSE back_at END
     WHERE id = me AND turn < r.turn
    RETURNING * INTO h;
    IF NOT FOUND THEN
        RAISE SQLSTATE 'TG001' USING MESSAGE = 'another agent has taken this host''s place, with a copy of its '
            'state directory, or the database has lost the host; stop one of them, and restart this one only '
            'if no copy has charged a call';
    END IF;
    RETURN CASE WHEN h.back_at > now_ms - silence THEN h.left_at ELSE now_ms END - silence;
END $$;

-- A host reports, and gets a grant for each ask, in order. `recalled` are its tenants for which others wait.
-- `at_ms` stands in for the clock in simulations.
CREATE FUNCTION tollgate.exchange(me int, report json, asks json, at_ms bigint DEFAULT NULL)
RETURNS TABLE (oldest_version int, policy_version bigint, key_revision bigint, hosts int, recalled json, grants json,
               docket bigint)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    now_ms bigint := coalesce(at_ms, tollgate.clock());
    horizon bigint := tollgate.hear(me, report, now_ms);
    list tollgate.ask[] := ARRAY(SELECT a FROM json_populate_recordset(NULL::tollgate.ask, asks) a);
    answers tollgate.grant[] := array_fill(NULL::tollgate.grant, ARRAY[cardinality(list)]);
    leased boolean := false;
    next record;
BEGIN
    -- Every host locks tenants in the same order.
    FOR next IN SELECT ordinality AS place, kind FROM unnest(list) WITH ORDINALITY
                 ORDER BY tenant COLLATE "C", kind DESC LOOP
        answers[next.place] := tollgate.answer(me, list[next.place], at_ms, horizon);
        leased := leased OR next.kind <> 'look';
    END LOOP;
    IF NOT leased THEN
        SET LOCAL synchronous_commit = off;
    END IF;
    RETURN QUERY
    SELECT f.oldest_version, f.policy_version, f.key_revision, f.hosts,
           to_json(ARRAY(SELECT DISTINCT tenant FROM tollgate.leases w
                          WHERE wanting AND host <> me AND at >= now_ms - tollgate.silence_ms() AND
                                (SELECT true FROM tollgate.leases WHERE tenant = w.tenant AND host = me LIMIT 1))),
           to_json(answers), f.docket
      FROM tollgate.fleet f;
END $$;
