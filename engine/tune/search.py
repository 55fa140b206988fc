"""The search: each method fitted to the length, then the best ones' parameters, then single frequencies."""

import json
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from engine.errors import InputError, NumericalError
from engine.methods.facets import POSITIONS
from engine.methods.parameters import AUTO, Value
from engine.methods.plugins import all_methods
from engine.methods.positions.compare import layers_equal
from engine.methods.positions.plan import Band, Context, Plan
from engine.methods.positions.values import PlanValues, bounds, evaluate, token_indices
from engine.methods.spec import Chain, Link
from engine.model.config import ModelConfig
from engine.model.plans import context, layer_plans, length_that_runs
from engine.tune.budget import Budget

_STEPS = (2.0, 2**0.5, 2**0.25)
_REFINED = 3  # methods, best first
_FOR_FREQUENCIES = 0.35  # of what the first stage leaves
_NATIVE = Chain.parse("native")

# A chain's perplexity, given the rival that it must beat to matter. One that does not may be an estimate.
Trial = Callable[[Chain, Chain | None], float]


class Search:
    def __init__(
        self, config: ModelConfig, length: int, perplexity: Trial, budget: Budget, seed: int
    ) -> None:
        self._config, self._length, self._perplexity, self._budget = config, length, perplexity, budget
        self._random = random.Random(seed)
        self._tried: list[tuple[int, list[Plan]]] = []  # the length that ran, and its plans
        self.found: dict[Chain, float] = {}
        self.defaults: list[Chain] = []
        self.per_frequency: list[Chain] = []

    def run(self, starts: Sequence[Chain]) -> None:
        for chain in starts or self._candidates():
            ranked = sorted(self.defaults, key=self.found.__getitem__)
            rival = ranked[_REFINED - 1] if len(ranked) >= _REFINED else None
            if self._budget.allows() and self._try(chain := self._fitted(chain), rival):
                self.defaults.append(chain)
        wanted = not starts or any(link.name == "longrope" for chain in starts for link in chain.links)
        tunes_frequencies = wanted and self._config.positions.rotary_dim > 0
        share = 1 - _FOR_FREQUENCIES * (1 - self._budget.spent) * tunes_frequencies
        for chain in sorted(self.defaults, key=self.found.__getitem__)[:_REFINED]:
            self._refine(chain, share)
        if tunes_frequencies:
            self._evolve_frequencies()

    def best(self, among: Sequence[Chain]) -> Chain | None:
        return min(
            (chain for chain in among if self.found[chain] < math.inf),
            key=self.found.__getitem__,
            default=None,
        )

    def hides_keys(self, chain: Chain) -> bool:
        """More of them than the model's own layers do."""

        def seen(plans: Sequence[Plan]) -> float:
            last = token_indices(self._length - 1, self._length)
            runs = (zip(plan.bands, bounds(plan, last), strict=True) for plan in plans)
            return sum(float(hi[0] - lo[0]) for layer in runs for band, (lo, hi) in layer if band.q)

        return self._cuts(chain) or seen(self._plans_of(chain)) < seen(self._plans_of(_NATIVE))

    def _context(self, chain: Chain) -> Context:
        """At the length that runs, which `truncate` shortens."""
        length = length_that_runs(self._config, chain, self._length)
        return context(self._config, chain, length, length)

    def _cuts(self, chain: Chain) -> bool:
        return self._context(chain).total_len < self._length

    def _plans_of(self, chain: Chain) -> list[Plan]:
        length = self._context(chain).total_len
        return layer_plans(self._config, chain, length, length)

    def _candidates(self) -> Iterator[Chain]:
        for name, method in all_methods().items():
            chain = self._fitted(Chain((Link(name),)), resolve=False)
            ctx = self._context(chain)
            try:
                if method.facet is POSITIONS and (
                    method.source_hash or (chain.reach(ctx) or 0) >= self._length
                ):
                    self._plans_of(chain)
                    yield chain
            except InputError:  # it is for another kind of model, or has a parameter with no default
                continue

    def _fitted(self, chain: Chain, resolve: bool = True) -> Chain:
        """With auto wherever it can stand and no value is set, or with the numbers that it stands for."""
        ctx, links = self._context(chain), []
        for link in chain.links:
            parameters, given = link.method.parameters, dict(link.settings)
            link = link.updated(
                {key: AUTO for key, each in parameters.items() if each.fitted and key not in given}
            )
            if resolve:
                values = dict(link.resolved(ctx).settings)
                link = link.updated(
                    {key: _rounded(values[key]) for key, value in link.settings if value == AUTO}
                )
            links.append(link)
        return Chain(tuple(links))

    def _try(self, chain: Chain, rival: Chain | None) -> bool:
        """False if its plans have been tried under any name."""
        length, plans = self._context(chain).total_len, self._plans_of(chain)
        if chain in self.found or any(
            length == ran and layers_equal(plans, other, length) for ran, other in self._tried
        ):
            return False
        started = time.monotonic()
        try:
            self.found[chain] = self._perplexity(
                chain, rival if rival and self.found[rival] < math.inf else None
            )
        except NumericalError:
            self.found[chain] = math.inf
        self._tried.append((length, plans))
        self._budget.trials += 1
        self._budget.seconds += time.monotonic() - started
        return True

    def _improves(self, chain: Chain, on: Chain) -> bool:
        try:
            return self._try(Chain.parse(str(chain)), on) and self.found[chain] < self.found[on]
        except InputError:  # the method refuses these values
            return False

    def _refine(self, best: Chain, share: float) -> None:
        """Moves one parameter at a time, for as long as that helps, in ever smaller steps."""
        numbers = [
            (place, key)
            for place, link in enumerate(best.links)
            # Those that fit it to a length matter most.
            for key, each in sorted(link.method.parameters.items(), key=lambda item: not item[1].fitted)
            if each.kind in (int, float)
        ]
        for step in _STEPS:
            for place, key in numbers:
                for ratio in (step, 1 / step):
                    before = best
                    while self._budget.allows(share) and self._improves(
                        moved := self._moved(best, place, key, ratio), best
                    ):
                        best = moved
                    if best is not before:
                        break
            with_logn = Chain((*best.links, Link("logn")))
            if step == _STEPS[0] and self._budget.allows(share) and self._improves(with_logn, best):
                best = with_logn

    def _moved(self, chain: Chain, place: int, key: str, ratio: float) -> Chain:
        link = chain.links[place]
        value = dict(link.resolved(self._context(chain)).settings).get(key)
        if not isinstance(value, int | float):
            return chain
        # Multiples of 32 keep a window divisible by the usual groups.
        unit = 32 if value >= 256 else 1
        moved = round(value * ratio / unit) * unit if isinstance(value, int) else _rounded(value * ratio)
        return Chain((*chain.links[:place], link.updated({key: moved}), *chain.links[place + 1 :]))

    def _evolve_frequencies(self) -> None:
        """As LongRoPE does: from the best frequency method, mutate divisors that rise with the pair."""
        plain = [chain for chain in self.found if self._only_scales_frequencies(chain)]
        if (best := self.best(plain)) is None:
            return
        base = Chain.parse("none") if best.strips else _NATIVE
        tuned, native = self._last_row(best), self._last_row(base)
        factor = self._length / self._context(best).trained_len
        opening = "none+" * best.strips + ("longrope:long_factor" if factor > 1 else "longrope:short_factor")
        pairs = zip(native.freq[0, 0].tolist(), tuned.freq[0, 0].tolist(), strict=True)
        # Some checkpoints, such as Gemma 4, have pairs that do not turn.
        divisors = [own / scaled if own else 1.0 for own, scaled in pairs]
        amplitude = float(tuned.amp[0, 0] / native.amp[0, 0])
        for _ in range(100 * self._budget.size):
            if not self._budget.allows():
                return
            # A bump over neighbouring pairs moves the loss more than lone pairs do, when there are many.
            centre = self._random.uniform(0, len(divisors))
            width = self._random.uniform(0.05, 0.3) * len(divisors)
            height = self._random.gauss(0, 0.4)
            bumped = (
                x * math.exp(height * math.exp(-(((t - centre) / width) ** 2)))
                for t, x in enumerate(divisors)
            )
            mutant = [round(x, 3) for x in accumulate(bumped, max, initial=1.0)][1:]
            sharpened = round(amplitude * math.exp(self._random.gauss(0, 0.03)), 3)
            # Given both of these, `factor` changes no score. It says what length they are for.
            chain = Chain.parse(
                f"{opening}={json.dumps(mutant)},attention_factor={sharpened},factor={max(factor, 1)}"
            )
            if self._try(chain, best):
                self.per_frequency.append(chain)
                if self.found[chain] < self.found[best]:
                    best, divisors, amplitude = chain, mutant, sharpened

    def _scaled_layer(self, chain: Chain) -> Plan:
        layers = self._config.attention_layers
        rotating = (index for index in self._config.long_range_layers if layers[index].use_rope)
        return self._plans_of(chain)[next(rotating, self._config.long_range_layers[0])]

    def _only_scales_frequencies(self, chain: Chain) -> bool:
        plan = self._scaled_layer(chain)
        if (
            chain.has_plugin
            or self._cuts(chain)
            or plan.slopes is not None
            or plan.bands != (Band(),)
            or not plan.freq
        ):
            return False
        # No finite divisor stops a pair, as `p-rope` does.
        return bool(self._last_row(chain).freq[0, 0][self._last_row(_NATIVE).freq[0, 0] != 0].all())

    def _last_row(self, chain: Chain) -> PlanValues:
        ctx = self._context(chain)
        return evaluate(self._scaled_layer(chain), self._length - 1, self._length, ctx)


def _rounded(value: Value) -> Value:
    return float(f"{value:.4g}") if isinstance(value, float) else value
