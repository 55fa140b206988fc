"""Corpus BLEU-4 as M4LE has it: unsmoothed, and with the shortest reference for the brevity penalty."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

_ORDERS = range(1, 5)


def corpus_bleu(pairs: Iterable[tuple[str, Sequence[str]]], chinese: bool) -> float:
    """Each pair is an output and its references."""
    counts = (bleu_counts(output, tuple(references), chinese) for output, references in pairs)
    return bleu_of_counts([sum(column) for column in zip(*counts, strict=True)])


@functools.lru_cache(maxsize=2**16)  # a report scores each output in several subsets
def bleu_counts(output: str, references: tuple[str, ...], chinese: bool) -> tuple[int, ...]:
    """What adds up over a corpus: the reference's length, the n-grams matched, and the n-grams put out."""
    tokenize = _tokenizer(chinese)
    words = tokenize(output).split()
    reference_words = [tokenize(text).split() for text in references]
    matched, possible = [], []
    for order in _ORDERS:
        found = _ngrams(words, order)
        allowed = functools.reduce(Counter.__or__, (_ngrams(each, order) for each in reference_words))
        matched.append((found & allowed).total())
        possible.append(found.total())
    return min(map(len, reference_words)), *matched, *possible


def bleu_of_counts(counts: Sequence[float]) -> float:
    """From the sum of `bleu_counts` over a corpus."""
    reference_length, matched, possible = counts[0], counts[1:5], counts[5:]
    if not all(matched):
        return 0.0
    log_precision = sum(math.log(hits / total) for hits, total in zip(matched, possible, strict=True))
    return math.exp(log_precision / len(_ORDERS) + min(0, 1 - reference_length / possible[0]))


def _ngrams(words: list[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[shift:] for shift in range(order)), strict=False))


@functools.cache
def _tokenizer(chinese: bool) -> Callable[[str], str]:
    from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a
    from sacrebleu.tokenizers.tokenizer_zh import TokenizerZh

    tokenize: Callable[[str], str] = TokenizerZh() if chinese else Tokenizer13a()
    return tokenize
