"""Translates between a suite's samples and the engine's requests."""

import hashlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from engine import Completion, Generate, LogProbs, Score
from engine.clients.chat_api import Reply
from engine.errors import DoesNotFit, InputError
from engine.eval.key_tokens import key_tokens, known_key_tokens
from engine.language_model import LanguageModel
from engine.methods.facets import EVICTION
from engine.methods.spec import Chain
from engine.requests import Usage, total_time
from evalsuite.model import KeyTokenRule
from evalsuite.results import group_by
from evalsuite.samples import Choice, Question, Record, Sample, Window, text_hash
from evalsuite.store import RunFolder
from evalsuite.suites.divergence import with_divergences
from evalsuite.summaries import kept_summaries

_FOLLOWED_AT_ONCE = 64  # only a second answer is stored, so this bounds what a kill can lose


class SuiteModel:
    """An engine as a suite sees it. A `preview` generates nothing, and may be for another machine.

    Its summaries are kept in `folder`, under keys that hold `fingerprint`. `settings` are its engine's.
    """

    def __init__(
        self,
        engine: LanguageModel,
        methods: Sequence[str] = ("native",),
        preview: bool = False,
        folder: RunFolder | None = None,
        fingerprint: str = "",
        suite: str = "",
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self._settings = settings or {}
        self._engine, self._methods, self._preview, self._folder = engine, methods, preview, folder
        self._fingerprint, self._suite = fingerprint, suite
        self.tokenizer, self.stop_ids = engine.tokenizer, engine.stop_ids
        self.window, self.device = engine.window, engine.device

    def check(self, length: int) -> None:
        for method in self._methods:
            try:
                # A score needs less memory than an output, but a server gives none.
                self._engine.check(length, method, generates=self.tokenizer.is_served)
            except DoesNotFit:
                if not self._preview:
                    raise
            except InputError as error:
                if Chain.parse(method).needs_boundary:  # its budget may suit another suite's lengths
                    raise InputError(f"{self._suite} at length {length}: {error}") from error
                raise

    def complete(self, questions: Sequence[Question]) -> list[str]:
        if self._preview:
            return ["[the model's output]"] * len(questions)
        if not self._folder:
            return self._outputs(questions)
        keys = summary_keys(questions, self._fingerprint, self._engine.dtype, self.tokenizer.fingerprint)
        texts = kept_summaries(self._folder.path, dict(zip(keys, questions, strict=True)), self._outputs)
        return [texts[key] for key in keys]

    def key_tokens(self, windows: Sequence[Sequence[int]], rule: KeyTokenRule) -> Sequence[list[int] | None]:
        if self._preview:
            return known_key_tokens(windows, self.tokenizer, rule, self._folder)
        return key_tokens(windows, self.tokenizer, rule, self._settings, self._folder)

    def _outputs(self, questions: Sequence[Question]) -> list[str]:
        results = sorted(self._engine.run([_generate(question, "native") for question in questions]))
        return [result.text for _, result in results if isinstance(result, Completion)]


def summary_keys(questions: Sequence[Question], fingerprint: str, dtype: str, tokenizer: str) -> list[str]:
    return [text_hash(f"{fingerprint} {dtype} {tokenizer} {keyed(each).record.key}") for each in questions]


def keyed(sample: Sample) -> Sample:
    """The manifest fixes the model and the method. The key covers what is particular to the sample."""
    task: object
    if isinstance(sample, Question):
        # Only the values that are set, so that a new option that defaults to 0 or empty changes no old key.
        task = [item for item in vars(sample.decoding).items() if item[1] and not callable(item[1])]
    else:
        task = (
            sample.scored
            if isinstance(sample, Window)
            else {k: list(v) for k, v in sample.continuations.items()}
        )
    key = hashlib.sha256(repr((task, sample.record.answers, sample.record.all_classes)).encode())
    key.update(array("i", sample.tokens))
    return replace(sample, record=replace(sample.record, key=key.hexdigest()[:16]))


def requests_for(sample: Sample) -> list[Generate | Score]:
    scaling = sample.record.scaling
    if isinstance(sample, Window):
        return [Score(sample.tokens, last=sample.scored, scaling=scaling, baseline=sample.baseline)]
    if isinstance(sample, Choice):
        prompt = array("i", sample.tokens)
        question_len = len(prompt) - (sample.context_len or len(prompt))
        return [
            Score(
                prompt + array("i", ids), context_len=len(prompt), question_len=question_len, scaling=scaling
            )
            for ids in sample.continuations.values()
        ]
    is_follow_up = sample.record.first_output is not None
    return [_generate(sample, _without_eviction(scaling) if is_follow_up else scaling)]


def _without_eviction(spec: str) -> str:
    """For a follow-up, which has no context to evict."""
    links = tuple(link for link in Chain.parse(spec).links if link.method.facet is not EVICTION)
    return str(Chain(links)) or "native"


def _generate(question: Question, scaling: str) -> Generate:
    return Generate(
        question.tokens, scaling=scaling, context_len=question.context_len, **vars(question.decoding)
    )


def run_samples(
    engine: LanguageModel, samples: Sequence[Sample], progress: Callable[[float], object]
) -> Iterator[Record]:
    """Each sample's record as it finishes, not yet scored."""
    if not any(isinstance(sample, Question) and sample.follow_up for sample in samples):
        yield from (record for _, record in _run(engine, samples, progress))
        return
    for start in range(0, len(samples), _FOLLOWED_AT_ONCE):
        part, seconds = samples[start : start + _FOLLOWED_AT_ONCE], []

        def in_part(share: float, start: int = start, count: int = len(part)) -> None:
            progress((start + share * count) / len(samples))

        for sample, record in _run(engine, part, in_part):
            if isinstance(sample, Question) and sample.follow_up and not record.error:
                second = sample.follow_up(record)
                labels = {name: getattr(record, name) for name in _OF_THE_RUN}
                decoding = replace(second.decoding, seed=sample.decoding.seed)
                seconds.append(replace(second, record=replace(second.record, **labels), decoding=decoding))
            else:
                yield record
        yield from (record for _, record in _run(engine, seconds, None))


_OF_THE_RUN = ("model", "scaling", "key", "checkpoint", "backend", "attention", "chunk_size", "seconds")


def _run(
    engine: LanguageModel, samples: Sequence[Sample], progress: Callable[[float], object] | None
) -> Iterator[tuple[Sample, Record]]:
    parts = [(index, request) for index, sample in enumerate(samples) for request in requests_for(sample)]
    places = group_by(range(len(parts)), lambda place: parts[place][0])
    results: dict[int, Completion | LogProbs] = {}
    failed: dict[int, Exception] = {}

    def failures() -> Iterator[tuple[Sample, Record]]:
        while failed:
            index, error = failed.popitem()
            if places.pop(index, None):
                yield samples[index], replace(samples[index].record, error=f"{type(error).__name__}: {error}")

    def on_error(place: int, error: Exception) -> None:
        failed[parts[place][0]] = error

    for place, results[place] in engine.run(
        [part for _, part in parts], progress=progress, on_error=on_error
    ):
        yield from failures()
        index = parts[place][0]
        if index in places and all(other in results for other in places[index]):
            pieces = [results.pop(other) for other in places.pop(index)]
            yield samples[index], _finished(samples[index], pieces, engine.window)
    yield from failures()


def _finished(sample: Sample, results: Sequence[Completion | LogProbs], window: int) -> Record:
    scores = [result for result in results if isinstance(result, LogProbs)]
    if isinstance(sample, Window):
        record = sample.measured(scores[0].values)
        if sample.baseline is not None:
            record = with_divergences(record, scores[0].divergences, scores[0].agreements)
    elif isinstance(sample, Choice):
        record = sample.chosen([score.total for score in scores])
    else:
        assert isinstance(results[0], Completion)
        record = sample.answered(results[0].text, results[0].tokens, results[0].stop_reason)
        if isinstance(results[0], Reply):
            record = _as_served(record, results[0])
    usages = [result.usage for result in results]
    cut = max(usage.cut_tokens for usage in usages)
    if cut and record.first_output is None:
        record = replace(
            record, prompt_tokens=len(sample.tokens) - cut, cut_tokens=(record.cut_tokens or 0) + cut
        )
    is_past = len(sample.tokens) - cut + (record.output_tokens or 0) > window
    record = replace(record, past_window=record.past_window or is_past)
    if isinstance(results[0], Reply):  # what it cost the server is unknown
        return record
    # The record of a follow-up already holds the figures of the long question before it.
    if record.first_output is None:
        record = _with_costs(record, max(usages, key=lambda usage: usage.kept_bytes))
    choosing = total_time([record.selection_seconds, *(usage.selection_seconds for usage in usages)])
    return replace(
        record,
        seconds=round((record.seconds or 0) + sum(usage.seconds for usage in usages), 6),
        selection_seconds=choosing and round(choosing, 6),
        cache_bytes=max(record.cache_bytes or 0, *(usage.cache_bytes for usage in usages)),
        peak_bytes=max(record.peak_bytes or 0, *(usage.peak_bytes for usage in usages)),
    )


def _as_served(record: Record, reply: Reply) -> Record:
    return replace(
        record,
        raw_output=None if reply.whole_output == record.pred else reply.whole_output,
        unfinished_thought=reply.unfinished_thought or None,
        output_tokens=reply.output_tokens,
        # The record of a follow-up is about the long prompt before it.
        served_prompt_tokens=record.served_prompt_tokens or reply.prompt_tokens,
        served_model=reply.model,
    )


def _with_costs(record: Record, usage: Usage) -> Record:
    """Those that are not summed over a sample's requests. The time of choosing keys starts at 0."""
    return replace(
        record,
        kept_bytes=usage.kept_bytes,
        kept_is_nominal=usage.kept_is_nominal,
        entries_read=round(usage.entries_read, 2),
        density=float(f"{usage.density:.6g}"),
        selection_seconds=0.0,
    )
