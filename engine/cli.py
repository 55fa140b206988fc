"""`longscore VERB`: the installed front door to every command."""

import sys

_USAGE = """usage: longscore VERB [flags]

  eval      run a model under one or more positional methods, and score it
  score     score a run folder, or predictions saved by a benchmark's own scripts
  export    write a run's predictions in the benchmark's own format
  download  fetch data and templates, for a node with no network

`longscore VERB --help` lists a verb's flags."""


def main() -> int:
    verb, *arguments = sys.argv[1:] or ["--help"]
    if verb in ("-h", "--help"):
        print(_USAGE)
        return 0
    if verb == "eval":
        from engine.eval.cli import main as evaluate

        return evaluate(arguments, prog="longscore eval")
    if verb in ("score", "export", "download"):
        from evalsuite.cli import main as suite_command

        return suite_command([verb, *arguments], prog="longscore")
    print(f"error: unknown verb '{verb}'\n\n{_USAGE}", file=sys.stderr)
    return 2
