"""A hash of a function from a notebook or a script, which covers all that the function reads from there.

The text of its cell would not do: a helper or a constant in another cell may have changed since.
"""

import copyreg
import dis
import hashlib
import inspect
import pickle
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

_MAIN = "__main__"


def is_from_notebook(function: Callable[..., Any]) -> bool:
    """Or from the script that is running, or the prompt."""
    return function.__module__ == _MAIN


def notebook_hash(*values: object) -> str:
    """Of their state now. Equal code and values give the same hash in another process."""
    return _digest(values, {}).hex()[:12]


def _digest(value: Any, seen: dict[int, tuple[object, bytes]]) -> bytes:
    """`seen` holds each object beside its digest, so that no other can take its id."""
    if id(value) not in seen:
        seen[id(value)] = value, b"itself"  # which ends a cycle
        if isinstance(value, bytes):
            content = value
        elif value is None or type(value) in (str, bool, int, float, complex):
            content = ascii(value).encode()
        elif isinstance(value, set | frozenset):  # whose order differs from one process to the next
            content = b"".join(sorted(_digest(each, seen) for each in value))
        else:
            content = b"".join(_digest(each, seen) for each in _contents(value))
        seen[id(value)] = value, hashlib.sha256(f"{type(value).__qualname__}:".encode() + content).digest()
    return seen[id(value)][1]


def _contents(value: Any) -> list[Any]:
    """The values that decide how it behaves. What was imported is known by its name."""
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        return list(value.items())
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, CodeType):
        arguments = value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_varnames
        return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, *arguments]
    if isinstance(value, FunctionType):
        return _of_function(value)
    if isinstance(value, type):
        members = vars(value).items() if value.__module__ == _MAIN else ()
        own = {name: each for name, each in members if callable(each) or not name.startswith(("__", "_abc"))}
        return [value.__module__, value.__qualname__, *([value.__bases__, own] if members else [])]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    return _of_object(value)


def _of_function(function: FunctionType) -> list[Any]:
    code, namespace = function.__code__, function.__globals__
    enclosed = [cell.cell_contents for cell in function.__closure__ or () if cell != type(cell)()]
    if namespace.get("__name__") != _MAIN:
        return [function.__module__, code.co_qualname, enclosed]
    read = {name: namespace[name] for name in _global_names(code) if name in namespace}
    return [code, function.__defaults__, function.__kwdefaults__, vars(function), enclosed, read]


def _global_names(code: CodeType) -> Iterator[str]:
    """Not `co_names`, which also has attributes: `plan.scaled` does not read a variable named `scaled`."""
    yield from (
        step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)


def _of_object(value: Any) -> list[Any]:
    kind = type(value)
    if any(base.__module__ == "torch" and base.__name__ == "Tensor" for base in kind.__mro__):
        # Its pickle holds an address, and NumPy lacks some of its floats.
        return [value.dtype, (value.double() if value.is_floating_point() else value).numpy(force=True)]
    wrapped = inspect.getattr_static(value, "__wrapped__", None)  # as under functools.cache
    try:
        reduce = copyreg.dispatch_table.get(kind)
        recipe = reduce(value) if reduce else value.__reduce_ex__(4)
    except (TypeError, RuntimeError, pickle.PicklingError):  # a lock or a file, which has only its identity
        return [kind, repr(value), wrapped]
    steps = [recipe] if isinstance(recipe, str) else recipe
    return [kind, *(list(step) if isinstance(step, Iterator) else step for step in steps), wrapped]
