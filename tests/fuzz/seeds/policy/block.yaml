host:
  max_in_flight: 512
  default_model: big
plans:
  free:
    request_rate: 60/min
    token_rate: 20k/min
    max_in_flight: 2
    quota: 200k/day
    models: [small]
  pro:
    packet_rate: 20k/s
    max_connections: 200
    token_rate: 1.5M/min
    quota: 500M/month
    weight: 4
    allow_fallback: true
    task_max_depth: 5
tenants:
  acme:
    plan: pro
    match: [192.0.2.0/24, "2001:db8:1::/48"]
    quota_anchor: 2026-01-31
    timezone: Europe/Berlin
  hobbyist:
    plan: free
  default:
    connection_rate: 50/s
models:
  big:
    aliases: [llama-70b]
    output_weight: 4
    cached_weight: 0.1
    context_length: 131072
    slots: 64
    queue_timeout: 10s
    fallback: small
  small:
    input_weight: 0.2
    output_weight: 0.8
types:
  chat:
    default_max_tokens: 1024
    max_tokens: 8192
    stop_repetition: true
