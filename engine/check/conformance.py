"""The tests that a method inherits from its facet, and the small model that they run on."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from engine.check import compression, invariance, parameters, positions, selection
from engine.check.subject import Failure, Mismatch, Subject
from engine.errors import InputError, NumericalError
from engine.methods.facets import CODEC, EVICTION, POSITIONS, SELECTION, Facet
from engine.model.config import AttentionSpec, LayerSpec, MlpSpec, ModelConfig, Positions

_ATTEMPTS = 3


class Check(NamedTuple):
    claim: str
    test: Callable[[Subject], str]  # returns what it measured, or raises a Failure
    facets: Collection[Facet] = ()  # a chain with any of them gets the test. With none, every chain does


CHECKS = (
    Check("equals the formula in float64", positions.equals_formula, [POSITIONS]),
    Check("is unchanged by chunks, other requests and their order", invariance.ignores_batching),
    Check("gives the same from a warm cache", invariance.warm_equals_cold),
    Check("has parameters that act", parameters.parameters_act),
    Check("holds on both sides of each boundary", positions.holds_at_boundaries, [POSITIONS]),
    Check("equals the baseline at a full budget", compression.full_budget_equals_baseline, [EVICTION]),
    Check("equals a masked whole cache in float64", compression.compacted_equals_masked, [EVICTION, CODEC]),
    Check("keeps exactly its budget", compression.keeps_its_budget, [EVICTION]),
    Check("keeps the same under another hidden question", compression.ignores_hidden_question, [EVICTION]),
    Check("equals dense attention under its masks in float64", selection.equals_its_masks, [SELECTION]),
    Check("records the density of its masks", selection.density_counts_its_masks, [SELECTION]),
    Check("prefills the same under another hidden question", selection.ignores_hidden_question, [SELECTION]),
    Check("frees its pages", compression.frees_its_pages, [EVICTION, CODEC, SELECTION]),
)


def small_model(window: int, rotary_dim: int, base: float = 10_000.0, layers: int = 3) -> ModelConfig:
    mixer = AttentionSpec(heads=6, kv_heads=2, head_dim=32, positions=Positions(window, rotary_dim, base))
    specs = (LayerSpec(mixer, MlpSpec(48)),) * layers
    return ModelConfig(vocab=256, hidden=48, layers=specs, norm_eps=1e-5, tied=False)


def findings(subject: Subject) -> Iterator[tuple[str, bool]]:
    """A line for each test that the chain inherits, and whether it passed."""
    try:
        if (sparser := selection.with_keys_skipped(subject)) is not subject:
            yield (
                f"skips keys as {sparser.chain}, which is tested, since its own settings skip few here",
                True,
            )
        yield from (
            _finding(check, sparser)
            for check in CHECKS
            if not check.facets or any(map(subject.chain.of_facet, check.facets))
        )
    except (InputError, NumericalError) as refusal:  # every other test would meet it too
        yield f"can be run: {refusal}", False


def _finding(check: Check, subject: Subject) -> tuple[str, bool]:
    try:
        return f"{check.claim} ({_outcome(check.test, subject)})", True
    except (Failure, NumericalError) as failure:
        return f"{check.claim}: {failure}", False


def _outcome(test: Callable[[Subject], str], subject: Subject) -> str:
    """A number that a method computes itself, such as a score at a cut, can fall on either side of a step by
    chance. That is rare and goes with the input, while a fault shows on any. So other inputs decide.
    """
    try:
        return test(subject)
    except Mismatch:
        for seed in range(1, _ATTEMPTS if subject.has_steps else 1):
            with suppress(Mismatch):
                return f"{test(replace(subject, seed=seed))}; on input {seed + 1}, after a mismatch at first"
        raise
