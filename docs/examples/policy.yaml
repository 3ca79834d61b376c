# A policy for a host with two models and two plans.
#
#   tollctl apply policy.yaml --dry-run    # print what would change
#   tollctl apply policy.yaml
#
# tollgate-policy(5) lists every field. An omitted limit means unlimited, and a limit of 0 allows nothing.

# All tenants together.
host:
  # mode: observe             # for the first day: count what would be refused, and pass everything
  max_in_flight: 512          # calls running or queued
  default_model: big          # what a call that names an unknown model gets

# A tenant inherits from its plan each field that it does not set itself.
plans:
  free:
    request_rate: 60/min
    token_rate: 20k/min       # tokens, weighted as the model says
    max_in_flight: 2
    quota: 200k/day
    models: [small]           # the only ones that it may call
  pro:
    packet_rate: 20k/s        # these two are enforced in the kernel
    max_connections: 200
    token_rate: 1.5M/min
    quota: 500M/month
    weight: 4                 # four times a free tenant's share of a busy model
    allow_fallback: true      # after a queue timeout, take the fallback model instead of a refusal
    task_max_depth: 5         # levels of sub-calls in one agent's task

tenants:
  acme:
    plan: pro
    match: [192.0.2.0/24, "2001:db8:1::/48"]    # the kernel identifies it by these source prefixes
    quota_anchor: 2026-01-31  # its month starts on the 31st, or on the last day of a shorter one
    timezone: Europe/Berlin
  # Identified only by its API key: tollctl key add hobbyist
  hobbyist:
    plan: free
  # Sources that match no other tenant. Each address is limited separately.
  default:
    connection_rate: 50/s

# Name each as the inference server does.
models:
  big:
    aliases: [llama-70b]      # what clients may call it
    output_weight: 4          # an output token costs four input tokens
    cached_weight: 0.1
    context_length: 131072
    slots: 64                 # calls that run at once; the rest wait in a fair queue
    queue_timeout: 10s
    fallback: small
  small:
    input_weight: 0.2
    output_weight: 0.8

# Output limits by kind of call. A call that names no type is chat.
types:
  chat:
    default_max_tokens: 1024  # for a call that sends no max_tokens
    max_tokens: 8192          # a higher max_tokens is lowered to this, and the caller is told
    stop_repetition: true     # end a stream that repeats itself
