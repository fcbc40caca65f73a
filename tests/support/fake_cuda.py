"""A strict stand-in for torch.cuda's streams, events and graphs, on CPU tensors.

Work on a stream is as late as a GPU's may be: none of it happens until somebody waits for that stream, and until then
its results are NaN. So a missing wait, or a buffer reused too early, gives a wrong result on every run. What CUDA or
torch forbids raises `Misuse`.
"""

import inspect
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial, wraps

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from gatedffn_kernels.gpu.interpreter import interpreting


class Misuse(BaseException):
    """Not an `Exception`, so that no fallback hides it."""


def require(condition, rule):
    if not condition:
        raise Misuse(rule)


class ThreadState(threading.local):
    stream = None
    has_device = False


class FakeCuda:
    def __init__(self, monkeypatch):
        self.thread = ThreadState()
        self.pinned = []
        self.capturing = None
        self.replays = 0
        fakes = {
            "Stream": lambda device=None: Stream(),
            "CUDAGraph": lambda: Graph(self),
            "Event": lambda enable_timing: Event(),
            "default_stream": lambda device: None,
            "set_stream": self._set_stream,
            "current_stream": lambda device: Stream(),
            "synchronize": lambda: require(self.capturing is None, "the device is not synchronised during a capture"),
            "device": self._device,
            "stream": self._stream,
            "graph": self._graph,
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, with_signature_of(getattr(torch.cuda, name), fake))
        monkeypatch.setattr(torch, "empty", partial(self._empty, torch.empty))
        monkeypatch.setattr(InterpretedFunction, "run", self._on_stream(InterpretedFunction.run))

    def is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - each.data_ptr() < each.nbytes for each in self.pinned)

    def _empty(self, empty, *size, pin_memory=False, **options):
        tensor = empty(*size, **options)
        if pin_memory:
            self.pinned.append(tensor.fill_(255))  # NaN in every dtype
        return tensor

    def _on_stream(self, run):
        def launch(*arguments, **options):
            if self.thread.stream is None:
                return run(*arguments, **options)
            return self.thread.stream.enqueue(partial(interpreting()(run), *arguments, **options))

        return launch

    @contextmanager
    def _device(self, device):
        before, self.thread.has_device = self.thread.has_device, True
        try:
            yield
        finally:
            self.thread.has_device = before

    @contextmanager
    def _stream(self, stream):
        require(self.thread.has_device, "a thread selects its device before a stream, or it touches GPU 0")
        self.thread.stream = stream
        try:
            with Deferring(self, stream):
                yield
        finally:
            self.thread.stream = None

    def _set_stream(self, stream):
        if self.thread.stream:
            self.thread.contexts.close()
        if stream:
            self.thread.contexts = ExitStack()
            self.thread.contexts.enter_context(self._device(None))
            self.thread.contexts.enter_context(self._stream(stream))

    @contextmanager
    def _graph(self, graph, stream):
        with self._stream(stream):
            graph.capture_begin(None, "thread_local")
            yield
            graph.capture_end()


def with_signature_of(real, fake):
    """The arguments must also suit the real function."""
    signature = inspect.signature(real)

    @wraps(fake)
    def checked(*arguments, **options):
        signature.bind(*arguments, **options)
        return fake(*arguments, **options)

    return checked


class Deferring(TorchDispatchMode):
    def __init__(self, cuda, stream):
        super().__init__()
        self.cuda, self.stream = cuda, stream

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        call = partial(op, *arguments, **options or {})
        if op.is_view or "empty" in op.__name__ or op is torch.ops.aten._unsafe_view.default:
            return call()
        require(op is not torch.ops.aten._local_scalar_dense.default, "nothing on a slot's stream reads a value back")
        if any(self.cuda.is_pinned(each) for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)):
            require(op is torch.ops.aten.copy_.default and arguments[2:] == (True,), "pinned memory is only copied")
        if op._schema.is_mutable:
            self.stream.enqueue(call)
            return (options or {}).get("out", arguments[0])
        result = call()
        if not isinstance(result, torch.Tensor):  # about shapes or dtypes
            return result
        if result.is_floating_point():
            result.fill_(torch.nan)
        self.stream.enqueue(lambda: result.copy_(call()))
        return result


class Stream:
    def __init__(self):
        self.waiting = []
        self.graph = None  # that is being captured here
        self.has_run = self.has_captured = False

    def enqueue(self, work):
        if self.graph:
            self.graph.nodes.append(work)
        else:
            require(not self.has_captured, "nothing runs on a capture stream")
            self.has_run = True
            self.waiting.append(work)

    def synchronize(self):
        require(self.graph is None, "a stream is not synchronised while it captures")
        waiting, self.waiting = self.waiting, []
        run_all(waiting)


def run_all(works):
    with _disable_current_modes():
        for work in works:
            work()


class Pool:
    def __init__(self):
        self.graphs = None  # how many are alive, from the first on
        self.capture_stream = self.replay_stream = None
        self.is_recording = False


class Graph:
    begin_signature = inspect.signature(torch.cuda.CUDAGraph.capture_begin)

    def __init__(self, cuda):
        self.cuda, self.nodes, self.memory = cuda, [], None
        self.is_invalidated = False  # by a call that a capture does not permit

    def pool(self):
        require(not self.is_invalidated, "only a finished capture has a pool")
        return self.memory

    def capture_begin(self, pool, capture_error_mode):
        self.begin_signature.bind(self, pool, capture_error_mode=capture_error_mode)
        stream, pool = self.cuda.thread.stream, pool or Pool()
        if pool.is_recording:
            raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
        require(stream is not None, "the default stream cannot capture")
        require(not stream.has_run, "nothing runs on a capture stream")
        require(self.cuda.capturing is None, "one capture at a time")
        require(capture_error_mode == "thread_local", "a global capture forbids other threads to allocate")
        require(pool.graphs != 0, "a pool dies with its last graph")
        require(pool.capture_stream in (None, stream), "a pool's memory is reused only on one stream")
        pool.graphs, pool.capture_stream, pool.is_recording = (pool.graphs or 0) + 1, stream, True
        self.memory, self.cuda.capturing, stream.graph, stream.has_captured = pool, self, self, True

    def capture_end(self):
        require(self.cuda.thread.stream.graph is self, "a capture ends on its own stream")
        self.cuda.capturing = self.cuda.thread.stream.graph = None
        if self.is_invalidated:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self.memory.is_recording = False

    def replay(self):
        stream = self.cuda.thread.stream
        require(self.cuda.capturing is None, "no graph is replayed during a capture")
        require(self.memory.replay_stream in (None, stream), "graphs that share a pool run on one stream")
        self.memory.replay_stream = stream
        self.cuda.replays += 1
        if stream is None:
            run_all(self.nodes)
        else:
            stream.enqueue(partial(run_all, self.nodes))

    def __del__(self):
        if self.memory:
            self.memory.graphs -= 1


class Event:
    def record(self):
        self.recorded, self.done = time.perf_counter(), False

    def synchronize(self):
        self.done = True

    def elapsed_time(self, end):
        require(end.done, "an event is waited for before it is read")
        return (end.recorded - self.recorded) * 1e3
