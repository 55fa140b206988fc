"""Experiments whose truth is known. Each draws two methods' records on fresh samples."""

from collections.abc import Callable
from dataclasses import dataclass
from math import exp

import numpy as np

from evalsuite.draws import pooled
from evalsuite.metrics.bleu import corpus_bleu
from evalsuite.options import Options
from evalsuite.report import inference
from evalsuite.report.formulas import Formulas
from evalsuite.report.jackknife import Units, resample
from evalsuite.samples import Record
from evalsuite.suites import SUITES, open_suite


@dataclass
class Experiment:
    suite: str
    place: tuple
    draw: Callable  # (rng, gain) -> a method's records and the baseline's, which are equally good at gain 0
    truth: Callable  # gain -> the method's true score


def estimate(suite, *arms, formulas=None):
    units = Units(record for records in arms for record in records)
    return [resample(suite, records, units, formulas or Formulas(suite)) for records in arms]


def simulate(experiment, trials, gain):
    """How often: the score's interval covers, the difference's covers, and the test rejects at 5%."""
    suite, rng = open_suite(experiment.suite, Options()), np.random.default_rng(0)
    formulas, place, hits = Formulas(suite), experiment.place, []
    truth, base = experiment.truth(gain), experiment.truth(0)
    change = 100 * (truth / base - 1) if experiment.suite == "perplexity" else truth - base
    for _ in range(trials):
        method, baseline = estimate(suite, *experiment.draw(rng, gain), formulas=formulas)
        low, high = inference.scores(method)[place].interval
        difference = inference.differences(method, baseline)[place]
        least, most = difference.interval
        hits.append((low <= truth <= high, least <= change <= most, difference.p < 0.05))
    return np.mean(hits, axis=0)


def _arms(scores, **fields):
    """From an array with a row for each arm. A field is a value, or a function of the sample's index."""
    return [
        [
            Record(id=str(i), score=score, **{k: v(i) if callable(v) else v for k, v in fields.items()})
            for i, score in enumerate(own)
        ]
        for own in scores.tolist()
    ]


def _right_or_wrong(rng, chance, gain):
    """For each sample's `chance`. Half of the time both arms share the draw, so that pairing matters."""
    shared, own = rng.random(len(chance)), rng.random((2, len(chance)))
    draws = np.where(rng.random(len(chance)) < 0.5, shared, own)
    return 100.0 * (draws < chance + np.array([[gain], [0]]))


def binary(n, chance):
    def draw(rng, gain):
        return _arms(_right_or_wrong(rng, np.full(n, chance), gain), task="passkey", length=4096)

    return Experiment("passkey", ("passkey", 4096), draw, lambda gain: 100 * (chance + gain))


def tasks(*cells):
    """The mean over tasks, each with its number of samples and their chance of being right."""
    sizes, chances = zip(*cells, strict=True)
    task = np.repeat(SUITES["ruler"].known_tasks[: len(cells)], sizes).tolist()

    def draw(rng, gain):
        scores = _right_or_wrong(rng, np.repeat(chances, sizes), gain)
        return _arms(scores, task=task.__getitem__, length=4096)

    return Experiment("ruler", ("overall", 4096), draw, lambda gain: 100 * (np.mean(chances) + gain))


def opposite_failures():
    """In one task the method is mostly right where the baseline is wrong. The other task makes up for it."""

    def draw(rng, gain):
        few = 100.0 * (rng.random((2, 4)) < np.array([[0.8 + gain], [0.2]]))
        many = 100.0 * (rng.random((2, 200)) < np.array([[0.2 + gain], [0.8]]))
        parts = zip(_arms(few, task="qasper"), _arms(many, task="trec"), strict=True)
        return [one + other for one, other in parts]

    return Experiment("longbench", ("overall", None), draw, lambda gain: 100 * (0.5 + gain))


def shared_documents(documents=40):
    """One to eight questions on each document, which is easy or hard for each arm in its own way."""

    def draw(rng, gain):
        owner = np.repeat(np.arange(documents), rng.integers(1, 9, documents))
        chance = (rng.uniform(0.2, 0.6, documents) + rng.uniform(-0.2, 0.2, (2, documents)))[:, owner]
        scores = 100.0 * (rng.random(chance.shape) < chance + np.array([[gain], [0]]))
        return _arms(scores, task="qasper", document=lambda i: f"text {owner[i]}")

    return Experiment("longbench", ("qasper", None), draw, lambda gain: 100 * (0.4 + gain))


def nested_mean():
    """Overall is the mean of two categories, one of which has two tasks. The scores are skewed."""
    tasks = {"qasper": (15, 0.2, 0.25), "narrativeqa": (30, 0.4, 0.25), "trec": (20, 0.7, 0.5)}

    def draw(rng, gain):
        arms = [[], []]
        for task, (n, mean, _) in tasks.items():
            means = mean + np.array([[gain], [0]])
            for arm, own in zip(
                arms, _arms(100 * rng.beta(means, 1 - means, (2, n)), task=task), strict=True
            ):
                arm += own
        return arms

    mean = sum(mean * weight for _, mean, weight in tasks.values())
    return Experiment("longbench", ("overall", None), draw, lambda gain: 100 * (mean + gain))


def with_draws(n, draws, pools=True):
    """Most samples are easy or hard, and a little more so for one arm.

    Without `pools`, draws pass for samples.
    """

    def records(scores):
        fields = {"task": "passkey", "length": 4096}
        if not pools:
            return _arms(scores.reshape(1, -1), **fields)[0]
        return [
            pooled([Record(id=str(i), draw=d, score=score, **fields) for d, score in enumerate(own)], draws)
            for i, own in enumerate(scores.tolist())
        ]

    def draw(rng, gain):
        chance = 0.1 + 0.75 * rng.beta(0.5, 0.5, n) + rng.uniform(-0.1, 0.1, (2, n)) + np.array([[gain], [0]])
        shared, own = rng.random((n, draws)), rng.random((2, n, draws))
        numbers = np.where(rng.random((n, draws)) < 0.5, shared, own)
        return list(map(records, 100.0 * (numbers < chance[..., None])))

    return Experiment("passkey", ("passkey", 4096), draw, lambda gain: 100 * (0.475 + gain))


def perplexity(windows=8):
    def draw(rng, gain):
        losses = 3 + rng.normal(0, 0.3, windows) + rng.normal(0, 0.05, (2, windows)) + np.array([[gain], [0]])
        fields = {"task": "perplexity", "length": 4096, "scored_tokens": 4095, "document": "one book"}
        return [
            [Record(id=str(i), score=exp(loss), loss=loss, **fields) for i, loss in enumerate(own)]
            for own in losses.tolist()
        ]

    return Experiment("perplexity", ("perplexity", 4096), draw, lambda gain: exp(3 + gain))


def bleu(n=60):
    """Drawn from a finite population, whose own BLEU is the truth."""

    def translations(gain):
        rng = np.random.default_rng(1)
        for _ in range(300):
            words, kept = [f"w{i}" for i in range(rng.integers(8, 25))], rng.uniform(0.55, 0.85) + gain
            yield " ".join(word if rng.random() < kept else "x" for word in words), [" ".join(words)]

    populations = {gain: list(translations(gain)) for gain in (0, 0.05)}

    def draw(rng, gain):
        fields = {"task": "tedtalks-zh2en", "length": 1000, "score": 0.0}
        picks = ([populations[own][i] for i in rng.integers(300, size=n)] for own in (gain, 0))
        return [
            [Record(id=str(i), pred=pred, answers=answers, **fields) for i, (pred, answers) in enumerate(own)]
            for own in picks
        ]

    place = ("tedtalks-zh2en", 1000)
    return Experiment("m4le", place, draw, lambda gain: 100 * corpus_bleu(populations[gain], chinese=False))


EXPERIMENTS = {
    "500 right or wrong at 85%": binary(500, 0.85),
    "50 right or wrong at 60%": binary(50, 0.6),
    "20 right or wrong at 40%": binary(20, 0.4),
    "shared documents": shared_documents(),
    "nested mean": nested_mean(),
    "perplexity of 8 windows": perplexity(),
    "corpus BLEU": bleu(),
}
WITH_DRAWS = {f"{n} samples of {draws} draws": with_draws(n, draws) for n, draws in [(40, 2), (20, 8)]}
# Cells that often come out all right or all wrong. Their few outcomes let no interval cover just 95%.
UNVARIED = {
    "two cells of 2 at 25%": tasks((2, 0.25), (2, 0.25)),
    "cells of 5 at 95% and 25%": tasks((5, 0.95), (5, 0.25)),
    "four cells of 10, two of them at 0": tasks((10, 0.85), (10, 0.95), (10, 0.0), (10, 0.0)),
    "3 at 70% beside 100 at 50%": tasks((3, 0.7), (100, 0.5)),
    "10 at 85% beside 200 at 5%": tasks((10, 0.85), (200, 0.05)),
    "twelve cells of 3": tasks(*[(3, 0.9), (3, 0.5), (3, 0.1)] * 4),
    "opposite failures": opposite_failures(),
}
