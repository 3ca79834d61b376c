-- The baseline, a limiter in PostgreSQL alone: one transaction for a reserve, and one for a settle. Limits are constants,
-- and the ledger has no index. `sync` says whether a reserve waits for the disk.
CREATE TABLE tenants (id int PRIMARY KEY, at float8, requests float8, tokens float8, in_flight int, spent bigint)
    WITH (fillfactor = 20);
INSERT INTO tenants SELECT generate_series(0, 999), 0, 0, 0, 0, 0;
CREATE TABLE holds (call bigint PRIMARY KEY, cost bigint);
CREATE TABLE ledger (call bigint, tenant int, input int, output int);

CREATE FUNCTION reserve(tenant_id int, call_id bigint, input int, output int, sync text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    cost bigint := input + 4 * output;
    now_s float8 := date_part('epoch', now());
BEGIN
    sync := set_config('synchronous_commit', sync, true);
    UPDATE tenants SET at = now_s, requests = least(1e6, requests + (now_s - at) * 1e6) - 1,
                       tokens = least(1e10, tokens + (now_s - at) * 1e10) - cost,
                       in_flight = in_flight + 1, spent = spent + cost
     WHERE id = tenant_id AND requests + (now_s - at) * 1e6 >= 1 AND tokens + (now_s - at) * 1e10 >= cost AND
           in_flight < 10000 AND spent + cost <= 100000000000000;
    IF FOUND THEN
        INSERT INTO holds VALUES (call_id, cost) ON CONFLICT DO NOTHING;
    END IF;
    RETURN FOUND;
END $$;

CREATE FUNCTION settle(tenant_id int, call_id bigint, input int, output int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    refund bigint;
BEGIN
    DELETE FROM holds WHERE call = call_id RETURNING cost - input - 4 * output INTO refund;
    IF FOUND THEN
        UPDATE tenants SET tokens = tokens + refund, in_flight = in_flight - 1, spent = spent - refund WHERE id = tenant_id;
        INSERT INTO ledger VALUES (call_id, tenant_id, input, output);
    END IF;
END $$;
