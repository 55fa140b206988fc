"""From the settings to all that is to run: models with their methods, and suites."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from typing import Any

from engine.errors import InputError
from engine.eval.config import OF_A_PAIR, OF_A_SUITE
from engine.eval.folders import folders_for, refuse_other_perplexity, with_rules_of
from engine.eval.served import check_served, refuse_unused, server_settings, settings_of_a_pair
from engine.eval.settings import (
    METHOD_PREFIX,
    OUTPUT,
    Given,
    Settings,
    Table,
    in_short,
    method_parameters,
)
from engine.flags import DEFAULT_MODEL, engine_settings
from engine.methods.spec import Chain, split_values
from evalsuite.errors import choose
from evalsuite.options import Options, flag
from evalsuite.sameness import paths_of
from evalsuite.settings import settings_of
from evalsuite.store import RunFolder
from evalsuite.suites import SUITES, open_suite
from evalsuite.suites.base import Suite

log = logging.getLogger(__name__)

_MOST_METHODS = 3_000  # of one model
_MOST_COMBINATIONS = 100_000  # of model, adapter, method, suite and context


@dataclass(frozen=True)
class ModelSpec:
    """A model as it is to be loaded, and its methods."""

    name: str
    settings: dict[str, Any]  # the arguments of `Engine`, and for a served model those of its server
    methods: list[str]
    only_suites: list[str] | None = None
    named: bool = False  # by the user, and not after its path
    given: Table = field(default_factory=dict)  # the settings that it was made from

    @property
    def is_served(self) -> bool:
        return "endpoint" in self.settings

    def runs(self, suite: Suite) -> bool:
        return self.only_suites is None or suite.name in self.only_suites

    def methods_on(self, suite: Suite) -> list[str]:
        return list(dict.fromkeys([suite.baseline] * suite.adds_baseline + self.methods))


@dataclass(frozen=True)
class Sweep:
    settings: Settings
    models: list[ModelSpec]
    suites: list[list[Suite]]  # each once for every context
    folders: Sequence[RunFolder | None]  # one for each suite
    config: dict[str, Any]  # the same sweep, as keys of a config file. See `config_text`
    command: Sequence[str] | None = None  # as it was typed. None for a call from Python

    def suites_of(self, spec: ModelSpec) -> list[Suite]:
        return [suite for contexts in self.suites for suite in contexts if spec.runs(suite)]


def plan_sweep(settings: Settings) -> Sweep:
    tables = _suite_tables(settings)
    suites = [_opened(name, table, bool(settings.show_prompt)) for name, table in tables.items()]
    models = _models(settings, sum(map(len, suites)))
    absent = {name for each in models for name in each.only_suites or ()} - {each[0].name for each in suites}
    # --suite may pick a part of the file's.
    chosen = settings.given.get("suite")
    if absent and (not chosen or chosen.file or any(_is_typed_with(absent, pair) for pair in settings.pairs)):
        raise InputError(f"a pair names the suite {min(absent)}; list it under suite too, or give it a table")
    models = [spec for spec in models if any(spec.runs(each[0]) for each in suites)]
    if not models:
        raise InputError("no pair runs any of the suites of this run")
    suites = [each for each in suites if any(spec.runs(each[0]) for spec in models)]
    if settings.settle and not any(each[0].can_settle for each in suites):
        raise InputError(
            f"--settle does not apply to {suites[0][0].name}, in which the baseline always scores 0"
        )
    refuse_unused(settings, [spec.settings for spec in models])
    for spec in (spec for spec in models if spec.is_served):
        check_served(spec.settings, spec.methods, [each[0] for each in suites if spec.runs(each[0])])
    folders = folders_for(settings.out, [each[0].name for each in suites])
    suites = [[with_rules_of(f, suite) for suite in each] for each, f in zip(suites, folders, strict=True)]
    for contexts, folder in zip(suites, folders, strict=True):
        # Of all the models, so that they are given the same samples.
        methods = (method for spec in models if spec.runs(contexts[0]) for method in spec.methods)
        if method := next((each for each in methods if Chain.parse(each).needs_boundary), None):
            for suite in contexts:
                suite.expect_compression(method)
        refuse_other_perplexity(folder, contexts[0])
        if (method := contexts[0].options.longppl_scaling) and Chain.parse(method).needs_boundary:
            raise InputError(f"LongPPL's evaluator scores whole windows, which {method} cannot")
        if settings.settle and contexts[0].can_settle:
            _check_settling(contexts, [spec for spec in models if spec.runs(contexts[0])])
    tables = {each[0].name: tables[each[0].name] for each in suites}
    return Sweep(settings, models, suites, folders, _as_config(settings, models, tables))


def _is_typed_with(suites: set[str], pair: Table) -> bool:
    """Whether a pair that is not from a file names one of these."""
    return "suite" in pair and not pair["suite"].file and bool(suites & set(suite_names(pair["suite"].value)))


def _as_config(
    settings: Settings, models: Sequence[ModelSpec], suites: Mapping[str, Table]
) -> dict[str, Any]:
    """Each model is a pair with its methods spelled out, and each suite has a table."""

    def written(table: Table, names: Iterable[str]) -> dict[str, Any]:
        return {
            name: table[name].written for name in names if name in table and table[name].value is not None
        }

    pairs = []
    for spec in models:
        pair: dict[str, Any] = {"name": spec.name if spec.named else None}
        pair |= {key: spec.settings[key] for key in ("model", "adapter")} | {"scaling": spec.methods}
        pair |= {"suite": spec.only_suites and [name for name in spec.only_suites if name in suites]}
        own = written(spec.given, settings_of_a_pair(spec.is_served))
        pairs.append({key: value for key, value in pair.items() if value} | own)
    # One job's shard, and what it prints, are not part of the sweep.
    common = [each.name for each in settings_of(Settings) if each.group != OUTPUT and each.name != "shard"]
    config = written(settings.given, (name for name in common if name not in OF_A_PAIR))
    return config | {"suite": {name: written(table, table) for name, table in suites.items()}, "pair": pairs}


def _check_settling(contexts: Sequence[Suite], models: Sequence[ModelSpec]) -> None:
    suite = contexts[0]
    if suite.options.draws:
        raise InputError(
            "--settle adds samples until a difference shows, with one draw of each; drop --draws"
        )
    if len(contexts) > 1:
        raise InputError("--settle compares methods under one --context; run each context by itself")
    if alone := next((spec for spec in models if len(spec.methods_on(suite)) < 2), None):
        raise InputError(
            f"--settle needs a baseline and another method, and {alone.name} has only {alone.methods[0]}. "
            "Name both in --scaling"
        )


def _models(settings: Settings, suites: int) -> list[ModelSpec]:
    pairs = list(settings.pairs)
    if any(not pair.get("scaling") for pair in pairs):
        raise InputError("a pair needs a model and at least one method; the baseline is 'native'")
    # Beside pairs, --model alone only says which model they stand on.
    on_default = any("model" not in pair for pair in pairs)
    if not pairs or settings.scaling or (settings.model and not on_default):
        if pairs and not (settings.model or on_default):
            raise InputError(
                "beside pairs, --scaling needs a --model of its own; or add its methods to a pair"
            )
        pairs.insert(0, {})
    grids = [Settings.of(settings.given | pair) for pair in pairs]
    chains = [[Chain.parse(spec) for spec in grid.scaling or ["native"]] for grid in grids]
    _check_size(grids, chains, suites)
    models: dict[str, ModelSpec] = {}
    first_names: dict[str, str] = {}
    for pair, grid, methods in zip(pairs, grids, _methods(grids, chains), strict=True):
        only = suite_names(pair["suite"].value) if "suite" in pair else None
        given_name = pair["name"].value if "name" in pair else None
        adapters: Sequence[str | None] = [*(grid.adapter or ())] or [None]
        for model, adapter in product(grid.model or [DEFAULT_MODEL], adapters):
            name = str(given_name or "+".join(filter(None, (model, adapter))))
            keywords = {"model": model, "adapter": adapter} | engine_settings(grid) | server_settings(grid)
            way = _resolved(keywords), only
            if not given_name:
                name = first_names.setdefault(repr(way), name)
            known = models.setdefault(name, ModelSpec(name, keywords, [], only, bool(given_name), grid.given))
            if (_resolved(known.settings), known.only_suites) != way:
                raise InputError(
                    f"two pairs load or run {name} in different ways; give each a name of its own"
                )
            known.methods[:] = dict.fromkeys(known.methods + methods)
            _check_methods(len(known.methods))
    return list(models.values())


def _resolved(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The same however the folders in them are spelled."""
    folders = {key: paths_of(settings[key]) for key in ("model", "adapter", "tokenizer") if settings.get(key)}
    return {**settings, **folders}


def _check_size(grids: Sequence[Settings], chains: Sequence[Sequence[Chain]], suites: int) -> None:
    """By counting alone: a few flags can make more combinations than memory holds."""
    total = 0
    for grid, listed in zip(grids, chains, strict=True):
        counts = {key: len(values) for key in method_parameters() if (values := _values(grid, key))}
        methods = sum(prod(n for key, n in counts.items() if chain.leaves_open(key)) for chain in listed)
        _check_methods(methods)
        total += methods * len(grid.model or [None]) * len(grid.adapter or [None]) * suites
    if total > _MOST_COMBINATIONS:
        raise InputError(
            f"the sweep has {total:,} combinations of model, adapter, method, suite and context, and the "
            f"limit is {_MOST_COMBINATIONS:,}. Split it into several commands"
        )


def _check_methods(count: int) -> None:
    if count > _MOST_METHODS:
        raise InputError(
            f"the sweep gives one model {count:,} methods, and the limit is {_MOST_METHODS:,}. "
            "Give fewer values, or split it into several commands"
        )


def _values(grid: Settings, key: str) -> list[str]:
    """Those that a parameter's flag gives."""
    parts = given.value if (given := grid.given.get(METHOD_PREFIX + key)) else ()
    return list(dict.fromkeys(value for part in parts for value in split_values(part)))


def _methods(grids: Sequence[Settings], chains: list[list[Chain]]) -> list[list[str]]:
    """For each grid its specs, once for each combination of the values that flags give to parameters."""
    for key, owners in method_parameters().items():
        _refuse_clash(key, grids, chains)
        given = {index: values for index, grid in enumerate(grids) if (values := _values(grid, key))}
        concerned = [chain for index in given for chain in chains[index]]
        if given and not any(chain.leaves_open(key) for chain in concerned):
            named = ", ".join(map(str, concerned))
            if any(link.name in owners for chain in concerned for link in chain.links):
                raise InputError(f"{flag(key)} would change nothing: {named} already sets {key}")
            raise InputError(
                f"{flag(key)} is a parameter of {in_short(owners)}, not of {named}{_hint(concerned)}"
            )
        for index, values in given.items():
            chains[index] = [
                chain.with_setting(key, value)
                for chain in chains[index]
                for value in (values if chain.leaves_open(key) else values[:1])
            ]
    return [list(dict.fromkeys(map(str, listed))) for listed in chains]


def _refuse_clash(key: str, grids: Sequence[Settings], chains: Sequence[Sequence[Chain]]) -> None:
    """A plug-in's parameter has the name of one of our flags, which does not set it."""
    for grid, listed in zip(grids, chains, strict=True):
        for chain in listed:
            if chain.leaves_open(key) and key in grid.given:
                raise InputError(
                    f"{flag(key)} is not the {key} of {chain}; set that in its spec, as {key}=..."
                )


def _hint(chains: Sequence[Chain]) -> str:
    keys = dict.fromkeys(key for chain in chains for link in chain.links for key in link.method.parameters)
    return f", which takes {', '.join(map(flag, keys))}" if keys else "; choose a method with --scaling"


def suite_names(parts: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(choose("suite", name, SUITES) for part in parts for name in part.split(",")))


def _suite_tables(settings: Settings) -> dict[str, Table]:
    """All the options of each suite that is to run."""
    names = suite_names(settings.suite or ["quick"])
    common = {key: given for key, given in settings.given.items() if key in OF_A_SUITE}
    has_seed = "seed" in common and common["seed"].value
    is_sampled = any("temperature" in table for table in (common, *settings.suites.values()))
    if has_seed and not (settings.settle or is_sampled) and not any(SUITES[name].generated for name in names):
        log.warning("--seed has no effect on %s, whose samples are taken in order.", " or ".join(names))
    return {
        name: (_taken_by(name, names, common) if len(names) > 1 else common) | settings.suites.get(name, {})
        for name in names
    }


def _opened(name: str, table: Table, first_only: bool) -> list[Suite]:
    """The suite, once for each context."""
    values = {key: given.value for key, given in table.items()}
    contexts, options = values.pop("context", [None]), Options.of(values)
    options = replace(options, limit=options.limit or 1) if first_only else options
    opened = [open_suite(name, replace(options, context=spec)) for spec in contexts]
    return list({suite.options.context: suite for suite in opened}.values())


def _taken_by(name: str, names: Sequence[str], given: Table) -> Table:
    """In a run of several suites, each takes the options and the tasks that it has."""
    taken = {}
    for key, value in given.items():
        takers = [each for each in names if key in SUITES[each].accepts | {"tasks", "limit", "seed"}]
        if key in ("data", "prompts") and len(takers) > 1:
            raise InputError(
                f"{flag(key)} could be for {' or '.join(takers)}; set it in that suite's own table: "
                "[suite.NAME] in a config file, or suite={NAME: {...}} in Python"
            )
        if name in takers or not takers:
            taken[key] = value
    if named := taken.pop("tasks", None):
        known = [task for each in names for task in SUITES[each].known_tasks]
        tasks = ",".join(named.value).lower().replace(",", " ").split()
        # Built and custom tasks are named by their files, so those suites take the names that are left.
        if all(SUITES[each].known_tasks for each in names):
            tasks = [choose("task", task, known) for task in tasks]
        mine = SUITES[name].known_tasks or set(tasks) - set(known)
        if own := [task for task in tasks if task in mine]:
            taken["tasks"] = Given(own, own, named.file)
    return taken
