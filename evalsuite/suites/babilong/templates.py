"""Where BABILong's prompts are, how their parts make a template, and our own wording."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from evalsuite.data.downloads import github_file
from evalsuite.data.files import File
from evalsuite.errors import SuiteError
from evalsuite.suites.babilong.tasks import LABELS, TASKS
from evalsuite.templates import TemplateSource, assigned_literal

REPOSITORY, COMMIT = "booydar/babilong", "7a6efee29f5cac03c3c410e6799c80fd2ffe3610"
SHA256 = "be08d7e466170177e38fddb997e3dd9ffb281d5a830edd240933e069a9c5c2ee"

_BUILTIN = {
    task: "A few short facts are scattered through the text below.\n\n{context}\n\n"
    f"Go by those facts alone, and answer from this list: {'; '.join(LABELS[task])}.\n"
    "Question: {question}\nAnswer:"
    for task in TASKS
}


def official_file() -> Path:
    return github_file(REPOSITORY, COMMIT, "babilong/prompts.py", SHA256)


def _with_instructions(files: Sequence[File]) -> dict[str, str]:
    """Each task's instruction, examples and rule for the answer, and then the context and the question."""
    opening, parts = (assigned_literal(files, name) for name in ("TASK_TEMPLATE", "DEFAULT_PROMPTS"))
    try:
        openings = {task: opening.format_map(texts) for task, texts in parts.items()}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise SuiteError(
            f"{files[0]} should set TASK_TEMPLATE, and its fields for each task in DEFAULT_PROMPTS, "
            "as BABILong's prompts.py does"
        ) from error
    escaped = {task: text.replace("{", "{{").replace("}", "}}") for task, text in openings.items()}
    return {
        task: f"{escaped[task]}\n\n{rest}".strip() for task, rest in _bare(files).items() if task in escaped
    }


def _bare(files: Sequence[File]) -> dict[str, str]:
    template = assigned_literal(files, "USER_TEMPLATE")
    return dict.fromkeys(TASKS, template) if isinstance(template, str) else {}


TEMPLATES = TemplateSource(_BUILTIN, lambda: [official_file()], "53b3d743e5c4ae7d", _with_instructions)
# The authors' other setting, with no instruction, examples or rule for the answer.
BARE_TEMPLATES = replace(TEMPLATES, official_hash="ef6ffe978ce65614", parse=_bare)
