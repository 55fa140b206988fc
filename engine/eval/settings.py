"""The settings of a sweep, whether they come as flags, from a config file or as keywords of `evaluate`."""

import argparse
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeAlias

from engine.clients.server import DEFAULT_CONCURRENCY, KEY_VARIABLE
from engine.flags import DEFAULT_MODEL, PLUGIN_HELP, EngineSettings, size
from engine.methods.facets import EVICTION, SELECTION
from engine.methods.listing import BUDGET_MEANINGS
from engine.methods.plugins import all_methods
from evalsuite.options import Options, count
from evalsuite.settings import Setting, flag, setting, settings_of
from evalsuite.suites import SUITES

log = logging.getLogger(__name__)

# The headings of --help.
GENERAL, PROCESSES, PARAMETERS = "", "several processes", "method parameters (several values make a sweep)"
OUTPUT = "what the command prints"
SERVER = "a model behind an API"
METHOD_PREFIX = "method_"  # of the name of the setting that holds a method parameter's values
_MEANINGS = BUDGET_MEANINGS | {
    "tokens": "for eviction, the entries that stay for each KV head, in place of keep; for sparse attention, "
    "the keys that a query reads"
}
# The flags of the first release. A plug-in's parameter may have taken any other before we did.
_RESERVED_FLAGS = (
    *("adapter", "answer-field", "backend", "card", "chat-format", "chunk-size", "code-sim", "config"),
    *("context", "data", "data-revision", "device", "dry-run", "dtype", "eager", "embedder", "full-outputs"),
    *("help", "join", "json", "last-tokens", "lengths", "limit", "list-methods", "list-tasks", "max-length"),
    *("max-new-tokens", "memory-limit", "metric", "mode", "model", "out", "pair", "plugin", "prompts"),
    *("ray-address", "reference", "repetition-penalty", "revision", "rope-ratio", "rouge", "scaling", "seed"),
    *("shard", "show-prompt", "stop", "stride", "suite", "tasks", "template", "text-field", "thinking"),
    *("tokenizer", "tp", "trained-length", "trust-remote-code", "workers"),
)


class Given(NamedTuple):
    """One setting, as the user gave it."""

    value: Any  # checked and converted
    written: Any  # before that
    file: str | None = None  # the config file that it is in
    key: str | None = None  # which of its names it was given under


Table: TypeAlias = dict[str, Given]  # by the setting's name


def _folder(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("is empty; is a variable unset?")
    return text


def _margin(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not 0 < float(text) < 100:
        raise argparse.ArgumentTypeError(
            f"must be a number of points between 0 and 100, such as 5, not '{text}'"
        )
    return float(text)


def _shard(text: str) -> tuple[int, int]:
    """Arrays count from 0 or from 1, so N/N is 0/N."""
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not match or not int(match[1]) <= int(match[2]) > 0:
        raise argparse.ArgumentTypeError(f"must be I/N with I from 0 to N, such as 3/8, not '{text}'")
    return int(match[1]) % int(match[2]), int(match[2])


@dataclass(frozen=True, kw_only=True)
class Settings(EngineSettings):
    """A sweep's own settings. Those of its suites are the fields of `Options`."""

    model: list[str] | None = setting(GENERAL, "ID_OR_DIR", f"default: {DEFAULT_MODEL}")
    adapter: list[str] | None = setting(
        GENERAL, "ID_OR_DIR", "PEFT LoRA adapters, each merged into the model for a run of its own"
    )
    scaling: list[str] | None = setting(
        GENERAL,
        "SPEC",
        "name[:key=value,...], chained with + (default: native). See --list-methods",
        keys=("scaling", "method"),
    )
    suite: list[str] | None = setting(GENERAL, "NAME", f"{', '.join(SUITES)} (default: quick)")
    plugin: list[str] | None = setting(GENERAL, "FILE", PLUGIN_HELP)
    out: str | None = setting(
        GENERAL, "DIR", "keep every sample in this folder; the same command resumes it", _folder
    )
    settle: float | None = setting(
        GENERAL,
        "POINTS",
        "stop a task and length once a method differs from the baseline, or is within so much",
        _margin,
    )

    json: bool | None = setting(OUTPUT, None, "results on stdout as JSON; all else goes to stderr")
    dry_run: bool | None = setting(
        OUTPUT, None, "count the samples, tokens, memory and time, and what --out still lacks"
    )
    card: int | None = setting(
        OUTPUT, "SIZE", "with --dry-run: whether --lengths fit a GPU of this memory", size
    )
    show_prompt: bool | None = setting(OUTPUT, None, "print each task's first prompt, and load no weights")
    list_methods: bool | None = setting(OUTPUT, None, "print each method's parameters, reach and paper")
    list_tasks: bool | None = setting(OUTPUT, None, "print the tasks of each suite, or of --suite")

    endpoint: str | None = setting(
        SERVER, "URL", "an OpenAI-compatible API that serves --model, such as http://localhost:8000/v1"
    )
    api_key_env: str | None = setting(
        SERVER, "NAME", f"the environment variable that holds its key (default: {KEY_VARIABLE})"
    )
    concurrency: int | None = setting(
        SERVER, "N", f"the most requests at a time (default: {DEFAULT_CONCURRENCY})", count
    )

    workers: int | None = setting(
        PROCESSES, "N", "divide the samples among N engines on Ray, one for each GPU", count
    )
    ray_address: str | None = setting(
        PROCESSES, "HOST:PORT", "the cluster to join, or auto (default: start a local one)"
    )
    shard: tuple[int, int] | None = setting(
        PROCESSES, "I/N", "do only the I-th of N parts, as one job of an array", _shard
    )

    given: Table = field(default_factory=dict)  # those above, the suites' and the methods' parameters
    pairs: Sequence[Table] = ()  # what each pair sets for itself
    suites: Mapping[str, Table] = field(default_factory=dict)  # and each suite that has a table

    @classmethod
    def of(cls, given: Table, **tables: Any) -> Self:
        own = {each.name: given[each.name].value for each in settings_of(cls) if each.name in given}
        return cls(**own, given=given, **tables)


OF_A_SERVER = tuple(each.name for each in settings_of(Settings, SERVER))


def known_settings() -> list[Setting]:
    """With one for each parameter of the methods that are defined by now."""
    declared = [*settings_of(Settings), *settings_of(Options), *settings_of(EngineSettings)]
    own = {each.name: each for each in declared}
    headings = [GENERAL, OUTPUT, *(each.group for each in settings_of(Options))]
    parameters = []
    for key, owners in method_parameters().items():
        if flag(key).removeprefix("--") in _RESERVED_FLAGS:
            continue  # the plug-in's parameter is then set in the spec
        for taken in (each for each in own.values() if key in each.keys):
            log.warning("%s sets the %s of %s, in place of its usual job.", flag(key), key, in_short(owners))
            own[taken.name] = replace(taken, keys=tuple(each for each in taken.keys if each != key))
        help = f"of {in_short(owners)}" + (f": {_MEANINGS[key]}" if key in _MEANINGS else "")
        parameters.append(Setting(PARAMETERS, "X", help, keys=(key,), many=True, name=METHOD_PREFIX + key))
    in_order = sorted(own.values(), key=lambda each: [*headings, each.group].index(each.group))
    return [each for each in in_order if each.keys] + parameters


def method_parameters() -> dict[str, list[str]]:
    """Each parameter's name, and the methods that have it."""
    owners: dict[str, list[str]] = {}
    for name, method in all_methods().items():
        for key in method.parameters:
            owners.setdefault(key, []).append(name)
    return owners


def in_short(methods: Sequence[str]) -> str:
    """Their names, but for a whole kind of method if all of that kind are among them."""
    names, kinds = list(methods), list[str]()
    for facet, kind in ((EVICTION, "every eviction rule"), (SELECTION, "all sparse attention")):
        of_kind = {name for name, method in all_methods().items() if method.facet is facet}
        if of_kind <= set(methods):
            names, kinds = [name for name in names if name not in of_kind], [*kinds, kind]
    return ", ".join(names + kinds)
