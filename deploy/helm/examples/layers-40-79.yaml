# The other half of layers-0-39.yaml.
sources: [Qwen/Qwen2.5-72B-Instruct]
only: ["model.layers.[4-7][0-9].mlp"]
loadSeconds: 7200
resources:
  requests: { ephemeral-storage: 80Gi } # the download
