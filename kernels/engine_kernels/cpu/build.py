"""Compiles the C kernels for an instruction set, once, and keeps the library in the user's cache."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from engine_kernels.contract import PAGE, BackendUnavailable
from engine_kernels.user_cache import cache_folder

HEAD_ALIGN = 16  # the widest vector, in float32 lanes

_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_TARGET_FLAGS = {
    "avx512-bf16": (*_AVX512, "-mavx512bf16", "-DBF16"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": (),
}
_FLAGS = (
    *("-O3", "-shared", "-fPIC", "-fopenmp", "-fno-strict-aliasing", "-ffp-contract=fast"),
    *(f"-DPAGE={PAGE}", f"-DHEAD_ALIGN={HEAD_ALIGN}"),
)


def supported_targets() -> list[str]:
    """The builds that this CPU runs, best first. ATEN_CPU_CAPABILITY caps them, as it does PyTorch's."""
    best = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "portable")
    if best == "avx512" and torch.cpu.get_capabilities().get("avx512_bf16"):
        best = "avx512-bf16"
    targets = list(_TARGET_FLAGS)
    return targets[targets.index(best) :]


@functools.cache
def load_library(target: str, only: Path | None = None) -> ctypes.CDLL:
    """All the kernels, or `only` one C file that uses their headers."""
    flags = (*_FLAGS, *_TARGET_FLAGS[target])
    folder = Path(__file__).parent
    sources = [*sorted(folder.glob("*.h")), *([only] if only else sorted(folder.glob("*.c")))]
    # Unlike nodes often share a home folder, so the name holds all that the binary depends on.
    digest = hashlib.sha256(repr((flags, platform.machine(), platform.libc_ver())).encode())
    for source in sources:
        digest.update(source.read_bytes())
    cache = cache_folder()
    library = cache / f"kernels-{target}-{digest.hexdigest()[:16]}.so"
    try:
        if not library.exists():
            _compile([source for source in sources if source.suffix == ".c"], flags, library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise BackendUnavailable(
            f"the CPU kernels cannot be kept in {cache} ({error}); set XDG_CACHE_HOME to a writable folder"
        ) from error


def _compile(sources: list[Path], flags: tuple[str, ...], library: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if shutil.which(compiler[0]) is None:
        raise BackendUnavailable(f"no C compiler was found ('{compiler[0]}'); install gcc or set CC")
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        built = Path(scratch) / library.name
        command = [*compiler, *flags, *map(str, sources), "-lm", "-o", str(built)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            raise BackendUnavailable(f"'{compiler[0]}' could not build the CPU kernels ({cause})")
        built.replace(library)
