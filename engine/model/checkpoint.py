"""A checkpoint's config and weight files, with its adapter if it has one."""

import logging
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from engine.errors import InputError
from engine.model.adapter import Adapter
from engine.model.config import ModelConfig
from engine.model.config_reader import ConfigReader
from engine.model.families import FAMILIES
from engine.model.families.others import ROPE_RATIO_SCALES
from engine.model.fingerprint import fingerprint, sampled_fingerprint
from engine.model.hub import first_file_set, has_file, locate, read_json
from engine.model.known_windows import warn_of_known_window
from engine.model.loading.formats import (
    read_quantization,
    refuse_quantised_names,
    refuse_quantization_files,
    without_quantization,
)

log = logging.getLogger(__name__)

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class Checkpoint:
    stored_dtype: str | None

    def __init__(
        self,
        source: str | os.PathLike[str],
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        rope_ratio: str | None = None,
        trained_length: int | None = None,
    ) -> None:
        if trained_length is not None and trained_length < 16:
            raise InputError(f"the trained length must be at least 16, not {trained_length}")
        self.name = os.fspath(source)
        self.arguments = self.name, revision, adapter, rope_ratio  # for another process to open it
        self.folder = locate(self.name, revision)
        path = self.folder / "config.json"
        if not has_file(path):
            if has_file(self.folder / "adapter_config.json"):
                raise InputError(
                    f"{self.name} is an adapter: name it with --adapter, and its base with --model"
                )
            raise InputError(f"{self.name} has no config.json, so it is not a Hugging Face checkpoint")
        self._raw_config = read_json(path)
        if rope_ratio and "rope_ratio" not in self._raw_config:
            raise InputError(f"the config of {self.name} has no rope_ratio, so there is none to apply")
        self._raw_config |= {ROPE_RATIO_SCALES: rope_ratio} if rope_ratio else {}
        try:
            self.quantization = read_quantization(self._raw_config)
            self._read(ConfigReader(without_quantization(self._raw_config)))
        except InputError as error:
            raise InputError(f"cannot use the config.json of {self.name}: {error}") from error
        if self.quantization:
            self.stored_dtype = self.stored_dtype or self.quantization.default_dtype
        else:
            refuse_quantization_files(self.name, self.folder)
        self.adapter = None if adapter is None else Adapter(os.fspath(adapter), self.family.names)
        if self.adapter and self.quantization and self.quantization.rescales_inputs:
            log.warning(
                "%s rescales each layer's inputs, so the adapter is right only if it was trained on this "
                "quantised checkpoint.",
                self.quantization.name,
            )
        config = self.adapter.adapted(self.base_config) if self.adapter else self.base_config
        self.config = config.with_window(trained_length) if trained_length else config
        if not trained_length and not config.positions.scaling.links:
            warn_of_known_window(self.name, self._raw_config)

    def _read(self, reader: ConfigReader) -> None:
        self.model_type = reader.get("", "model_type")
        if self.model_type not in FAMILIES:
            raise InputError(f"model type '{self.model_type}' is not supported; {', '.join(FAMILIES)} are")
        self.family = FAMILIES[self.model_type]
        self.base_config: ModelConfig = self.family.read_config(reader)
        if sharing := self.base_config.kv_sources:
            self.family = replace(self.family, names=self.family.names.without_kv_in(sharing))
        sections = (reader, ConfigReader(self._raw_config).section("text_config"))
        self.stored_dtype = next(
            filter(None, (each.find(str, "dtype", "torch_dtype") for each in sections)), None
        )
        if reader.raw("auto_map"):
            log.warning(
                "%s ships model code, which is not run: it is read as %s.", self.name, self.model_type
            )
        reader.check_unread()

    @cached_property
    def eos_ids(self) -> set[int]:
        """Those of both configs. Nothing else is taken from generation_config.json."""
        path = self.folder / "generation_config.json"
        generation = read_json(path) if has_file(path) else {}
        if generation.get("repetition_penalty") not in (None, 1):
            log.warning("The repetition_penalty of %s is not applied unless it is asked for.", self.name)
        text = self._raw_config.get("text_config") or {}
        values = (config.get("eos_token_id") for config in (self._raw_config, text, generation))
        ids = [id for value in values for id in (value if isinstance(value, list) else [value])]
        if wrong := [id for id in ids if id is not None and type(id) is not int]:
            raise InputError(f"the eos_token_id of {self.name} should be a whole number, not {wrong[0]!r}")
        return {id for id in ids if id is not None}

    @cached_property
    def weight_files(self) -> list[Path]:
        indexes = {single: self.folder / f"{single}.index.json" for single in _WEIGHT_FILES}
        choices = [
            self._shards(index)
            if os.path.isfile(index) and not os.path.isfile(self.folder / single)
            else [single]
            for single, index in indexes.items()
        ]
        if files := first_file_set(self.name, self.folder, choices):
            return files
        for index in indexes.values():
            has_file(index)  # raises if something else stands in its place
        missing = (next(name for name in names if not has_file(self.folder / name)) for names in choices)
        raise InputError(f"{self.name} has no {', and no '.join(missing)}")

    @cached_property
    def fingerprint(self) -> str:
        """Tells checkpoints apart by their config and all their weights, with those of the adapter."""
        return fingerprint(self._raw_config, [*self.weight_files, *self._adapter_files])

    @cached_property
    def sampled_fingerprint(self) -> str:
        """The fingerprint in release 1's run folders. It can miss a changed tensor."""
        return sampled_fingerprint(self._raw_config, self.weight_files, self._adapter_files)

    @property
    def _adapter_files(self) -> list[Path]:
        return self.adapter.files if self.adapter else []

    def _shards(self, index: Path) -> list[str]:
        files = read_json(index).get("weight_map")
        files = files if isinstance(files, dict) else {}
        if not files or not all(
            isinstance(name, str) and name and name.isprintable() for name in files.values()
        ):
            raise InputError(
                f"{index} should hold a weight_map from each weight's name to the name of its file"
            )
        if not self.quantization:
            refuse_quantised_names(self.name, files)  # before the shards are downloaded
        return sorted(set(files.values()))
