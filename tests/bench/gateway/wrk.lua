-- For wrk: POST a file with each tenant's key in turn, and print "REQUESTS_A_SECOND P50_US P99_US FAILURES".
--     wrk ... URL -- BODY_FILE TENANTS
local requests, turn = {}, 0

function init(args)
    local body = assert(io.open(args[1])):read("*a")
    for tenant = 1, tonumber(args[2]) do
        local headers = { ["Content-Type"] = "application/json", Authorization = "Bearer benchmark-key-number-" .. tenant }
        requests[tenant] = wrk.format("POST", nil, headers, body)
    end
end

function request()
    turn = turn % #requests + 1
    return requests[turn]
end

function done(summary, latency)
    local errors = summary.errors
    io.stderr:write(string.format("%d %d %d %d\n", summary.requests * 1e6 / summary.duration, latency:percentile(50),
        latency:percentile(99), errors.status + errors.connect + errors.read + errors.write))
end
