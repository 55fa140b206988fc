"""Finds the work that jobs have in common. Plans are compared by value, so any method takes part."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, pairwise

from engine.cache.manager import SharedPrefix
from engine.methods.positions.compare import last_values, layers_equal
from engine.requests import LogProbs, Result
from engine.runtime.jobs import Generation, Job, ScoredStates, Scoring
from engine_kernels.contract import PAGE


@dataclass(frozen=True)
class Savings:
    """The ways to do less work. None changes a result beyond rounding; tests and benchmarks turn them off."""

    prefix_caching: bool = True
    deduplication: bool = True
    last_layer: bool = True  # the last layer skips attention and the MLP where no logits are needed
    speculation: bool = True


def deduplicate(jobs: Sequence[Job]) -> dict[Job, list[Job]]:
    """Maps each job that must run to its duplicates: the jobs whose results can be cut from its result."""
    duplicates: dict[Job, list[Job]] = {}
    longer: list[list[Job]] = []  # the jobs that run, for each of the prompts that begin with the present one
    # In this order, a job comes after all that begin with its tokens.
    for prompt, group in groupby(
        sorted(jobs, key=lambda job: job.prompt, reverse=True), lambda job: job.prompt
    ):
        longer = [each for each in longer if each[0].prompt[: len(prompt)] == prompt]
        same, candidates = list(group), defaultdict[Hashable, list[Job]](list)
        is_alone = not longer and len(same) == 1
        length = min(len(prompt), *(job.plan.key.total_len for job in same))
        for other in chain(*longer):
            candidates[_kind(other, length)].append(other)
        for job in same:
            alike = [] if is_alone else candidates[_kind(job, length)]
            if original := next((other for other in alike if _covers(other, job)), None):
                duplicates[original].append(job)
            else:
                alike.append(job)
                duplicates[job] = []
        if running := [job for job in same if job in duplicates]:
            longer.append(running)
    return {job: duplicates[job] for job in jobs if job in duplicates}


def _kind(job: Job, length: int) -> Hashable:
    """Jobs of different kinds do not compute the same over their first `length` tokens."""
    if job.plan.keeps_state or job.attention_at or job.top_log_probs:
        return job
    seed = job.request.seed if isinstance(job, Generation) else 0  # a prompt may have thousands of draws
    return job.plan.compression, last_values(job.plan.layers, length), seed


def _covers(original: Job, job: Job) -> bool:
    if isinstance(original, Scoring) and isinstance(job, Scoring):
        covers = original.first_target <= job.first_target and original.keeps_states == job.keeps_states
    elif isinstance(original, Generation) and isinstance(job, Generation):
        covers = len(job.prompt) == len(original.prompt) and _decoding(job) == _decoding(original)
    else:
        covers = False
    length = max(job.plan.key.total_len, job.plan.context_reach)
    return (
        covers and original.plan.compression == job.plan.compression and _plans_equal(original, job, length)
    )


def _decoding(job: Generation) -> dict[str, object]:
    return vars(job.request) | dict.fromkeys(["tokens", "scaling", "context_len"])


def _plans_equal(one: Job, other: Job, length: int) -> bool:
    stateless = not (one.plan.keeps_state or other.plan.keeps_state)
    return stateless and layers_equal(one.plan.layers, other.plan.layers, length)


def part_for(duplicate: Job, original: Job, result: Result) -> Result:
    """A duplicate's result, from that of the job that ran."""
    if isinstance(original, Scoring) and isinstance(duplicate, Scoring) and isinstance(result, LogProbs):
        skipped = duplicate.first_target - original.first_target
        rows = slice(skipped, duplicate.total_len - original.first_target)
        if isinstance(result, ScoredStates):
            result = replace(result, hidden=result.hidden[rows])
        return replace(result, values=result.values[rows])
    return result


def by_prefix(jobs: Sequence[Job]) -> list[Job]:
    """Brings together the jobs that begin alike, and otherwise keeps their order."""
    groups = defaultdict(list)
    for job in jobs:
        groups[job.plan.key.chain, _block(job, 0)].append(job)
    return [job for group in groups.values() for job in sorted(group, key=lambda job: job.prompt)]


def shared_prefixes(jobs: Sequence[Job]) -> dict[Job, list[SharedPrefix]]:
    """For jobs in the order of `by_prefix`, the prefixes that each has in common with its neighbours."""
    prefixes: dict[Job, list[SharedPrefix]] = {job: [] for job in jobs}
    nested: list[tuple[int, int]] = []  # a stack of the open prefixes: (length, index of the first job)
    for index, length in enumerate([*(_common_length(*pair) for pair in pairwise(jobs)), 0], 1):
        first = index - 1
        while nested and nested[-1][0] > length:
            ended, first = nested.pop()
            prefix = SharedPrefix(ended, num_waiting=index - first)
            for job in jobs[first:index]:
                prefixes[job].append(prefix)
        if length > (nested[-1][0] if nested else 0):
            nested.append((length, first))
    return prefixes


def _common_length(earlier: Job, job: Job) -> int:
    """How many of the earlier job's first tokens, in whole blocks, give the keys that this job needs."""
    if earlier.attention_at or job.attention_at:
        return 0
    most = min(len(earlier.prompt) - 1, len(job.prompt) - 1, job.first_output) // PAGE
    blocks = 0
    while blocks < most and _block(earlier, blocks) == _block(job, blocks):
        blocks += 1
    return blocks * PAGE if blocks and _plans_equal(earlier, job, blocks * PAGE) else 0


def _block(job: Job, index: int) -> bytes:
    return job.prompt[index * PAGE : (index + 1) * PAGE].tobytes()
