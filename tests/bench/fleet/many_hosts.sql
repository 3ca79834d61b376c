-- The time of one lease renewal, in microseconds, for a tenant of which `others` other hosts have leases and balances.
CREATE FUNCTION pg_temp.time_renewal(others int) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    name text := 'tenant-' || others;
    now_ms bigint := tollgate.clock();
    count_ask json := '{"cap":1000000000000,"used":0,"have":0,"first":0,"need":0,"want":10}';
    rate_ask json := '{"burst":1e9,"rate":1e9,"demand":10,"taken":1,"owed":0,"held":0,"usual":1,"pressed":false,
                       "first":0,"need":0,"want":10}';
    asks json := json_build_array(json_build_object(
        'tenant', name, 'kind', 'running', 'idle', false, 'at', now_ms, 'period_start', 0, 'period_end', 2 * now_ms,
        'unit_ms', 2 * now_ms, 'spent', 0, 'quota', count_ask, 'flight', count_ask, 'requests', rate_ask,
        'tokens', rate_ask));
    ids int[];
    started_at timestamptz;
BEGIN
    WITH made AS (INSERT INTO tollgate.hosts (name, state) SELECT name, 'drained' FROM generate_series(0, others)
                  RETURNING id)
    SELECT array_agg(id) INTO ids FROM made;
    UPDATE tollgate.hosts SET seen_at = now_ms WHERE id = ANY (ids);
    INSERT INTO tollgate.leases SELECT name, unnest(ids), 0, 2 * now_ms, now_ms, 10, 1, 1, 0, 1, 0,
                                       '(0,1,1,0,0,0,0)', '(0,1,1,0,0,0,0)', false;
    INSERT INTO tollgate.balances SELECT name, 0, unnest(ids), 2 * now_ms, 1, 0;
    FOR turn IN 1..110 LOOP
        started_at := CASE WHEN turn = 11 THEN clock_timestamp() ELSE started_at END;
        PERFORM tollgate.exchange(ids[1], json_build_object('turn', turn, 'at', now_ms, 'unsent', 0,
                                                              'policy_version', 0, 'drained', true), asks, now_ms);
    END LOOP;
    RETURN date_part('epoch', clock_timestamp() - started_at) * 1e6 / 100;
END $$;
SELECT pg_temp.time_renewal(others) FROM unnest(ARRAY[2, 99, 999]) others;
