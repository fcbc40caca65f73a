"""What a worker and an engine exchange: jobs and their results, as plain data.

Tensors stay in the worker's shared memory, and a job gives their offsets there. The worker must not reuse that memory
until the job's result has come, even if it has cancelled the job.
"""

import msgspec
import numpy as np
from msgspec import Struct

from gatedffn.codecs import FLOAT32, FLOATS, DType
from gatedffn_kernels.spec import Spec

SLOT: DType = np.dtype(np.int32)  # an index among the experts that a mixture holds, or −1
MAX_TOP_K = 256
USUAL_TOP_K = 8  # for a mixture whose source does not say

Columns = list[tuple[DType, int]]


class Signature(Struct, frozen=True, array_like=True, gc=False):
    """How a module is called. Jobs with the same module and signature share batches."""

    dtype: str
    hidden: bool = False
    top_k: int = 0  # experts for each row of a mixture; 0 for a dense module
    expert: int | None = None  # the slot of a mixture's expert that is called as a dense module

    def columns(self, spec: Spec) -> tuple[Columns, Columns]:
        """The dtype and width of each input, and of each output. All have one row for each row of x."""
        dtype = FLOATS[self.dtype]
        routing = [(SLOT, self.top_k), (FLOAT32, self.top_k)] if self.top_k else []
        return [(dtype, spec.d_model), *routing], [(dtype, spec.d_out), (dtype, spec.d_ff)][: 1 + self.hidden]


class RowsJob(Struct, array_like=True, gc=False, tag=0):
    """Rows for a resident module."""

    id: int
    module: int
    signature: Signature
    rows: int
    offsets: list[int]  # of the inputs, and then of the outputs


class TensorRef(Struct, array_like=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    offset: int


class TensorsJob(Struct, array_like=True, gc=False, tag=1):
    """An activation, or an FFN with posted weights. It shares no batch, and the engine validates it."""

    id: int
    function: str  # an activation, a gated name, or softmax
    is_ffn: bool
    options: dict[str, float | int | str]
    inputs: dict[str, TensorRef]
    outputs: dict[str, TensorRef]


class Cancel(Struct, array_like=True, gc=False, tag=2):
    """Drop the job's waiting rows. A result follows even if the engine knows no such job."""

    id: int


class Result(Struct, array_like=True, gc=False):
    """The engine has finished with these jobs' memory."""

    ids: list[int]
    compute_seconds: float = 0.0
    ended: float = 0.0  # on time.monotonic's clock
    status: int = 200
    detail: str = ""  # of an error


encode = msgspec.msgpack.Encoder().encode
decode_jobs = msgspec.msgpack.Decoder(list[RowsJob | TensorsJob | Cancel]).decode
decode_result = msgspec.msgpack.Decoder(Result).decode
