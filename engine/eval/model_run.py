"""One model on one suite: which samples are still to run under each method, and the record of each."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from rich.console import Console

from engine import InputError
from engine.errors import DoesNotFit
from engine.eval.beside import for_each_beside
from engine.eval.engines import SweepEngine
from engine.eval.progress import RunProgress
from engine.eval.samples import SuiteModel, keyed, run_samples
from engine.eval.sweep import Subject
from engine.workers.shares import shard_of
from evalsuite.results import group_by
from evalsuite.samples import Arm, Question, Record, Sample
from evalsuite.store import Identity, RunFolder
from evalsuite.suites.base import Suite

log = logging.getLogger(__name__)


class ModelRun:
    def __init__(
        self,
        subject: Subject,
        engine: SweepEngine,
        suite: Suite,
        folder: RunFolder | None,
        shard: tuple[int, int] | None,
        preview: bool = False,
    ) -> None:
        self._name = subject.name
        self.engine = engine
        self.suite = suite
        self._folder = folder
        self._shard, self._preview = shard, preview
        self._auto_dtype = subject.settings.get("dtype", "auto") == "auto"
        self.methods = list(dict.fromkeys(["native"] * suite.adds_baseline + subject.methods))
        self.workload = suite.build(SuiteModel(engine, self.methods, preview, folder))
        self.samples = list(map(keyed, self.workload.samples))
        self._context = self.samples[0].record.context
        self.title = f"{suite.name} with context {self._context}" if self._context else suite.name
        self.attention = {method: self._check_fit(method) for method in self.methods}

    def _check_fit(self, method: str) -> str:
        """Refuses the run if a sample cannot be run. Returns the attention kernels of the longest."""
        kinds = group_by(self.samples, lambda sample: isinstance(sample, Question)).items()
        longest = sorted((max(sample.total_len for sample in own), generates) for generates, own in kinds)
        try:
            kernels = [self.engine.check(n, method, generates=generates) for n, generates in longest]
        except DoesNotFit as error:
            if not self._preview:
                raise
            log.warning("On this machine the run would be refused: %s.", error)
            return ""
        return kernels[-1]

    def settings(self) -> dict[str, Any]:
        """For the manifest."""
        engine, protocol = self.engine, self.workload.protocol
        own = {
            **({} if self._preview else {"fingerprint": engine.fingerprint}),
            "tokenizer": engine.tokenizer.fingerprint,
            # The run itself may be on another device, where `auto` means another dtype.
            **({} if self._preview and self._auto_dtype else {"dtype": engine.dtype}),
            "window": engine.window,
            "methods": {method: engine.describe(method) for method in self.methods},
            **({"contexts": {self._context: protocol}} if self._context else {"protocol": protocol}),
        }
        return {"suite": self.suite.name, "scoring": self.suite.scoring, "models": {self._name: own}}

    @cached_property
    def stored(self) -> dict[Identity, Record]:
        records = self._folder.records() if self._folder else []
        return {r.identity: r for r in records if (r.model, r.context) == (self._name, self._context)}

    def check_folder(self) -> None:
        """All of a folder's methods must have seen the same samples."""
        if not self._folder:
            return
        self._folder.check(self.settings())
        # A preview has no summaries to put in its prompts.
        keys = (
            {} if self._preview and self._context else {s.record.source: s.record.key for s in self.samples}
        )
        for record in self.stored.values():
            if keys.get(record.source, record.key) != record.key:
                raise InputError(
                    f"the folder holds {record.task} sample {record.id} with another prompt or answer, so "
                    "the data or a template has changed. Name another --out folder"
                )

    @cached_property
    def by_arm(self) -> dict[Arm, list[Sample]]:
        samples, shard = self.samples, self._shard
        own = (
            [samples[index] for index in shard_of([s.tokens for s in samples], *shard)] if shard else samples
        )
        backend, chunk_size = self.engine.backend, self.engine.chunk_size

        def labelled(sample: Sample, method: str) -> Sample:
            record = replace(
                sample.record, model=self._name, scaling=method, attention=self.attention[method]
            )
            return replace(sample, record=replace(record, backend=backend, chunk_size=chunk_size))

        return {
            Arm(self._name, each, self._context): [labelled(s, each) for s in own] for each in self.methods
        }

    def missing(self, samples: Iterable[Sample]) -> list[Sample]:
        """Those that the folder lacks, or that failed."""
        return [s for s in samples if (old := self.stored.get(s.record.identity)) is None or old.error]

    def declare(self, models: Sequence[str]) -> None:
        """Binds the folder, once the weights have loaded. `models` are all that the command runs into it."""
        if self.missing(sample for samples in self.by_arm.values() for sample in samples):
            self.engine.load()
            if self._folder:
                sources = [sample.record.source for sample in self.samples]
                self._folder.declare(self.settings(), list(self.by_arm), sources, models)

    def records(self, status: Console) -> list[Record]:
        """Of every method and sample, in that order."""
        wanted = [sample for samples in self.by_arm.values() for sample in samples]
        known = self.stored
        if len(missing := self.missing(wanted)) < len(wanted):
            status.print(
                f"Resuming: {len(wanted) - len(missing):,} of {len(wanted):,} samples are in the folder."
            )

        def keep(unscored: Record) -> None:
            known[unscored.identity] = record = self.suite.scored(unscored)
            if self._folder:
                self._folder.append(record)
            if record.error:
                log.warning("A sample of %s failed under %s. %s", record.task, record.scaling, record.error)
            progress.sample_finished()

        if missing:
            with RunProgress(status, self.title, len(missing)) as progress:
                for_each_beside(run_samples(self.engine, missing, progress.update), keep)
        return [known[sample.record.identity] for sample in wanted]
