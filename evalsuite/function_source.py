"""Makes a plug-in file of a function from a notebook or a script, whose other code must not run again."""

import ast
import builtins
import inspect
import os
import re
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from evalsuite.data.cells import NOT_A_LITERAL
from evalsuite.notebook_hash import global_names

_SECRET = re.compile(r"(?i)(\b|_|api)(key|token|secret|password|credentials?)\b")
_SHORTEST_SECRET = 12  # characters. A shorter text may equal a variable of the environment by chance


@dataclass
class FunctionSource:
    """The function, after the imports, constants and helper functions that it uses."""

    lines: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # names whose values cannot be written down

    @classmethod
    def of(cls, function: Callable[..., Any], registered: Collection[object] = ()) -> "FunctionSource":
        """A helper that is among the `registered` functions loses the decorator that would register it."""
        source = cls()
        source._add_function(function, registered, {function.__name__}, keeps_decorators=True)
        return source

    @property
    def text(self) -> str:
        gaps = (f"# The value of {name} could not be kept. Define it here." for name in self.missing)
        return "\n".join([*gaps, *self.lines]).strip() + "\n"

    def _add_function(
        self, function: Any, registered: Collection[object], seen: set[str], keeps_decorators: bool
    ) -> None:
        try:
            lines = inspect.getsource(function).splitlines(keepends=True)
            # Dedenting alone would change a text of several lines.
            nested = lines[0][0].isspace()
            tree = ast.parse("if True:\n" * nested + "".join(lines)).body[0]
        except (OSError, SyntaxError):
            self.missing.append(function.__name__)
            return
        definition = tree.body[0] if isinstance(tree, ast.If) else tree
        if not keeps_decorators and isinstance(definition, ast.FunctionDef):
            definition.decorator_list = []
        text = ast.unparse(definition) if nested or not keeps_decorators else "".join(lines).rstrip()
        known = function.__globals__ | inspect.getclosurevars(function).nonlocals
        for name in global_names(compile(text, "<source>", "exec", dont_inherit=True)):
            if name in seen:
                continue
            seen.add(name)
            if name in known:
                self._add_value(name, known[name], function.__module__, registered, seen)
            elif not hasattr(builtins, name):
                self.missing.append(name)
        self.lines.append(f"\n\n{text}")

    def _add_value(
        self, name: str, value: Any, module: str, registered: Collection[object], seen: set[str]
    ) -> None:
        inner = inspect.unwrap(value) if callable(value) else value
        if inspect.isfunction(inner) and inner.__module__ == module and inner.__name__ == name:
            self._add_function(inner, registered, seen, not any(inner is each for each in registered))
        elif line := _import(name, value, module) or _constant(name, value):
            self.lines.insert(0, line)
        else:
            self.missing.append(name)


def _import(name: str, value: Any, own_module: str) -> str | None:
    original, module = getattr(value, "__name__", ""), getattr(value, "__module__", None)
    alias = f" as {name}" * (original != name)
    if inspect.ismodule(value):
        return f"import {original}{alias}"
    if not isinstance(module, str) or module in (own_module, "__main__"):
        return None
    # The package first: the path of the module inside it may be private.
    homes = (module.partition(".")[0], module)
    home = next((each for each in homes if getattr(sys.modules.get(each), original, None) is value), None)
    return home and f"from {home} import {original}{alias}"


def _constant(name: str, value: Any) -> str | None:
    if isinstance(value, re.Pattern):
        return f"import re\n{name} = re.compile({value.pattern!r}, {value.flags})"
    # A set's order changes from one process to the next.
    text = f"{{{', '.join(sorted(map(repr, value)))}}}" if type(value) is set and value else repr(value)
    with suppress(*NOT_A_LITERAL):
        if type(ast.literal_eval(text)) is type(value) and not _may_be_secret(name, text):
            return f"{name} = {text}"
    return None


def _may_be_secret(name: str, literal: str) -> bool:
    """A text under a name such as API_KEY, in a dict too; or one that is also in the environment."""
    nodes = list(ast.walk(ast.parse(literal)))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    keys = (ast.unparse(key) for node in nodes if isinstance(node, ast.Dict) for key in node.keys if key)
    from_environment = (each for each in os.environ.values() if len(each) >= _SHORTEST_SECRET)
    return bool(texts) and (
        any(map(_SECRET.search, [name, *keys])) or any(each in t for each in from_environment for t in texts)
    )
