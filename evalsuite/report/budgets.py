"""What an entry's spec says of its budget, and of whether the question helps to choose what is kept."""

import re
from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from evalsuite.contexts import Retrieval, parse_context
from evalsuite.report.runs import Entry
from evalsuite.results import group_by

_NUMBER = re.compile(r"(?<=[:,])(\w+)=[0-9.e-]+(?![^,+ ])")
_BUDGET = re.compile(r"(?<=[:,])(?:keep|tokens)=[0-9.e-]+(?![^,+ ])")
_Parameter = tuple[str, str]  # a method's name, and the key


class Budget(NamedTuple):
    setting: str  # such as keep=0.25
    rest: str  # all else that the method sets. It is equal along a sweep
    name: str  # the method as it is shown, without the setting


def budget_of(entry: Entry) -> Budget | None:
    """Where `truncate` and an eviction rule both have one, it is the rule's.

    The `tokens` of sparse attention are read and not kept. Beside it, a rule is known by its `adaptive`.
    """
    found = [link for link in links(entry.description) if _BUDGET.search(link)]
    found = [link for link in found if "adaptive=" in link] if entry.selects else found
    if not found:
        return None
    link = max(found, key=lambda link: "question=" in link)
    setting = _BUDGET.findall(link)[0]
    return _budget(entry, {(link.partition(":")[0], setting.partition("=")[0]): setting})


def sweeps(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    """The entries that differ only in their budget or model, by name. One with no sweep has its full name."""
    found = defaultdict[str, list[Entry]](list)
    budgets = {entry: budget_of(entry) for entry in entries}
    sparse = group_by((e for e in entries if e.selects), lambda e: (e.model, _budget(e, _numbers(e)).rest))
    for of_method in sparse.values():
        budgets |= _swept(of_method)
    alike = group_by(entries, lambda e: (e.model, budget.rest if (budget := budgets[e]) else e))
    for sweep in alike.values():
        # Budgets that were renamed one by one have no name in common.
        named = sweep if any(entry.alias for entry in sweep) else sweep[:1]
        names = (budget.name if (budget := budgets[e]) and len(sweep) > 1 else e.method for e in named)
        found[" / ".join(dict.fromkeys(names))] += sweep
    return found


def _swept(entries: Sequence[Entry]) -> dict[Entry, Budget]:
    """Sparse attention has no one name for its budget, so that is the parameter which takes the most values.

    The entries differ only in numbers. If no two differ in that one alone, they are one sweep of several.
    """
    numbers = {entry: _numbers(entry) for entry in entries}
    counts = {key: len({each.get(key) for each in numbers.values()}) for key in ChainMap(*numbers.values())}
    varying = sorted((key for key in counts if counts[key] > 1), key=lambda key: -counts[key])

    def along(keys: Sequence[_Parameter]) -> dict[Entry, Budget]:
        return {
            entry: _budget(entry, {key: numbers[entry].get(key, "") for key in keys}) for entry in entries
        }

    along_one = along(varying[:1])
    return along_one if len({each.rest for each in along_one.values()}) < len(entries) else along(varying)


def _numbers(entry: Entry) -> dict[_Parameter, str]:
    """The numeric settings of its methods that have a boundary, each of which takes `question`."""
    found = (link for link in links(entry.description) if "question=" in link)
    return {(link.partition(":")[0], each[1]): each[0] for link in found for each in _NUMBER.finditer(link)}


def _budget(entry: Entry, settings: Mapping[_Parameter, str]) -> Budget:
    rest, shown = entry.description, entry.arm.scaling
    for (method, _), setting in settings.items():
        rest, shown = _without(rest, method, setting), _without(shown, method, setting)
    if alias := entry.alias:
        name = str(alias._replace(settings=tuple(s for s in alias.settings if s not in settings.values())))
    else:
        name = shown + entry.method.removeprefix(entry.arm.scaling)
    return Budget(",".join(settings.values()), f"{rest} {entry.arm.context}", name)


def links(spec: str) -> list[str]:
    """The methods of a chain."""
    return re.split(r"\+(?!\d)", spec)


def _without(spec: str, method: str, setting: str) -> str:
    def shortened(link: str) -> str:
        name, _, settings = link.partition(":")
        others = ",".join(each for each in settings.split(",") if each != setting)
        return link if name != method else f"{name}:{others}".removesuffix(":")

    return "+".join(map(shortened, links(spec)))


def sees_question(entry: Entry) -> bool:
    retrieves = isinstance(parse_context(entry.arm.context), Retrieval)
    return retrieves or bool(re.search(r"[:,]question=seen\b", entry.description))
