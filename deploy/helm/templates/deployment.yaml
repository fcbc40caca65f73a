{{- $resources := merge (deepCopy .Values.resources) (dict "requests" (dict "cpu" (include "gatedffn.cpuRequest" .))) }}
{{- $tolerations := .Values.tolerations }}
{{- if eq .Values.device "cuda" }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" (include "gatedffn.devices" . | int))) }}
{{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gatedffn.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.loadSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson .Values.rollingUpdate }}
  selector:
    matchLabels: {{- include "gatedffn.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gatedffn.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- range $name, $value := . }}
        {{ quote $name }}: {{ quote $value }}
        {{- end }}
      {{- end }}
    spec:
      # The pause counts against the grace period. The last five seconds are for the last responses and the exit.
      terminationGracePeriodSeconds: {{ add .Values.pauseSeconds .Values.drainSeconds 5 }}
      enableServiceLinks: false # or a Service's address would arrive in variables that the server reads
      automountServiceAccountToken: false
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson $tolerations }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: gatedffn
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args:
            - serve
            - --device={{ eq .Values.device "cuda" | ternary "all" "cpu" }}
            - --workers={{ include "gatedffn.workers" . }}
            - --drain-seconds={{ .Values.drainSeconds }}
            - --log-format=json
            {{- if .Values.storeClaim }}
            - --store=/store
            {{- end }}
            {{- range .Values.only }}
            - {{ printf "--only=%s" . | quote }}
            {{- end }}
            {{- range concat .Values.flags .Values.sources }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: GATEDFFN_API_KEY
              valueFrom:
                secretKeyRef: { name: {{ include "gatedffn.secret" . | quote }}, key: api-key }
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - { name: http, containerPort: 8000 }
          resources: {{ toJson $resources }}
          startupProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div .Values.loadSeconds 5 }}
          readinessProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop: # the server refuses new work from SIGTERM on, but the Service takes a moment to stop sending it
              sleep: { seconds: {{ .Values.pauseSeconds }} }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /cache/models }
            - { name: kernels, mountPath: /cache/kernels }
            {{- if .Values.storeClaim }}
            - { name: store, mountPath: /store }
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: models
          {{ include "gatedffn.cache" .Values.modelCacheClaim }}
        - name: kernels
          {{ include "gatedffn.cache" .Values.kernelCacheClaim }}
        {{- with .Values.storeClaim }}
        - name: store
          persistentVolumeClaim: { claimName: {{ quote . }} }
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
