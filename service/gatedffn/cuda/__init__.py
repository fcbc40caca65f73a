"""Batches to a GPU and back: pinned staging, and CUDA graphs by row bucket."""

from gatedffn.cuda.faults import is_out_of_memory, sticky_error
from gatedffn.cuda.graphs import Graphs
from gatedffn.cuda.runner import StagedRunner
from gatedffn.cuda.staging import Ring

__all__ = ["Graphs", "Ring", "StagedRunner", "is_out_of_memory", "sticky_error"]
