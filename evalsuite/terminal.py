"""What the commands share: one way to report errors and warnings, and to print."""

import argparse
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any, NoReturn

from evalsuite.errors import SuiteError, closest

if TYPE_CHECKING:
    from rich.console import Console

BAD_INPUT = 2


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which a scheduler sends before it takes a job's node away."""


def _terminate(*_: object) -> NoReturn:
    raise _Terminated


class _Store(argparse.Action):
    """A flag that takes a list adds to it when it is repeated, where argparse would drop the first."""

    def __call__(
        self, parser: argparse.ArgumentParser, flags: argparse.Namespace, value: Any, *_: object
    ) -> None:
        if value == "" and self.dest == "out":
            raise argparse.ArgumentError(self, "is empty; is a shell variable unset?")
        earlier = getattr(flags, self.dest)
        repeated = self.nargs == "+" and earlier is not self.default
        setattr(flags, self.dest, [*earlier, *value] if repeated else value)


class Parser(argparse.ArgumentParser):
    """Reports a bad flag in one line, like any other bad input."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)  # a new flag could make an abbreviation ambiguous
        self.register("action", None, _Store)

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            message += "." + (closest(unknown[1], self._option_string_actions) or " See --help.")
        raise SuiteError(message)

    def actions_by_flag(self) -> dict[str, argparse.Action]:
        return self._option_string_actions


class _Warnings(logging.Handler):
    """Prints each warning once, to whatever stderr is then: a progress bar redirects it."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._seen:
            self._seen.add(message)
            print(f"warning: {message}", file=sys.stderr)


def run_command(command: Callable[[], int | None], *bad_input: type[Exception]) -> int:
    """Returns the exit status."""
    handler = _Warnings()
    loggers = [logging.getLogger(name) for name in ("engine", "engine_kernels", "evalsuite")]
    expected: tuple[type[Exception], ...] = (SuiteError, *bad_input)
    for logger in loggers:
        logger.addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would litter a log
    on_sigterm = signal.signal(signal.SIGTERM, _terminate)
    try:
        status = command()
        sys.stdout.flush()
    except expected as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt as stop:
        cause = signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT
        print(f"Stopped by {cause.name}.", *getattr(stop, "__notes__", ()), file=sys.stderr)
        return 128 + cause
    except BrokenPipeError:
        # The reader, such as `head`, has gone. This keeps Python from failing on it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
        for logger in loggers:
            logger.removeHandler(handler)
    return status or 0


def console(file: IO[str]) -> "Console":
    """Names and outputs are printed as they are, never read as markup."""
    from rich.console import Console

    # A file has no width to fit.
    return Console(
        file=file, markup=False, emoji=False, highlight=False, width=None if file.isatty() else 250
    )
