models:
  stub: {slots: 4, queue_timeout: 500ms, output_weight: 2, fallback: tiny}
  tiny: {slots: 2, queue_timeout: 2s, context_length: 4096, metrics_url: "http://127.0.0.1:8082/metrics"}
host: {dedup_window: 1min}
plans:
  small: {token_rate: 60k/min, max_in_flight: 2, quota: 1M/day, packet_rate: 2k/s, max_connections: 10}
  large: {token_rate: 10M/min, quota: 10G/month, allow_fallback: true, task_max_calls: 40}
tenants:
  a: {plan: large}
  b: {plan: small, match: 10.1.0.0/16}
  c: {plan: small}
  d: {plan: large, match: 10.3.0.0/16, session_max_tokens: 1G}
