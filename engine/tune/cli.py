"""`python -m engine.tune`."""

import argparse
import re
from collections.abc import Sequence

from engine.errors import InputError, NumericalError, ProcessLost
from engine.flags import (
    add_engine_flags,
    add_model_flags,
    add_plugin_flag,
    add_text_flags,
    load_plugins,
    text_options,
)
from engine.methods.spec import Chain
from engine.tune.budget import Budget
from evalsuite.options import count
from evalsuite.suites.perplexity import Perplexity
from evalsuite.terminal import Parser, run_command


def main(arguments: Sequence[str] | None = None, prog: str = "python -m engine.tune") -> int:
    def command() -> None:
        load_plugins(arguments)
        flags = _parser(prog).parse_args(arguments)
        starts = [Chain.parse(spec) for spec in flags.scaling or ()]
        if chain := next((chain for chain in starts if chain.needs_boundary), None):
            raise InputError(
                f"{chain} can score only tokens after a context, and tune scores whole windows. Sweep its "
                "parameters with `longscore eval --suite perplexity --last-tokens N`"
            )
        suite = Perplexity(text_options(flags))
        suite.read()

        from engine.tune.run import tune

        tune(flags, starts, suite)

    return run_command(command, InputError, NumericalError, ProcessLost)


def _parser(prog: str) -> Parser:
    parser = Parser(
        prog=prog,
        description="Search for the method and parameters with the lowest perplexity at a length.",
    )
    add = parser.add_argument
    add_model_flags(parser)
    add("--length", type=count, required=True, metavar="N", help="the target length in tokens, such as 8k")
    add(
        "--budget",
        type=_budget,
        default="36",
        metavar="N|TIME",
        help="trials, or a time such as 90s, 10m or 2h (default: 36)",
    )
    add(
        "--scaling",
        "--method",
        nargs="+",
        metavar="SPEC",
        help="start from these (default: all that reach the length)",
    )
    add_plugin_flag(parser)
    add(
        "--limit",
        type=count,
        metavar="N",
        help="windows to search on, and as many to report on (default: 1 on a CPU, 4 on a GPU)",
    )
    add("--seed", type=int, default=0, metavar="N", help="for the search over frequencies")
    add("--json", action="store_true", help="results on stdout as JSON; all else goes to stderr")
    add_text_flags(parser, "text")
    add_engine_flags(parser)
    return parser


def _budget(text: str) -> Budget:
    match = re.fullmatch(r"([1-9][0-9]*) ?(s|m|min|h|)", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(
            f"must be a number of trials or a time, such as 40 or 10m, not '{text}'"
        )
    return Budget(
        int(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600}[match[2][:1]], in_seconds=bool(match[2])
    )
