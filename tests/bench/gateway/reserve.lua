-- In Redis: find the key's tenant, check its request rate, token rate and quota, and hold the cost.
local key, call, cost, now = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local tenant = redis.call("HGET", "keys", key)
if not tenant then
    return false
end
local state = redis.call("HMGET", tenant, "rate", "quota", "requests", "tokens", "at", "spent")
local rate, quota, spent = tonumber(state[1]), tonumber(state[2]), tonumber(state[6]) or 0
local refill = (now - (tonumber(state[5]) or 0)) * rate
local requests = math.min(rate, (tonumber(state[3]) or 0) + refill)
local tokens = math.min(rate, (tonumber(state[4]) or 0) + refill)
if requests < 1 or tokens < cost or spent + cost > quota then
    return false
end
redis.call("HSET", tenant, "requests", requests - 1, "tokens", tokens - cost, "at", ARGV[4], "spent", spent + cost, call, cost)
return tenant
