"""Digests that tell checkpoints apart by content. Those of large files are kept between runs."""

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from engine.errors import InputError
from engine.model.hub import reading
from engine_kernels.user_cache import cache_folder

log = logging.getLogger(__name__)

# A file's digest is that of its parts' digests, so another part size would change every fingerprint.
_PART_BYTES = 64 << 20
_READ_BYTES = 1 << 20
_THREADS = 8
# Some file systems count time in steps of two seconds, so a newer file could change and keep its times.
_STABLE_SECONDS = 3
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def fingerprint(config: dict[str, Any], files: Sequence[Path]) -> str:
    """Covers the config's values and every byte of the files, but not their names or their folder."""
    digest = _config_digest(config)
    failures: list[OSError] = []
    for path in files:
        with reading(path):
            digest.update(_remembered_digest(path, failures).encode())
    if failures:
        log.warning(
            "The fingerprint cannot be kept (%s), so each start reads the weights twice. "
            "Set XDG_CACHE_HOME to a writable folder.",
            failures[0],
        )
    return digest.hexdigest()[:16]


def sampled_fingerprint(config: dict[str, Any], weights: Sequence[Path], adapter: Sequence[Path]) -> str:
    """What release 1 stored in its run folders. It reads only evenly spaced samples of the weights.

    `adapter` is the adapter's config and then its weights, or empty.
    """
    digest = _config_digest(config)
    if adapter:
        whole = hashlib.sha256()
        for path in adapter:
            with reading(path), path.open("rb") as file:
                is_config = path == adapter[0]
                whole.update(file.read() if is_config else hashlib.file_digest(file, "sha256").digest())
        digest.update(whole.hexdigest().encode())
    for path in weights:
        with reading(path), path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def _config_digest(config: dict[str, Any]) -> "hashlib._Hash":
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode())


def _remembered_digest(path: Path, failures: list[OSError]) -> str:
    """Adds to `failures` if the cache cannot be written."""
    status = path.stat()
    if status.st_size <= _PART_BYTES:  # quick to read again
        return _digest(path, status)
    entry = cache_folder() / "digests" / xxh3_128(_identity(path, status)).hexdigest()
    with suppress(OSError):
        if re.fullmatch(rb"[0-9a-f]{32}", kept := entry.read_bytes()):  # or its writing was cut short
            return kept.decode()
    is_stable = time.time() - status.st_ctime > _STABLE_SECONDS
    digest = _digest(path, status)
    if is_stable:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_bytes(digest.encode())
        except OSError as error:
            failures.append(error)
    return digest


def _identity(path: Path, status: os.stat_result) -> bytes:
    """Differs after any write: a copy can restore a file's mtime, but not its ctime."""
    numbers = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return os.fsencode(f"{path.resolve()} {numbers}")


def _digest(path: Path, before: os.stat_result) -> str:
    with ThreadPoolExecutor(_THREADS) as threads:  # reading and hashing both release the GIL
        parts = b"".join(threads.map(partial(_part_digest, path), range(0, before.st_size, _PART_BYTES)))
    after = path.stat()
    if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        raise InputError(f"{path} changed while it was read; run again once it is saved")
    return xxh3_128(parts).hexdigest()


def _part_digest(path: Path, start: int) -> bytes:
    digest = xxh3_128()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PART_BYTES // _READ_BYTES):
            digest.update(file.read(_READ_BYTES))
    return digest.digest()
