"""`python -m benches.gpu_check`: checks the whole GPU path, then times it. It needs no network and no data.

Each section runs in its own process, since a CUDA fault spoils the process that meets it.
The exit status is 1 if anything failed. `--device cpu --tiny` runs Triton's interpreter.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import torch

from benches.gpu_sections import SECTIONS, Finding
from benches.hardware import machine

# The checks run side by side, as they mostly compile. Each timed section then has the machine to itself.
# Seconds for each stage, which add up to under eight minutes.
_CHECK_SECONDS = 200
_TIMED_SECONDS = {"kernel_rates": 90, "model_times": 170}


def run_section(section: str, device: str, tiny: bool, limit: float) -> list[Finding]:
    command = [sys.executable, "-m", "benches.gpu_sections", section, device, "tiny" if tiny else "full"]
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu")), "HF_HUB_OFFLINE": "1"}
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            timeout=limit,
            env=environment,
            cwd=Path(__file__).parents[1],
            check=False,
        )
        last_words = " ".join(done.stderr.decode(errors="replace").splitlines()[-3:])
        output = done.stdout
        failure = f"exit status {done.returncode}: {last_words}" if done.returncode else None
    except subprocess.TimeoutExpired as expired:
        output, failure = expired.stdout or b"", f"stopped after {limit:.0f} s"
    findings = [Finding(**json.loads(line)) for line in output.splitlines() if line.startswith(b'{"name"')]
    return findings + ([Finding(section, "FAILED", failure)] if failure else [])


def _findings(sections: Sequence[str], device: str, tiny: bool) -> Iterator[Finding]:
    checks = [section for section in sections if section not in _TIMED_SECONDS]
    with ThreadPoolExecutor(max(len(checks), 1)) as pool:
        yield from chain.from_iterable(
            pool.map(lambda name: run_section(name, device, tiny, _CHECK_SECONDS), checks)
        )
    for section in sections:
        if section in _TIMED_SECONDS:
            yield from run_section(section, device, tiny, _TIMED_SECONDS[section])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benches.gpu_check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="small shapes and lengths")
    parser.add_argument(
        "--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="run these sections"
    )
    parser.add_argument("--json", action="store_true", help="findings on stdout as JSON")
    flags = parser.parse_args(arguments)
    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; `--device cpu --tiny` runs what can run without one")
    if flags.device == "cpu" and not flags.tiny:
        parser.error("--device cpu needs --tiny")
    out = sys.stderr if flags.json else sys.stdout
    started = time.monotonic()
    title = f"{machine(torch.device(flags.device))}, torch {torch.__version__}"
    print(title, file=out)
    findings = []
    for finding in _findings(flags.only, flags.device, flags.tiny):
        findings.append(finding)
        print(f"{finding.status:<8}{finding.name}: {finding.detail}", file=out, flush=True)
    counts = Counter(finding.status for finding in findings)
    summary = ", ".join(f"{number} {status}" for status, number in counts.items())
    print(f"{summary}, in {time.monotonic() - started:.0f} s", file=out)
    if flags.json:
        print(json.dumps({"results": list(map(asdict, findings)), "machine": title}, indent=1))
    return int("FAILED" in counts)


if __name__ == "__main__":
    sys.exit(main())
