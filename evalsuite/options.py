"""The settings of a suite, and the flags that set them. None means that the user left one alone."""

import argparse
import math
import re
from contextlib import suppress
from dataclasses import dataclass, fields

from evalsuite.errors import SuiteError

THINKING_BUDGET = 4096  # tokens


@dataclass(frozen=True, kw_only=True)
class Options:
    tasks: list[str] | None = None
    limit: int | None = None
    data: list[str] | None = None
    data_revision: str | None = None
    lengths: list[str] | None = None
    seed: int = 0
    prompts: str | None = None
    context: str | None = None  # one spec. A run opens the suite once for each that --context names
    chat_format: str | None = None
    mode: str | None = None
    thinking: int | None = None
    max_length: int | None = None
    max_new_tokens: int | None = None
    full_outputs: bool | None = None
    repetition_penalty: float | None = None
    stop: list[str] | None = None
    code_sim: str | None = None
    rouge: str | None = None
    rules: str | None = None
    embedder: str | None = None
    reference: str | None = None
    stride: int | None = None
    last_tokens: int | None = None
    text_field: str | None = None
    join: bool | None = None
    divergence_from: str | None = None
    template: str | None = None
    metric: str | None = None
    answer_field: str | None = None

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> "Options":
        given = {option.name: getattr(flags, option.name, None) for option in fields(cls)}
        for name in ("tasks", "lengths"):
            if parts := given[name]:
                given[name] = list(dict.fromkeys(",".join(parts).replace(",", " ").split()))
                if not given[name]:
                    raise SuiteError(f"{flag(name)} is empty")
        if given["repetition_penalty"] is not None and not 0 < given["repetition_penalty"] < math.inf:
            raise SuiteError("--repetition-penalty must be a finite number above 0")
        return cls(**{name: value for name, value in given.items() if value is not None})

    def given(self) -> set[str]:
        return {option.name for option in fields(self) if getattr(self, option.name) is not None}

    def length_values(self, k: int = 1024) -> list[int]:
        return sorted({parse_length(text, k) for text in self.lengths or ()})


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def unescape(text: str) -> str:
    r"""A shell passes \n and \t as two characters. \\ keeps a backslash before those letters."""
    return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t", "\\": "\\"}[match[1]], text)


def parse_length(text: str, k: int = 1024) -> int:
    match = re.fullmatch(r"0*([1-9][0-9]{0,14})([km]?)", text.lower())
    if not match:
        raise SuiteError(f"'{text}' is not a length; write a whole number above 0, such as 4096 or 16k")
    return int(match[1]) * {"": 1, "k": k, "m": k * k}[match[2]]


def length_meanings(text: str) -> set[int | str]:
    """A bin's name, or a number, whose k is 1,024 tokens or 1,000 words."""
    with suppress(SuiteError):
        return {parse_length(text, 1024), parse_length(text, 1000), text.lower()}
    return {text.lower()}


def count(text: str) -> int:
    """An argparse type."""
    try:
        return parse_length(text)
    except SuiteError:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not '{text}'") from None


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to run").add_argument
    add("--tasks", nargs="+", metavar="A,B", help="only these tasks")
    add("--limit", type=count, metavar="N", help="the first N samples of each task and length")
    add(
        "--lengths",
        nargs="+",
        metavar="4096,16k",
        help="token lengths (k = 1,024) or M4LE buckets (k = 1,000)",
    )
    add("--data", nargs="+", metavar="PATH", help="files, folders or zips, or hf:ID[:CONFIG[:SPLIT]]")
    add("--data-revision", metavar="R", help="another revision of the data on the hub")
    add("--seed", type=int, metavar="N", help="for generated tasks, and the order of --settle (default: 0)")

    add = parser.add_argument_group("prompts").add_argument
    add("--prompts", metavar="PATH", help="the authors' templates, or 'builtin'; a custom template")
    add(
        "--chat-format",
        metavar="NAME",
        help="checkpoint, none, llama2, vicuna, longchat, xgen, internlm, chatglm2 or chatglm3 "
        "(default: the checkpoint's template, or none where a benchmark's protocol says so)",
    )
    add(
        "--mode",
        type=str.lower,
        choices=["direct", "cot", "likelihood"],
        help="answer at once (default), after a chain of thought, or by each choice's log-likelihood",
    )
    add(
        "--thinking",
        type=count,
        nargs="?",
        const=THINKING_BUDGET,
        metavar="N",
        help=f"let the model think for N more tokens (default: {THINKING_BUDGET}), "
        "and score what follows the thought",
    )
    add(
        "--context",
        dest="contexts",
        nargs="+",
        metavar="SPEC",
        help="what the model reads: full (default), none, summarize, or retrieve:bm25 or retrieve:EMBEDDER "
        "with ,chunk=WORDS,k=N. Several make a sweep",
    )
    add("--max-length", type=count, metavar="N", help="cut the middle of prompts with more tokens")
    add("--max-new-tokens", type=count, metavar="N", help="replaces each task's output budget")
    add(
        "--full-outputs",
        action="store_true",
        default=None,
        help="go on generating after the scored part of an output is whole. No score changes",
    )
    add("--repetition-penalty", type=float, metavar="X", help="as transformers applies it (default: none)")

    add = parser.add_argument_group("perplexity and divergence").add_argument
    add("--stride", type=count, metavar="N", help="slide the window by N tokens, scoring each token once")
    add("--last-tokens", type=count, metavar="N", help="score the same N final tokens at every length")
    add("--text-field", metavar="NAME", help="the field of each row that holds its text (default: text)")
    add("--join", action="store_true", default=None, help="join all documents into one, with blank lines")
    add("--divergence-from", metavar="SPEC", help="the baseline of the divergence suite (default: native)")

    add = parser.add_argument_group("custom suite").add_argument
    add("--template", metavar="TEXT", help=r"the prompt, such as '{context}\n\nQ: {question}\nA:'")
    add("--stop", nargs="+", type=unescape, metavar="TEXT", help=r"end the output before this, such as '\n'")
    add("--answer-field", metavar="NAME", help="the field with the answers (default: answers, or answer)")


def add_scoring_flags(parser: argparse.ArgumentParser, normalises: bool = True) -> None:
    add = parser.add_argument_group("scoring").add_argument
    add("--code-sim", choices=["difflib", "levenshtein"], help="edit similarity for code (default: difflib)")
    add("--rouge", choices=["official", "rouge-score"], help="LongBench's ROUGE-L (default), or Google's")
    add(
        "--rules",
        choices=["revised", "2024-06"],
        help="InfiniteBench's rules as its authors revised them (default), or as they were in June 2024",
    )
    add("--embedder", metavar="ID_OR_DIR", help="the model that scores LongBench Pro's summaries")
    if normalises:
        add("--reference", metavar="DIR", help="normalise M4LE against this run's scores at 1k")
    add("--metric", metavar="NAME", help="for the custom suite: exact, contains, f1, rouge-l and others")
