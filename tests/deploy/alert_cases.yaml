# For `promtool test rules`. In each case the service `bad` must raise the alert, and `good` must not.
rule_files: [../../deploy/monitoring/alerts.yaml]

tests:
  - name: a service with no ready replica is unavailable, whether they are down or loading
    interval: 1m
    input_series:
      - { series: 'up{job="gatedffn", service="bad", instance="a"}', values: 0x10 }
      - { series: 'up{job="gatedffn", service="bad", instance="b"}', values: 1x10 }
      - { series: 'gatedffn_ready{job="gatedffn", service="bad", instance="b"}', values: 0x10 }
      - { series: 'up{job="gatedffn", service="good", instance="c"}', values: 0x10 }
      - { series: 'up{job="gatedffn", service="good", instance="d"}', values: 1x10 }
      - { series: 'gatedffn_ready{job="gatedffn", service="good", instance="d"}', values: 1x10 }
    promql_expr_test:
      - { eval_time: 4m, expr: 'ALERTS{alertstate="firing"}', exp_samples: [] }
      - eval_time: 6m
        expr: &firing count by (alertname, service) (ALERTS{alertstate="firing", alertname!="GatedFFNMissing"})
        exp_samples: [{ labels: '{alertname="GatedFFNUnavailable", service="bad"}', value: 1 }]

  - name: it is noticed when every target goes
    interval: 1m
    input_series:
      - { series: 'up{job="gatedffn"}', values: 1x9 stale }
    promql_expr_test:
      - { eval_time: 9m, expr: &missing 'count(ALERTS{alertstate="firing", alertname="GatedFFNMissing"})' }
      - { eval_time: 16m, expr: *missing, exp_samples: [{ labels: "{}", value: 1 }] }

  - name: the server's errors count, but not failed probes or callers' mistakes
    interval: 1m
    input_series:
      - { series: 'gatedffn_requests_total{service="bad", route="/ffn", status="200"}', values: 0+980x20 }
      - { series: 'gatedffn_requests_total{service="bad", route="/ffn/{variant}", status="500"}', values: 0+20x20 }
      - { series: 'gatedffn_requests_total{service="good", route="/ffn", status="200"}', values: 0+995x20 }
      - { series: 'gatedffn_requests_total{service="good", route="/ffn", status="503"}', values: 0+5x20 }
      - { series: 'gatedffn_requests_total{service="good", route="/ffn", status="422"}', values: 0+100x20 }
      - { series: 'gatedffn_requests_total{service="good", route="/health/ready", status="503"}', values: 0+100x20 }
    promql_expr_test:
      - eval_time: 15m
        expr: *firing
        exp_samples: [{ labels: '{alertname="GatedFFNErrors", service="bad"}', value: 1 }]
    alert_rule_test:
      - eval_time: 15m
        alertname: GatedFFNErrors
        exp_alerts:
          - exp_labels: { service: bad, severity: critical }
            exp_annotations:
              summary: bad fails 2% of requests.
              description: gatedffn_refusals_total has the causes, and the log has each internal error.

  - name: lasting 429s are overload, and a burst is not
    interval: 1m
    input_series:
      - { series: 'gatedffn_requests_total{service="bad", route="/ffn", status="200"}', values: 0+900x20 }
      - { series: 'gatedffn_requests_total{service="bad", route="/ffn", status="429"}', values: 0+100x20 }
      - { series: 'gatedffn_requests_total{service="good", route="/ffn", status="200"}', values: 0+900x20 }
      - { series: 'gatedffn_requests_total{service="good", route="/ffn", status="429"}', values: 0x12 500x7 }
    promql_expr_test:
      - eval_time: 15m
        expr: *firing
        exp_samples: [{ labels: '{alertname="GatedFFNOverloaded", service="bad"}', value: 1 }]

  - name: the workers are saturated by their mean, not their sum
    interval: 1m
    input_series:
      - { series: 'gatedffn_worker_busy_seconds_total{service="bad"}', values: 0+114x30 }
      - { series: 'gatedffn_workers{service="bad"}', values: 2x30 }
      - { series: 'gatedffn_worker_busy_seconds_total{service="good"}', values: 0+114x30 }
      - { series: 'gatedffn_workers{service="good"}', values: 4x30 }
    promql_expr_test:
      - eval_time: 25m
        expr: *firing
        exp_samples: [{ labels: '{alertname="GatedFFNWorkersSaturated", service="bad"}', value: 1 }]

  - name: the devices are saturated by the busiest of a replica's, as a mean over replicas
    interval: 1m
    input_series:
      - { series: 'gatedffn_engine_busy_seconds_total{service="bad", instance="a", engine="0"}', values: 0+57x30 }
      - { series: 'gatedffn_engine_busy_seconds_total{service="bad", instance="a", engine="1"}', values: 0+1x30 }
      - { series: 'gatedffn_engine_busy_seconds_total{service="good", instance="b", engine="0"}', values: 0+57x30 }
      - { series: 'gatedffn_engine_busy_seconds_total{service="good", instance="c", engine="0"}', values: 0+30x30 }
    promql_expr_test:
      - eval_time: 25m
        expr: *firing
        exp_samples: [{ labels: '{alertname="GatedFFNSaturated", service="bad"}', value: 1 }]

  - name: a queue is slow when over one request in a hundred waits long
    interval: 1m
    input_series:
      - { series: 'gatedffn_queue_seconds_bucket{service="bad", le="0.25"}', values: 0+950x20 }
      - { series: 'gatedffn_queue_seconds_bucket{service="bad", le="0.5"}', values: 0+1000x20 }
      - { series: 'gatedffn_queue_seconds_bucket{service="bad", le="+Inf"}', values: 0+1000x20 }
      - { series: 'gatedffn_queue_seconds_bucket{service="good", le="0.25"}', values: 0+995x20 }
      - { series: 'gatedffn_queue_seconds_bucket{service="good", le="0.5"}', values: 0+1000x20 }
      - { series: 'gatedffn_queue_seconds_bucket{service="good", le="+Inf"}', values: 0+1000x20 }
    promql_expr_test:
      - eval_time: 15m
        expr: *firing
        exp_samples: [{ labels: '{alertname="GatedFFNSlowQueue", service="bad"}', value: 1 }]

  - name: a replica's own troubles are reported
    interval: 1m
    input_series:
      - { series: 'gatedffn_process_start_time_seconds{service="bad"}', values: 1 1 2 2 3 3 4x4 }
      - { series: 'gatedffn_process_start_time_seconds{service="good"}', values: 1 1 2x8 }
      - { series: 'gatedffn_worker_restarts_total{service="bad"}', values: 0 0 1 1 2 2 3x4 }
      - { series: 'gatedffn_worker_restarts_total{service="good"}', values: 7 7 8x8 }
      - { series: 'gatedffn_fallback_modules{service="bad"}', values: 2x10 }
      - { series: 'gatedffn_fallback_modules{service="good"}', values: 0x10 }
      - { series: 'gatedffn_store_damaged_files{service="bad"}', values: 1x10 }
      - { series: 'gatedffn_store_damaged_files{service="good"}', values: 1 1 0x8 }
    promql_expr_test:
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="GatedFFNRestarting", service="bad"}', value: 1 }
          - { labels: '{alertname="GatedFFNWorkersDying", service="bad"}', value: 1 }
          - { labels: '{alertname="GatedFFNFallback", service="bad"}', value: 1 }
          - { labels: '{alertname="GatedFFNDamagedStore", service="bad"}', value: 1 }
