"""What a run says of itself before it starts: the model, the methods, each suite, and what looks amiss."""

import logging
import math
from collections.abc import Sequence

from rich.console import Console

from engine.clients.served_info import ServedInfo
from engine.eval.compression import tasks_without_boundary
from engine.eval.model_run import ModelRun
from evalsuite.workload import Workload

log = logging.getLogger(__name__)

_MARK_THE_CONTEXT = (
    " To hide it, write {context} for the text before it in the template. --fields context=NAME says which "
    "field that is."
)

_QUESTION_MODES = {
    False: "hidden: a method's context ends where the question begins",
    True: "seen: a method's context is the whole prompt, with its question",
}


def print_header(name: str, parts: Sequence[ModelRun], status: Console) -> None:
    """Prints one model's header. Its methods are listed again only for a suite in which they differ."""

    def say(label: str, text: str) -> None:
        status.print(f"{label:<9}{text}")

    engine = parts[0].engine
    say("model", f"{name}, window {engine.window:,} tokens")
    if quantization := parts[0].info.quantization:
        say("weights", quantization.describe(engine.dtype))
    if isinstance(info := parts[0].info, ServedInfo):
        say("server", f"{info.server.url}, up to {info.concurrency} requests at a time")
    else:
        say("engine", f"{engine.dtype} on {engine.device}, backend {engine.backend}")
    listed: list[str] = []
    for part in parts:
        methods = [_describe_method(part, method) for method in part.methods]
        if methods != listed:
            for index, text in enumerate(listed := methods):
                say("" if index else "methods", text)
            modes = {chain.sees_question for chain in part.chains.values() if chain.needs_boundary}
            for index, mode in enumerate(sorted(modes)):
                say("" if index else "question", _QUESTION_MODES[mode])
        say("samples", _describe_samples(part))
        say("protocol", describe_protocol(part.workload))
        _warn(part)


def _is_surveyed_whole(part: ModelRun) -> bool:
    return len(part.survey) == len(part.workload.drafts.roster)


def _describe_samples(part: ModelRun) -> str:
    drafts, tokens = part.workload.drafts, sum(len(sample.tokens) for sample in part.survey.values())
    text = f"{len(drafts.roster):,} of {part.title} for each method"
    text += f", {part.draws:,} draws of each" * (part.draws > 1)
    # --dry-run builds them all, and so can count.
    return f"{text}, with {tokens:,} prompt tokens" if _is_surveyed_whole(part) else text


def describe_protocol(workload: Workload) -> str:
    hidden = ("hash", "hashes", "version", "of_every")  # these tell runs apart, and tell a reader nothing
    shown = ((name, value) for name, value in workload.protocol.items() if value is not None)
    pairs = (f"{name.replace('_', ' ')}: {value}" for name, value in shown if not name.endswith(hidden))
    return "; ".join(pairs).replace("\n", "\\n")


def _describe_method(part: ModelRun, method: str) -> str:
    engine, kernels = part.engine, part.attention[method]
    text, reach = part.info.describe(method), part.info.reach(method)
    if reach and reach != engine.window:
        text += ", made for any length" if math.isinf(reach) else f", made for {reach:,} tokens"
    # Only a GPU's backends have a choice of attention kernels.
    return text if engine.backend.startswith(kernels) else f"{text}, on {kernels}"


def _warn(part: ModelRun) -> None:
    engine, samples = part.engine, list(part.survey.values())
    whole = _is_surveyed_whole(part)
    past = sum(len(sample.tokens) > engine.window for sample in samples)
    # Generated tasks pass the window on purpose.
    if past and "max_length" in part.suite.accepts:
        log.warning(
            "%s prompts pass the model's window of %d tokens; --max-length would cut them.",
            *(f"{past} of {len(samples)}" if whole else "Some", engine.window),
        )
    hidden = any(chain.hides_question for chain in part.chains.values())
    if hidden and (tasks := tasks_without_boundary(samples, whole)):
        log.warning(
            "In %s no question follows the context, so the whole prompt is taken as the context, as if the "
            "question were seen.%s",
            *(", ".join(tasks), _MARK_THE_CONTEXT * ("template" in part.suite.accepts)),
        )
    lengths = sorted({(len(sample.tokens), sample.total_len) for sample in samples}, reverse=True)
    which = "every sample" if whole else "the shortest and the longest samples"
    for pair in part.info.equivalent_methods(part.methods, lengths):
        log.warning("%s and %s give the same plan for %s of %s.", *pair, which, part.suite.name)
