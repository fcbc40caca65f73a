"""Batches to a GPU and back: pinned staging, and CUDA graphs by row bucket."""

from gatedffn.cuda.graphs import Graphs
from gatedffn.cuda.runner import StagedRunner
from gatedffn.cuda.staging import Ring

__all__ = ["Graphs", "Ring", "StagedRunner"]
