"""The source of the plug-ins that a command uses, as files that can be loaded again."""

import logging
from collections.abc import Callable, Iterable
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from engine.methods.plugins import ENTRY_POINTS, SOURCES
from engine.methods.registry import METHODS
from engine.methods.spec import Chain
from evalsuite.function_source import FunctionSource
from evalsuite.metrics.plugins import PLUGIN_METRICS

log = logging.getLogger(__name__)


def plugin_sources(specs: Iterable[str], metric: str | None) -> list[tuple[str, bytes]]:
    """Each file's name and content. An installed plug-in has none: its version stands for it."""
    methods = [link.method for spec in specs for link in Chain.parse(spec).links]
    own = [each.function for each in methods if each.source_hash]
    if plugged_in := PLUGIN_METRICS.get((metric or "").lower()):
        own.append(plugged_in.function)
    installed = {entry.module.partition(".")[0] for entry in entry_points(group=ENTRY_POINTS)} if own else ()
    kept = (each for each in dict.fromkeys(own) if each.__module__.partition(".")[0] not in installed)
    return list(dict.fromkeys(map(_file_of, kept)))


def _file_of(function: Callable[..., Any]) -> tuple[str, bytes]:
    if (path := function.__globals__.get("__file__")) in SOURCES:
        return Path(path).name, SOURCES[path]
    registered = [each.function for table in (METHODS, PLUGIN_METRICS) for each in table.values()]
    source = FunctionSource.of(function, registered)
    if source.missing:
        log.warning(
            "The run folder's copy of %s lacks %s, which cannot be written down or may be secret. To run "
            "it again, that must be added to the copy. A --plugin file is kept whole.",
            *(function.__name__, ", ".join(source.missing)),
        )
    return f"{function.__name__}.py", source.text.encode()
