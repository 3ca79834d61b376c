# Prometheus alert rules for Tollgate. docs/monitoring.md says how to load them.
groups:
  - name: tollgate
    rules:
      - alert: TollgateDown
        expr: up == 0 and on (job, instance) last_over_time(tollgate_build_info[1d])
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not respond."
      - alert: TollgateLedgerDown
        expr: tollgate_ledger_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The ledger cannot be written, so calls are refused. `tollctl status` says why."
      - alert: TollgateInterfaceUnprotected
        expr: tollgate_interface_attached == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No kernel limit is enforced on {{ $labels.interface }}. See `tollctl doctor`."
      - alert: TollgateFleetCutOff
        expr: tollgate_fleet_connected == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "The host cannot reach the fleet's database, and will refuse calls as its leases run out."
      - alert: TollgateFleetBehind
        expr: (tollgate_fleet_healthy == 0 or tollgate_fleet_lag_seconds > 60) and tollgate_fleet_connected == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The host is behind with the fleet's ledger or policy. `tollctl status` says why."
      - alert: TollgateManyTenantsRefused
        expr: |
          count by (job, instance) (
            sum by (job, instance, tenant) (
              rate(tollgate_limit_triggers_total{dimension="quota", mode="enforce"}[10m])) > 0) >= 5
          and count by (job, instance) (
            sum by (job, instance, tenant) (
              rate(tollgate_limit_triggers_total{dimension="quota", mode="enforce"}[10m])) > 0)
            > 0.25 * count by (job, instance) (increase(tollgate_tenant_charged_calls_total[6h]) > 0)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} tenants, over a quarter of the active ones, are out of quota. Did a weight change?"
      - alert: TollgateCallsFailing
        expr: |
          sum by (job, instance, model) (rate(tollgate_model_calls_total{outcome=~"failed|interrupted"}[5m]))
            / sum by (job, instance, model) (rate(tollgate_model_calls_total[5m])) > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.model }} fail or are interrupted."
      - alert: TollgateQueueRefusing
        expr: sum by (job, instance) (rate(tollgate_refusals_total{code=~"queue_full|queue_timeout"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Calls are refused because a model's queue is full or times out."
      - alert: TollgateQueueSlow
        expr: histogram_quantile(0.95, rate(tollgate_queue_wait_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One call in twenty waits over 5 s for {{ $labels.model }}."
      - alert: TollgateServerSaturated
        expr: avg_over_time(tollgate_model_saturated[15m]) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The servers of {{ $labels.model }} always have a queue."
      - alert: TollgateServerUnread
        expr: tollgate_backend_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} cannot be scraped, so {{ $labels.model }} has no adaptive concurrency limit."
      - alert: TollgateChargesEstimated
        expr: |
          rate(tollgate_model_estimated_calls_total[15m])
            / sum without (outcome) (rate(tollgate_model_calls_total[15m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Most calls to {{ $labels.model }} are charged on an estimate. Does its server report usage?"
      - alert: TollgateTableFilling
        expr: |
          tollgate_table_entries{table=~"open_calls|budgets|tenants|flows"} / tollgate_table_capacity_entries > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The table of {{ $labels.table }} is {{ $value | humanizePercentage }} full."
      - alert: TollgateAgentSlow
        expr: histogram_quantile(0.9, rate(tollgate_loop_lag_seconds_bucket[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent's event loop lags by over 50 ms. It may be short of CPU."
      - alert: TollgateSpansLost
        expr: sum without (result) (rate(tollgate_spans_total{result!="sent"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Spans are not reaching the collector."
      - alert: TollgateTenantSqueezed
        expr: tollgate_tenant_share < 0.5
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.tenant }} has under half its kernel rates. `tollctl tenant show` says why."
      - alert: TollgateQuotaNearlySpent
        expr: tollgate_tenant_used_tokens / (tollgate_tenant_quota_tokens > 0) > 0.9
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.tenant }} has used {{ $value | humanizePercentage }} of its quota."
