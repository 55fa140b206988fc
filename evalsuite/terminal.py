"""What the commands share: one way to report errors and warnings, and to print."""

import argparse
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import IO, TYPE_CHECKING, Any, NoReturn

from evalsuite.errors import SuiteError
from evalsuite.near_misses import closest

if TYPE_CHECKING:
    from rich.console import Console

BAD_INPUT = 2
_UNPRINTABLE = re.compile("[\0-\b\v-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Control characters are spelled out, as a terminal would obey them and other formats reject them."""
    return text if text.isprintable() else _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class _PrintableStream:
    """stdout while a command runs. JSON passes unchanged, since json.dumps has escaped all but ASCII."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(printable(text))
        return len(text)

    def flush(self) -> None:
        self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _tell(*parts: str) -> None:
    """stderr is not filtered as a whole, because libraries draw their progress bars on it."""
    print(*map(printable, parts), file=sys.stderr)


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
        self.color = False  # Python 3.14 colours the help, and stdout would spell the colours out

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            message += "." + (closest(unknown[1], self._option_string_actions) or " See --help.")
        raise SuiteError(message)


class _Warnings(logging.Handler):
    """Prints each warning once, to whatever stderr is then: a progress bar redirects it."""

    def __init__(self, wording: Callable[[str], str], prints: bool) -> None:
        super().__init__(logging.WARNING)
        self._wording, self._prints = wording, prints
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = self._wording(record.getMessage())
        record.msg, record.args = message, ()  # for the root logger's handlers, which come after this one
        if self._prints and message not in self._seen:
            self._seen.add(message)
            _tell(f"warning: {message}")


@contextmanager
def warnings_shown(wording: Callable[[str], str], prints: bool = True) -> Iterator[None]:
    handler = _Warnings(wording, prints)
    loggers = [logging.getLogger(name) for name in ("engine", "engine_kernels", "evalsuite")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


def run_command(
    command: Callable[[], int | None], *bad_input: type[Exception], wording: Callable[[str], str] = str
) -> int:
    """Returns the exit status. `wording` may rewrite each error and warning."""
    expected: tuple[type[Exception], ...] = (SuiteError, *bad_input)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would litter a log
    on_sigterm = signal.signal(signal.SIGTERM, _terminate)
    try:
        with warnings_shown(wording), redirect_stdout(_PrintableStream(sys.stdout)):
            status = command()
        sys.stdout.flush()
    except expected as error:
        _tell(f"error: {wording(str(error))}")
        return BAD_INPUT
    except KeyboardInterrupt as stop:
        cause = signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT
        _tell(f"Stopped by {cause.name}.", *getattr(stop, "__notes__", ()))
        return 128 + cause
    except BrokenPipeError:
        # The reader, such as `head`, has gone. This keeps Python from failing on it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
    return status or 0


def in_notebook() -> bool:
    from rich.console import Console

    return Console().is_jupyter


def console(file: IO[str], plain: bool = False) -> "Console":
    """Names and outputs are never read as markup or as escapes. Only rich's own reach the terminal."""
    from rich.console import Console
    from rich.segment import Segment
    from rich.text import Text

    class PrintableConsole(Console):
        def render_str(self, text: str, **settings: Any) -> Text:
            """Every string comes here before it is measured, so that columns stay aligned."""
            return super().render_str(printable(text), **settings)

        def render(self, *arguments: Any, **settings: Any) -> Iterable[Segment]:
            """For text that was no plain string, such as a progress bar's."""
            for segment in super().render(*arguments, **settings):
                yield segment if segment.control else Segment(printable(segment.text), segment.style)

    return PrintableConsole(
        file=file.stream if isinstance(file, _PrintableStream) else file,
        # In a notebook, rich would take the file for a terminal, and make a block of HTML of each line.
        force_terminal=False if plain or in_notebook() else None,
        force_jupyter=False,
        markup=False,
        emoji=False,
        highlight=False,
        width=None if file.isatty() else 250,  # a file has no width to fit
    )
