# docker compose -f compose.yaml -f compose.cpu.yaml up
services:
  gatedffn:
    environment:
      GATEDFFN_DEVICE: cpu
    deploy: !reset {}
