-- The peer: a limiter in nginx's Lua module that reserves and settles in Redis, over pooled Unix sockets.
local cjson = require "cjson.safe"
local redis = require "nginx.redis"

local limiter = {}

local function command(socket, name, ...)
    local connection = redis:new()
    assert(connection:connect(socket))
    local reply = assert(connection[name](connection, ...))
    connection:set_keepalive(60000, 1024)
    return reply
end

local function run(socket, script, ...)
    return command(socket, "evalsha", script, 0, ...)
end

-- No limiter: what one round trip to another process costs by itself.
function limiter.ping(socket)
    command(socket, "ping")
end

function limiter.reserve(socket)
    ngx.req.read_body()
    local text = ngx.req.get_body_data()
    local body = cjson.decode(text)
    if not body then
        return ngx.exit(400)
    end
    local call = ngx.var.request_id
    local tenant = run(socket, limiter.reserve_script, ngx.var.http_authorization:sub(8), call,
        math.ceil(#text / 4) + (body.max_tokens or 4096), ngx.now())
    if tenant == ngx.null then
        return ngx.exit(429)
    end
    ngx.ctx.call = { id = call, tenant = tenant, model = body.model }
end

function limiter.collect()
    local call = ngx.ctx.call
    if call then
        call[#call + 1] = ngx.arg[1]
    end
end

local function settle(_, socket, call, usage)
    run(socket, limiter.settle_script, call.tenant, call.id, call.model, usage.prompt_tokens, usage.completion_tokens)
end

-- After the answer has gone, so that it adds no latency. Sockets cannot be used in the log phase itself.
function limiter.settle(socket)
    local call = ngx.ctx.call
    local answer = call and cjson.decode(table.concat(call))
    if answer then
        assert(ngx.timer.at(0, settle, socket, call, answer.usage))
    end
end

return limiter
