"""One model on one suite: which samples are still to run under each method, and the record of each."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from engine.clients.served_info import ServedInfo
from engine.errors import DoesNotFit
from engine.eval.background import for_each_in_background
from engine.eval.compression import boundary_under, refuse_short_contexts
from engine.eval.progress import RunProgress
from engine.eval.rounds import built_ahead, in_rounds, shard_of
from engine.eval.samples import SuiteModel, keyed, run_samples
from engine.eval.stored import refuse_if_unlike, refuse_other_data, sources_to_compare
from engine.eval.sweep_model import SweepModel
from engine.methods.spec import Chain
from engine.model_info import ModelInfo
from engine.workers.shares import prompt_cost
from evalsuite.contexts import Summaries
from evalsuite.draws import drawn, pooled
from evalsuite.looks import Schedule, Stops
from evalsuite.manifest import copied, merge_settings
from evalsuite.results import group_by
from evalsuite.roster import Roster
from evalsuite.sameness import first_spellings, same_checkpoint
from evalsuite.samples import SKIPPED, Arm, Question, Record, Sample, Source
from evalsuite.store import RunFolder
from evalsuite.stored_run import checkpoint_mark
from evalsuite.suites.base import Suite
from evalsuite.workload import Draft, Drafts

log = logging.getLogger(__name__)

SURVEYED_WHOLE = 1 << 19  # tokens. A workload that is no larger is built in a second or two

Wanted = Callable[[Source], Iterable[str]]  # the methods that a sample is to run under


class ModelRun:
    """Making one builds only a `survey` of the samples, to refuse early what cannot run."""

    def __init__(
        self,
        model: SweepModel,
        suite: Suite,
        folder: RunFolder | None,
        shard: tuple[int, int] | None,
        preview: bool = False,
    ) -> None:
        self._name, self._engines = model.spec.name, model.workers or 1
        self.info = model.info
        self.engine = engine = model.engine
        self.suite = suite
        self._folder, self._preview = folder, preview
        self.stored: dict[Source, dict[str, Record]] = {}  # each sample's records, by method
        self.draws = suite.options.draws or 1
        self._was_settled = False  # whether the folder has cells that ran only under --settle
        self._declaration: Path | None = None
        self._checkpoint = _checkpoint_settings(model, preview)
        self._descriptions = _distinct(model.spec.methods_on(suite), model.info)
        self.methods = list(self._descriptions)
        self.chains = {method: Chain.parse(method) for method in self.methods}
        self._context = suite.options.context
        self.arms = {method: Arm(self._name, method, self._context) for method in self.methods}
        self.title = f"{suite.name} with context {self._context}" if self._context else suite.name
        fingerprint = self._fingerprint_of_summaries()
        self.workload = suite.build(
            SuiteModel(engine, self.methods, preview, folder, fingerprint, suite.name, model.spec.settings)
        )
        drafts = self.workload.drafts
        hides_question = any(chain.hides_question for chain in self.chains.values())
        self.drafts = shard_of(drafts, *shard, hides_question) if shard else drafts  # this command's own
        # On this thread alone: a tokenizer's first call may change its settings.
        surveyed = drafts if drafts.total() <= SURVEYED_WHOLE else drafts.extremes()
        self.survey = {draft.source: keyed(draft.build()) for draft in surveyed}
        # A preview has no summaries to put in its prompts.
        self._lacks_summaries = preview and isinstance(suite.context, Summaries)
        survey = list(self.survey.values())
        self.attention = {method: self._check_fit(method, survey) for method in self.methods}
        self._longest = max(sample.total_len for sample in survey)

    def _fingerprint_of_summaries(self) -> str:
        """A model that began in a folder of format 1 has its summaries under the sampled fingerprint."""
        if self._preview or not self._folder:
            return ""
        models = self._folder.manifest()["models"] if self._folder.exists else {}
        began_earlier = any(
            stored.get("began_in_format_1") and same_checkpoint(self._name, self._checkpoint, name, stored)
            for name, stored in models.items()
        )
        return str(self._checkpoint["fingerprint" if began_earlier else "full_fingerprint"])

    def _check_fit(self, method: str, samples: Sequence[Sample]) -> str:
        """Refuses the run if a sample cannot be run. Returns the attention kernels of the longest."""
        if isinstance(self.info, ModelInfo) and not self._lacks_summaries:
            refuse_short_contexts(self.info, self.chains[method], samples)
        kinds = group_by(samples, lambda sample: isinstance(sample, Question)).items()
        longest = sorted((max(sample.total_len for sample in group), generates) for generates, group in kinds)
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
        protocol = self.workload.protocol
        generates = any(isinstance(sample, Question) for sample in self.survey.values())
        cutting = {method: True for method in self.methods if self.info.cuts_prompts(method)}
        model = {
            **self._checkpoint,
            # Two copies of the same weights may differ in their generation_config.json.
            **({"stop_ids": sorted(self.engine.stop_ids)} if generates else {}),
            "methods": self._descriptions,
            **({"cuts_prompts": cutting} if cutting else {}),
            **({"contexts": {self._context: protocol}} if self._context else {"protocol": protocol}),
        }
        return {"suite": self.suite.name, "scoring": self.suite.scoring, "models": {self._name: model}}

    def check_folder(self) -> None:
        """Refuses a folder with other settings or samples, and else fills `stored` from it."""
        if not self._folder:
            return
        self._folder.check(settings := self.settings())
        if not self._folder.exists:
            return
        run = self._folder.read(settings)
        for (arm, _), record in run.records.items():
            if (arm.model, arm.context) == (self._name, self._context):
                self._store([each for each in record.each_draw if (each.draw or 0) < self.draws])
        self._was_settled = any(map(run.settled_cells, self.arms.values()))
        if not self._lacks_summaries:
            drafts = [self.workload.drafts[each] for each in sources_to_compare(self.stored, self.workload)]
            with closing(self._built(Drafts(drafts), lambda draft: 1)) as rounds:
                for samples in rounds:
                    self._compare_with_stored(samples)
        refuse_other_data(run, self._name, self.suite, self.workload)

    def _store(self, draws: Sequence[Record]) -> None:
        """Sets what is known of one sample under one method."""
        if draws:
            self.stored.setdefault(draws[0].source, {})[draws[0].scaling] = pooled(draws, self.draws)

    def _stored_draws(self, source: Source, method: str) -> Sequence[Record]:
        record = self.stored.get(source, {}).get(method)
        return record.each_draw if record else ()

    def _compare_with_stored(self, samples: Iterable[Sample]) -> None:
        for sample in () if self._lacks_summaries else samples:
            for method, record in self.stored.get(sample.record.source, {}).items():
                refuse_if_unlike(record.each_draw[0], sample, self.chains.get(method))

    def _built(self, drafts: Drafts, requests: Callable[[Draft], int]) -> Generator[list[Sample], None, None]:
        def build(draft: Draft) -> Sample:
            return self.survey.get(draft.source) or keyed(draft.build())

        # A series keeps state between its samples, and is mostly Python's own work anyway.
        side_by_side = not self.workload.drafts.series
        return built_ahead(in_rounds(drafts, requests, self._engines), build, side_by_side)

    def own_records(self) -> Iterator[Record]:
        """Those that are known of this command's samples and methods."""
        own = (records for source, records in self.stored.items() if source in self.drafts.roster)
        return (r for records in own for method, r in records.items() if method in self.chains and r.has_run)

    def is_done(self, source: Source, method: str) -> bool:
        record = self.stored.get(source, {}).get(method)
        return record is not None and not record.error

    def rounds(self, drafts: Drafts, wanted: Wanted) -> Generator[list[Sample], None, None]:
        """The samples that the folder lacks or that failed, each once for every such method and draw."""
        labels: dict[str, Any] = {
            "model": self._name,
            "checkpoint": None if self._preview else checkpoint_mark(self._checkpoint),
            "backend": self.engine.backend,
            "chunk_size": self.engine.chunk_size,
        }

        def missing(source: Source) -> list[str]:
            return [method for method in wanted(source) if not self.is_done(source, method)]

        def labelled(sample: Sample, method: str) -> Sample:
            own: dict[str, Any] = {"scaling": method, "attention": self.attention[method] or None}
            boundary = boundary_under(self.chains[method], sample)
            return replace(sample, record=replace(sample.record, boundary=boundary, **own, **labels))

        with closing(self._built(drafts, lambda draft: len(missing(draft.source)) * self.draws)) as rounds:
            for samples in rounds:
                self._check_round(samples)
                pairs = ((method, sample) for sample in samples for method in missing(sample.record.source))
                by_method = group_by(pairs, lambda pair: pair[0]).values()
                to_run = (labelled(sample, method) for group in by_method for method, sample in group)
                yield [draw for sample in to_run for draw in self._missing_draws(sample)]

    def _missing_draws(self, sample: Sample) -> Sequence[Sample]:
        if not (isinstance(sample, Question) and sample.decoding.temperature):
            return [sample]
        stored = self._stored_draws(sample.record.source, sample.record.scaling)
        done = {each.draw for each in stored if not each.error}
        return [drawn(sample, self.suite.options.seed, n) for n in range(self.draws) if n not in done]

    def _check_round(self, samples: Sequence[Sample]) -> None:
        """For what the survey could not tell."""
        samples = [sample for sample in samples if sample.record.source not in self.survey]
        self._compare_with_stored(samples)
        longest = max((sample.total_len for sample in samples), default=0)
        for method, chain in self.chains.items():
            if samples and (chain.needs_boundary or longest > self._longest):
                self._check_fit(method, samples)
        self._longest = max(self._longest, longest)

    def _count_done(self) -> tuple[int, int]:
        """How many of this command's samples are finished, and how many it has, over all methods."""
        done = sum(not record.error for record in self.own_records())
        return done, len(self.drafts.roster) * len(self.methods)

    def declare(self, models: Sequence[str], schedule: Schedule | None) -> None:
        """Binds the folder, once the weights have loaded. `models` are all that the command runs into it."""
        done, total = self._count_done()
        # Whether a settled run needs more samples shows only at its looks.
        if done < total and not (schedule and done):
            self.engine.load()
        if self._folder and (done < total or schedule or self._was_settled):
            arms, roster = list(self.arms.values()), self.workload.drafts.roster
            self._declaration = self._folder.declare(
                self.settings(), arms, roster, models, schedule, self.draws
            )
        elif self._folder and self.stored and os.access(self._folder.path, os.W_OK):
            # With nothing to run, the folder may still lack the full fingerprint, or this name of the model.
            merge_settings(merged := copied(known := self._folder.manifest()), self.settings())
            if merged != known:
                self._folder.declare(self.settings(), [], Roster({}))

    def keep_stops(self, stops: Stops) -> None:
        if self._folder and self._declaration:
            self._folder.keep_stops(self._declaration, stops)

    def print_resumed(self, status: Console) -> None:
        done, total = self._count_done()
        if done:
            status.print(f"Resuming: {done:,} of {total:,} samples are in the folder.")

    def run_missing(self, status: Console) -> None:
        done, total = self._count_done()
        if done < total:
            progress = RunProgress(status, self.title, total - done, self._work_left())
            self.run(self.drafts, lambda source: self.methods, progress)

    def records(self) -> list[Record]:
        """Of every method and sample, in that order, once the run is over."""
        return [
            self.stored.get(source, {}).get(method) or Record.standing_for((arm, source), SKIPPED)
            for method, arm in self.arms.items()
            for source in self.drafts.roster
        ]

    def _work_left(self) -> float:
        finished = (record.source for record in self.own_records() if not record.error)
        whole = self.drafts.total(prompt_cost) * len(self.methods)
        return whole - sum(prompt_cost(self.drafts[source].size) for source in finished)

    def run(self, drafts: Drafts, wanted: Wanted, progress: RunProgress) -> None:
        """Fills `stored` and the folder with the records of `rounds`."""

        def keep(unscored: Record) -> None:
            record = self.suite.scored(unscored)
            known = self._stored_draws(record.source, record.scaling)
            self._store([record, *(each for each in known if each.draw != record.draw)])
            if self._folder:
                self._folder.append(record)
            if record.error:
                log.warning("A sample of %s failed under %s. %s", record.task, record.scaling, record.error)
            draws_left[record.identity] -= 1
            if not draws_left[record.identity]:
                progress.sample_finished()

        with progress, closing(self.rounds(drafts, wanted)) as rounds:
            for samples in rounds:
                draws_left = Counter(each.record.identity for each in samples)
                progress.begin_round(sum(prompt_cost(drafts[source].size) for _, source in draws_left))
                for_each_in_background(run_samples(self.engine, samples, progress.update), keep)


def _checkpoint_settings(model: SweepModel, preview: bool) -> dict[str, Any]:
    """The manifest's settings that tell one model from another. A preview reads no weights."""
    engine, settings = model.engine, dict[str, Any]()
    if not preview:
        settings |= {"fingerprint": model.sampled_fingerprint(), "full_fingerprint": engine.fingerprint}
    settings["tokenizer"] = engine.tokenizer.fingerprint
    if quantization := model.info.quantization:
        settings["quantization"] = quantization.name
    if isinstance(model.info, ServedInfo):
        settings["endpoint"] = model.info.server.url
    # The run itself may be on another device, where `auto` means another dtype.
    if not preview or model.spec.settings.get("dtype", "auto") != "auto":
        settings["dtype"] = engine.dtype
    return settings | {"window": engine.window} | ({"named": True} if model.spec.named else {})


def _distinct(specs: Sequence[str], info: ModelInfo | ServedInfo) -> dict[str, str]:
    """Each method's description, under the first of the specs that spell it."""
    descriptions = {spec: info.describe(spec) for spec in specs}
    for spec, first in first_spellings(descriptions).items():
        if spec != first:
            log.warning("%s is the same method as %s, and is shown under that name.", spec, first)
            del descriptions[spec]
    return descriptions
