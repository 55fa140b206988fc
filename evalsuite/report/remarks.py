"""What a reader must know before a study's tables."""

from evalsuite.draws import describe_sampling
from evalsuite.report.published import why_not_published
from evalsuite.report.study import Study
from evalsuite.results import departures, describe_missing
from evalsuite.samples import SKIPPED
from evalsuite.suites.longppl import describe_longppl


def remarks(study: Study) -> list[str]:
    found = [
        f"Model: {entry.model}, served at {url}, with a window given as {entry.window:,} tokens."
        if (url := entry.settings.get("endpoint"))
        else f"Model: {entry.model}, {entry.settings.get('dtype')}, trained window {entry.window:,} tokens."
        for entry in study.entries
        if entry.window
    ]
    if study.dropped:
        found.append(
            f"Not shown, but counted in the correction for multiple tests: "
            f"{'; '.join(entry.label for entry in study.dropped)}."
        )
    if renamed := dict.fromkeys(f"{e.method} is {e.arm.method}" for e in study.entries if e.alias):
        found.append(f"Names: {'; '.join(renamed)}.")
    if study.suite.scoring:
        found.append(
            f"Scoring: {', '.join(f'{name} {value}' for name, value in study.suite.scoring.items())}."
        )
    # A dropped baseline is still in the differences.
    for entry in dict.fromkeys([*study.entries, *(pair.baseline for pair in study.pairs)]):
        if stand_ins := departures(entry.settings, [score.result for score in study.scores[entry].values()]):
            found.append(f"{' '.join(stand_ins)} Not comparable with published scores.")
        if sampling := describe_sampling(entry.settings, entry.records.values()):
            found.append(sampling)
        if len(entry.data_seeds) > 1:
            found.append(f"The samples of --seed {', '.join(map(str, sorted(entry.data_seeds)))} are pooled.")
        found += describe_longppl(entry.settings, [score.result for score in study.scores[entry].values()])
        if missing := describe_missing(list(entry.records.values())):
            found.append(f"{entry.label}: {missing}")
        if failed := [r.error for r in entry.records.values() if r.error and r.has_run]:
            found.append(
                f"{entry.label}: {len(failed):,} of {len(entry.records):,} samples failed ({failed[0]}). "
                "Its run's command retries them."
            )
        if skipped := sum(record.error == SKIPPED for record in entry.records.values()):
            found.append(
                f"{entry.label}: --settle left out {skipped:,} of {len(entry.records):,} samples. "
                "Its command runs them without that flag."
            )
        if entry.left_out:
            found.append(f"{entry.label}: {entry.left_out:,} samples that another lacks were left out.")
    for pair in study.pairs:
        if contrasts := pair.contrasts():
            found.append(f"{pair.entry.label} differs from {pair.baseline.label} in {'; '.join(contrasts)}.")
    if single := sorted(study.units.single_document):
        found.append(
            f"{', '.join(single)}: the samples of a length are all from one document, so the intervals speak "
            "for that document only."
        )
    if any(each.result.n and not each.interval for e in study.entries for each in study.scores[e].values()):
        found.append(
            "A figure with no interval rests on one sample or document, or is not a weighted mean of scores."
        )
    return [*dict.fromkeys(found), *why_not_published(study)]
