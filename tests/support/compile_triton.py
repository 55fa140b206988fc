"""Compiles the launches of real decoder steps for a GPU that is not there, and prints them as JSON.

A stand-in for Triton's driver takes each launch, and tensors on the meta device take no memory.
It needs a process of its own, as the interpreter must be off.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine import Score
from engine.model.config import ConfigReader
from engine.model.decoder import Decoder, Layer
from engine.model.families import FAMILIES
from engine.positions.scaling import Scaling
from engine.runtime.cache import new_cache, pages_for
from engine.runtime.jobs import Scoring
from engine.runtime.scheduler import Chunk
from engine.runtime.step import build_step
from engine_kernels.contract import Norm
from engine_kernels.gpu.backend import TritonBackend

SHARED_MEMORY = {80: 166_912, 90: 232_448}


def stand_in_driver(arch, binaries):
    def load_binary(name, cubin, shared, device):
        binaries.append((cubin, shared))
        return 1, 1, 0, 0, 1024

    return SimpleNamespace(
        utils=SimpleNamespace(
            load_binary=load_binary,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": SHARED_MEMORY[arch]},
        ),
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: arch,
        get_current_stream=lambda device=None: 0,
        launcher_cls=lambda source, metadata: lambda *arguments: None,
    )


def run_steps(heads, kv_heads, head_dim, dtype, spec):
    """A first chunk, a ragged late chunk and a decode row of a 128k prompt, through one layer."""
    values = {"hidden_size": heads * head_dim, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    values |= {"vocab_size": 128, "num_hidden_layers": 1, "intermediate_size": 128}
    config = FAMILIES["llama"].read_config(ConfigReader(values))
    backend, hidden = TritonBackend(torch.device("meta"), dtype, head_dim), config.hidden

    def linear(rows, columns):
        return backend.pack(torch.empty(rows, columns, device="meta"))

    norm = Norm(torch.empty(hidden, device="meta"), None, 1e-6, centered=False)
    qkv = linear(sum(config.qkv_heads) * head_dim, hidden)
    layer = Layer(norm, qkv, linear(hidden, hidden), norm, linear(256, hidden), linear(hidden, 128))
    decoder = Decoder(config, backend, linear(128, hidden).weight, None, [layer], norm, head=None)
    cache = new_cache(config, backend, pages=512, key_copies=1)
    job = Scoring(0, Score([0] * 131_072))
    job.plans = config.plans(Scaling.parse(spec), job.prompt_len, job.total_len)
    for start, end in ((0, 200), (100_000, 108_191), (131_070, 131_071)):
        job.pages = list(range(pages_for(end)))
        decoder.forward(build_step([Chunk(job, start, end)], config, backend), cache)


def inspect(cubin, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def main(arch, cases):
    binaries, report = [], []
    triton.runtime.driver.set_active(stand_in_driver(arch, binaries))
    for heads, kv_heads, head_dim, dtype, spec in cases:
        binaries.clear()
        run_steps(heads, kv_heads, head_dim, getattr(torch, dtype), spec)
        cubin, shared = binaries[0]
        report.append(
            {
                "variants": len(binaries),
                "shared": shared,
                "stack": int(re.search(r"STACK:(\d+)", inspect(cubin, "-res-usage"))[1]),
                "mma": sorted(set(re.findall(r"\bHG?MMA\b", inspect(cubin, "-sass")))),
            }
        )
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
