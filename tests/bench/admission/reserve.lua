-- A reserve as Redis users write it: request rate, token rate, calls in flight and quota, checked together.
-- KEYS: tenant, call. ARGV: input tokens, max_tokens, and a number to reply with. Limits are constants, which
-- spares Redis a look-up.
local requests_a_ms, tokens_a_ms, max_in_flight, quota = 1e3, 1e7, 10000, 1e14
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local cost = ARGV[1] + 4 * ARGV[2]
local state = redis.call('HMGET', KEYS[1], 'at', 'requests', 'tokens', 'in_flight', 'spent')
local elapsed = now - (state[1] or 0)
local requests = math.min(1000 * requests_a_ms, (state[2] or 0) + elapsed * requests_a_ms)
local tokens = math.min(1000 * tokens_a_ms, (state[3] or 0) + elapsed * tokens_a_ms)
local in_flight, spent = tonumber(state[4] or 0), tonumber(state[5] or 0)
if requests < 1 or tokens < cost or in_flight >= max_in_flight or spent + cost > quota then
    return redis.error_reply('refused')
end
if redis.call('SET', KEYS[2], cost, 'NX', 'PX', 60000) then
    redis.call('HSET', KEYS[1], 'at', now, 'requests', requests - 1, 'tokens', tokens - cost,
        'in_flight', in_flight + 1, 'spent', spent + cost)
end
return tonumber(ARGV[3])
