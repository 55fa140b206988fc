"""From standard errors to intervals, p-values and the number of samples that would settle a difference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, exp, expm1, log2, log10, sqrt

from scipy.special import ndtri, stdtr, stdtrit

from evalsuite.report.formulas import Place
from evalsuite.report.jackknife import Resampled, Spread
from evalsuite.report.metrics import additive, is_perplexity
from evalsuite.results import Result

LEVEL, POWER = 0.05, 0.8
_Z = float(ndtri(1 - LEVEL / 2))
_ROUNDING = 1e-9  # what is smaller is zero


@dataclass(frozen=True)
class Score:
    result: Result
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Difference:
    """The entry less its baseline, in points; for a perplexity, in percent of the baseline's."""

    result: Result  # the entry's, on the samples that both finished
    baseline: Result
    value: float
    spread: Spread | None = None
    interval: tuple[float, float] | None = None
    p: float | None = None
    corrected_p: float | None = None
    samples_to_settle: int | None = None

    @property
    def incomplete(self) -> bool:
        return self.result.incomplete or self.baseline.incomplete

    @property
    def better(self) -> bool:
        return (self.value > 0) != is_perplexity(self.result)

    @property
    def settled(self) -> bool:
        return self.corrected_p is not None and self.corrected_p < LEVEL


def scores(resampled: Resampled) -> dict[Place, Score]:
    spreads = resampled.spreads()
    return {
        place: Score(result, _score_interval(result, spreads[place]) if place in spreads else None)
        for place, result in resampled.results.items()
    }


def differences(entry: Resampled, baseline: Resampled) -> dict[Place, Difference]:
    spreads = entry.minus(baseline).spreads()
    return {
        place: _difference(result, baseline.results[place], spreads.get(place))
        for place, result in entry.results.items()
    }


def corrected(family: Sequence[Difference]) -> list[Difference]:
    """Holm's correction: the chance that any of the family is settled wrongly is at most LEVEL."""
    tested = sorted((each.p, index) for index, each in enumerate(family) if each.p is not None)
    found, highest = list(family), 0.0
    for rank, (p, index) in enumerate(tested):
        highest = min(1.0, max(highest, p * (len(tested) - rank)))
        needed = None if highest < LEVEL else _samples_to_settle(family[index], LEVEL / len(tested))
        found[index] = replace(family[index], corrected_p=highest, samples_to_settle=needed)
    return found


def _critical(spread: Spread) -> float:
    return float(stdtrit(spread.freedom, 1 - LEVEL / 2))


def _t_interval(spread: Spread) -> tuple[float, float]:
    margin = _critical(spread) * spread.error
    return spread.value - margin, spread.value + margin


def _unvaried_interval(spread: Spread, lowest: float, highest: float) -> tuple[float, float]:
    """No sample varied. By Wilson's bound a share of others may yet, as far as the scale allows."""
    unseen = _Z**2 / (spread.even_units + _Z**2)
    return spread.value + unseen * (lowest - spread.value), spread.value + unseen * (highest - spread.value)


def _score_interval(result: Result, spread: Spread) -> tuple[float, float]:
    if is_perplexity(result):
        low, high = _t_interval(spread)
        return exp(low), exp(min(high, 700))
    if spread.error < _ROUNDING:
        return _unvaried_interval(spread, 0, 100)
    # Wilson's interval, for as many right-or-wrong samples as would give this standard error.
    share, units = spread.value / 100, spread.even_units
    variance = max(share * (1 - share), _ROUNDING)
    inverse = (spread.error / 100) ** 2 / variance
    # Student's t allows for a variance that came out low. Right-or-wrong scores already have the highest.
    pull = min(_critical(spread) ** 2 * inverse, _Z**2 * max(inverse * (1 - 1 / units), 1 / units))
    centre = (share + pull / 2) / (1 + pull)
    half = sqrt(pull * variance + pull**2 / 4) / (1 + pull)
    return 100 * (centre - half), 100 * (centre + half)


def _difference(result: Result, baseline: Result, spread: Spread | None) -> Difference:
    def shown(change: float) -> float:
        return 100 * expm1(min(change, 700)) if is_perplexity(result) else min(max(change, -100), 100)

    change = additive(result) - additive(baseline)
    found = Difference(result, baseline, shown(change))
    if spread is None:
        return found
    low, high = _t_interval(spread)
    p = 2 * float(stdtr(spread.freedom, -abs(change) / max(spread.error, _ROUNDING)))
    if not is_perplexity(result):
        # The t-test overstates a few right-or-wrong samples. No exact sign-flip test can go below this.
        p = min(1.0, max(p, 2.0 ** (1 - spread.nonzero_units)))
        if spread.error < _ROUNDING:
            low, high = _unvaried_interval(spread, -100, 100)
    return replace(found, spread=spread, interval=(shown(low), shown(high)), p=p)


def _samples_to_settle(difference: Difference, level: float) -> int | None:
    """So many would show a true difference of this size with the chance POWER. Rounded up to two digits."""
    spread = difference.spread
    if spread is None or abs(spread.value) < _ROUNDING:
        return None
    critical = float(ndtri(1 - level / 2))
    # The last term is Guenther's, for a t-test in place of a normal one.
    growth = ((critical + ndtri(POWER)) * spread.error / spread.value) ** 2 + critical**2 / 2 / spread.units
    if not is_perplexity(difference.result):
        growth = max(growth, (1 - log2(level)) / spread.nonzero_units)
    samples = max(difference.result.n * growth, difference.result.n + 1)
    step: int = 10 ** max(0, int(log10(samples)) - 1)
    return step * ceil(samples / step)
