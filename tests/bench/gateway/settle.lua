-- In Redis: turn a hold into a charge, once, and append it to the ledger.
local tenant, call = ARGV[1], ARGV[2]
local held = redis.call("HGET", tenant, call)
if not held then
    return 0
end
redis.call("HDEL", tenant, call)
redis.call("HINCRBY", tenant, "spent", ARGV[4] + ARGV[5] - held)
redis.call("XADD", "ledger", "*", "call", call, "tenant", tenant, "model", ARGV[3], "input", ARGV[4], "output", ARGV[5])
return 1
