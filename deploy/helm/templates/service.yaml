apiVersion: v1
kind: Service
metadata: {{- include "gatedffn.metadata" . | nindent 2 }}
spec:
  selector: {{- include "gatedffn.selector" . | nindent 4 }}
  ports:
    - { name: http, port: 8000, targetPort: http }
