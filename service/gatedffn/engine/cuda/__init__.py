"""Batches to a GPU and back: pinned staging, and CUDA graphs by row bucket."""

from gatedffn.engine.cuda.faults import is_out_of_memory, sticky_error
from gatedffn.engine.cuda.graphs import Graphs
from gatedffn.engine.cuda.runner import StagedRunner
from gatedffn.engine.cuda.staging import Ring

__all__ = ["Graphs", "Ring", "StagedRunner", "is_out_of_memory", "sticky_error"]
