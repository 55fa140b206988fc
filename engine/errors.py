"""The errors that callers may catch."""

from collections.abc import Iterable
from difflib import get_close_matches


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
    nearest = get_close_matches(name.lower(), known, n=1, cutoff=0.5)
    guess = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return InputError(f"unknown {kind} '{name}'.{guess} Choose from: {', '.join(known)}")
