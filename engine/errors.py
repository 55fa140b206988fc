"""The errors that callers may catch."""

from collections.abc import Iterable

from evalsuite.near_misses import closest


class InputError(ValueError):
    """A checkpoint, method, request or setting cannot be used. The message names the cause."""


class DoesNotFit(InputError):
    """A request needs more memory than this machine has free."""


class NumericalError(ArithmeticError):
    """The model's output was not finite, so no score can be given."""


class ProcessLost(RuntimeError):
    """A rank has gone, or every worker or the server has, so the run cannot go on."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    known = list(known)
    return InputError(f"unknown {kind} '{name}'.{closest(name, known)} Choose from: {', '.join(known)}")
