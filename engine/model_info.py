"""What can be said of a model without its weights or a device: its tokenizer, and what methods do to it."""

import math
import os
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from inspect import signature
from typing import Any, Self

from engine.methods.compression import Compression
from engine.methods.facets import PROMPT
from engine.methods.positions.compare import last_values, layers_equal
from engine.methods.positions.plan import Context, Plan
from engine.methods.positions.position_map import PositionMap
from engine.methods.spec import Chain
from engine.model.checkpoint import Checkpoint
from engine.model.hub import locate
from engine.model.plans import context, layer_plans, length_that_runs
from engine.model.tokenizer import Tokenizer, has_tokenizer
from engine.runtime.inspection.positions import map_positions
from engine.runtime.planner import PlanKey, Planner
from engine.runtime.vocabulary import Vocabulary


class ModelInfo(Vocabulary):
    """Its arguments mean what those of `Engine` do."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        adapter: str | os.PathLike[str] | None = None,
        trained_length: int | None = None,
        rope_ratio: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.checkpoint = Checkpoint(model, revision, adapter, rope_ratio, trained_length)
        self.config = self.checkpoint.config
        self.quantization = self.checkpoint.quantization
        self.window = self.config.positions.window
        self._tokenizer_source = None if tokenizer is None else os.fspath(tokenizer)
        self._trust_remote_code = trust_remote_code

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """From the arguments of an `Engine`, less those that concern the device."""
        return cls(**{key: settings[key] for key in signature(cls).parameters if key in settings})

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if source := self._tokenizer_source:
            return Tokenizer(locate(source, None), source, self._trust_remote_code)
        # An adapter that added tokens ships the tokenizer that knows them.
        adapter = self.checkpoint.adapter
        owner = adapter if adapter and has_tokenizer(adapter.folder) else self.checkpoint
        return Tokenizer(owner.folder, owner.name, self._trust_remote_code)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        return frozenset(self.checkpoint.eos_ids | self.tokenizer.turn_end_ids)

    @property
    def bos_ids(self) -> list[int]:
        return self.tokenizer.bos_ids

    @cached_property
    def user_turn(self) -> tuple[list[int], list[int]]:
        if not self.tokenizer.has_chat_template:
            return [], []
        text = self.tokenizer.render([{"role": "user", "content": "TEXT"}], add_generation_prompt=True)
        opening, _, closing = map(self.encode, text.rpartition("TEXT"))
        has_bos = opening[: len(self.bos_ids)] == self.bos_ids
        return opening if has_bos else self.bos_ids + opening, closing

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    def describe(self, spec: str) -> str:
        chain, trained, window = Chain.parse(spec), self.config.positions.scaling, self.window
        length_that_runs(self.config, chain, window)  # like the plans, it refuses bad parameters
        plans = layer_plans(self.config, chain, window, window)
        ctx = context(self.config, chain, window, window)
        self.compression(chain, ctx)  # as above
        text = chain.describe(ctx)
        if trained.links:
            text = f"the checkpoint's {trained.describe(ctx)}, then {text}"
        if ctx.trained_len != window:
            text += f", with a window of {ctx.trained_len:,}"
        untrained = ctx.rotary_dim and any(plan.slopes is not None for plan in plans)
        return f"{text} (an untrained ablation on a rotary model)" if untrained else text

    def compression(self, chain: Chain, ctx: Context) -> Compression:
        """For a context of one token, where no budget can be too small."""
        return chain.compression(ctx, boundary=1, layers=len(self.config.long_range_layers))

    def has_sparse_prefill(self, chain: Chain) -> bool:
        ctx = context(self.config, chain, self.window, self.window)
        return bool(self.compression(chain, ctx).selection.prefill)

    def reach(self, spec: str) -> float | None:
        chain = Chain.parse(spec)
        reach = chain.reach(context(self.config, chain, self.window, self.window))
        return reach if reach is None or math.isinf(reach) else round(reach)

    def positions(self, length: int, spec: str) -> PositionMap:
        return map_positions(self.config, Chain.parse(spec), length)

    def cuts_prompts(self, spec: str) -> bool:
        return bool(Chain.parse(spec).of_facet(PROMPT))

    def equivalent_methods(
        self, specs: Sequence[str], lengths: Sequence[tuple[int, int]]
    ) -> list[tuple[str, str]]:
        """Pairs each method with the first one that does just the same at every (prompt, total) length."""
        chains, groups = {spec: Chain.parse(spec) for spec in specs}, [list(specs)]
        for prompt, total in lengths:
            groups = [group for group in groups if len(group) > 1]
            groups = [part for group in groups for part in self._alike(group, chains, prompt, total)]
        return [(first, other) for first, *others in groups for other in others]

    def _alike(
        self, specs: Sequence[str], chains: Mapping[str, Chain], prompt: int, total: int
    ) -> list[list[str]]:
        """Divides the methods into groups that do the same at one length."""
        planner, groups = (
            Planner(self.config),
            defaultdict[Hashable, list[tuple[list[Plan], list[str]]]](list),
        )
        for spec in specs:
            chain = chains[spec]
            length = length_that_runs(self.config, chain, total)
            # No boundary is known here, so methods that compress are compared by their parameters.
            compression = self.compression(chain, context(self.config, chain, prompt, length))
            plans = planner.plan(PlanKey(chain, min(prompt, length), length)).layers
            near = groups[length, compression, last_values(plans, length)]
            if same := next((group for other, group in near if layers_equal(plans, other, length)), None):
                same.append(spec)
            else:
                near.append((plans, [spec]))
        return [group for near in groups.values() for _, group in near]
