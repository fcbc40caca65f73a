# The 80 FFNs of this model take 108 GiB. This release holds half, and layers-40-79.yaml the rest.
sources: [Qwen/Qwen2.5-72B-Instruct]
only: ["model.layers.[0-9].mlp", "model.layers.[1-3][0-9].mlp"]
loadSeconds: 7200
resources:
  requests: { ephemeral-storage: 80Gi } # the download
