# One GPU node, with Prometheus and Grafana. Add compose.cpu.yaml on a machine with no GPU.
name: gatedffn

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  gatedffn:
    <<: *confined
    build: ..
    read_only: true
    environment:
      GATEDFFN_API_KEY: ${GATEDFFN_API_KEY:?choose a key for the API}
      GATEDFFN_DEVICE: all
      # These pass through if they are set.
      GATEDFFN_SOURCES:
      GATEDFFN_ONLY:
      GATEDFFN_QUANTIZE:
      GATEDFFN_WORKERS:
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      - models:/cache/models
      - kernels:/cache/kernels
    stop_grace_period: 25s # longer than --drain-seconds
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${GPUS:-1} # a number, or all
              capabilities: [gpu]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/gatedffn.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./monitoring/grafana-datasources.yaml:/etc/grafana/provisioning/datasources/gatedffn.yaml:ro
      - ./monitoring/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/gatedffn.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/gatedffn.json:ro
      - grafana:/var/lib/grafana

volumes:
  models:
  kernels:
  prometheus:
  grafana:
