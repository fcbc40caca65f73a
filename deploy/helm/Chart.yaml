apiVersion: v2
name: gatedffn
description: Transformer feed-forward layers and experts over HTTP
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # for the sleep hook
