"""What a method and a length decide about a request: its layers' plans, and the cache that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from engine.cache.specs import LayerGroup, Lifetimes, StateSpec, layer_groups
from engine.errors import InputError
from engine.methods.compression import Compression
from engine.methods.positions.plan import Context, Plan
from engine.methods.positions.values import key_maps
from engine.methods.spec import Chain
from engine.model.config import ModelConfig
from engine.model.plans import context, layer_plans, length_that_runs
from engine.model.tensor_parallel import SINGLE_RANK, TensorParallel

MAX_LENGTH = 2**25

NOT_LAYERWISE = "This model cannot run layer by layer, as it has per-layer embeddings or shared KV layers"


class PlanKey(NamedTuple):
    """All that decides a request's plans on a model. Unlike the plans, it can be sent to another rank."""

    chain: Chain
    prompt_len: int
    total_len: int  # with the output's budget
    boundary: int = 0  # the length of the context that the chain compresses, if it does

    def context(self, config: ModelConfig, layer: int | None = None) -> Context:
        return context(config, self.chain, self.prompt_len, self.total_len, layer)


@dataclass(frozen=True, eq=False)
class RequestPlan:
    key: PlanKey
    layers: list[Plan]  # equal ones are one object
    groups: tuple[LayerGroup, ...]
    lifetimes: tuple[Lifetimes, ...]  # by group
    compression: Compression | None = None
    states: StateSpec | None = None

    @cached_property
    def group_of_layer(self) -> dict[int, int]:
        return {layer: index for index, group in enumerate(self.groups) for layer in group.layers}

    @property
    def context_reach(self) -> int:
        """How many positions the compression of its context depends on."""
        return _reach(self.compression)

    @property
    def can_draft(self) -> bool:
        """Whether a rejected draft leaves nothing behind but entries in pages."""
        return not (self.keeps_state or (self.compression and self.compression.keeps_changing))

    @cached_property
    def keeps_state(self) -> bool:
        """Whether a method has an attention function, which may remember earlier tokens outside the cache."""
        return any(plan.attend for plan in self.layers)

    @cached_property
    def num_rotations(self) -> int:
        """How many rotations a step builds for each token: one for each key copy and band of each plan."""
        plans = _distinct([self.layers[layer] for layer in self.group_of_layer])
        return sum(len(key_maps(plan)) + len(plan.bands) for plan in plans)

    def peak_pages(self, chunk_size: int, tokens: int | None = None) -> tuple[int, ...]:
        """By group, the most pages that the request holds on the way to `tokens`, by default to its end."""
        tokens = self.key.total_len if tokens is None else tokens
        return tuple(each.peak_pages(tokens, chunk_size) for each in self.lifetimes)


class Planner:
    """Plans requests on one rank. Requests with equal keys get the same object."""

    def __init__(self, config: ModelConfig, tp: TensorParallel = SINGLE_RANK) -> None:
        self.config, self._tp = config, tp
        self._plans: dict[PlanKey, RequestPlan] = {}

    def plan(self, key: PlanKey) -> RequestPlan:
        if key not in self._plans:
            self._plans[key] = self._new_plan(key)
        return self._plans[key]

    def _new_plan(self, key: PlanKey) -> RequestPlan:
        _refuse_too_long(key.total_len)
        config, (chain, prompt_len, length, boundary) = self.config, key
        compressed = config.long_range_layers
        compression = chain.compression(key.context(config), boundary, len(compressed)) if boundary else None
        layers = layer_plans(config, chain, prompt_len, length, _reach(compression))
        self._refuse_mismatch(chain, layers, compression)
        if compression and not config.can_run_layerwise:
            raise InputError(f"{chain} takes a context through one layer at a time. {NOT_LAYERWISE}")
        groups, first_token = layer_groups(config, self._tp, layers), max(boundary - 1, 0)
        lifetimes = (
            Lifetimes.unread(length, first_token)
            if compression and compression.keeps_changing and group.layers[0] in compressed
            else Lifetimes.of(_distinct([layers[index] for index in group.layers]), length, first_token)
            for group in groups
        )
        return RequestPlan(key, layers, groups, tuple(lifetimes), compression, StateSpec.of(config, self._tp))

    def _refuse_mismatch(self, chain: Chain, layers: Sequence[Plan], compression: Compression | None) -> None:
        if any(plan.attend for plan in layers):
            if self._tp.size > 1:
                raise InputError(f"the attention function of {chain} takes all heads at once; leave out --tp")
            if compression:
                raise InputError(
                    f"the attention function of {chain} takes all keys, so none can be compressed or skipped"
                )
        if compression and (kv_heads := self.config.attention.kv_heads) % self._tp.size:
            advice = f"which needs each KV head on one rank. Use a --tp that divides {kv_heads}"
            if compression.rolling:
                raise InputError(f"{chain} evicts after the boundary, {advice}, or cut once with every=0")
            if compression.decode_rules:
                raise InputError(f"{chain} chooses keys after the boundary, {advice}")

    def plan_at(self, chain: Chain, length: int) -> RequestPlan:
        """The plan of a prompt of this length, or of what the chain leaves of it. All of it is context."""
        _refuse_too_long(length)
        length = length_that_runs(self.config, chain, length)
        return self.plan(PlanKey(chain, length, length, length if chain.needs_boundary else 0))

    def plans_to_run(self, key: PlanKey) -> list[Plan]:
        """The layers' plans for one pass over one request. Plans that may keep state are never shared."""
        planned = self.plan(key)
        return layer_plans(self.config, *key[:3]) if planned.keeps_state else planned.layers


def _reach(compression: Compression | None) -> int:
    rule = compression and compression.eviction
    return (compression.boundary if compression else 0) + (rule.looks_ahead if rule else 0)


def _refuse_too_long(tokens: int) -> None:
    if tokens > MAX_LENGTH:
        raise InputError(f"a request can have at most {MAX_LENGTH:,} tokens with its output, not {tokens:,}")


def _distinct(plans: Sequence[Plan]) -> list[Plan]:
    return list({id(plan): plan for plan in plans}.values())
