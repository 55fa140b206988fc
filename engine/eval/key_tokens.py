"""Finds LongPPL's key tokens with an evaluator model, as its authors' `longppl.py` does.

The evaluator scores a window's text twice: whole, and in blocks that each have only a short context. Its key
tokens mark characters, so the model under test may have another tokenizer. They are kept in the run folder,
since found again they could differ by rounding.
"""

import gc
import hashlib
import logging
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np

from engine.api import Engine
from engine.errors import InputError
from engine.flags import OF_THE_ENGINE
from engine.model.tokenizer import Tokenizer
from engine.requests import LogProbs, Score
from evalsuite.manifest import conflicts
from evalsuite.model import KeyTokenRule
from evalsuite.store import RunFolder
from evalsuite.summaries import kept_summaries, stored_texts

log = logging.getLogger(__name__)

_BLOCKS_IN_A_CONTEXT = 4  # the authors' blocks have 1,024 tokens, and their short context 4,096
_KIND = "key tokens"
_WINDOWS_AT_ONCE = 4  # bounds what a kill can lose


def key_tokens(
    windows: Sequence[Sequence[int]],
    tokenizer: Tokenizer,
    rule: KeyTokenRule,
    settings: Mapping[str, Any],
    folder: RunFolder | None,
) -> list[list[int]]:
    """Each window's key tokens, by their indices. `settings` and `tokenizer` are the tested model's."""
    _refuse_another_rule(folder, rule)
    evaluator = cache(lambda: _open(rule, settings))

    def find(some: Sequence[Sequence[int]]) -> list[str]:
        return [" ".join(map(str, _of_window(ids, tokenizer, evaluator(), rule))) for ids in some]

    if folder:
        keys = [_hash(ids, tokenizer, rule) for ids in windows]
        asked = dict(zip(keys, windows, strict=True))
        kept = kept_summaries(folder.path, asked, find, _KIND, _WINDOWS_AT_ONCE)
        lines = [kept[key] for key in keys]
    else:
        lines = find(windows)
    evaluator.cache_clear()
    gc.collect()  # frees the evaluator's weights before the tested model loads
    return list(map(_indices, lines))


def known_key_tokens(
    windows: Sequence[Sequence[int]], tokenizer: Tokenizer, rule: KeyTokenRule, folder: RunFolder | None
) -> list[list[int] | None]:
    """Those that the folder holds, and None for the other windows."""
    kept = stored_texts(folder.path, _KIND) if folder else {}
    lines = (kept.get(_hash(ids, tokenizer, rule)) for ids in windows)
    return [None if line is None else _indices(line) for line in lines]


def _indices(line: str) -> list[int]:
    return [int(index) for index in line.split()]


def _refuse_another_rule(folder: RunFolder | None, rule: KeyTokenRule) -> None:
    for stored in folder.manifest()["models"].values() if folder and folder.exists else ():
        if changed := conflicts(stored.get("protocol", {}).get("longppl", {}), asdict(rule)):
            raise InputError(
                f"the folder holds LongPPL over other key tokens: its {'; its '.join(changed)}. "
                "Name another --out folder"
            )


def _hash(ids: Sequence[int], tokenizer: Tokenizer, rule: KeyTokenRule) -> str:
    described = f"{list(asdict(rule).values())} {tokenizer.fingerprint}"
    return hashlib.sha256(described.encode() + array("i", ids).tobytes()).hexdigest()[:16]


def _open(rule: KeyTokenRule, settings: Mapping[str, Any]) -> Engine:
    shared = {key: value for key, value in settings.items() if key in (*OF_THE_ENGINE, "dtype")}
    return Engine(rule.evaluator, **shared)


def _of_window(ids: Sequence[int], tokenizer: Tokenizer, evaluator: Engine, rule: KeyTokenRule) -> list[int]:
    """Those that lie wholly within the characters of the evaluator's key tokens."""
    first = len(tokenizer.bos_ids)
    text, spans = tokenizer.decode_with_spans(ids[first:])
    its_ids, its_spans = evaluator.tokenizer.encode_with_spans(text)
    is_key = np.zeros(len(text), bool)
    for index in _of_evaluator(its_ids, evaluator, rule):
        is_key[slice(*its_spans[index])] = True
    return [first + n for n, (start, end) in enumerate(spans) if start < end and is_key[start:end].all()]


def _of_evaluator(ids: Sequence[int], evaluator: Engine, rule: KeyTokenRule) -> list[int]:
    """A short context is a plain slice of the tokens, so only the first one begins with BOS."""
    short, block = rule.context, rule.context // _BLOCKS_IN_A_CONTEXT
    if len(ids) <= short:
        return []
    reach = evaluator.reach(rule.scaling) or evaluator.window
    if len(ids) > reach:
        log.warning(
            "LongPPL's evaluator is made for %s tokens, and is given more. It may find few key tokens past "
            "that: name another evaluator, or extend it with --longppl-scaling.",
            f"{reach:,.0f}",
        )
    pieces = [ids, *(ids[start : start + short + block] for start in range(0, len(ids) - short, block))]
    requests = [Score(piece, last=len(piece) - short, scaling=rule.scaling) for piece in pieces]
    whole, *blocks = (
        each.values for _, each in sorted(evaluator.run(requests)) if isinstance(each, LogProbs)
    )
    with_long, with_short = np.array(whole), np.concatenate(blocks)
    is_key = (with_long - with_short > rule.alpha) & (with_long > rule.beta)
    return [short + int(index) for index in np.flatnonzero(is_key)]
