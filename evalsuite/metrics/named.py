"""The metrics that tasks and users choose by name."""

from collections.abc import Callable
from functools import partial

from evalsuite.metrics import matching, rouge, words

METRICS: dict[str, Callable[[str, str], float]] = {
    "exact": matching.exact,
    "contains": matching.contains,
    "f1": words.word_f1,
    "f1-zh": words.chinese_word_f1,
    "rouge-l": lambda output, reference: rouge.rouge_l(output, reference).f,
    "rouge-l-zh": lambda output, reference: rouge.rouge_l(words.spaced(output), words.spaced(reference)).f,
    "rouge-score": rouge.google_rouge_l,
    "rouge-score-zh": partial(rouge.google_rouge_l, chinese=True),
    "count": matching.number_share,
    "edit-difflib": partial(matching.edit_similarity, algorithm="difflib"),
    "edit-levenshtein": partial(matching.edit_similarity, algorithm="levenshtein"),
}
