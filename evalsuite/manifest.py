"""The settings of a run, as manifest.json and each declaration hold them. See docs/formats.md."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from evalsuite.data.files import parse_json, read_text
from evalsuite.data.limits import check_samples
from evalsuite.draws import GREEDY
from evalsuite.errors import SuiteError
from evalsuite.looks import Stops
from evalsuite.roster import Roster
from evalsuite.samples import Length, Source
from evalsuite.shapes import misfit

FORMAT_VERSION = 2
_LATER_OF_CUSTOM = ("system", "shots", "examples", "length_field", "length_bins")


class _LongPPL(TypedDict):
    evaluator: str
    scaling: str


class _Protocol(TypedDict, total=False):
    longppl: _LongPPL
    stand_ins: dict[str, str]
    decoding: str | None
    seed: int
    sampling_seed: int


class _Model(TypedDict):
    fingerprint: str
    full_fingerprint: NotRequired[str]
    tokenizer: str
    dtype: str
    quantization: NotRequired[str]
    endpoint: NotRequired[str]
    window: int
    methods: NotRequired[dict[str, str]]
    cuts_prompts: NotRequired[dict[str, bool]]
    protocol: NotRequired[_Protocol]
    contexts: NotRequired[dict[str, _Protocol]]


class _Settings(TypedDict):
    suite: str
    scoring: dict[str, str]
    models: dict[str, _Model]


class _Settle(TypedDict):
    seed: int
    margin: float


class _Declaration(TypedDict):
    settings: _Settings
    models: NotRequired[list[str]]
    arms: list[tuple[str, str, str | None]]
    samples: list[Any]
    numbered: NotRequired[list[tuple[str, int, int]]]
    settle: NotRequired[_Settle]
    draws: NotRequired[int]


def read_manifest(file: Path) -> dict[str, Any]:
    """In the current format."""
    manifest = _read(file, _Settings)
    return _migrated(manifest, manifest.get("format_version", 1)) | {"format_version": FORMAT_VERSION}


def read_declaration(file: Path) -> dict[str, Any]:
    """In the current format."""
    declaration = _read(file, _Declaration)
    # There may be a million, so only one of each form is checked.
    forms = {tuple(map(type, each)) if type(each) is list else None: each for each in declaration["samples"]}
    for sample in forms.values():
        if problem := misfit(sample, Source, "sample"):
            raise SuiteError(f"{file}: {problem}")
    for *_, count in declaration.get("numbered", ()):
        check_samples(count, str(file))
    settings = _migrated(declaration["settings"], declaration.get("format_version", 1))
    return declaration | {"settings": settings, "samples": Roster.from_json(declaration)}


def read_stops(file: Path) -> Stops:
    try:
        rows = parse_json(read_text(file), file)
        if problem := misfit(rows, list[tuple[str, str, Length, int]]):
            raise SuiteError(f"{file}: {problem}")
    except SuiteError as error:
        raise SuiteError(f"{error}. Delete it, and run its command again") from error
    return {(method, (task, length)): samples for method, task, length, samples in rows}


class NewerFormat(SuiteError):
    """A later release wrote the file, which is not damaged."""


def _read(file: Path, shape: type) -> dict[str, Any]:
    values = parse_json(read_text(file), file)
    version = values.get("format_version", 1) if isinstance(values, dict) else 1
    if type(version) is int and version > FORMAT_VERSION:
        raise NewerFormat(
            f"{file} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade longscore"
        )
    if problem := misfit(version, int, "format_version") or misfit(values, shape):
        raise SuiteError(f"{file}: {problem}")
    return dict(values)


def _migrated(settings: dict[str, Any], version: int) -> dict[str, Any]:
    for model in settings["models"].values() if settings["suite"] == "custom" else ():
        # A key that a folder lacks would agree with any value, and these were not set.
        for protocol in filter(None, [model.get("protocol"), *model.get("contexts", {}).values()]):
            protocol |= {key: None for key in _LATER_OF_CUSTOM if key not in protocol}
    if version < 2:
        if settings["suite"] == "infinitebench":
            settings["scoring"].setdefault("rules", "2024-06")
        for model in settings["models"].values():
            model["began_in_format_1"] = True
            # Format 1 had one method that cut prompts, and did not mark it.
            specs = (spec for spec in model.get("methods", ()) if re.search(r"(^|\+)truncate($|[:+])", spec))
            if cutting := dict.fromkeys(specs, True):
                model["cuts_prompts"] = cutting
    for model in settings["models"].values():
        for protocol in (model.get("protocol", {}), *model.get("contexts", {}).values()):
            # Left unsaid, it would agree with any sampling.
            if "mode" in protocol:
                protocol.setdefault("decoding", None if protocol["mode"] == "likelihood" else GREEDY)
    return settings


def merge_settings(stored: dict[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Adds what is new to `stored`, and returns a phrase for each value that differs."""
    found = []
    for name, value in copied(new).items():
        known = stored.setdefault(name, value)
        if isinstance(known, dict) and isinstance(value, dict):
            found += merge_settings(known, value)
        # Beside its hash, a text's path says only where it lay.
        elif known != value and not (name == "text" and "text_hash" in new):
            found.append(f"{name} was {json.dumps(known)} and is now {json.dumps(value)}")
    return found


def conflicts(stored: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A phrase for each setting that both have, with different values."""
    return merge_settings(copied(stored), new)


def copied(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As they would be read back from a file."""
    return dict(json.loads(json.dumps(settings)))
