"""Puts worked examples before a prompt."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from evalsuite.errors import SuiteError
from evalsuite.prompts import Prompt


def worked(example: Prompt) -> str:
    """Its text, then its first answer and a blank line."""
    space = "" if example.text[-1:].isspace() else " "
    return f"{example.text}{space}{example.record.answers[0]}\n\n"


def with_examples(prompt: Prompt, examples: Iterable[Prompt], shots: int) -> Prompt:
    """After the first so many `examples` that give nothing of it away."""
    chosen = list(islice((each for each in examples if not _gives_away(each, prompt)), shots))
    if len(chosen) < shots:
        raise SuiteError(
            f"--shots {shots}: {prompt.record.task} sample {prompt.record.id} has only {len(chosen)} "
            "examples with another context than its own. Ask for fewer, or give more in --examples"
        )
    return replace(prompt, around=("".join(map(worked, chosen)) + prompt.around[0], *prompt.around[1:]))


def _gives_away(example: Prompt, prompt: Prompt) -> bool:
    """The sample itself, or a copy. Its context is enough: that would undo `--context none`, or eviction."""
    if prompt.context.strip():
        return example.context.strip() == prompt.context.strip()
    return example.text.split() == prompt.text.split()
