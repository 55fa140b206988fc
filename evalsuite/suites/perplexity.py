"""Perplexity over windows of documents: disjoint, sliding, or ending on the same tokens."""

import logging
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, islice
from math import exp, fsum

from evalsuite.data.files import ROW_SUFFIXES, list_files, read_prose, suffix
from evalsuite.data.limits import TEXT_BYTES, check_text
from evalsuite.data.rows import HUB_PREFIX, read_hub_rows, read_rows
from evalsuite.errors import SuiteError
from evalsuite.model import KeyTokenRule, Model, Tokenizer
from evalsuite.options import Options
from evalsuite.results import Result, cell, group_by
from evalsuite.samples import Record, Window, text_hash
from evalsuite.suites import longppl
from evalsuite.suites.base import Suite, lengths_around
from evalsuite.word_cache import after_a_word
from evalsuite.workload import Draft, Drafts, Workload

log = logging.getLogger(__name__)

WINDOW_OPTIONS = frozenset({"data", "data_revision", "lengths", "last_tokens", "text_field", "join"})

_PIECE = 1 << 20  # characters
_CHARACTERS_PER_TOKEN = 5  # a first guess, which errs high
_UNSURE_TOKENS = 64  # before a cut. In the whole text, what follows might merge with them
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")


@dataclass(frozen=True)
class _Span:
    start: int
    end: int
    scored: int


class _Document:
    """Tokenizes no more of a text than is asked for."""

    def __init__(self, text: str, encode: Callable[[str], list[int]]) -> None:
        self._text, self._encode, self.hash = text, encode, text_hash(text)
        self._ids, self._end = array("i"), 0  # the ids of the text before that character

    def ids(self, least: int | None) -> "array[int]":
        """At least its first so many, unless it has fewer. None asks for all."""
        text = self._text
        while self._end < len(text) and (least is None or len(self._ids) < least):
            wanted = len(text) if least is None else _CHARACTERS_PER_TOKEN * (least + _UNSURE_TOKENS)
            space = _BETWEEN_WORDS.search(text, max(wanted, 2 * self._end))
            self._end = space.start() if space else len(text)
            first, *others = _pieces(text[: self._end])
            later = (array("i", after_a_word(self._encode)(piece)) for piece in others)
            ids = array("i", chain(self._encode(first), *later))
            self._ids = ids[:-_UNSURE_TOKENS] if space else ids
        return self._ids


class Perplexity(Suite):
    name = "perplexity"
    known_tasks = ("perplexity", longppl.TASK)
    accepts = WINDOW_OPTIONS | {"stride"} | longppl.OPTIONS

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.stride and options.last_tokens:
            raise SuiteError("--stride and --last-tokens choose the scored tokens in two ways; use one")
        if not (options.tasks or options.longppl):
            self.tasks = [self.name]
        self._key_token_rule: KeyTokenRule | None = None
        self.documents: list[str] = []

    def expect_compression(self, method: str) -> None:
        if not self.options.last_tokens:
            raise SuiteError(
                f"{method} can score only tokens after a context: before that, no token reads a compressed "
                "cache, and sparse prefill looks at later tokens. "
                f"Pass --last-tokens N{' in place of --stride' if self.options.stride else ''}: the last N "
                "tokens of a window are then scored, and all before them is the context"
            )

    @property
    def needs_log_probs(self) -> str:
        return f"--suite {self.name}"

    def read(self) -> None:
        # Only now: scoring a folder's samples again needs no evaluator.
        self._key_token_rule = longppl.rule_of(self.options, self.tasks)
        documents = [text for source in self.options.data or () for text in self._read_source(source)]
        if not self.options.data:
            documents = [language_reference()]
        self.documents = ["\n\n".join(documents)] if self.options.join else documents
        for index, document in enumerate(self.documents):
            for piece in _pieces(document):
                check_text([piece], f"document {index + 1} has a stretch with no space between words, which")

    def _read_source(self, source: str) -> Iterator[str]:
        field = self.options.text_field or "text"
        if source.startswith(HUB_PREFIX):
            yield from (row.text(field) for row in read_hub_rows(source, self.options.data_revision))
            return
        files = list_files([source])
        if len(files) > 1:
            more = f" and {len(files) - 8} more" if len(files) > 8 else ""
            log.warning(
                "Every file in %s is scored: %s%s.", source, ", ".join(file.name for file in files[:8]), more
            )
        for file in files:
            if suffix(file) in ROW_SUFFIXES:
                yield from (row.text(field) for row in read_rows(file, [[field]]))
            elif self.options.text_field:
                raise SuiteError(
                    f"--text-field applies to JSON and CSV rows, and {file} is read as plain text"
                )
            else:
                yield read_prose(file)

    def build(self, model: Model) -> Workload:
        lengths = self.lengths or lengths_around(model.window)
        whole = self.windows(model, dict.fromkeys(lengths, self.options.limit))
        if not (rule := self._key_token_rule):
            return whole
        drafts = [*whole.drafts] if self.name in self.tasks else []
        drafts += longppl.key_token_drafts(whole.drafts.listed, model, rule)
        if not drafts:
            raise SuiteError(
                f"LongPPL is undefined: {rule.evaluator} finds no key token in any window. Use more or "
                "longer windows, or a stronger evaluator"
            )
        return replace(whole, drafts=Drafts(drafts), protocol=whole.protocol | {longppl.TASK: asdict(rule)})

    def windows(
        self, model: Model, limits: dict[int, int | None], task: str = name, baseline: str | None = None
    ) -> Workload:
        """For each length, its first so many windows. `baseline` is that of a `Window`."""
        shortest, longest = min(limits), max(limits)
        bos = array("i", model.tokenizer.bos_ids)
        self._check_lengths(shortest, len(bos))
        encode = partial(model.tokenizer.encode, special_tokens=False)
        documents = [_Document(text, encode) for text in self.documents]

        def is_filled(length: int) -> bool:
            return any(len(bos) + len(document.ids(length)) >= length for document in documents)

        if self.options.last_tokens and not self.lengths:
            longest = next(filter(is_filled, sorted(limits, reverse=True)), shortest)

        def window(record: Record, document: _Document, span: _Span) -> Window:
            return Window(record, bos + document.ids(span.end)[span.start : span.end], span.scored, baseline)

        def all_windows(length: int, limit: int | None) -> Iterator[Draft]:
            for index, document in enumerate(documents):
                # No window moves on by more than the longest, so these ids hold as many as are wanted.
                tokens = len(
                    document.ids(limit and limit * (longest if self.options.last_tokens else length))
                )
                for span in self._spans(tokens, length, longest, len(bos)):
                    id = f"{index}:{span.end}"
                    record = Record(
                        task=task, id=id, length=length, prompt_tokens=length, document=document.hash
                    )
                    build = partial(window, record, document, span)
                    yield Draft(record.source, length, build, opening=(index, span.start))

        drafts: list[Draft] = []
        for length, limit in limits.items():
            found = list(islice(all_windows(length, limit), limit))
            used = {draft.source[2].partition(":")[0] for draft in found}
            if not found:
                needed = max(length, longest) if self.options.last_tokens else length
                most = max((len(document.ids(needed)) for document in documents), default=0)
                problem = f"no document fills a window of {needed:,} tokens; the longest has {most:,}"
                if self.lengths or not drafts:
                    raise SuiteError(f"{problem}. Use shorter --lengths, more text in --data, or --join")
                log.warning("Perplexity is left out at one length: %s. Name more text with --data.", problem)
            elif limit is None and len(used) < len(documents):
                log.warning(
                    "%d documents are too short for a window of %d.", len(documents) - len(used), length
                )
            drafts += found
        protocol = {
            "text": ", ".join(self.options.data or ["Python's language reference"]),
            "text_hash": text_hash("".join(document.hash for document in documents)),
            "stride": self.options.stride,
            "last_tokens": self.options.last_tokens,
            "last_tokens_of_every": longest if self.options.last_tokens else None,
        }
        return Workload(Drafts(drafts), protocol, follows_protocol=True)

    def _check_lengths(self, shortest: int, bos: int) -> None:
        if shortest <= max(bos, 1):
            raise SuiteError(f"a window needs at least {max(bos, 1) + 1} tokens, as its first is not scored")
        for name, value in (("--stride", self.options.stride), ("--last-tokens", self.options.last_tokens)):
            if value and value > shortest - max(bos, 1):
                raise SuiteError(f"{name} must be below the shortest length, {shortest:,}")

    def _spans(self, tokens: int, length: int, longest: int, bos: int) -> Iterator[_Span]:
        """Spans of a document's tokens that make a window of `length` after the BOS."""
        size, scorable = length - bos, length - max(bos, 1)
        if last := self.options.last_tokens:
            ends = range(longest - bos, tokens + 1, longest - bos) if length <= longest else range(0)
            return (_Span(end - size, end, last) for end in ends)
        stride = self.options.stride
        ends = range(size, tokens + 1, stride or size)
        return (_Span(end - size, end, stride if stride and end > size else scorable) for end in ends)

    def score(self, record: Record) -> float:
        return exp(_loss(record))

    def summarize(self, records: Sequence[Record]) -> list[Result]:
        results = []
        cells = group_by(records, lambda record: (record.task == longppl.TASK, int(record.length or 0)))
        for (_, length), windows in sorted(cells.items()):
            # Each token counts once, though a sliding run's first window scores more than the others.
            tokens = sum(record.scored_tokens or 0 for record in windows)
            loss = fsum(_loss(record) * (record.scored_tokens or 0) for record in windows) / tokens
            results.append(cell(windows, length, exp(loss), metric="perplexity", scored_tokens=tokens))
        return results


def first_tokens(text: str, tokenizer: Tokenizer, count: int) -> list[int]:
    """A text's first window, BOS included. It is shorter than `count` if the text is."""
    ids = _Document(text, partial(tokenizer.encode, special_tokens=False)).ids(count)
    return [*tokenizer.bos_ids, *ids][:count]


def _pieces(text: str) -> Iterator[str]:
    """The text itself, unless it is too long to tokenize at once. Each cut takes a space between words."""
    start = 0
    if len(text.encode()) > TEXT_BYTES:
        while space := _BETWEEN_WORDS.search(text, start + _PIECE):
            yield text[start : space.start()]
            start = space.end()
    yield text[start:]


def language_reference() -> str:
    """A long text that comes with Python, and so needs no download."""
    from pydoc_data.topics import topics

    return "\n".join(text for _, text in sorted(topics.items()))


def _loss(record: Record) -> float:
    if record.loss is None:
        raise SuiteError(f"the perplexity sample {record.id} has no loss")
    return record.loss
