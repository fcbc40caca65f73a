"""Quantised checkpoints: from the layouts that are published to the kernels' weight formats."""
