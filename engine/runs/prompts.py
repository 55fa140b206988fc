"""Builds a stored sample's prompt again, from its folder's configs and its model's tokenizer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from engine.errors import InputError
from engine.eval.kept_commands import KeptCommand, kept_commands
from engine.eval.samples import SuiteModel, keyed, summary_keys
from engine.eval.sweep_model import SweepModel
from engine.eval.wording import Wording
from engine.language_model import LanguageModel
from engine.runs.replay import NO_COMMAND, located, planned
from evalsuite.contexts import Retrieval
from evalsuite.errors import SuiteError
from evalsuite.sameness import Spellings
from evalsuite.samples import Question, Record
from evalsuite.store import RunFolder
from evalsuite.stored_run import StoredRun
from evalsuite.summaries import kept_summaries
from evalsuite.workload import Drafts

# These shape no prompt, and what they name may not be at hand. Some are needed, and then any value will do.
_OF_SCORING = ("embedder", "reference", "longppl_scaling")
_ANY_VALUE = {"metric": "exact", "longppl": "none"}


class NoPrompt(Exception):
    """Says why the prompt that a sample ran on cannot be had."""


@dataclass(frozen=True)
class _Built:
    drafts: Drafts
    engine: LanguageModel  # its weights are never read


class Prompts:
    """Of one run folder. No plug-in is loaded: a method acts on a prompt only after it has its key."""

    def __init__(self, run: StoredRun, moved: Sequence[tuple[Path, str]], trust_remote_code: bool) -> None:
        self._run, self._moved, self._trust_remote_code = run, moved, trust_remote_code
        folder = RunFolder(run.path)
        self._first_names = Spellings(folder.manifest()["models"]).first_names
        self._commands = list(reversed(kept_commands(folder)))
        self._built: dict[str, _Built | str] = {}  # or why it could not be

    def of(self, record: Record) -> str:
        """The text of its final ids, if those and its answers have the hash that was stored."""
        mismatch, errors = None, []
        for command in self._commands:
            for pair in command.config["pair"]:
                if self._first_names.get(pair["name"]) != record.model:
                    continue
                built = self._build_once(command, pair, record)
                if isinstance(built, str):
                    errors.append(built)
                elif record.source in built.drafts.roster:
                    sample = keyed(built.drafts[record.source].build())
                    if sample.record.key == record.key:
                        return built.engine.tokenizer.decode(sample.tokens, special_tokens=True)
                    mismatch = self._mismatch(record, sample.record, built.engine)
                else:
                    errors.append("the data of the commands that the folder holds has no such sample")
        raise NoPrompt(mismatch or f"it cannot be built again: {next(iter(errors), NO_COMMAND)}")

    def _mismatch(self, stored: Record, rebuilt: Record, engine: LanguageModel) -> str:
        is_same = engine.tokenizer.fingerprint == self._run.manifest["models"][stored.model]["tokenizer"]
        cause = "the data, a template or the model's stop ids" if is_same else "the model's tokenizer"
        return (
            f"built again, it is NOT the one that ran: its hash was {stored.key} and is now {rebuilt.key}, "
            f"so {cause} changed"
        )

    def _build_once(self, command: KeptCommand, pair: dict[str, Any], record: Record) -> _Built | str:
        [(name, table)] = command.config["suite"].items()
        table = {key: value for key, value in table.items() if key not in _OF_SCORING}
        table |= {key: value for key, value in _ANY_VALUE.items() if key in table}
        table |= {"context": record.context or "full"} if "context" in table or record.context else {}
        # Whether a tokenizer's code may run is for the reader to say, not for the folder.
        pair = pair | {"scaling": "native", "trust_remote_code": self._trust_remote_code}
        pair.pop("api_key_env", None)  # no server is asked
        config = {"suite": {name: table}, "pair": [pair]}
        if (key := json.dumps(config, default=str)) not in self._built:
            wording = Wording(in_python=False)
            try:
                self._built[key] = self._build(config, command.file, record.model, wording)
            except (InputError, SuiteError) as error:
                self._built[key] = wording(str(error))
        return self._built[key]

    def _build(self, config: dict[str, Any], file: Path, model: str, wording: Wording) -> _Built:
        sweep = planned(located(config, self._run.path, self._moved), file, self._run, {}, wording)
        [[suite]] = sweep.suites
        if isinstance(suite.context, Retrieval) and suite.context.retriever != "bm25":
            raise InputError(f"{suite.context} needs an embedder's weights, which this command never loads")
        # A fixed dtype and backend keep the weights unread and the kernels unbuilt.
        engine = SweepModel(sweep.models[0], dtype="float32", backend="reference").engine
        stored = _StoredModel(engine, self._run.path, self._run.manifest["models"][model])
        return _Built(suite.build(stored).drafts, engine)


class _StoredModel(SuiteModel):
    """Its summaries are those of the folder."""

    def __init__(self, engine: LanguageModel, run: Path, settings: dict[str, Any]) -> None:
        super().__init__(engine, methods=(), preview=True)
        self.device = "cuda"  # on which `quick` has all the samples that it has on a CPU, and more
        self._run, self._settings = run, settings

    def complete(self, questions: Sequence[Question]) -> list[str]:
        def refuse(_: object) -> NoReturn:
            raise InputError("the folder lacks some of the summaries that --context summarize would use")

        stored = self._settings
        fingerprint = stored["fingerprint" if stored.get("began_in_format_1") else "full_fingerprint"]
        keys = summary_keys(questions, fingerprint, stored["dtype"], stored["tokenizer"])
        texts = kept_summaries(self._run, dict(zip(keys, questions, strict=True)), refuse)
        return [texts[key] for key in keys]
