{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "gatedffn.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ include "gatedffn.name" . | quote }} }
  minReplicas: {{ .Values.replicas }}
  maxReplicas: {{ max .Values.replicas .Values.autoscaling.maxReplicas }}
  metrics:
    # prometheus-adapter's default rules give these names to the rates of the busy seconds, summed over a pod.
    - type: Pods
      pods:
        metric: { name: gatedffn_engine_busy }
        target:
          type: AverageValue
          averageValue: {{ mul .Values.autoscaling.busyPercent 10 (include "gatedffn.devices" .) }}m
    - type: Pods
      pods:
        metric: { name: gatedffn_worker_busy }
        target:
          type: AverageValue
          averageValue: {{ mul .Values.autoscaling.busyPercent 10 (include "gatedffn.workers" .) }}m
  behavior:
    scaleDown: { stabilizationWindowSeconds: 900 } # a pod is slow to come back
{{- end }}
