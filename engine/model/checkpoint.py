"""Finds a checkpoint's files, in a folder or on the hub, and reads its config. Weights are fetched last."""

import hashlib
import json
import logging
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from engine.errors import InputError
from engine.model.config import ConfigReader
from engine.model.families import FAMILIES

log = logging.getLogger(__name__)

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["config.json", "generation_config.json", _INDEX, "*.jinja", "tokenizer*", "*_tokens*.json"]
_SMALL_FILES += ["vocab.json", "merges.txt"]
_FINGERPRINT_BLOCKS, _FINGERPRINT_BLOCK_BYTES = 256, 4096


class Checkpoint:
    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(source)
        self.folder = locate(self.name, revision)
        path = self.folder / "config.json"
        if not path.is_file():
            raise InputError(f"{self.name} has no config.json, so it is not a Hugging Face checkpoint")
        self._raw_config = read_json(path)
        reader = ConfigReader(self._raw_config)
        try:
            model_type = reader.get("", "model_type")
            if model_type not in FAMILIES:
                raise InputError(f"model type '{model_type}' is not supported; {', '.join(FAMILIES)} are")
            self.family = FAMILIES[model_type]
            self.config = self.family.read_config(reader)
            self.stored_dtype = reader.find(str, "dtype", "torch_dtype")
            if reader.raw("auto_map"):
                log.warning(
                    "%s ships code of its own, which is not run: it is read as %s.", source, model_type
                )
            reader.check_unread()
        except InputError as error:
            raise InputError(f"cannot use the config.json of {self.name}: {error}") from error

    @cached_property
    def eos_ids(self) -> set[int]:
        """Those of both configs. Nothing else is taken from generation_config.json."""
        path = self.folder / "generation_config.json"
        generation = read_json(path) if path.is_file() else {}
        if generation.get("repetition_penalty") not in (None, 1):
            log.warning("The repetition_penalty of %s is not applied unless it is asked for.", self.name)
        values = (config.get("eos_token_id") for config in (self._raw_config, generation))
        ids = (id for value in values for id in (value if isinstance(value, list) else [value]))
        return {id for id in ids if isinstance(id, int)}

    @cached_property
    def weight_files(self) -> list[Path]:
        index = self.folder / _INDEX
        sharded = index.is_file() and not (self.folder / _SINGLE).is_file()
        names = sorted(set(read_json(index).get("weight_map", {}).values())) if sharded else [_SINGLE]
        if not all((self.folder / name).is_file() for name in names) and not _is_local(self.name):
            # The snapshot's folder is named after its commit, which keeps weights and config together.
            _download(self.name, self.folder.name, names)
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise InputError(f"{self.name} has no {missing[0]}; weights must be in safetensors files")
        return [self.folder / name for name in names]

    @cached_property
    def fingerprint(self) -> str:
        """Tells checkpoints apart by their config and evenly spaced samples of their weights."""
        digest = hashlib.sha256(json.dumps(self._raw_config, sort_keys=True).encode())
        for path in self.weight_files:
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // _FINGERPRINT_BLOCKS, _FINGERPRINT_BLOCK_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(_FINGERPRINT_BLOCK_BYTES))
        return digest.hexdigest()[:16]


def locate(source: str, revision: str | None) -> Path:
    """The folder with all but the weights."""
    if not _is_local(source):
        return _cached(source, revision) or _download(source, revision, _SMALL_FILES)
    folder = Path(source).expanduser()
    if not folder.is_dir():
        problem = "is a file; name its folder" if folder.exists() else "does not exist as a folder"
        raise InputError(f"{source} {problem}")
    if revision:
        raise InputError(f"a revision applies to a hub id, and {source} is a folder")
    return folder


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as UTF-8 JSON: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} should hold a JSON object")
    return values


def _is_local(source: str) -> bool:
    return os.path.exists(source) or source.startswith((".", "/", "~")) or source.count("/") > 1


def _cached(repository: str, revision: str | None) -> Path | None:
    """A snapshot that has run before is used with no network. Naming a revision asks the hub again."""
    from huggingface_hub import snapshot_download

    if revision:
        return None
    try:
        folder = Path(snapshot_download(repository, allow_patterns=_SMALL_FILES, local_files_only=True))
    except (OSError, ValueError):
        return None
    needed = ("config.json", "tokenizer_config.json", "model.safetensors*")
    return folder if all(any(folder.glob(pattern)) for pattern in needed) else None


def _download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository} is gated: accept its terms at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repository} has no revision '{revision}'") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(f"'{repository}' is neither a folder nor a model that the hub shows you") from error
    except OSError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"'{repository}' is not a folder, and fetching it from the hub failed: {cause}"
        ) from error
