"""`python -m benches.ruler`: the time to generate RULER's samples, with an empty cache and with a full one.

Time that is linear in the length shows as the same seconds for each million tokens at every length.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace

from huggingface_hub import constants

from engine import Engine
from engine.eval.samples import SuiteModel
from evalsuite.model import Model
from evalsuite.options import Options, count
from evalsuite.suites.ruler.suite import Ruler
from evalsuite.terminal import run_command


def measure(options: Options, model: Model) -> tuple[float, float, int]:
    """Seconds to generate, seconds to read the same samples again, and their tokens."""
    suite = Ruler(options)
    suite.read()  # may download, so it is not timed

    def timed() -> tuple[float, int]:
        start = time.perf_counter()
        tokens = sum(len(sample.tokens) for sample in suite.build(model).samples)
        return time.perf_counter() - start, tokens

    users_cache = constants.HF_ASSETS_CACHE
    with tempfile.TemporaryDirectory() as scratch:
        constants.HF_ASSETS_CACHE = scratch
        try:
            (cold, tokens), (warm, _) = timed(), timed()
        finally:
            constants.HF_ASSETS_CACHE = users_cache
    return cold, warm, tokens


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.ruler", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is used")
    add("--tasks", nargs="+", metavar="A,B", help="default: all 13")
    add("--lengths", nargs="+", default=["32k,128k"], metavar="32k,128k")
    add("--limit", type=count, default=500, metavar="N", help="samples of each task and length")
    add("--data", nargs="+", metavar="PATH", help="essays and questions, in place of the download")
    add("--prompts", default="builtin", metavar="PATH", help="the authors' templates")
    flags = parser.parse_args(arguments)
    options = Options.from_flags(flags)
    # With no method named, no length is refused for the memory that running it would take.
    model = SuiteModel(Engine(flags.model), methods=())
    suite = Ruler(options)
    print(f"{'task':<16}{'length':>8}{'samples':>9}{'seconds':>9}{'s/M tokens':>12}{'cached s':>10}")
    for task in suite.tasks:
        for length in suite.lengths:
            cold, warm, tokens = measure(replace(options, tasks=[task], lengths=[str(length)]), model)
            figures = f"{flags.limit:>9}{cold:>9.1f}{cold / tokens * 1e6:>12.2f}{warm:>10.1f}"
            print(f"{task:<16}{suite.length_name(length):>8}{figures}", flush=True)


if __name__ == "__main__":
    raise SystemExit(run_command(main))
