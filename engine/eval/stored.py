"""What a run folder already holds of one model on one suite, and whether a command may add to it."""

from collections.abc import Mapping

from engine import InputError
from engine.eval.compression import boundary_under
from engine.methods.spec import Chain
from evalsuite.results import group_by
from evalsuite.roster import Roster
from evalsuite.sameness import from_other_data
from evalsuite.samples import Record, Sample, Source
from evalsuite.stored_run import StoredRun
from evalsuite.suites.base import Suite
from evalsuite.workload import Workload

_ANOTHER_FOLDER = "Name another --out folder"


def sources_to_compare(stored: Mapping[Source, Mapping[str, Record]], workload: Workload) -> list[Source]:
    """The stored samples to build again before a run, to see that they are still the same.

    Where the protocol decides them all, one for each task, length and method will do.
    """
    sources = [source for source in stored if source in workload.drafts.roster]
    if not workload.follows_protocol:
        return sources
    pairs = ((source, method) for source in sources for method in stored[source])
    alike = group_by(pairs, lambda pair: (pair[0][:2], pair[1]))
    return list(dict.fromkeys(min(group)[0] for group in alike.values()))


def refuse_if_unlike(stored: Record, sample: Sample, chain: Chain | None) -> None:
    """`chain` is the stored record's method, if the command has that too."""
    held = f"the folder holds {stored.task} sample {stored.id}"
    if stored.key != sample.record.key:
        raise InputError(
            f"{held} with another prompt or answer, so the data or a template has changed. {_ANOTHER_FOLDER}"
        )
    if sample.record.key_tokens not in (None, stored.key_tokens):
        raise InputError(
            f"{held} over other key tokens than the evaluator has now found, so methods would not compare. "
            f"{_ANOTHER_FOLDER}"
        )
    if chain and not stored.error and stored.boundary != (boundary := boundary_under(chain, sample)):
        raise InputError(
            f"{held} under {stored.scaling} with its boundary at token {stored.boundary}, and it is now "
            f"at {boundary}, so it would act on other tokens. {_ANOTHER_FOLDER}"
        )


def refuse_other_data(run: StoredRun, model: str, suite: Suite, workload: Workload) -> None:
    """Raises if a stored sample is not among the command's, though no flag explains its absence."""
    if workload.follows_protocol:
        return
    stored, roster = {source for arm, source in run.records if arm.model == model}, workload.drafts.roster
    if rows := from_other_data(stored | set(roster), [roster, *run.declared(model)]):
        others = [rows[rows[0] in roster]]
    elif suite.generated:  # it chooses its own number of samples
        others = []
    else:
        others = [source for source in stored if not (source in roster or _left_out(source, suite, roster))]
    if others:
        task, _, id = min(others, key=str)
        raise InputError(
            f"the folder holds {task} sample {id}, which is from other data than these rows. "
            f"{_ANOTHER_FOLDER}"
        )


def _left_out(source: Source, suite: Suite, roster: Roster) -> bool:
    """By --limit, --tasks or --lengths."""
    if ids := roster.ids.get(source[:2]):
        return len(ids) == suite.options.limit
    return all(task != source[0] for task, _ in roster.ids) or bool(suite.options.lengths)
