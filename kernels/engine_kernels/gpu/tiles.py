"""Tile sizes, fixed for each architecture so that nothing is tuned at run time.

`python -m benches.compile_report --head-size 64 80 96 128 256 512` shows that each fits its architecture.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

TENSOR_CORE_ARCH = 80  # on earlier cards, Triton's products use no tensor cores


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int  # keys, or ids of the vocabulary
    warps: int
    stages: int


@dataclass(frozen=True)
class Gpu:
    arch: int  # the compute capability, as in sm90
    multiprocessors: int
    # What `benches.gpu_check --tune` found on this card, in place of the architecture's defaults.
    tuned_tiles: Mapping[str, Tile] = field(default_factory=dict, hash=False)  # by `tile_name`
    tuned_libraries: tuple[str, ...] | None = None  # those that beat Triton, the fastest first

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":
            return cls(arch=90, multiprocessors=2)  # the interpreter, which is slow in the number of programs
        properties = torch.cuda.get_device_properties(device)
        return cls(10 * properties.major + properties.minor, properties.multi_processor_count)


# Triton's own versions of these two take microseconds on the host.
def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def tile_name(kernel: str, dtype: torch.dtype, size: int) -> str:
    """Names a launch whose tile can be tuned, as in `prefill/bfloat16/128`."""
    return f"{kernel}/{str(dtype).removeprefix('torch.')}/{size}"


# By architecture, then by head size rounded up to a power of two: 80 and 96 run as 128.
# The page table's look-up takes half of the stages, so five of them load two blocks of keys ahead.
_PREFILL = {
    75: {64: Tile(64, 32, 8, 1), 128: Tile(32, 32, 8, 1), 256: Tile(16, 16, 8, 1), 512: Tile(16, 16, 8, 1)},
    80: {64: Tile(128, 64, 8, 5), 128: Tile(128, 32, 8, 5), 256: Tile(64, 32, 8, 3), 512: Tile(32, 32, 8, 3)},
    89: {64: Tile(128, 64, 8, 5), 128: Tile(128, 32, 8, 5), 256: Tile(64, 32, 8, 3), 512: Tile(32, 16, 8, 3)},
    90: {
        64: Tile(128, 128, 8, 5),
        128: Tile(128, 64, 8, 5),
        256: Tile(128, 32, 8, 3),
        512: Tile(32, 32, 8, 3),  # 64 rows spill
    },
}
_PREFILL[100] = _PREFILL[90]
_DECODE = {64: Tile(16, 128, 4, 5), 128: Tile(16, 64, 4, 5), 256: Tile(16, 32, 4, 5), 512: Tile(16, 16, 8, 5)}
# Without tensor cores an unused row costs as much as any other, so these have few.
_DECODE_BEFORE_SM80 = {
    64: Tile(4, 64, 4, 1),
    128: Tile(4, 32, 4, 1),
    256: Tile(4, 16, 4, 1),
    512: Tile(4, 16, 8, 1),
}
_MOST_DECODE_ROWS = 32
_MOST_LISTED_COLUMNS = 64  # with more, attention over lists spills, or outgrows the shared memory of sm89
# Exact float32 products do not use tensor cores, and their operands take more registers.
_FLOAT32 = Tile(16, 16, 8, 1)


def prefill_tile(gpu: Gpu, dtype: torch.dtype, block_dim: int) -> Tile:
    # No card from sm80 on has less shared memory than sm89, so its tiles serve those that are not listed.
    by_size = _PREFILL.get(gpu.arch, _PREFILL[75 if gpu.arch < TENSOR_CORE_ARCH else 89])
    default = _FLOAT32 if dtype == torch.float32 else by_size[max(block_dim, 64)]
    return gpu.tuned_tiles.get(tile_name("prefill", dtype, block_dim), default)


def prefills_by_tma(gpu: Gpu, dtype: torch.dtype) -> bool:
    """Hopper's and Blackwell's bulk copies feed the tensor cores, which float32 does not use."""
    return gpu.arch >= 90 and dtype != torch.float32


def decode_tile(gpu: Gpu, dtype: torch.dtype, block_dim: int) -> Tile:
    by_size = _DECODE_BEFORE_SM80 if gpu.arch < TENSOR_CORE_ARCH else _DECODE
    default = _FLOAT32 if dtype == torch.float32 else by_size[max(block_dim, 64)]
    return gpu.tuned_tiles.get(tile_name("decode", dtype, block_dim), default)


def block_tile(gpu: Gpu, dtype: torch.dtype, block_dim: int, rows: int, key_block: int) -> Tile:
    """For lists that `rows` rows share. A block of fewer keys than the tile has columns is gathered."""
    # A tuned tile is known to fit only the kernel that it was tuned on.
    untuned = replace(gpu, tuned_tiles={})
    if rows <= _MOST_DECODE_ROWS:
        tile = decode_tile(untuned, dtype, block_dim)
        # The list's look-up takes stages too, so seven of them load two blocks of keys ahead.
        # Heads above 256 would then outgrow the shared memory of sm89.
        stages = 7 if tile.stages > 1 and block_dim <= 256 else tile.stages
        return replace(tile, columns=min(tile.columns, _MOST_LISTED_COLUMNS), stages=stages)
    tile = prefill_tile(untuned, dtype, block_dim)
    # Other cards hold the products' operands in registers, and gathered keys need some for their addresses.
    most = _MOST_LISTED_COLUMNS if gpu.arch in (90, 100) else 32
    gathered = 32 if block_dim <= 128 else 16
    if gpu.arch >= 120 and key_block < gathered:  # with more rows, gathering spills there
        tile = replace(tile, rows=min(tile.rows, 64))
    return replace(tile, columns=min(tile.columns, most, max(key_block, gathered)))


def weight_sums_tile(gpu: Gpu, dtype: torch.dtype, block_dim: int) -> Tile:
    if dtype == torch.float32:
        return _FLOAT32
    if block_dim > 256:  # only sm90 and sm100 have the shared memory for 64 such keys
        return (
            _FLOAT32 if gpu.arch < TENSOR_CORE_ARCH else Tile(16, 64 if gpu.arch in (90, 100) else 32, 8, 3)
        )
    if gpu.arch < TENSOR_CORE_ARCH:
        return Tile(32, 64 if block_dim <= 128 else 16, 8, 1)
    return Tile(64, 128, 8, 3) if block_dim <= 128 else Tile(32, 64, 8, 3)


def head_tile(gpu: Gpu, dtype: torch.dtype, generating: bool) -> tuple[Tile, int]:
    """Also the number of hidden columns in one product."""
    if dtype == torch.float32:
        return Tile(16, 128, 8, 2), 16
    if generating:
        return Tile(32, 128, 4, 3), 64
    # On sm120, the operands of the deeper product do not fit in registers.
    return (Tile(128, 128, 8, 4), 32) if gpu.arch >= 120 else (Tile(128, 128, 8, 3), 64)
