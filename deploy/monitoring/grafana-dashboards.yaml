apiVersion: 1
providers:
  - name: gatedffn
    type: file
    options: { path: /etc/grafana/dashboards }
