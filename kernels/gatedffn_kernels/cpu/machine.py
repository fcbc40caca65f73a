"""The vector width and tile size for the CPU that numba compiles for, which NUMBA_CPU_FEATURES can override."""

from numba.core import codegen, config

FEATURES: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def _has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


LINE = 64  # bytes in a cache line
LANES = 16 if _has("avx512f") else 8 if _has("avx") else 4  # float32 values in a register
BFLOAT16_DOT = _has("avx512bf16")
INT16_DOT = _has("avx512vnni")
BYTE_PERMUTES = _has("avx512vbmi")
INTEGER_BYTES = 64 if _has("avx512bw") else 32 if _has("avx2") else 0  # that int16 dot products and byte shuffles take
FLOAT16_CONVERSIONS = _has("f16c") or _has("neon")  # without them LLVM would call routines that numba lacks

# A tile's sums take 24 of 32 registers, or 12 of 16. The rest hold one row of a panel and one value of x.
TILE_ROWS = 6
TILE_REGISTERS = 4 if _has("avx512f") or _has("neon") else 2
PANEL = TILE_REGISTERS * LANES  # columns

# A row or two by a narrow panel have so few sums that each multiply-add waits for the last. They then take two panels.
PAIRS_PANELS = TILE_REGISTERS < 4
