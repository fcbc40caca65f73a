{{- if not .Values.apiKeySecret }}
{{- $name := include "gatedffn.secret" . }}
{{- $present := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ quote $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gatedffn.labels" . | nindent 4 }}
data:
  api-key: {{ dig "data" "api-key" (randAlphaNum 40 | b64enc) $present | quote }}
{{- end }}
