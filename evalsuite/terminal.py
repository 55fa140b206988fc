"""What the commands share: one way to report errors and warnings, and to print."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, NoReturn

from evalsuite.errors import SuiteError, closest

if TYPE_CHECKING:
    from rich.console import Console

BAD_INPUT, INTERRUPTED = 2, 130


class Parser(argparse.ArgumentParser):
    """Reports a bad flag in one line, like any other bad input."""

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            message += "." + (closest(unknown[1], self._option_string_actions) or " See --help.")
        raise SuiteError(message)


class _Warnings(logging.Handler):
    """Prints each warning once, to whatever stderr is then: a progress bar redirects it."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._seen:
            self._seen.add(message)
            print(f"warning: {message}", file=sys.stderr)


def run_command(command: Callable[[], None], *bad_input: type[Exception]) -> int:
    """Returns the exit status."""
    handler, loggers = (
        _Warnings(),
        [logging.getLogger(name) for name in ("engine", "engine_kernels", "evalsuite")],
    )
    expected: tuple[type[Exception], ...] = (SuiteError, *bad_input)
    for logger in loggers:
        logger.addHandler(handler)
    try:
        command()
        sys.stdout.flush()
    except expected as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has gone. This keeps Python from failing on it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
    return 0


def console(file: IO[str]) -> "Console":
    """Names and outputs are printed as they are, never read as markup."""
    from rich.console import Console

    # A file has no width to fit.
    return Console(
        file=file, markup=False, emoji=False, highlight=False, width=None if file.isatty() else 250
    )
