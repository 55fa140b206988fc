"""Values were taken from the official scorers, or follow from the textbook algorithm."""

import math
import random

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from evalsuite.metrics import matching, rouge, words
from evalsuite.metrics.bleu import corpus_bleu
from evalsuite.metrics.named import METRICS

sentences = st.lists(st.sampled_from("abcde"), min_size=1, max_size=12)
texts = st.lists(sentences, min_size=1, max_size=4)


def table_subsequence(reference, output):
    table = [[0] * (len(output) + 1) for _ in range(len(reference) + 1)]
    for i, a in enumerate(reference, 1):
        for j, b in enumerate(output, 1):
            table[i][j] = table[i - 1][j - 1] + 1 if a == b else max(table[i - 1][j], table[i][j - 1])
    i, j, common = len(reference), len(output), []
    while i and j:
        if reference[i - 1] == output[j - 1]:
            common.append(reference[i - 1])
            i, j = i - 1, j - 1
        else:
            i, j = (i - 1, j) if table[i - 1][j] > table[i][j - 1] else (i, j - 1)
    return common


@given(output=texts, reference=texts)
def test_rouge_l_equals_the_table_algorithm(output, reference):
    matched = {word for a in reference for b in output for word in table_subsequence(a, b)}
    found = rouge.rouge_l(*(".".join(map(" ".join, text)) for text in (output, reference)))
    assert found.precision == len(matched) / len(set().union(*output))
    assert found.recall == len(matched) / len(set().union(*reference))


@given(output=sentences, reference=sentences)
def test_whole_text_rouge_l_equals_the_table_algorithm(output, reference):
    found = rouge.whole_text_rouge_l(" ".join(output), " ".join(reference))
    assert found.recall == len(table_subsequence(reference, output)) / len(reference)


def test_the_three_rouge_ls_differ():
    output, reference = "b a. Cat cat", "a b cat. a"
    assert rouge.rouge_l(output, reference) == rouge.Overlap(precision=3 / 4, recall=1.0)
    assert rouge.whole_text_rouge_l(output, reference) == rouge.Overlap(precision=1 / 4, recall=1 / 4)
    assert rouge.google_rouge_l(output, reference) == 0.5


def test_a_question_mark_parts_words_in_whole_text_rouge_l():
    assert rouge.whole_text_rouge_l("who", "why?who").recall == 0.5


@pytest.mark.parametrize("sentence_words", [20, 1500, 20_000])
def test_rouge_l_on_very_long_text(sentence_words):
    text = " ".join(f"w{i}" + "." * (i % sentence_words == 0) for i in range(1, 20_001)).rstrip(".")
    half = " ".join(word for i, word in enumerate(text.split()) if i % 2)
    assert rouge.rouge_l(half, text) == rouge.Overlap(precision=1.0, recall=0.5)


@pytest.mark.parametrize("name", METRICS)
@pytest.mark.parametrize("output", ["", ".", "zzz qqq"])
def test_an_empty_or_unrelated_output_scores_nothing(name, output):
    assert METRICS[name](output, "17") == 0


@pytest.mark.parametrize("name", METRICS)
def test_the_reference_scores_one(name):
    assert METRICS[name]("1729", "1729") == pytest.approx(1)


def test_word_f1():
    assert words.word_f1("The cat's hat, a hat!", "cats HAT") == pytest.approx(0.8)
    assert words.chinese_word_f1("北京，大学。", "北京") == pytest.approx(2 / 3)
    # Only the closing title mark is among the official punctuation.
    assert words.chinese_word_f1("《北京》", "北京") == pytest.approx(2 / 3)


def test_googles_rouge_keeps_chinese():
    assert METRICS["rouge-score-zh"]("我们 北京", "北京") == pytest.approx(2 / 3)


@pytest.mark.parametrize(("classes", "score"), [(["a", "b", "a b c"], 0.5), (["a", "a b c", "b"], 1.0)])
def test_class_match_keeps_the_official_dependence_on_order(classes, score):
    assert matching.class_match("a b c", "a b c", classes) == score


def test_edit_similarity():
    assert matching.edit_similarity("ababab", "aaaaab", "difflib") == 0.33
    assert matching.edit_similarity("ababab", "aaaaab", "levenshtein") == 0.67
    assert matching.edit_similarity("\n```py\n# so\nreturn x\nmore", "return x", "difflib") == 1
    assert matching.edit_similarity(" \nreturn(x)", "return(x)", "difflib") == 0


def test_number_share():
    assert matching.number_share("Paragraph 12, not 1 or 012 or 12", "12") == 0.5


@given(seed=st.integers())
def test_bleu_equals_sacrebleu_for_one_reference(seed):
    draw = random.Random(seed)
    outputs, references = (
        [" ".join(draw.choices("ab,", k=draw.randint(4, 30))) for _ in range(3)] for _ in "or"
    )
    expected = sacrebleu.corpus_bleu(outputs, [references], smooth_method="none").score
    pairs = [(output, [reference]) for output, reference in zip(outputs, references, strict=True)]
    assert 100 * corpus_bleu(pairs, chinese=False) == pytest.approx(expected)


def test_bleu_takes_its_penalty_from_the_shortest_reference():
    assert corpus_bleu([("a b c d e f", ["a b c d e f g", "a"])], chinese=False) == 1
    assert corpus_bleu([("一二三四", ["一二三四五六"])], chinese=True) == pytest.approx(math.exp(-0.5))
    assert corpus_bleu([("", ["a b c d"])], chinese=False) == 0
