"""Which entry is compared with which, and whether that is a comparison of like with like."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from evalsuite.contexts import parse_context
from evalsuite.errors import SuiteError
from evalsuite.report.runs import Entry, differing
from evalsuite.report.selection import matching
from evalsuite.results import group_by
from evalsuite.samples import NOT_RUN, Record, Source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pair:
    entry: Entry
    baseline: Entry

    @property
    def same_model(self) -> bool:
        return self.entry.checkpoint == self.baseline.checkpoint

    @property
    def same_tokenizer(self) -> bool:
        return self.entry.settings.get("tokenizer") == self.baseline.settings.get("tokenizer")

    @property
    def cuts_prompts(self) -> bool:
        return self.entry.cuts_prompts or self.baseline.cuts_prompts

    @cached_property
    def samples(self) -> list[tuple[Record, Record]]:
        """The entry's record and the baseline's. Two tokenizers' perplexities do not compare."""
        ours = self.entry.records
        theirs = self.baseline.records
        same_tokenizer = self.same_tokenizer
        return [(r, theirs[source]) for source, r in ours.items() if same_tokenizer or not _is_window(source)]

    def contrasts(self) -> list[str]:
        """What differs on purpose, other than the positions."""
        one, other = self.entry, self.baseline
        if one.tool and one.tool == other.tool:
            return [] if self.same_model else ["the model"]
        if one.imported or other.imported:
            return ["the program that made it; an imported run's templates and truncation are unknown"]
        found = []
        if not self.same_model and any("endpoint" in e.settings for e in (one, other)):
            found.append("the model, or how it is run: a server shows neither its weights nor its template")
        elif not self.same_model:
            mine, theirs = (
                e.checkpoint | {"chat format": e.protocol.get("chat_format")} for e in (one, other)
            )
            names = [name for name in mine | theirs if mine.get(name) != theirs.get(name)]
            found.append(f"the model ({', '.join(names)})")
        if self.cuts_prompts:
            found.append("the prompt, which the method cuts")
        if one.arm.context != other.arm.context:
            found.append(f"the context ({one.arm.context or 'whole'} against {other.arm.context or 'whole'})")
        if one.full_outputs != other.full_outputs:
            found.append("--full-outputs, which changes the outputs and times but no score")
        if not self.same_tokenizer and (windows := list(filter(_is_window, one.records))):
            found.append(f"the tokens, so {windows[0][0]} is not compared")
        return found


def failing_together(samples: Sequence[tuple[Record, Record]]) -> tuple[list[Record], list[Record]]:
    """The two sides. A sample that has no score on one of them has none on either."""
    ours = [r if r.error or not base.error else replace(r, error=base.error) for r, base in samples]
    return ours, [
        base if r.error in (None, base.error) else replace(base, error=r.error) for r, base in samples
    ]


def pair_up(entries: Sequence[Entry], baseline: str | None, common: bool) -> list[Pair]:
    """Each entry with its model's baseline, and each model's baseline with the first of them.

    Entries are left with the same samples under the same ids, or else refused. One that is dropped can
    still be a baseline.
    """
    named = (
        matching(entries, baseline, "compare with")
        if baseline
        else [e for e in entries if e.is_named("native")]
    )
    specs = dict.fromkeys(entry.arm.scaling for entry in named)
    if baseline and len(specs) > 1 and not named[0].is_named(baseline):
        raise SuiteError(f"--baseline '{baseline}' could mean {' or '.join(specs)}; name one")

    def plainest(among: Sequence[Entry]) -> Entry:
        return min(among, key=lambda e: (e not in named, not e.is_native, bool(e.arm.context)))

    root = plainest(entries)
    pairs = []
    for entry in (entry for entry in entries if entry is not root):
        plain = plainest([each for each in entries if each.checkpoint == entry.checkpoint])
        pairs.append(Pair(entry, root if plain is entry else plain))
    needed = {root} | {each for pair in pairs if pair.entry.shown for each in (pair.entry, pair.baseline)}
    checked = [pair for pair in pairs if pair.entry in needed]
    for pair in checked:
        _check_protocols(pair)
    _adopt_ids(entries)
    _align([entry for entry in entries if entry in needed], common)
    for pair in checked:
        _check_samples(pair)
    # Each model's baseline comes before its methods.
    for pair in sorted(
        (pair for pair in pairs if pair.entry not in needed), key=lambda pair: pair.same_model
    ):
        _fit_to_baseline(pair)
    return pairs


def _fit_to_baseline(pair: Pair) -> None:
    """A dropped entry is still tested, but must not limit the others' samples. Those it lacks are missing."""
    entry, same_tokenizer = pair.entry, pair.same_tokenizer
    apart = {source: r for source, r in entry.records.items() if _is_window(source) and not same_tokenizer}
    entry.records = apart | {
        source: entry.records.get(source) or Record.standing_for((entry.arm, source), NOT_RUN)
        for source in pair.baseline.records
        if same_tokenizer or not _is_window(source)
    }


def _is_window(source: Source) -> bool:
    return source[0] in ("perplexity", "longppl", "divergence")


def _refuse(pair: Pair, cause: str) -> SuiteError:
    one, other = pair.entry, pair.baseline
    return SuiteError(
        f"cannot compare {one.label} in {one.folder} with {other.label} in {other.folder}: {cause}"
    )


def _check_protocols(pair: Pair) -> None:
    one, other = pair.entry, pair.baseline
    changed = dict(differing(one.protocol, other.protocol))
    if context := parse_context(one.arm.context):
        changed = {name: values for name, values in changed.items() if name not in context.protocol}
    # Outputs that were drawn with other random numbers still pair by their sample.
    changed.pop("sampling_seed", None)
    if one.data_seeds & other.data_seeds:
        changed.pop("seed", None)
    # A model brings its own chat format, and a limit that cut nothing changed nothing.
    if not pair.same_model:
        changed.pop("chat_format", None)
    whole = [entry for entry in (one, other) if not entry.cuts_prompts]
    if whole and not any(record.cut_tokens for entry in whole for record in entry.records.values()):
        changed.pop("max_length", None)
    if changed:
        settings = "; ".join(f"{name} is {values}" for name, values in changed.items())
        raise _refuse(pair, f"{settings}. Run them with the same settings")


def _adopt_ids(entries: Sequence[Entry]) -> None:
    """Official prediction files have no ids and any order, so their rows are known by their content."""

    def content(record: Record) -> tuple[object, ...]:
        return record.task, record.length, record.words, record.question, *record.answers

    reference = next((entry for entry in entries if not entry.imported), entries[0])
    for entry in entries:
        if not entry.imported or entry is reference:
            continue
        known = group_by(reference.records.values(), content)
        adopted = []
        ambiguous = 0
        for key, rows in group_by(entry.records.values(), content).items():
            ids = dict.fromkeys(record.id for record in known.get(key, ()))
            own_ids = {row.id for row in rows}
            free = [id for id in ids if id not in own_ids]
            if len(ids) > 1 or len(rows) > 1:
                ambiguous += min(len(free), len(own_ids - ids.keys()))
            for row in rows:
                id = row.id if row.id in ids else free.pop(0) if free else f"row {row.id}"
                adopted.append(replace(row, id=id))
        entry.records = {record.source: record for record in adopted}
        if ambiguous:
            log.warning(
                "%s: %d rows have no id, and share their answers and length with another. They are paired "
                "in order.",
                *(entry.folder, ambiguous),
            )


def _align(entries: Sequence[Entry], common: bool) -> None:
    """Also puts them in one order."""
    sets: dict[frozenset[Source], frozenset[Source]] = {}  # one object for equal sets, as most are
    sources = [sets.setdefault(each, each) for each in (frozenset(entry.records) for entry in entries)]
    order = dict.fromkeys(source for entry in entries for source in entry.records)
    for entry, ours in zip(entries, sources, strict=True):
        extra: set[Source] = set()
        for other, theirs in zip(entries, sources, strict=True):
            if theirs is ours:
                continue
            pair = Pair(entry, other)
            lacking = {source for source in ours - theirs if pair.same_tokenizer or not _is_window(source)}
            if lacking and not common:
                task, length, id = min(lacking, key=str)
                raise _refuse(
                    pair,
                    f"the second lacks {len(lacking):,} of the first's {len(ours):,} samples, such as {task} "
                    f"sample {id}{f' at length {length}' if length else ''}. Finish the run, choose --tasks "
                    "and --lengths, or pass --common to use the samples that all have",
                )
            extra |= lacking
        if not (kept := ours - extra):
            raise SuiteError(f"none of the samples of {entry.label} in {entry.folder} is in all the runs")
        entry.records = {source: entry.records[source] for source in order if source in kept}
        entry.left_out = len(extra)


def _check_samples(pair: Pair) -> None:
    one, other = pair.entry, pair.baseline
    # A generated sample is drawn to fit its tokenizer.
    if not pair.same_tokenizer and "seed" in one.protocol.keys() & other.protocol.keys():
        return
    fields = {"answers": "answers"}
    if one.arm.context == other.arm.context and not (one.imported or other.imported):
        fields["document"] = "text"
        if pair.same_tokenizer:
            fields["key_tokens"] = "key tokens"
        if pair.same_model:
            fields["key"] = "prompt or decoding"
        elif pair.same_tokenizer and not (
            pair.cuts_prompts or one.arm.context or any(differing(one.protocol, other.protocol))
        ):
            fields["prompt_tokens"] = "prompt length"
    for record, base in pair.samples:
        for name, meaning in fields.items():
            mine, theirs = getattr(record, name), getattr(base, name)
            if mine != theirs and mine and theirs:
                raise _refuse(pair, f"{record.task} sample {record.id} differs in its {meaning}")
