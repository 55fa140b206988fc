"""The `@method` decorator, and the parsing of a method's parameters from text."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import NoneType
from typing import TypeAlias, TypeVar, get_args, get_type_hints

from engine.errors import InputError, unknown_name
from engine.positions.plan import Plan

Value: TypeAlias = bool | int | float | None
_Function = TypeVar("_Function", bound=Callable[..., Plan])


@dataclass(frozen=True)
class Method:
    name: str
    function: Callable[..., Plan]
    defaults: Mapping[str, Value]
    types: Mapping[str, type]

    def parse(self, key: str, text: str) -> Value:
        """Every number that a method takes is a positive one."""
        if key not in self.types:
            if not self.types:
                raise InputError(f"{self.name} takes no parameters, but was given '{key}'")
            raise unknown_name(f"{self.name} parameter", key, self.types)
        kind = self.types[key]
        if kind is bool:
            if text.lower() not in ("true", "false"):
                raise InputError(f"{self.name}: {key} must be true or false, not '{text}'")
            return text.lower() == "true"
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not 0 < number < math.inf or (kind is int and not number.is_integer()):
            wanted = "whole" if kind is int else "finite"
            raise InputError(f"{self.name}: {key} must be a {wanted} number above 0, not '{text}'")
        return int(number) if kind is int else number


METHODS: dict[str, Method] = {}


def method(function: _Function) -> _Function:
    """Registers `function(plan, ctx, *, key=default, ...)` under its name, with hyphens."""
    hints = get_type_hints(function)
    parameters = inspect.signature(function).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    types = {
        key: next(kind for kind in get_args(hints[key]) or [hints[key]] if kind is not NoneType)
        for key in defaults
    }
    name = function.__name__.replace("_", "-")
    METHODS[name] = Method(name, function, defaults, types)
    return function
