global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: gatedffn
    static_configs:
      - targets: ["gatedffn:8000"]
        labels: { service: gatedffn } # as the chart's ServiceMonitor gives; the alerts and the dashboard group by it
