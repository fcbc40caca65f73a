{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "gatedffn.metadata" . | nindent 2 }}
    {{- range $name, $value := .Values.monitoringLabels }}
    {{ $name }}: {{ quote $value }}
    {{- end }}
spec:
  jobLabel: app.kubernetes.io/name # so that every release has job="gatedffn"
  selector:
    matchLabels: {{- include "gatedffn.selector" . | nindent 6 }}
  endpoints:
    - { port: http, path: /metrics, interval: 15s }
{{- end }}
{{- if .Values.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "gatedffn.metadata" . | nindent 2 }}
    {{- range $name, $value := .Values.monitoringLabels }}
    {{ $name }}: {{ quote $value }}
    {{- end }}
spec: {{- .Values.alerts | nindent 2 }}
{{- end }}
{{- if .Values.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gatedffn.metadata" . | nindent 2 }}
    grafana_dashboard: "1" # what the sidecar of Grafana's chart looks for
data:
  gatedffn.json: {{ toJson .Values.dashboard }}
{{- end }}
