"""What every test of a method starts from: its chain, a decoder with random weights, and random tokens."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from engine.check.probes import probed
from engine.errors import InputError
from engine.methods.facets import EVICTION, PROMPT, SELECTION, Facet
from engine.methods.positions.values import bounds, token_indices
from engine.methods.selection.rule import BLOCK, PIECE
from engine.methods.spec import Chain
from engine.model.config import ModelConfig
from engine.model.decoder import Decoder
from engine.model.plans import layer_plans, length_that_runs
from engine.requests import LogProbs, Score
from engine.runtime.core import EngineCore
from engine.runtime.executor import Executor
from engine.runtime.sharing import Savings

TOLERANCE = 1e-3
WHOLE = 2**20  # a chunk size
ALONE = Savings(prefix_caching=False, deduplication=False)
NATIVE = Chain.parse("native")
OUR_FAULT = "The fault is in longscore, not in the method"
_QUESTION = 12  # tokens
_CONTINUATION = 140  # tokens after a method's boundary: enough to pass a multiple of 128
_LONGEST = 9000
_SHORTEST_CONTEXT = 300  # more than a page
_SHORTEST_SPARSE_CONTEXT = PIECE + BLOCK + 37  # a rule is asked twice, and the last block is not full


class Failure(Exception):
    """Its message is for the method's author."""


class Mismatch(Failure):
    """Two results that should be equal are not."""


@dataclass(frozen=True)
class Subject:
    chain: Chain
    decoder: Decoder
    seed: int = 0  # of the tokens and of any other random input

    @property
    def config(self) -> ModelConfig:
        return self.decoder.config

    @property
    def window(self) -> int:
        return self.config.positions.window

    @cached_property
    def ids(self) -> list[int]:
        count = 4 * max(_LONGEST, self.window, self._budget_tokens)
        return random.Random(self.seed).choices(range(self.config.vocab), k=count)

    @property
    def _budget_tokens(self) -> int:
        """The eviction's `tokens`, or 0."""
        given = (dict(link.settings).get("tokens") for link in self.chain.of_facet(EVICTION))
        return next((each for each in given if isinstance(each, int)), 0)

    @cached_property
    def has_steps(self) -> bool:
        """Whether the chain reads keys or values, and so may round them or choose among them."""
        plans = layer_plans(self.config, self.chain, self.length // 2, self.length)
        return self.chain.needs_boundary or any(plan.attend for plan in plans)

    @cached_property
    def boundaries(self) -> list[int]:
        """The window, and the first query of each band."""
        found, longest = self._first_queries(2 * self.window), max(_LONGEST, 2 * self.window)
        # A method that is fitted to the length may refuse a far longer one.
        later = self._first_queries(longest) if applies_at(self.chain, self.config, longest) else set()
        # If there are no more of them, they are the same bands, which may move with the prompt's end.
        return sorted({self.window, *found, *(later if len(later) > len(found) else ())})

    def _first_queries(self, length: int) -> set[int]:
        plans = layer_plans(self.config, self.chain, length, length)
        edges = (edge for plan in plans for edge in bounds(plan, token_indices(0, length)))
        firsts = (np.argmax(each) for lo, hi in edges for each in (lo < hi, lo > 0))
        return {int(first) for first in firsts if first > 1}

    @cached_property
    def length(self) -> int:
        """Of a request that goes well past every boundary."""
        return max(2 * self.window, self.boundaries[-1] + self.window) + 37

    @cached_property
    def context_len(self) -> int:
        """Of the prompt before a continuation. One that is compressed is past every boundary.

        It is also well above a budget in tokens, and a share of it holds all that a rule protects.
        """
        if not self.chain.needs_boundary:
            return self.length // 2
        least = _SHORTEST_SPARSE_CONTEXT if self.chain.of_facet(SELECTION) else _SHORTEST_CONTEXT
        shortest = max(self.boundaries[-1] + 37, least, 3 * self._budget_tokens)
        lengths = (shortest << doublings for doublings in range((_LONGEST // shortest).bit_length()))
        return next(filter(self._runs_after, lengths), shortest)

    def _runs_after(self, length: int) -> bool:
        try:
            scores(self.decoder, [Score(self.ids[: length + 1], last=1, scaling=str(self.without(PROMPT)))])
        except InputError:
            return False
        return True

    def continued(self, chain: Chain | None = None, first: int = 0, tokens: int | None = None) -> Score:
        """A request for so many tokens after a context, which begins at `first` in the random tokens."""
        tokens = tokens or (_CONTINUATION if self.chain.needs_boundary else self.length - self.context_len)
        ids = self.ids[first : first + self.context_len + tokens]
        return Score(ids, context_len=self.context_len, scaling=str(chain or self.chain))

    def two_questions(self, chain: Chain) -> list[Score]:
        """Requests with one context, and questions that are hidden from the chain."""
        links = (
            link.updated({"question": "hidden"}) if link.method.facet in (EVICTION, SELECTION) else link
            for link in chain.links
        )
        spec, length = str(Chain(tuple(links))), self.context_len
        # They are equally long, since a positional method may depend on the prompt's length.
        questions = (self.ids[first : first + _QUESTION + 1] for first in (length, length + 99))
        return [
            Score([*self.ids[:length], *each], last=1, question_len=_QUESTION, scaling=spec)
            for each in questions
        ]

    def without(self, *facets: Facet) -> Chain:
        links = tuple(link for link in self.chain.links if link.method.facet not in facets)
        return Chain(links) if links else NATIVE

    def decoder_to_compare(self) -> Decoder:
        """For runs that should agree. Rounding noise between them does not reach a method's steps."""
        return probed(self.decoder)[0] if self.has_steps else self.decoder


def log_probs(
    decoder: Decoder, requests: Sequence[Score], chunk_size: int = WHOLE, savings: Savings = ALONE
) -> list[LogProbs]:
    results = sorted(EngineCore(Executor.of(decoder), chunk_size, savings=savings).run(requests))
    return [result for _, result in results if isinstance(result, LogProbs)]


def scores(
    decoder: Decoder, requests: Sequence[Score], chunk_size: int = WHOLE, savings: Savings = ALONE
) -> list[np.ndarray]:
    return [np.array(result.values) for result in log_probs(decoder, requests, chunk_size, savings)]


def compare(found: Sequence[np.ndarray], wanted: Sequence[np.ndarray], how: str, advice: str) -> float:
    """The largest difference, if that is within the tolerance."""
    error = max(float(abs(a - b).max()) for a, b in zip(found, wanted, strict=False))
    if error > TOLERANCE:
        raise Mismatch(f"{how}, a log-probability moves by {error:.2g}. {advice}")
    return error


def applies_at(chain: Chain, config: ModelConfig, length: int) -> bool:
    """Whether the chain's positional methods take a request of this length."""
    try:
        chain = Chain.parse(str(chain))  # which checks its values
        length = length_that_runs(config, chain, length)
        layer_plans(config, chain, length, length)
    except InputError:
        return False
    return True
