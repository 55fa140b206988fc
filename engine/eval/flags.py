"""Reads a sweep's settings from the command line."""

from collections.abc import Sequence

from engine.eval.config import Config
from engine.eval.settings import Settings, known_settings
from engine.flags import load_plugins
from evalsuite.settings import Setting, add_flags, flag
from evalsuite.terminal import Parser


def read_flags(arguments: Sequence[str], prog: str) -> Settings:
    early = Parser(add_help=False)
    early.add_argument("--config")
    file = Config.from_file(early.parse_known_args(arguments)[0].config)
    file.load_plugins()
    load_plugins(arguments)
    known = known_settings()
    typed = vars(_parser(prog, known).parse_args(arguments))
    spelled = {argument.partition("=")[0] for argument in arguments}
    values = {
        key: typed[each.name] for each in known for key in [k for k in each.keys if flag(k) in spelled][:1]
    }
    pairs = [{"model": model, "scaling": specs or None} for model, *specs in typed["pair"] or ()]
    return file.overridden_by(Config(values | {"pair": pairs}, as_flags=True), known)


def _parser(prog: str, known: Sequence[Setting]) -> Parser:
    parser = Parser(
        prog=prog,
        usage="%(prog)s [--model ID ...] [--scaling SPEC ...] [--suite NAME ...] [more flags]",
        description="Score language models on long contexts under one or more methods.",
        epilog="example: %(prog)s --scaling ntk --alpha 4",
    )
    add_flags(parser, known, as_text=True)
    add = parser.add_argument
    add(
        "--pair",
        nargs="+",
        action="append",
        metavar=("MODEL", "SPEC"),
        help="a model with methods of its own",
    )
    add(
        "--config",
        metavar="FILE",
        help="a TOML file of these flags. Those given here take precedence, but --model and --scaling "
        "add a pair to the file's pairs",
    )
    return parser
