"""A first look that downloads no data: perplexity and passkey, inside and past the model's window."""

from collections.abc import Sequence
from dataclasses import replace

from evalsuite.model import Model
from evalsuite.options import Options
from evalsuite.results import Result, group_by
from evalsuite.samples import Record
from evalsuite.suites.base import PROMPT_OPTIONS, Suite, lengths_around
from evalsuite.suites.passkey import Passkey
from evalsuite.suites.perplexity import Perplexity
from evalsuite.workload import Drafts, Workload

_LAST_TOKENS = 256  # scored after a method's boundary, unless that is over a quarter of the shortest window


class Quick(Suite):
    name = "quick"
    known_tasks = ("perplexity", "passkey")
    accepts = PROMPT_OPTIONS - {"context"} | {"data", "lengths"}
    adds_baseline = generated = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._perplexity = Perplexity(Options(data=options.data, lengths=options.lengths))
        self._passkey = Passkey(replace(options, tasks=None, data=None))
        self._parts = {"perplexity": self._perplexity, "passkey": self._passkey}
        self.has_boundary = False  # whether perplexity is of each window's last tokens

    def expect_compression(self, method: str) -> None:
        self.has_boundary = True

    @property
    def needs_log_probs(self) -> str | None:
        return (
            "the perplexity of the quick suite (try --suite passkey)" if "perplexity" in self.tasks else None
        )

    def read(self) -> None:
        for task in self.tasks:
            self._parts[task].read()

    def build(self, model: Model) -> Workload:
        lengths = self.lengths or lengths_around(model.window)
        model.check(max(lengths))
        # Sized so that the default model takes about a minute on two CPU cores.
        longest_windows, passkeys = (1, 3) if model.device == "cpu" else (4, 10)
        limit, parts = self.options.limit, []
        if "perplexity" in self.tasks and self.has_boundary:
            last_tokens = max(1, min(_LAST_TOKENS, min(lengths) // 4))
            self._perplexity.options = replace(self._perplexity.options, last_tokens=last_tokens)
            parts.append(
                self._perplexity.windows(model, dict.fromkeys(lengths, limit or 2 * longest_windows))
            )
        elif "perplexity" in self.tasks:
            # Each length covers the same text, so that lengths can be compared.
            text_tokens = longest_windows * max(lengths)
            parts.append(self._perplexity.windows(model, {n: limit or text_tokens // n for n in lengths}))
        if "passkey" in self.tasks:
            parts.append(Passkey(replace(self._passkey.options, limit=limit or passkeys)).build(model))
        protocol = {name: value for part in parts for name, value in part.protocol.items()}
        listed = [draft for part in parts for draft in part.drafts.listed]
        series = [each for part in parts for each in part.drafts.series]
        return Workload(Drafts(listed, series), protocol, follows_protocol=True)

    def score(self, record: Record) -> float:
        return self._parts[record.task].score(record)

    def summarize(self, records: Sequence[Record]) -> list[Result]:
        by_task = group_by(records, lambda record: record.task)
        results = (
            row
            for task, part in self._parts.items()
            if task in by_task
            for row in part.summarize(by_task[task])
        )
        return [row for row in results if row.length is not None]
