# No GPU. The server starts as many threads as its CPU limit allows, so the limit must be set.
device: cpu
resources:
  requests: { cpu: 4, memory: 4Gi }
  limits: { cpu: 4, memory: 4Gi } # the weights, --max-memory, and 1 GiB for the processes
