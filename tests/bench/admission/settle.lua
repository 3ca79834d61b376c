-- The settle: charge once, correct the hold, and append to a ledger, which has no index.
-- KEYS: tenant, call. ARGV: input tokens, output tokens, and a number to reply with.
local cost = ARGV[1] + 4 * ARGV[2]
local held = redis.call('SET', KEYS[2], 'settled', 'GET', 'EX', 3600)
if held ~= 'settled' then
    local refund = (held or 0) - cost
    local state = redis.call('HMGET', KEYS[1], 'tokens', 'in_flight', 'spent')
    redis.call('HSET', KEYS[1], 'tokens', state[1] + refund, 'in_flight', state[2] - 1, 'spent', state[3] - refund)
    redis.call('XADD', 'ledger', '*', 'tenant', KEYS[1], 'call', KEYS[2], 'input', ARGV[1], 'output', ARGV[2])
end
return tonumber(ARGV[3])
