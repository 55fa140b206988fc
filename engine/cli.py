"""`longscore VERB`: the installed front door to every command."""

import sys
from importlib import import_module

from evalsuite import __version__
from evalsuite.near_misses import closest

_VERBS = {
    "eval": "run models under long-context methods, and score them",
    "report": "compare runs: intervals, paired tests, tables and figures",
    "score": "score a run folder, or another program's predictions",
    "show": "list a run's failures, or print a sample with its prompt",
    "rerun": "run a folder's commands again, with the data and plug-ins that it holds",
    "remove": "take a method out of a run folder",
    "inspect": "draw what methods do to positions, to attention and to each token's loss",
    "tune": "search for the best method and parameters at a length",
    "check": "check a checkpoint against transformers, a plug-in, or the backends",
    "build": "make long tasks out of short items",
    "download": "fetch data and templates, for a node with no network",
    "export": "write a run's predictions in the benchmark's own format, or --with-prompts",
    "export-config": "write a method into a checkpoint's config, for transformers and vLLM",
}
_OF_THE_ENGINE = {
    "eval": "eval.cli",
    "show": "runs.show",
    "rerun": "runs.rerun",
    "remove": "runs.remove",
    "inspect": "inspect.cli",
    "tune": "tune.cli",
    "check": "check.cli",
    "export-config": "export_config",
}


def main() -> int:
    verb, *arguments = sys.argv[1:] or ["--help"]
    # Prompts are built with a model's tokenizer, which evalsuite does not have.
    module = "runs.export" if verb == "export" and "--with-prompts" in arguments else _OF_THE_ENGINE.get(verb)
    if module:
        return int(import_module(f"engine.{module}").main(arguments, prog=f"longscore {verb}"))
    if verb in _VERBS:
        return int(import_module("evalsuite.cli").main([verb, *arguments], prog="longscore"))
    if verb == "--version":
        print(f"longscore {__version__}")
        return 0
    verbs = "".join(f"  {name:<15}{job}\n" for name, job in _VERBS.items())
    hint = "`longscore VERB --help` lists a verb's flags."
    usage = f"usage: longscore VERB [flags]\n       longscore --version\n\n{verbs}\n{hint}"
    if verb in ("-h", "--help"):
        print(usage)
        return 0
    print(f"error: unknown verb {verb!r}.{closest(verb, _VERBS)}\n\n{usage}", file=sys.stderr)
    return 2
