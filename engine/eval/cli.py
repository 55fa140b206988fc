"""`python -m engine.eval`: its flags. All that can be checked without torch is checked here."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from engine.errors import InputError, NumericalError
from engine.positions.registry import METHODS
from engine.positions.scaling import Scaling
from evalsuite.options import Options, add_data_flags, add_scoring_flags, count, flag
from evalsuite.suites import SUITES, open_suite
from evalsuite.terminal import Parser, run_command

DEFAULT_MODEL = "EleutherAI/pythia-160m"
_WHOLE = 2**40  # more tokens than any step holds


def main(arguments: Sequence[str] | None = None, prog: str = "python -m engine.eval") -> int:
    def command() -> None:
        flags = _parser(prog).parse_args(arguments)
        flags.model = list(dict.fromkeys(flags.model or [DEFAULT_MODEL]))
        if flags.show_prompt and (flags.json or flags.out):
            raise InputError("--show-prompt runs nothing, so --json and --out do not apply")
        methods, options = _methods(flags), Options.from_flags(flags)
        suite = open_suite(
            flags.suite, replace(options, limit=options.limit or 1) if flags.show_prompt else options
        )
        if suite.adds_baseline:
            methods = list(dict.fromkeys(["native", *methods]))
        suite.read()

        from engine.eval.run import evaluate, show_prompts

        (show_prompts if flags.show_prompt else evaluate)(flags, suite, methods)

    return run_command(command, InputError, NumericalError)


def _parameters() -> dict[str, list[str]]:
    """Each parameter's name, and the methods that have it."""
    keys = dict.fromkeys(key for method in METHODS.values() for key in method.defaults)
    return {key: [name for name, method in METHODS.items() if key in method.defaults] for key in keys}


def _parser(prog: str) -> Parser:
    parser = Parser(
        prog=prog,
        usage="%(prog)s [--model ID] [--scaling SPEC ...] [--suite NAME] [more flags]",
        description="Score a language model on long contexts under one or more positional methods.",
        epilog="example: %(prog)s --scaling ntk --alpha 4",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--model", nargs="+", action="extend", metavar="ID_OR_DIR", help=f"default: {DEFAULT_MODEL}")
    add(
        "--scaling",
        nargs="+",
        action="extend",
        metavar="SPEC",
        help=f"name[:key=value,...], chained with +. Names: {', '.join(METHODS)} (default: native)",
    )
    add("--suite", default="quick", metavar="NAME", help=f"{', '.join(SUITES)} (default: quick)")
    add("--out", metavar="DIR", help="keep every sample in this folder; the same command resumes it")
    add("--json", action="store_true", help="results on stdout as JSON; all else goes to stderr")
    add("--show-prompt", action="store_true", help="print each task's first prompt, and load no weights")

    add = parser.add_argument_group("method parameters (several values make a sweep)").add_argument
    for key, owners in _parameters().items():
        add(
            flag(key),
            dest=f"method_{key}",
            nargs="+",
            action="extend",
            metavar="X",
            help=f"of {', '.join(owners)}",
        )

    add_data_flags(parser)
    add_scoring_flags(parser)

    add = parser.add_argument_group("engine").add_argument
    add("--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"])
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--backend", default="auto", choices=["auto", "triton", "flash", "cudnn", "cpu", "reference"])
    add("--eager", action="store_true", help="decode without CUDA graphs")
    add("--chunk-size", type=_chunk_size, metavar="N", help="tokens in one step, or 'whole'")
    add("--revision", metavar="R", help="the model's branch, tag or commit on the hub")
    add("--tokenizer", metavar="ID_OR_DIR", help="take the tokenizer from here")
    return parser


def _chunk_size(text: str) -> int:
    return _WHOLE if text == "whole" else count(text)


def _methods(flags: argparse.Namespace) -> list[str]:
    """Every spec, once for each combination of the values that flags give to its parameters."""
    chains = [Scaling.parse(spec) for spec in flags.scaling or ["native"]]
    for key, owners in _parameters().items():
        if not (given := getattr(flags, f"method_{key}")):
            continue
        if not any(chain.leaves_open(key) for chain in chains):
            named = ", ".join(flags.scaling or ["native"])
            if any(link.name in owners for chain in chains for link in chain.links):
                raise InputError(f"{flag(key)} would change nothing: {named} already sets {key}")
            raise InputError(
                f"{flag(key)} is a parameter of {', '.join(owners)}, not of {named}{_hint(chains)}"
            )
        values = [value for part in given for value in part.split(",")]
        chains = [chain.with_setting(key, value) for chain in chains for value in values]
    return list(dict.fromkeys(map(str, chains)))


def _hint(chains: Sequence[Scaling]) -> str:
    keys = dict.fromkeys(
        key for chain in chains for link in chain.links for key in METHODS[link.name].defaults
    )
    return f", which takes {', '.join(map(flag, keys))}" if keys else "; choose a method with --scaling"
