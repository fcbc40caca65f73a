image:
  repository: gatedffn # build the Dockerfile, and push it where the cluster can pull it
  tag: "" # the chart's appVersion by default
  pullSecrets: []

sources: [] # as for `gatedffn serve`; none gives the demo modules
only: [] # globs of the modules to keep
flags: [] # any others, such as --quantize=int8
env: [] # entries of the container's env, such as HF_TOKEN from a Secret

device: cuda # for cpu see examples/cpu.yaml
gpus: 1 # for each pod, which spreads its modules over them
workers: null # HTTP processes for each pod; by default two for each device
replicas: 1

# The name of a Secret that has the key under `api-key`. With none, a key is generated and kept across upgrades.
apiKeySecret: ""

# Names of PersistentVolumeClaims, which must be ReadWriteMany for pods on several nodes.
modelCacheClaim: "" # at /cache/models; with none, each new pod downloads its model again
kernelCacheClaim: "" # at /cache/kernels; with none, each new pod compiles its kernels again
storeClaim: "" # served with --store

loadSeconds: 1800 # the longest that downloading, loading and warming up may take
pauseSeconds: 5 # how long a stopping pod keeps serving, while it is removed from the Service
drainSeconds: 20 # how long the requests in flight may then take

autoscaling:
  enabled: false # needs serviceMonitor and prometheus-adapter
  maxReplicas: 4 # the minimum is `replicas`
  busyPercent: 70 # the share of time in which the devices, and the workers, should be busy

serviceMonitor:
  enabled: false # needs the Prometheus Operator

# Give these with --set-file, from deploy/monitoring, to one release in the cluster: they cover every release.
alerts: ""
dashboard: ""
monitoringLabels: {} # by which your Prometheus selects ServiceMonitors and PrometheusRules

resources:
  # Unless you set one, the CPU request is a core for each worker and each device.
  # With no modelCacheClaim, add the model's download to ephemeral-storage.
  requests: { memory: 8Gi, ephemeral-storage: 1Gi }
# An upgrade starts a new pod before it stops an old one, and so needs spare GPUs. With none, swap these two.
rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
podAnnotations: {}
serviceAccountName: "" # one that exists, as for a cloud's workload identity
extraVolumes: [] # such as a claim that holds a model's folder
extraVolumeMounts: []
