"""LongBench's published baselines, and whether a run may stand beside them.

The figures are Bai et al.'s (2024): the tasks from the README of THUDM/LongBench at commit 2e00731, and
Overall from the paper's Table 3.
"""

from evalsuite.report.runs import Entry
from evalsuite.report.study import Study
from evalsuite.report.table import Number, Table, score_cell
from evalsuite.results import OVERALL
from evalsuite.suites.longbench_tasks import TASKS

MODELS = (
    "GPT-3.5-Turbo-16k",
    "Llama2-7B-chat-4k",
    "LongChat-v1.5-7B-32k",
    "XGen-7B-8k",
    "InternLM-7B-8k",
    "ChatGLM2-6B-32k",
    "Vicuna-v1.5-7B-16k",
)
SCORES = {
    "narrativeqa": (23.6, 18.7, 16.9, 18.0, 12.1, 21.1, 19.4),
    "qasper": (43.3, 19.2, 27.7, 18.1, 16.7, 31.5, 26.1),
    "multifieldqa_en": (52.3, 36.8, 41.4, 37.7, 23.4, 46.2, 38.5),
    "multifieldqa_zh": (61.2, 11.9, 29.1, 14.8, 33.6, 51.6, 43.0),
    "hotpotqa": (51.6, 25.4, 31.5, 29.7, 28.7, 45.1, 25.3),
    "2wikimqa": (37.7, 32.8, 20.6, 21.1, 22.8, 34.0, 20.8),
    "musique": (26.9, 9.4, 9.7, 10.3, 9.0, 21.9, 9.8),
    "dureader": (28.7, 5.2, 19.5, 11.0, 11.1, 37.6, 19.3),
    "gov_report": (29.5, 27.3, 30.8, 27.3, 9.7, 32.4, 27.9),
    "qmsum": (23.4, 20.8, 22.7, 20.5, 15.9, 24.0, 22.8),
    "multi_news": (26.7, 25.8, 26.4, 26.2, 22.8, 26.5, 27.2),
    "vcsum": (16.0, 0.2, 9.9, 2.2, 12.4, 16.2, 15.1),
    "trec": (68.0, 61.5, 63.5, 65.5, 52.0, 62.5, 71.5),
    "triviaqa": (91.4, 77.8, 82.3, 77.8, 77.8, 78.7, 86.2),
    "samsum": (41.7, 40.7, 34.2, 25.3, 21.2, 36.3, 40.8),
    "lsht": (29.2, 19.8, 23.2, 20.5, 15.2, 27.7, 28.8),
    "passage_count": (4.5, 2.1, 1.0, 2.1, 3.0, 1.5, 6.5),
    "passage_retrieval_en": (71.0, 9.8, 30.5, 8.5, 6.0, 77.0, 4.5),
    "passage_retrieval_zh": (77.5, 0.5, 7.6, 3.5, 0.9, 64.5, 5.0),
    "lcc": (54.7, 52.4, 53.0, 38.6, 44.1, 55.6, 51.0),
    "repobench-p": (53.6, 43.8, 55.3, 38.6, 28.8, 49.9, 43.5),
    OVERALL: (44.7, 26.8, 31.6, 25.0, 22.6, 41.4, 30.5),
}
_SCORING = {"code_sim": "difflib", "rouge": "official"}
_UNSET = ("thinking", "max_new_tokens", "repetition_penalty")


def published_table(study: Study) -> Table | None:
    """Only the tasks of which an entry has every row."""
    if study.suite.name != "longbench":
        return None
    whole = {entry: _whole_tasks(study, entry) for entry in study.entries if not _obstacle(study, entry)}
    rows = [
        [
            task,
            *(
                score_cell(study.scores[e][task, None]) if task in scored else ""
                for e, scored in whole.items()
            ),
            *(Number(score, ".1f") for score in published),
        ]
        for task, published in SCORES.items()
        if any(task in scored for scored in whole.values())
    ]
    note = (
        "Published by Bai et al. (2024), who cut each prompt to the model's own window. They are not paired."
    )
    if any(entry.imported for entry in whole):
        note += " Another program's predictions compare only if it followed the official protocol."
    header = ["task", *(entry.label for entry in whole), *MODELS]
    return Table("published", "Beside LongBench's published baselines", header, rows, note)


def why_not_published(study: Study) -> list[str]:
    if study.suite.name != "longbench":
        return []
    obstacles = {e.label: found for e in study.entries if (found := _obstacle(study, e))}
    if len(obstacles) == len(study.entries):
        return [f"The published baselines are left out: {'; '.join(dict.fromkeys(obstacles.values()))}."]
    return [f"{label} is not set beside the published baselines: {why}." for label, why in obstacles.items()]


def _obstacle(study: Study, entry: Entry) -> str | None:
    if entry.protocol.get("templates", "official") != "official":
        return "the templates are not the official ones"
    if changed := [name for name in _UNSET if entry.protocol.get(name)]:
        return f"{changed[0]} was set"
    if entry.sampling_seed is not None:
        return "the outputs were sampled"
    if changed := [name for name, value in _SCORING.items() if study.suite.scoring[name] != value]:
        return f"{changed[0]} is not the official scorer's"
    if entry.arm.context:
        return "the context was changed"
    return None if _whole_tasks(study, entry) else "no task has all of the benchmark's rows"


def _whole_tasks(study: Study, entry: Entry) -> list[str]:
    counts = {task: score.result.n for (task, _), score in study.scores[entry].items()}
    whole = [name for name, task in TASKS.items() if counts.get(name) == task.rows]
    return [*whole, OVERALL] if len(whole) == len(TASKS) else whole
