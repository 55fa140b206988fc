"""Fidelity without labels: how far a method's next-token distributions lie from a baseline's, on any text."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from statistics import fmean

from evalsuite.errors import SuiteError
from evalsuite.model import Model
from evalsuite.options import Options
from evalsuite.results import Result, cell, group_by, mean_score
from evalsuite.samples import Record
from evalsuite.suites.base import Suite
from evalsuite.suites.perplexity import WINDOW_OPTIONS, Perplexity
from evalsuite.workload import Workload

LAST_TOKENS = 256  # by default, unless that is more than half of the shortest window


class Divergence(Suite):
    name = "divergence"
    known_tasks = ("divergence",)
    accepts = WINDOW_OPTIONS | {"divergence_from"}
    adds_baseline = True
    can_settle = False  # the baseline always scores 0

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.last_tokens == 1:
            raise SuiteError("divergence leaves out the first of the --last-tokens, so it needs at least 2")
        if options.divergence_from is not None:
            self.baseline = options.divergence_from
        self._text = Perplexity(replace(options, tasks=None, divergence_from=None))

    @property
    def needs_log_probs(self) -> str:
        return f"--suite {self.name}"

    def read(self) -> None:
        self._text.read()

    def build(self, model: Model) -> Workload:
        # Past the window, the usual baseline is itself broken.
        lengths = self.lengths or [model.window // 2, model.window]
        last = self.options.last_tokens or max(2, min(LAST_TOKENS, min(lengths) // 2))
        self._text.options = replace(self._text.options, last_tokens=last)
        text = self._text.windows(model, dict.fromkeys(lengths, self.options.limit), self.name, self.baseline)
        return replace(text, protocol=text.protocol | {"divergence_from": self.baseline})

    def score(self, record: Record) -> float:
        return fmean(_divergences(record))

    def summarize(self, records: Sequence[Record]) -> list[Result]:
        """Every window has as many tokens, so a mean over windows is one over tokens."""
        results = []
        for length, windows in sorted(group_by(records, lambda record: int(record.length or 0)).items()):
            pooled = sorted(value for record in windows for value in _divergences(record))
            details = {
                "p99": pooled[ceil(99 * len(pooled) / 100) - 1],
                "top1_agreement": fmean(record.top1_agreement or 0 for record in windows),
                "compared_tokens": len(pooled),
            }
            results.append(cell(windows, length, mean_score(windows), metric="divergence", **details))
        return results


def with_divergences(record: Record, divergences: Sequence[float], agreements: Sequence[bool]) -> Record:
    """Leaves out the first scored token, which no eviction, codec or selection while decoding can change.

    Sparse prefill does change it. But all methods must be compared on the same tokens.
    """
    rounded = [float(f"{value:.6g}") for value in divergences[1:]]
    return replace(record, divergences=rounded, top1_agreement=fmean(agreements[1:]))


def _divergences(record: Record) -> list[float]:
    if not record.divergences or record.top1_agreement is None:
        raise SuiteError(
            f"the divergence sample {record.id} lacks its divergences or its top1_agreement. "
            "Delete its line to have it run again"
        )
    return record.divergences
