"""LongPPL (Fang et al., 2025): perplexity over the key tokens, which only a long context makes predictable.

It is a task of the perplexity suite, on the same windows. A window with no key token is no sample of it.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from evalsuite.errors import SuiteError
from evalsuite.model import KeyTokenRule, Model
from evalsuite.options import Options, flag
from evalsuite.results import Result, group_by
from evalsuite.samples import Window, text_hash
from evalsuite.workload import Draft

log = logging.getLogger(__name__)

TASK = "longppl"
OPTIONS = frozenset({"longppl", "longppl_scaling", "longppl_context", "longppl_alpha", "longppl_beta"})


def rule_of(options: Options, tasks: Sequence[str]) -> KeyTokenRule | None:
    """None if LongPPL is not among the tasks."""
    given = sorted(options.given() & OPTIONS)
    if TASK not in tasks:
        if given:
            missing = f"the task {TASK}, which --tasks leaves out" if options.longppl else "--longppl"
            raise SuiteError(f"{flag(given[0])} applies only with {missing}")
        return None
    if not options.longppl:
        raise SuiteError("LongPPL needs the model that finds its key tokens; name it with --longppl")
    values = {name.removeprefix("longppl_"): getattr(options, name) for name in given if name != "longppl"}
    rule = KeyTokenRule(options.longppl, **values)
    if rule.context < 4:
        raise SuiteError(f"--longppl-context must be at least 4 tokens, not {rule.context}")
    if not 0 <= rule.alpha < math.inf:
        raise SuiteError(f"--longppl-alpha must be a finite number, 0 or above, not {rule.alpha}")
    if not -math.inf < rule.beta < 0:
        raise SuiteError(f"--longppl-beta is a log-probability, and so must be below 0, not {rule.beta}")
    return rule


def key_token_drafts(drafts: Sequence[Draft], model: Model, rule: KeyTokenRule) -> list[Draft]:
    """A draft of LongPPL for each window of perplexity that has a key token among its scored tokens."""
    longest = max(draft.size for draft in drafts)
    if longest <= rule.context:
        raise SuiteError(
            f"LongPPL compares a window with a short context of {rule.context:,} tokens, and the longest "
            f"window has {longest:,}. Use longer --lengths, or a shorter --longppl-context"
        )
    model.check(longest)
    found: list[Draft] = []
    for length, of_length in group_by(drafts, lambda draft: draft.size).items():
        windows = list(map(_window, of_length))
        by_window = model.key_tokens([window.tokens for window in windows], rule)
        count = len(found)
        for draft, window, keys in zip(of_length, windows, by_window, strict=True):
            scored = None if keys is None else [key for key in keys if key >= length - window.scored]
            if scored is None or scored:
                build = partial(_with_keys, draft, scored)
                found.append(draft._replace(source=(TASK, *draft.source[1:]), build=build))
        if len(found) == count:
            log.warning("LongPPL is undefined at %s tokens: no window there has a key token.", f"{length:,}")
    return found


def _window(draft: Draft) -> Window:
    window = draft.build()
    assert isinstance(window, Window)
    return window


def _with_keys(draft: Draft, keys: Sequence[int] | None) -> Window:
    window = _window(draft)
    record = replace(window.record, task=TASK, key_tokens=text_hash(str(keys)) if keys else None)
    return replace(window, record=record, key_tokens=keys or ())


def describe_longppl(settings: Mapping[str, Any], results: Sequence[Result]) -> list[str]:
    """Sentences for under one model's results: whose key tokens they are, and where there are none."""
    if not (rule := settings.get("protocol", {}).get(TASK)):
        return []
    counts = {row.length: row.details.get("scored_tokens") for row in results if row.task == TASK}
    known = ", ".join(f"{count:,} at {length:,}" for length, count in counts.items() if count and length)
    evaluator = f"{rule['evaluator']} under {rule['scaling']}"
    found = [f"LongPPL is over the key tokens that {evaluator} found: {known}."] if known else []
    if lacking := sorted({int(row.length) for row in results if row.length and row.length not in counts}):
        lengths = ", ".join(f"{length:,}" for length in lacking)
        found.append(
            f"LongPPL has no value at {lengths} tokens. It is undefined where there is no key token."
        )
    return found
