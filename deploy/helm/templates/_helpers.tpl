{{/* A Service's name may not hold a dot, though a release's may. */}}
{{- define "gatedffn.name" -}}
{{ .Release.Name | replace "." "-" }}
{{- end }}

{{- define "gatedffn.secret" -}}
{{ .Values.apiKeySecret | default (printf "%s-api-key" (include "gatedffn.name" .)) }}
{{- end }}

{{- define "gatedffn.selector" -}}
app.kubernetes.io/name: gatedffn
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Ends in the labels, so that a caller can add more. */}}
{{- define "gatedffn.metadata" -}}
name: {{ include "gatedffn.name" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "gatedffn.labels" . | nindent 2 }}
{{- end }}

{{- define "gatedffn.labels" -}}
{{ include "gatedffn.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The defaults are here too, because `helm upgrade --reuse-values` ignores those in values.yaml. */}}
{{- define "gatedffn.devices" -}}
{{ eq .Values.device "cuda" | ternary (.Values.gpus | default 1) 1 }}
{{- end }}

{{- define "gatedffn.workers" -}}
{{ .Values.workers | default (include "gatedffn.devices" . | mul 2) }}
{{- end }}

{{/* In millicores: a core for each worker and each engine, but no more than the limit, or the pod would be invalid. */}}
{{- define "gatedffn.cpuRequest" -}}
{{- $cores := add (include "gatedffn.workers" .) (include "gatedffn.devices" .) }}
{{- $limit := dig "limits" "cpu" $cores .Values.resources | toString }}
{{- min (mul $cores 1000) (hasSuffix "m" $limit | ternary (trimSuffix "m" $limit) (mulf $limit 1000)) }}m
{{- end }}

{{/* A cache's volume, given its claim's name. */}}
{{- define "gatedffn.cache" -}}
{{ if . }}persistentVolumeClaim: { claimName: {{ quote . }} }{{ else }}emptyDir: {}{{ end }}
{{- end }}
