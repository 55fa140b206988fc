"""The tuning table: the tile sizes and the order of the libraries that were measured on each card.

`python -m benches.gpu_check --tune` writes it. It is a JSON file in the user's cache folder, unless
LONGSCORE_TUNING_TABLE names another.
"""

import functools
import hashlib
import json
import logging
import os
import tempfile
from dataclasses import asdict, dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from engine_kernels.contract import PAGE
from engine_kernels.gpu.tiles import Gpu, Tile
from engine_kernels.user_cache import cache_folder

log = logging.getLogger(__name__)

TABLE_VARIABLE = "LONGSCORE_TUNING_TABLE"
_FORMAT = 1
# A change in any of these can change which tile or library is fastest.
PACKAGES = ("torch", "triton", "flash-attn", "flash-attn-3", "flash-attn-4")


class UnusableTable(Exception):
    """The message names the file, and says what is wrong with it."""


@dataclass(frozen=True)
class Tuning:
    """One card's entry in the table."""

    tiles: dict[str, Tile]  # those that beat the defaults, by `tile_name`
    libraries: tuple[str, ...] | None  # those that beat Triton, the fastest first; None if not measured
    software: dict[str, str]  # what it was measured with, from `installed_software`

    def __str__(self) -> str:
        parts = [f"{name}: {tile}" for name, tile in self.tiles.items()] or ["the default tiles"]
        if self.libraries is not None:
            parts.append(f"attention by {', then '.join([*self.libraries, 'Triton'])}")
        return "; ".join(parts)


def tuned_gpu(device: torch.device) -> Gpu:
    """The device's card, with its entry of the table if it has one."""
    gpu, tuning = Gpu.of(device), _announced_tuning(table_path(), device)
    return replace(gpu, tuned_tiles=tuning.tiles, tuned_libraries=tuning.libraries) if tuning else gpu


def table_path() -> Path:
    return Path(os.environ.get(TABLE_VARIABLE) or cache_folder() / "gpu-tuning.json")


def card_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter"


def installed_software() -> dict[str, str]:
    """A hash of the kernels' sources, and the version of each of PACKAGES."""
    sources = b"".join(source.read_bytes() for source in sorted(Path(__file__).parent.glob("*.py")))
    software = {"kernels": hashlib.sha256(sources).hexdigest()[:12]}
    for package in PACKAGES:
        try:
            software[package] = version(package)
        except PackageNotFoundError:
            software[package] = "not installed"
    return software


def find_tuning(path: Path, device: torch.device) -> Tuning | None:
    """The card's entry, if it has one. Raises UnusableTable if that is out of date or the file is damaged."""
    if not (tuning := read_table(path).get(card_name(device))):
        return None
    changes = [
        f"{name} was {tuning.software.get(name)} and is {now}"
        for name, now in installed_software().items()
        if tuning.software.get(name) != now
    ]
    if changes:
        raise UnusableTable(
            f"The entry for {card_name(device)} in {path} is out of date: {', '.join(changes)}. "
            "Delete it, or run `python -m benches.gpu_check --tune` again"
        )
    return tuning


def save_tuning(path: Path, device: torch.device, tuning: Tuning) -> None:
    """Replaces the card's entry. Other cards keep theirs."""
    cards = {card: asdict(entry) for card, entry in (read_table(path) | {card_name(device): tuning}).items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    # An engine that starts meanwhile must not find half a file.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        written = Path(scratch) / path.name
        written.write_text(json.dumps({"format": _FORMAT, "cards": cards}, indent=1) + "\n", encoding="utf-8")
        written.replace(path)


@functools.cache
def _announced_tuning(path: Path, device: torch.device) -> Tuning | None:
    """Read once in a process, so that the tiles which run are those that were checked at its start."""
    try:
        tuning = find_tuning(path, device)
    except UnusableTable as problem:
        log.warning("%s. Until then the defaults are used.", problem)
        return None
    if tuning:
        log.warning(
            "Using the tuning for %s in %s. Delete that file for the defaults.", card_name(device), path
        )
    elif os.environ.get(TABLE_VARIABLE):
        log.warning("%s names %s, which has no entry for %s.", TABLE_VARIABLE, path, card_name(device))
    return tuning


def read_table(path: Path) -> dict[str, Tuning]:
    """The entries by their cards' names. Empty if there is no file."""
    try:
        table = json.loads(path.read_bytes())
        if table["format"] != _FORMAT:
            raise ValueError(f"its format is {table['format']!r}, and this version reads {_FORMAT}")
        return {card: _parse_entry(**entry) for card, entry in table["cards"].items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise UnusableTable(
            f"The tuning table {path} cannot be opened: {error.strerror}. Mend that"
        ) from error
    except ValueError as error:
        raise UnusableTable(f"The tuning table {path} cannot be read: {error}. Delete it") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise UnusableTable(
            f"The tuning table {path} has a field that is missing or wrong: {error}. Delete it"
        ) from error


def _parse_entry(tiles: Any, libraries: Any, software: Any) -> Tuning:
    if not (
        libraries is None or (isinstance(libraries, list) and all(isinstance(n, str) for n in libraries))
    ):
        raise ValueError(f"libraries must be a list of names, not {libraries!r}")
    parsed = {name: Tile(**sizes) for name, sizes in tiles.items()}
    for name, tile in parsed.items():
        if not _can_launch(tile):
            raise ValueError(f"{name} cannot run as {tile}")
    return Tuning(parsed, None if libraries is None else tuple(libraries), dict(software))


def _can_launch(tile: Tile) -> bool:
    """Whether the kernels take these sizes. A block of keys that crossed a page would read wrong keys."""
    if not all(type(size) is int and size > 0 for size in asdict(tile).values()):
        return False
    powers_of_two = tile.rows.bit_count() == tile.warps.bit_count() == 1
    return powers_of_two and min(tile.rows, tile.columns) >= 16 and PAGE % tile.columns == 0
