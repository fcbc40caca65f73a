# The 80 FFNs of this model take 108 GiB. One pod spreads them over two GPUs of 80 GB.
sources: [Qwen/Qwen2.5-72B-Instruct]
gpus: 2
workers: 16
loadSeconds: 7200
resources:
  requests: { memory: 16Gi, ephemeral-storage: 150Gi }
