"""`longscore inspect`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from engine.errors import InputError, NumericalError, ProcessLost
from engine.flags import (
    add_engine_flags,
    add_model_flags,
    add_plugin_flag,
    add_text_flags,
    engine_settings,
    load_plugins,
    text_options,
)
from engine.methods.spec import Chain
from evalsuite.options import count, flag
from evalsuite.suites.perplexity import Perplexity
from evalsuite.terminal import Parser, console, run_command

_NEED_A_TEXT = ("text_field", "join", "last_tokens", "rows", "layers")


def main(arguments: Sequence[str] | None = None, prog: str = "python -m engine.inspect") -> int:
    def command() -> None:
        load_plugins(arguments)
        flags = _parser(prog).parse_args(arguments)
        for spec in (flags.baseline, *flags.scaling):
            Chain.parse(spec)
        text = _read_text(flags)
        try:
            Path(flags.out).expanduser().mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {flags.out}: {error.strerror}") from error
        _run(flags, text)

    return run_command(command, InputError, NumericalError, ProcessLost)


def _read_text(flags: argparse.Namespace) -> str | None:
    if not flags.data:
        if given := next((name for name in _NEED_A_TEXT if getattr(flags, name)), None):
            raise InputError(f"{flag(given)} applies to a text; name one with --data")
        return None
    suite = Perplexity(text_options(flags))
    suite.read()
    return suite.documents[0]


def _run(flags: argparse.Namespace, text: str | None) -> None:
    from rich.progress import Progress

    from engine.api import Engine
    from engine.inspect.inspection import inspect
    from engine.inspect.summary import print_summary

    settings = engine_settings(flags)
    if not text:
        # A fixed dtype keeps the weights unread.
        settings.setdefault("dtype", "float32")
    engine = Engine(flags.model, adapter=flags.adapter, **settings)
    given = {name: getattr(flags, name) for name in ("length", "baseline", "last_tokens", "rows", "layers")}
    status = console(sys.stderr)
    with Progress(console=status, transient=True, disable=not (text and status.is_terminal)) as bar:
        task = bar.add_task("Reading the text", total=1)
        found = inspect(
            engine,
            flags.scaling,
            text=text,
            progress=lambda share: bar.update(task, completed=share),
            **{name: value for name, value in given.items() if value is not None},
        )
    found.save(flags.out, formats=flags.figures)
    out = console(sys.stdout)
    print_summary(out, flags.model, found._findings)
    out.print(f"Wrote to {flags.out}: {', '.join(found.figures)}, with captions.md and numbers.npz.")


def _parser(prog: str) -> Parser:
    parser = Parser(
        prog=prog,
        description="Draws each method's wavelengths and its map of distances, which needs no weights. With "
        "--data it also draws the attention of each layer on that text, and each token's loss.",
    )
    add = parser.add_argument
    add("--scaling", "--method", nargs="+", required=True, metavar="SPEC", help="the methods")
    add("--baseline", default="native", metavar="SPEC", help="drawn beside them (default: %(default)s)")
    add_plugin_flag(parser)
    add_model_flags(parser)
    add(
        "--length", type=count, metavar="N", help="in tokens (default: twice the window, or a shorter text's)"
    )
    add("--out", default="inspection", metavar="DIR", help="the folder to write (default: %(default)s)")
    add("--figures", nargs="+", choices=["pdf", "svg", "png"], default=["pdf"], help="formats (default: pdf)")

    add_text_flags(parser, "text, of which the first document is read")
    add = parser.add_argument_group("with a text").add_argument
    add(
        "--last-tokens",
        type=count,
        metavar="N",
        help="the text's end, over which attention is averaged. Eviction, codecs and sparse attention have "
        "their boundary before it (default: 256, or a quarter of the text if that is less)",
    )
    add("--rows", type=count, metavar="N", help="how many tokens have their attention measured (default: 64)")
    add("--layers", type=int, nargs="+", metavar="N", help="those with a panel (default: six, evenly spread)")
    add_engine_flags(parser)
    return parser
