"""The one error that bad input raises."""

from collections.abc import Iterable

from evalsuite.near_misses import closest as closest


class SuiteError(ValueError):
    """A file or an option cannot be used. The message names the cause."""


def choose(kind: str, name: str, known: Iterable[str]) -> str:
    known = list(known)
    if name.lower() not in known:
        raise SuiteError(f"unknown {kind} '{name}'.{closest(name, known)} Choose from: {', '.join(known)}")
    return name.lower()


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
