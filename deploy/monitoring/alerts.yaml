# A service is one set of replicas: a Helm release, or the Compose file's server.
groups:
  - name: gatedffn
    rules:
      # Probes are left out: they fail by design while a replica loads or drains.
      - record: service_status:gatedffn_compute_requests:rate5m
        expr: >-
          sum by (namespace, service, status)
          (rate(gatedffn_requests_total{route=~"/ffn.*|/activations/.*|.*/infer"}[5m]))

      - alert: GatedFFNUnavailable
        expr: max by (namespace, service) (gatedffn_ready or 0 * up{job="gatedffn"}) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.service }} has no ready replica."
          description: /health says whether a replica is loading, draining or has lost its device.

      - alert: GatedFFNMissing
        expr: absent(up{job="gatedffn"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Prometheus finds no gatedffn replica to scrape.
          description: No pod is running, or no ServiceMonitor is selected.

      - alert: GatedFFNErrors
        expr: >-
          sum without (status) (service_status:gatedffn_compute_requests:rate5m{status=~"5.."})
          / sum without (status) (service_status:gatedffn_compute_requests:rate5m) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.service }} fails {{ $value | humanizePercentage }} of requests."
          description: gatedffn_refusals_total has the causes, and the log has each internal error.

      - alert: GatedFFNOverloaded
        expr: >-
          sum without (status) (service_status:gatedffn_compute_requests:rate5m{status="429"})
          / sum without (status) (service_status:gatedffn_compute_requests:rate5m) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }} rejects {{ $value | humanizePercentage }} of requests with a 429."
          description: Add replicas, or raise --max-memory if the device is not busy.

      # A module is on one device, so the busiest device is the limit, however idle the others are.
      - alert: GatedFFNSaturated
        expr: >-
          max without (engine)
          (avg by (namespace, service, engine) (rate(gatedffn_engine_busy_seconds_total[5m]))) > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A device of {{ $labels.service }} is busy {{ $value | humanizePercentage }} of the time."
          description: Batches can still grow, but latency grows with them. Add replicas.

      - alert: GatedFFNWorkersSaturated
        expr: avg by (namespace, service) (rate(gatedffn_worker_busy_seconds_total[5m]) / gatedffn_workers) > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The HTTP workers of {{ $labels.service }} are busy {{ $value | humanizePercentage }} of the time."
          description: Raise --workers and the cores for them, or send safetensors in place of JSON.

      - alert: GatedFFNSlowQueue
        expr: >-
          histogram_quantile(0.99, sum by (namespace, service, le) (rate(gatedffn_queue_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One request in a hundred waits over 250 ms for a device of {{ $labels.service }}."
          description: Add replicas.

      - alert: GatedFFNRestarting
        expr: changes(gatedffn_process_start_time_seconds[30m]) > 2
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} of {{ $labels.service }} keeps restarting."
          description: Look in its last log for a failed device, and in its events for a lack of memory.

      - alert: GatedFFNWorkersDying
        expr: increase(gatedffn_worker_restarts_total[30m]) > 2
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} of {{ $labels.service }} keeps replacing its HTTP workers."
          description: Each death drops that worker's connections. Look in the log for the cause.

      - alert: GatedFFNFallback
        expr: gatedffn_fallback_modules > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} serves {{ $value }} modules without their fastest kernel."
          description: Their responses are right, but slower. /health has the cause.

      - alert: GatedFFNDamagedStore
        expr: gatedffn_store_damaged_files > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot serve {{ $value }} of the store's files."
          description: The log names them.
