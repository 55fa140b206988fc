import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.backends import needs_triton

CASES = [
    (32, 8, 128, "bfloat16", "native"),  # Llama 3.1 8B
    (32, 32, 128, "float16", "alibi"),  # BLOOM 7B
    (12, 12, 64, "float16", "ntk"),  # Pythia 160M
    (32, 32, 80, "float16", "native"),  # Pythia 2.8B
    (8, 8, 256, "float16", "native"),  # Pythia 1B
    (9, 3, 64, "float32", "native"),  # SmolLM2 135M
    (32, 8, 128, "float32", "native"),
]


@needs_triton
@pytest.mark.parametrize(("arch", "instruction"), [(80, "HMMA"), (90, "HGMMA")])
def test_the_real_launches_compile_once_without_spills(arch, instruction):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.support.compile_triton", str(arch), json.dumps(CASES)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    for case, launch in zip(CASES, json.loads(output), strict=True):
        assert (launch["variants"], launch["stack"]) == (1, 0), case
        # Tensor cores would round float32 to TF32.
        assert launch["mma"] == ([] if "float32" in case else [instruction]), case
