"""Applies a chain of methods to a model: one plan for each layer."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from engine.errors import InputError
from engine.methods.facets import PROMPT, Pieces
from engine.methods.positions.attention_input import with_new_state
from engine.methods.positions.compare import share_equal, simplified
from engine.methods.positions.plan import Context, Plan, unrotated, unscaled, windowed
from engine.methods.positions.values import evaluate, validate
from engine.methods.spec import Chain
from engine.model.config import AttentionSpec, ModelConfig, Positions
from engine.requests import Generate, Score

_NO_POSITIONS = Plan(freq=None)  # stands for a recurrent layer, which no method acts on


def context(
    config: ModelConfig, chain: Chain, prompt_len: int, total_len: int, layer: int | None = None
) -> Context:
    """What the chain's methods are told in a layer, by default the first that they act on."""
    layer = config.long_range_layers[0] if layer is None else layer
    spec, trained = config.attention_layers[layer], config.positions
    return Context(
        layer=layer,
        layers=len(config.layers),
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        rotary_dim=spec.positions.rotary_dim,
        base=spec.positions.base,
        alibi_bias_max=spec.positions.alibi_bias_max,
        trained_len=(chain.strips and trained.unscaled_window) or trained.window,
        prompt_len=prompt_len,
        total_len=total_len,
    )


def length_that_runs(config: ModelConfig, chain: Chain, length: int) -> int:
    """The length of a request, output included, once the chain's methods have cut its prompt."""
    if length < 2 or not chain.of_facet(PROMPT):
        return length
    pieces = Pieces([Generate(range(length - 1), max_new_tokens=1)], bos_ids=[])
    return length - chain.split(pieces, context(config, chain, length - 1, length)).cut_tokens


def piece_origins(chain: Chain, request: Score, ctx: Context, bos_ids: Sequence[int]) -> list[Sequence[int]]:
    """For each piece that the chain cuts a score into, the index that each of its tokens has in the score."""
    has_bos = list(request.tokens[: len(bos_ids)]) == list(bos_ids)
    # The same methods cut a request in which each token is its own index.
    indices = Pieces([replace(request, tokens=range(len(request.tokens)))], [*range(len(bos_ids) * has_bos)])
    return [piece.tokens for piece in chain.split(indices, ctx).requests]


def place_of_row(origins: Sequence[Sequence[int]], token: int) -> tuple[int, int] | None:
    """The piece that predicts what follows a token, and the token's index in it. None if it was cut out."""
    for piece, indices in enumerate(origins):
        index = bisect_left(indices, token)
        if index < len(indices) - 1 and indices[index] == token:  # a piece's last token is no query
            return piece, index
    return None


def layer_plans(
    config: ModelConfig, chain: Chain, prompt_len: int, total_len: int, reach: int = 0
) -> list[Plan]:
    """Each layer's plan for a request, in its simplest form. Equal plans are one object.

    They hold up to `total_len`, or up to `reach` if that is further.
    """
    length = max(total_len, reach)
    plans = share_equal(list(written_plans(config, chain, prompt_len, total_len)), length)
    distinct = {id(plan): plan for plan in plans}
    simple = {key: simplified(plan, length) for key, plan in distinct.items()}
    return [simple[id(plan)] for plan in plans]


def written_plans(config: ModelConfig, chain: Chain, prompt_len: int, total_len: int) -> Iterator[Plan]:
    """Each layer's plan as the methods wrote it.

    If no method looked at `ctx.layer`, one plan serves all layers with the same spec. An attention
    function may keep state, so each layer gets a new one, with an empty state.
    """
    reusable: dict[AttentionSpec, Plan] = {}
    for index, layer in enumerate(config.layers):
        if not isinstance(layer.mixer, AttentionSpec):
            yield _NO_POSITIONS
            continue
        if (plan := reusable.get(layer.mixer)) is None:
            told = config.kv_sources.get(index, index)  # queries must be positioned as the keys were
            ctx = _WatchedContext(**vars(context(config, chain, prompt_len, total_len, told)))
            plan = _layer_plan(config, chain, index, ctx)
            if not plan.attend and ctx.stand_for_all_layers():
                reusable[layer.mixer] = plan
        yield replace(plan, attend=with_new_state(plan.attend)) if plan.attend else plan


def _layer_plan(config: ModelConfig, chain: Chain, index: int, ctx: Context) -> Plan:
    """The checkpoint's scaling, then the user's methods, then the layer's own limits."""
    spec = config.attention_layers[index]
    plan = trained = spec.positions.scaling.apply(unscaled(ctx), ctx)
    if index in config.long_range_layers:
        plan = chain.apply(plan, ctx)
        try:
            if chain.has_plugin:
                validate(plan, ctx)
            elif plan is not trained:  # a function of the plan may be the first to read ctx.layer
                evaluate(plan, ctx.total_len - 1, ctx.total_len, ctx)
        except InputError as error:
            raise InputError(f"cannot use {chain} in layer {index}: {error}") from error
    plan = _with_fixed_parts(plan if spec.use_rope else unrotated(plan), spec.positions, ctx)
    return windowed(plan, spec.sliding_window) if spec.sliding_window else plan


def _with_fixed_parts(plan: Plan, positions: Positions, ctx: Context) -> Plan:
    """Adds what belongs to the architecture, and so holds under every method, `none` included."""
    if plan.freq and positions.turning_pairs is not None:
        plan = plan.scaled((ctx.pairs < positions.turning_pairs).double())
    if not (rule := positions.query_gain):
        return plan
    return replace(plan, gain=lambda i: plan.gain(i) * (1 + rule.beta * (i // rule.period).log1p()))


class _WatchedContext(Context):
    """A context that notices whether `layer` is read, by name or by way of a copy."""

    _layer_was_read = False
    _stands_for_all = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("layer", "__dict__", "__reduce_ex__"):
            if self._stands_for_all:
                raise ValueError("ctx.layer was first read after planning; read it in the method's body")
            object.__setattr__(self, "_layer_was_read", True)
        return super().__getattribute__(name)

    def stand_for_all_layers(self) -> bool:
        """Whether `layer` has gone unread. If so it can no longer be read, as it would be wrong for most."""
        object.__setattr__(self, "_stands_for_all", not self._layer_was_read)
        return self._stands_for_all
