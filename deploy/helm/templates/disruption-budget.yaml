apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "gatedffn.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "gatedffn.selector" . | nindent 6 }}
