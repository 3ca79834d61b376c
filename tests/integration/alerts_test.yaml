# For `promtool test rules`. Each alert fires for the series named "bad", and none for those named "good".
rule_files: [../../docs/monitoring/alerts.yaml]
tests:
  - name: each alert fires only for the bad series
    interval: 1m
    input_series:
      - {series: 'up{instance="bad"}', values: 1 0x40}
      - {series: 'tollgate_build_info{instance="bad"}', values: 1 stale}
      - {series: 'up{instance="good"}', values: 1x40}
      - {series: 'tollgate_build_info{instance="good"}', values: 1x40}
      - {series: 'up{instance="not a tollgated"}', values: 0x40}
      - {series: 'tollgate_ledger_up{instance="bad"}', values: 0x40}
      - {series: 'tollgate_ledger_up{instance="good"}', values: 1x39 0}
      - {series: 'tollgate_interface_attached{instance="bad"}', values: 0x40}
      - {series: 'tollgate_interface_attached{instance="good"}', values: 1x40}
      - {series: 'tollgate_fleet_connected{instance="bad",job="disconnected"}', values: 0x40}
      - {series: 'tollgate_fleet_healthy{instance="bad",job="disconnected"}', values: 0x40}
      - {series: 'tollgate_fleet_connected{instance="bad"}', values: 1x40}
      - {series: 'tollgate_fleet_lag_seconds{instance="bad"}', values: 0+60x40}
      - {series: 'tollgate_fleet_connected{instance="good"}', values: 1x40}
      - {series: 'tollgate_fleet_lag_seconds{instance="good"}', values: 1x40}
      - {series: 'tollgate_model_calls_total{instance="bad",outcome="failed"}', values: 0+8x40}
      - {series: 'tollgate_model_calls_total{instance="bad",outcome="interrupted"}', values: 0+8x40}
      - {series: 'tollgate_model_calls_total{instance="bad",outcome="completed"}', values: 0+80x40}
      - {series: 'tollgate_model_calls_total{instance="good",outcome="failed"}', values: 0+5x40}
      - {series: 'tollgate_model_calls_total{instance="good",outcome="completed"}', values: 0+95x40}
      - {series: 'tollgate_model_estimated_calls_total{instance="bad"}', values: 0+60x40}
      - {series: 'tollgate_model_estimated_calls_total{instance="good"}', values: 0+40x40}
      - {series: 'tollgate_refusals_total{instance="bad",code="queue_timeout"}', values: 0+60x40}
      - {series: 'tollgate_refusals_total{instance="good",code="rate_limited"}', values: 0+600x40}
      - {series: 'tollgate_queue_wait_seconds_bucket{instance="bad",le="5"}', values: 0+90x40}
      - {series: 'tollgate_queue_wait_seconds_bucket{instance="bad",le="10"}', values: 0+100x40}
      - {series: 'tollgate_queue_wait_seconds_bucket{instance="bad",le="+Inf"}', values: 0+100x40}
      - {series: 'tollgate_queue_wait_seconds_bucket{instance="good",le="5"}', values: 0+99x40}
      - {series: 'tollgate_queue_wait_seconds_bucket{instance="good",le="+Inf"}', values: 0+100x40}
      - {series: 'tollgate_model_saturated{instance="bad"}', values: 1x40}
      - {series: 'tollgate_model_saturated{instance="good"}', values: 0x30 1x9}
      - {series: 'tollgate_backend_up{instance="bad"}', values: 0x40}
      - {series: 'tollgate_backend_up{instance="good"}', values: 1x38 0 0}
      - {series: 'tollgate_table_entries{instance="bad",table="flows"}', values: 95x40}
      - {series: 'tollgate_table_capacity_entries{instance="bad",table="flows"}', values: 100x40}
      - {series: 'tollgate_table_entries{instance="good",table="result_bytes"}', values: 100x40}
      - {series: 'tollgate_table_capacity_entries{instance="good",table="result_bytes"}', values: 100x40}
      - {series: 'tollgate_loop_lag_seconds_bucket{instance="bad",le="0.1"}', values: 0+100x40}
      - {series: 'tollgate_loop_lag_seconds_bucket{instance="bad",le="+Inf"}', values: 0+240x40}
      - {series: 'tollgate_loop_lag_seconds_bucket{instance="good",le="0.01"}', values: 0+239x40}
      - {series: 'tollgate_loop_lag_seconds_bucket{instance="good",le="+Inf"}', values: 0+240x40}
      - {series: 'tollgate_spans_total{instance="bad",result="dropped"}', values: 0+1x40}
      - {series: 'tollgate_spans_total{instance="good",result="sent"}', values: 0+1x40}
      - {series: 'tollgate_tenant_share{instance="bad"}', values: 0.05x40}
      - {series: 'tollgate_tenant_share{instance="good"}', values: 1x35 0.05x4}
      - {series: 'tollgate_tenant_used_tokens{instance="bad",tenant="acme"}', values: 95x40}
      - {series: 'tollgate_tenant_quota_tokens{instance="bad",tenant="acme"}', values: 100x40}
      - {series: 'tollgate_tenant_used_tokens{instance="good"}', values: 95x40}
      - {series: 'tollgate_tenant_quota_tokens{instance="good"}', values: 0x40}
      - {series: 'tollgate_limit_triggers_total{instance="good",tenant="a",dimension="quota",mode="enforce"}', values: 0+9x40}
      - {series: 'tollgate_tenant_charged_calls_total{instance="good",tenant="a"}', values: 0 9x40}
      - {series: 'tollgate_tenant_charged_calls_total{instance="bad",tenant="a"}', values: 0 9x40}
      - {series: 'tollgate_limit_triggers_total{instance="bad",tenant="a",dimension="quota",mode="enforce"}', values: 0+9x40}
      - {series: 'tollgate_limit_triggers_total{instance="bad",tenant="b",dimension="quota",mode="enforce"}', values: 0+9x40}
      - {series: 'tollgate_limit_triggers_total{instance="bad",tenant="c",dimension="quota",mode="enforce"}', values: 0+9x40}
      - {series: 'tollgate_limit_triggers_total{instance="bad",tenant="d",dimension="quota",mode="enforce"}', values: 0+9x40}
      - {series: 'tollgate_limit_triggers_total{instance="bad",tenant="e",dimension="quota",mode="enforce"}', values: 0+9x40}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="TollgateDown",instance="bad"}', value: 1}
          - {labels: '{alertname="TollgateLedgerDown",instance="bad"}', value: 1}
          - {labels: '{alertname="TollgateInterfaceUnprotected",instance="bad"}', value: 1}
          - {labels: '{alertname="TollgateFleetCutOff",instance="bad"}', value: 1}
          - {labels: '{alertname="TollgateFleetBehind",instance="bad"}', value: 1}
          - {labels: '{alertname="TollgateManyTenantsRefused",instance="bad"}', value: 1}
          - {labels: '{alertname="TollgateCallsFailing",instance="bad"}', value: 1}
          - {labels: '{alertname="TollgateQueueRefusing",instance="bad"}', value: 1}
          - {labels: '{alertname="TollgateQueueSlow",instance="bad"}', value: 1}
          - {labels: '{alertname="TollgateServerSaturated",instance="bad"}', value: 1}
          - {labels: '{alertname="TollgateServerUnread",instance="bad"}', value: 1}
          - {labels: '{alertname="TollgateChargesEstimated",instance="bad"}', value: 1}
          - {labels: '{alertname="TollgateTableFilling",instance="bad"}', value: 1}
          - {labels: '{alertname="TollgateAgentSlow",instance="bad"}', value: 1}
          - {labels: '{alertname="TollgateSpansLost",instance="bad"}', value: 1}
          - {labels: '{alertname="TollgateTenantSqueezed",instance="bad"}', value: 1}
          - {labels: '{alertname="TollgateQuotaNearlySpent",instance="bad"}', value: 1}
    alert_rule_test:
      - alertname: TollgateQuotaNearlySpent
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: info, instance: bad, tenant: acme}
            exp_annotations: {summary: acme has used 95% of its quota.}
