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
