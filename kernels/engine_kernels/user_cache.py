"""The folder that keeps what is slow to make again: built kernels, timings and digests of weights."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "longscore"
