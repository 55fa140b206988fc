"""Loads methods from users' files and from installed packages."""

import functools
import hashlib
import logging
import os
import re
import sys
import traceback
from dataclasses import dataclass
from inspect import isfunction
from pathlib import Path
from types import ModuleType

from engine.errors import InputError
from engine.methods.codecs import quantisers  # noqa: F401
from engine.methods.eviction import scores  # noqa: F401
from engine.methods.positions import baselines, biases, distances, frequencies  # noqa: F401
from engine.methods.prompts import truncate  # noqa: F401  (importing a built-in method registers it)
from engine.methods.registry import METHODS, Method
from engine.methods.selection import blocks, decoding, lines  # noqa: F401

log = logging.getLogger(__name__)

ENTRY_POINTS = "longscore.methods"
SOURCES: dict[str, bytes] = {}  # of the files that were loaded, for other processes to run


def load_plugin(file: str | os.PathLike[str]) -> list[str]:
    """Runs a Python file, and returns the names of the methods that it defines."""
    path = Path(file).expanduser().resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the plug-in {file}: {error.strerror}") from error
    return run_plugin(str(path), source)


def run_plugin(path: str, source: bytes) -> list[str]:
    module = ModuleType(f"longscore_plugin_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}")
    module.__file__ = path
    sys.modules[module.__name__] = module
    if b"torch" in source:  # it may compute tables at once, which must come after the warm-up
        import engine_kernels  # noqa: F401
    try:
        # Not imported: cached bytecode can outlive an edit made within the same second.
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise InputError(f"the plug-in {path} failed: {explain(error)}") from error
    names = [name for name, method in METHODS.items() if method.function.__module__ == module.__name__]
    if not names and not any(isfunction(v) and hasattr(v, "is_metric") for v in vars(module).values()):
        raise InputError(
            f"{path} defines no method; put @method above a function of (plan, ctx), "
            "@eviction or @selection above such a rule, or @metric above a function of (output, answers)"
        )
    SOURCES[path] = source
    return names


@dataclass(frozen=True)
class Plugins:
    """A process's plug-ins, to be sent to another process that runs its methods."""

    sources: dict[str, bytes]
    names: tuple[str, ...]

    @classmethod
    def of_this_process(cls) -> "Plugins":
        return cls(dict(SOURCES), tuple(name for name, each in all_methods().items() if each.source_hash))

    def install(self) -> None:
        for path, source in self.sources.items():
            run_plugin(path, source)
        # A plug-in that did not come along must be unknown here, and not be the built-in method of its name.
        for name in self.names:
            if (method := all_methods().get(name)) and not method.source_hash:
                del METHODS[name]


def all_methods() -> dict[str, Method]:
    _load_installed()
    return METHODS


def reaches_other_processes(method: Method) -> bool:
    """Whether it is built in, installed, or in a plug-in file, whose source they are sent."""
    package = method.function.__module__.partition(".")[0]
    return not method.source_hash or package.startswith("longscore_plugin_") or package in _load_installed()


@functools.cache
def _load_installed() -> set[str]:
    """Returns the names of their packages."""
    from importlib.metadata import entry_points

    entries = entry_points(group=ENTRY_POINTS)
    for entry in entries:
        try:
            entry.load()
        except Exception as error:
            log.warning("The installed plug-in %s failed, and is left out: %s", entry.value, explain(error))
    return {re.split("[.:]", entry.value)[0] for entry in entries}


def explain(error: Exception) -> str:
    """The error, with the last line of a plug-in that led to it."""
    text = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
    modules = {method.function.__module__ for method in METHODS.values() if method.source_hash}
    places = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if (name := frame.f_globals.get("__name__", "")) in modules or name.startswith("longscore_plugin_")
    ]
    return text + "".join(places[-1:])
