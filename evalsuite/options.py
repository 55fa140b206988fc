"""The settings of a suite. None means that the user left one alone."""

import argparse
import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from evalsuite.errors import SuiteError, choose
from evalsuite.settings import add_flags, setting, settings_of
from evalsuite.settings import flag as flag

THINKING_BUDGET = 4096  # tokens
_MOST_DRAWS = 4096
# The headings of --help.
DATA, PROMPTS, SCORING = "what to run", "prompts", "scoring"
SAMPLING, PERPLEXITY, CUSTOM = "sampling", "perplexity and divergence", "custom suite"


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


def parse_fields(parts: Sequence[str], known: Collection[str]) -> dict[str, str]:
    """`--fields`: the user's name for each of the `known` fields that it renames."""
    pairs = [pair.partition("=") for part in parts for pair in part.split(",") if pair]
    if not all(name.strip() for _, _, name in pairs):
        raise SuiteError(f"--fields takes pairs such as {next(iter(known))}=review, not '{' '.join(parts)}'")
    return {choose("field", field.strip(), known): name.strip() for field, _, name in pairs}


def count(text: str) -> int:
    """An argparse type."""
    try:
        return parse_length(text)
    except SuiteError:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not '{text}'") from None


def positive(text: str) -> float:
    """An argparse type."""
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a finite number above 0, not '{text}'")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is also a flag of `longscore eval`, a key of its config file and a keyword of `evaluate`."""

    tasks: list[str] | None = setting(DATA, "A,B", "only these tasks")
    limit: int | None = setting(DATA, "N", "the first N samples of each task and length", count)
    lengths: list[str] | None = setting(
        DATA, "4096,16k", "token lengths (k = 1,024) or M4LE buckets (k = 1,000)"
    )
    data: list[str] | None = setting(DATA, "PATH", "files, folders or zips, or hf:ID[:CONFIG[:SPLIT]]")
    data_revision: str | None = setting(DATA, "R", "another revision of the data on the hub")
    seed: int = setting(DATA, "N", "for generated tasks, sampling and --settle (default: 0)", default=0)

    prompts: str | None = setting(
        PROMPTS, "PATH", "the authors' templates, or 'builtin'; a custom template, less its last newline"
    )
    chat_format: str | None = setting(
        PROMPTS,
        "NAME",
        "checkpoint, none, llama2, vicuna, longchat, xgen, internlm, chatglm2 or chatglm3 "
        "(default: the checkpoint's template, or none where a benchmark's protocol says so)",
    )
    mode: str | None = setting(
        PROMPTS,
        None,
        "answer at once (default), after a chain of thought, or by each choice's log-likelihood",
        str.lower,
        choices=["direct", "cot", "likelihood"],
    )
    thinking: int | None = setting(
        PROMPTS,
        "N",
        f"let the model think for N more tokens (default: {THINKING_BUDGET}), "
        "and score what follows the thought",
        count,
        bare=THINKING_BUDGET,
    )
    # One spec: a run opens the suite once for each that the user lists.
    context: str | None = setting(
        PROMPTS,
        "SPEC",
        "what the model reads: full (default), none, summarize, or retrieve:bm25 or retrieve:EMBEDDER "
        "with ,chunk=WORDS,k=N. Several make a sweep",
        many=True,
    )
    max_length: int | None = setting(PROMPTS, "N", "cut the middle of prompts with more tokens", count)
    max_new_tokens: int | None = setting(PROMPTS, "N", "replaces each task's output budget", count)
    full_outputs: bool | None = setting(
        PROMPTS, None, "go on generating after the scored part of an output is whole. No score changes"
    )
    repetition_penalty: float | None = setting(
        PROMPTS, "X", "as transformers applies it (default: none)", positive
    )

    temperature: float | None = setting(SAMPLING, "T", "sample each token at this (default: 0, greedy)")
    top_k: int | None = setting(SAMPLING, "K", "sample only from the K likeliest tokens", count)
    top_p: float | None = setting(SAMPLING, "P", "and then only from the likeliest that add up to P")
    draws: int | None = setting(SAMPLING, "N", "outputs for each sample, which gets their mean score", count)

    stride: int | None = setting(
        PERPLEXITY, "N", "slide the window by N tokens, scoring each token once", count
    )
    last_tokens: int | None = setting(PERPLEXITY, "N", "score the same N final tokens at every length", count)
    text_field: str | None = setting(
        PERPLEXITY, "NAME", "the field of each row that holds its text (default: text)"
    )
    join: bool | None = setting(PERPLEXITY, None, "join all documents into one, with blank lines")
    longppl: str | None = setting(
        PERPLEXITY, "ID_OR_DIR", "also give LongPPL, over the key tokens that this evaluator model finds"
    )
    longppl_scaling: str | None = setting(PERPLEXITY, "SPEC", "the evaluator's method (default: native)")
    longppl_context: int | None = setting(PERPLEXITY, "N", "its short context (default: 4096)", count)
    longppl_alpha: float | None = setting(
        PERPLEXITY, "X", "what the long context must add to a key token's log-probability (default: 2)", float
    )
    longppl_beta: float | None = setting(PERPLEXITY, "X", "what that must then exceed (default: -2)", float)
    divergence_from: str | None = setting(
        PERPLEXITY, "SPEC", "the baseline of the divergence suite (default: native)"
    )

    template: str | None = setting(CUSTOM, "TEXT", r"the prompt, such as '{context}\n\nQ: {question}\nA:'")
    stop: list[str] | None = setting(CUSTOM, "TEXT", r"end the output before this, such as '\n'", unescape)
    answer_field: str | None = setting(
        CUSTOM, "NAME", "the field with the answers (default: answers, or answer)"
    )
    fields: list[str] | None = setting(
        CUSTOM, "context=NAME", "your names for the template's fields, and for answers, choices and length"
    )
    system: str | None = setting(CUSTOM, "TEXT", "a system message, for the checkpoint's chat template")
    shots: int | None = setting(CUSTOM, "N", "put N solved rows before each prompt, never its own", count)
    examples: str | None = setting(CUSTOM, "PATH", "the rows for --shots (default: those of the task)")
    length_bins: list[str] | None = setting(
        CUSTOM, "4k,16k", "score by length: each row counts under the shortest of these that holds it"
    )

    code_sim: str | None = setting(
        SCORING, None, "edit similarity for code (default: difflib)", choices=["difflib", "levenshtein"]
    )
    rouge: str | None = setting(
        SCORING, None, "LongBench's ROUGE-L (default), or Google's", choices=["official", "rouge-score"]
    )
    rules: str | None = setting(
        SCORING,
        None,
        "InfiniteBench's rules as its authors revised them (default), or as they were in June 2024",
        choices=["revised", "2024-06"],
    )
    embedder: str | None = setting(SCORING, "ID_OR_DIR", "the model that scores LongBench Pro's summaries")
    reference: str | None = setting(SCORING, "DIR", "normalise M4LE against this run's scores at 1k")
    metric: str | None = setting(
        SCORING, "NAME", "for the custom suite: exact, contains, f1, rouge-l and others, or a plug-in's"
    )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Options":
        """From checked values, of which it takes its own."""
        given = {option.name: values.get(option.name) for option in fields(cls)}
        for name in ("tasks", "lengths"):
            if parts := given[name]:
                given[name] = list(dict.fromkeys(",".join(parts).replace(",", " ").split()))
                if not given[name]:
                    raise SuiteError(f"{flag(name)} is empty")
        return cls(**{name: value for name, value in given.items() if value is not None})

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> "Options":
        return cls.of(vars(flags))

    def given(self) -> set[str]:
        return {option.name for option in fields(self) if getattr(self, option.name) is not None}

    def check_sampling(self) -> None:
        if not 0 <= (self.temperature or 0) < math.inf:
            raise SuiteError(f"--temperature must be a finite number, 0 or above, not {self.temperature}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise SuiteError(f"--top-p must be above 0 and at most 1, not {self.top_p}")
        if not self.temperature and (idle := sorted(self.given() & {"top_p", "top_k", "draws"})):
            raise SuiteError(f"{flag(idle[0])} does nothing in greedy decoding; add a --temperature above 0")
        if (self.draws or 1) > _MOST_DRAWS:
            raise SuiteError(f"--draws must be at most {_MOST_DRAWS:,}, since a sample's draws run together")

    def length_values(self, k: int = 1024) -> list[int]:
        return sorted({parse_length(text, k) for text in self.lengths or ()})


def add_scoring_flags(parser: argparse.ArgumentParser, normalises: bool = True) -> None:
    add_flags(
        parser, (each for each in settings_of(Options, SCORING) if normalises or each.name != "reference")
    )
