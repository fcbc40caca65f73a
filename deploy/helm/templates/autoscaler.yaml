{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "gatedffn.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ include "gatedffn.name" . | quote }} }
  minReplicas: {{ .Values.replicas }}
  maxReplicas: {{ max .Values.replicas .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        # prometheus-adapter's default rules give this name to the rate of gatedffn_engine_busy_seconds_total.
        metric: { name: gatedffn_engine_busy }
        target: { type: AverageValue, averageValue: {{ mul .Values.autoscaling.busyPercent 10 }}m }
  behavior:
    scaleDown: { stabilizationWindowSeconds: 900 } # a pod is slow to come back
{{- end }}
