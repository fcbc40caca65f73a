"""Tasks shared among the threads of torch's OpenMP runtime.

One pool for both means that neither's idle threads spin against the other's work. A parallel region entered directly
also costs a fraction of numba's `prange`, and any number of threads may enter one at once.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numba
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from gatedffn_kernels.cpu.compiler import OPTIONS, inlined, intrinsic
from gatedffn_kernels.cpu.instructions import I32, I64, POINTER, call, reserve
from gatedffn_kernels.cpu.machine import LINE
from gatedffn_kernels.cpu.matrices import divide

MOST_THREADS = 256
SOFT_PAUSE = 1  # OpenMP's omp_pause_soft

# GNU's, LLVM's and Intel's runtimes all have these. A library's handle also finds the symbols of those that it links.
OPENMP = ctypes.CDLL(torch._C.__file__)
for _name in ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num"):
    binding.add_symbol(f"torch_{_name}", ctypes.cast(OPENMP[_name], ctypes.c_void_p).value)

_barrier = types.ExternalFunction("torch_GOMP_barrier", types.void())


def release_threads() -> None:
    """Ends the calling thread's OpenMP pool, until it next needs one. For a thread that expects to stay idle.

    Each calling thread has its own pool. While the pools have more threads than there are cores, GNU's runtime lets
    none wait by spinning, so every call has to wake its pool, and one row on two threads is no faster than on one.
    """
    OPENMP.omp_pause_resource_all(SOFT_PAUSE)


os.register_at_fork(before=release_threads)  # a child has none of the pool's threads, and would wait for them forever


def parallel(work: Callable[[int, int, Any], None]) -> Callable[..., None]:
    """Makes `run(arguments, tasks, threads)` for compiled code: `work(stage, task, arguments)` for each task.

    `tasks` counts those of each stage. A stage starts when the last has ended. There may be up to eight, as a thread's
    counters share a cache line.

    Each thread starts on its own run of consecutive tasks, so that it can prefetch from one into the next. Then it
    helps with the others' runs, so a thread that wakes late or shares its core holds nobody up for long.
    """
    work = inlined(work)

    def drain(thread: int, counters: int, arguments: Any, tasks: tuple[int, ...], threads: int) -> None:
        begun = False
        for stage in range(len(tasks)):
            count = tasks[stage]
            if count and begun and threads > 1:
                _barrier()
            begun = begun or count > 0
            for turn in range(threads if count else 0):
                owner = divide(thread + turn, threads)[1]
                first, end = divide(count * owner, threads)[0], divide(count * (owner + 1), threads)[0]
                while True:
                    task = first + _count_up(counters + owner * LINE + stage * 8)
                    if task >= end:
                        break
                    work(stage, task, arguments)

    compiled = numba.njit(drain, no_cpython_wrapper=True, **OPTIONS)

    def define(typer: Any, arguments: Any, tasks: Any, threads: Any) -> tuple[Any, Any]:
        given = (arguments, types.UniTuple(types.int64, len(tasks)), types.int64)
        return types.none(*given), partial(
            _fork, compiled.get_compile_result(types.none(types.int64, types.int64, *given))
        )

    return intrinsic(define)


@intrinsic
def _count_up(typer: Any, address: Any) -> tuple[Any, Any]:
    """Adds one atomically, and gives the value before."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        return builder.atomic_rmw("add", builder.inttoptr(arguments[0], POINTER), I64(1), "monotonic")

    return types.int64(types.int64), emit


def _fork(drain: Any, context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
    """Emits `drain(thread, counters, *arguments)` on every thread, and the wait for them all."""
    *given, wanted = arguments
    threads = call(builder, "llvm.smin.i64", I64, wanted, I64(MOST_THREADS))
    counters = reserve(builder, MOST_THREADS * LINE)
    cgutils.memset(builder, counters, builder.mul(threads, I64(LINE)), 0)
    shared = cgutils.make_anonymous_struct(builder, [builder.ptrtoint(counters, I64), *given, threads])
    pointer = builder.bitcast(cgutils.alloca_once_value(builder, shared), POINTER)
    context.add_linking_libs([drain.library])

    def emit_drain(builder: ir.IRBuilder, thread: ir.Value, shared: ir.Value) -> None:
        fields = [builder.extract_value(shared, index) for index in range(len(arguments) + 1)]
        context.call_internal_no_propagate(builder, drain.fndesc, drain.signature, [thread, *fields])

    region = ir.Function(
        builder.module, ir.FunctionType(ir.VoidType(), [POINTER]), builder.module.get_unique_name("team")
    )
    region.linkage = "internal"
    inner = ir.IRBuilder(region.append_basic_block())
    thread = inner.sext(call(inner, "torch_omp_get_thread_num", I32), I64)
    emit_drain(inner, thread, inner.load(region.args[0], typ=shared.type))
    inner.ret_void()

    with builder.if_else(builder.icmp_signed(">", threads, I64(1))) as (team, alone):
        with team:
            call(builder, "torch_GOMP_parallel", ir.VoidType(), region, pointer, builder.trunc(threads, I32), I32(0))
        with alone:
            emit_drain(builder, I64(0), shared)
