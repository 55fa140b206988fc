"""The three metrics that go by the name ROUGE-L. They give different values.

Longest common subsequences are found a row at a time on integers used as bit vectors (Hyyro, 2004).
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from evalsuite.metrics.words import spaced

_MARKS, _QUOTES = "。！？?", "”’"
# Each matches the end of a sentence, and the first character of the next.
_SENTENCE_ENDS = [
    *(re.compile(f"{end}[^{_QUOTES}]") for end in (f"[{_MARKS}]", "[.]{6}", "……")),
    re.compile(f"[{_MARKS}][{_QUOTES}][^，{_MARKS}]"),
]


@dataclass(frozen=True)
class Overlap:
    precision: float = 0.0
    recall: float = 0.0

    @property
    def f(self) -> float:
        return 2 * self.precision * self.recall / (self.precision + self.recall + 1e-8)


def rouge_l(output: str, reference: str) -> Overlap:
    """As the `rouge` package 1.0.1 has it, which LongBench uses.

    It counts the distinct words that lie on the subsequence of any pair of sentences.
    """
    outputs = _sentences(output.split("."))
    references = _sentences(reference.split("."))
    if not outputs or not references:
        return Overlap()
    columns = [(_positions(words), len(words)) for words in dict.fromkeys(map(tuple, outputs))]
    output_words = {word for words in outputs for word in words}
    matched: set[str] = set()
    for words in references:
        unmatched = output_words.intersection(words) - matched
        for positions, width in columns:
            if not unmatched:
                break
            if not positions.keys().isdisjoint(unmatched):
                common = set(_common_subsequence(words, positions, width))
                matched |= common
                unmatched -= common
    reference_words = {word for words in references for word in words}
    return Overlap(len(matched) / len(output_words), len(matched) / len(reference_words))


def whole_text_rouge_l(output: str, reference: str) -> Overlap:
    """As the `rouge_chinese` package 1.0.3 has it, which M4LE uses: one subsequence over all the words."""

    def words(text: str) -> list[str]:
        # Sentences do not count here, but a break between two also parts words.
        for sentence_end in _SENTENCE_ENDS:
            text = sentence_end.sub(lambda match: f"{match[0][:-1]}\n{match[0][-1]}", text)
        return [word for sentence in _sentences(text.rstrip().split("\n")) for word in sentence]

    found, wanted = words(output), words(reference)
    if not found or not wanted:
        return Overlap()
    *_, last_row = _rows(wanted, _positions(found), len(found))
    length = len(found) - last_row.bit_count()
    return Overlap(length / len(found), length / len(wanted))


def google_rouge_l(output: str, reference: str, chinese: bool = False) -> float:
    """The F value of `rouge-score`, unstemmed. Its own tokenizer drops Chinese, which gets jieba's words."""
    return float(_google_scorer("rougeL", chinese)(reference, output)["rougeL"].fmeasure)


def google_rouge_lsum(output: str, reference: str) -> float:
    """Its variant for summaries, in which each line is a sentence."""
    return float(_google_scorer("rougeLsum", False)(reference, output)["rougeLsum"].fmeasure)


@functools.cache
def _google_scorer(variant: str, chinese: bool) -> Callable[[str, str], Any]:
    from rouge_score import rouge_scorer, tokenizers

    words = SimpleNamespace(tokenize=lambda text: spaced(text).split())
    tokenizer = words if chinese else tokenizers.DefaultTokenizer(use_stemmer=False)
    score: Callable[[str, str], Any] = rouge_scorer.RougeScorer([variant], tokenizer=tokenizer).score
    return score


def _sentences(pieces: Sequence[str]) -> list[list[str]]:
    # Both packages count a piece of only white space as one empty word.
    return [piece.split() or [""] for piece in pieces if piece]


def _positions(words: Sequence[str]) -> dict[str, int]:
    positions: dict[str, int] = {}
    for index, word in enumerate(words):
        positions[word] = positions.get(word, 0) | 1 << index
    return positions


def _rows(words: Sequence[str], positions: dict[str, int], width: int) -> Iterator[int]:
    """The rows of the usual table. Bit j is clear where the subsequence grows at column j."""
    row = full = (1 << width) - 1
    for word in words:
        if hits := row & positions.get(word, 0):
            row = ((row + hits) | (row - hits)) & full
        yield row


def _common_subsequence(words: Sequence[str], positions: dict[str, int], width: int) -> Iterator[str]:
    """Walks back as the package does, since its ties decide which words count: match, else left, else up."""
    reach = (1 << width) - 1
    for word, row in zip(reversed(words), reversed(list(_rows(words, positions, width))), strict=True):
        hits = positions.get(word, 0)
        column = ((hits | ~row) & reach).bit_length()
        if not column:
            return
        if hits >> (column - 1) & 1:
            yield word
            column -= 1
        reach = (1 << column) - 1
