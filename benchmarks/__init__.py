"""gatedffn beside its peers. `python -m benchmarks` runs everything and rewrites benchmarks/results/."""
