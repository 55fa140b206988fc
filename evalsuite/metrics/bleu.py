"""Corpus BLEU-4 as M4LE has it: unsmoothed, and with the shortest reference for the brevity penalty."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

_ORDERS = range(1, 5)


def corpus_bleu(pairs: Iterable[tuple[str, Sequence[str]]], chinese: bool) -> float:
    """Each pair is an output and its references."""
    tokenize = _tokenizer(chinese)
    matched: Counter[int] = Counter()
    possible: Counter[int] = Counter()
    reference_length = 0
    for output, references in pairs:
        words, reference_words = tokenize(output).split(), [tokenize(text).split() for text in references]
        reference_length += min(map(len, reference_words))
        for order in _ORDERS:
            found = _ngrams(words, order)
            allowed = functools.reduce(Counter.__or__, (_ngrams(each, order) for each in reference_words))
            matched[order] += (found & allowed).total()
            possible[order] += found.total()
    if not all(matched[order] for order in _ORDERS):
        return 0.0
    log_precision = sum(math.log(matched[order] / possible[order]) for order in _ORDERS) / len(_ORDERS)
    return math.exp(log_precision + min(0, 1 - reference_length / possible[1]))


def _ngrams(words: list[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[shift:] for shift in range(order)), strict=False))


@functools.cache
def _tokenizer(chinese: bool) -> Callable[[str], str]:
    from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a
    from sacrebleu.tokenizers.tokenizer_zh import TokenizerZh

    tokenize: Callable[[str], str] = TokenizerZh() if chinese else Tokenizer13a()
    return tokenize
