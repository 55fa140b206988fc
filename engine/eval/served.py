"""Checks a sweep's served models against its flags and suites, before any model loads."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from engine.clients.limits import NO_LOG_PROBS, refuse_unless_prompt_method
from engine.clients.server import Server
from engine.errors import InputError
from engine.eval.settings import OF_A_SERVER, Settings
from engine.flags import OF_A_MODEL, OF_THE_ENGINE
from engine.model.hub import is_local
from evalsuite.options import flag
from evalsuite.suites.base import Suite

_OF_LOCAL_WEIGHTS = ("revision", "rope_ratio", "dtype", *OF_THE_ENGINE)


def server_settings(settings: Settings) -> dict[str, Any]:
    """Of one pair. A local model has none."""
    if settings.endpoint is None:
        return {}
    if not settings.model:
        raise InputError("--endpoint needs --model, which is the model's name on the server")
    return {key: value for key in OF_A_SERVER if (value := getattr(settings, key)) is not None}


def settings_of_a_pair(is_served: bool) -> list[str]:
    """Those that a model of that kind may have for itself."""
    served = [*(key for key in OF_A_MODEL if key not in _OF_LOCAL_WEIGHTS), *OF_A_SERVER]
    return served if is_served else list(OF_A_MODEL)


def refuse_unused(sweep: Settings, models: Sequence[Mapping[str, Any]]) -> None:
    """Where a sweep has both kinds of model, each takes the settings that apply to it."""
    given = {key for table in (sweep.given, *sweep.pairs) for key, each in table.items() if each.value}
    served = ["endpoint" in settings for settings in models]
    if not any(served) and (unused := given.intersection(OF_A_SERVER)):
        raise InputError(f"{flag(min(unused))} needs --endpoint")
    if any(served) and sweep.card:
        raise InputError("--card plans the memory of a local model, so it does not apply to --endpoint")
    if all(served) and (unused := given.intersection((*_OF_LOCAL_WEIGHTS, "workers"))):
        raise InputError(f"{flag(min(unused))} does not apply to --endpoint, whose server runs the model")


def check_served(settings: Mapping[str, Any], methods: Sequence[str], suites: Sequence[Suite]) -> None:
    Server.at(settings["endpoint"], settings.get("api_key_env"))
    name = settings["model"]
    if not find_spec("openai"):
        raise InputError("--endpoint needs the openai client: pip install 'longscore[endpoint]'")
    if settings.get("adapter"):
        raise InputError("--adapter does not apply to --endpoint; have the server load it, and give its name")
    for method in methods:
        refuse_unless_prompt_method(method)
    for suite in suites:
        if what := suite.needs_log_probs:
            raise InputError(f"{name} is served, so it cannot run {what}: {NO_LOG_PROBS}")
        if suite.options.chat_format not in (None, "checkpoint"):
            raise InputError(f"--chat-format does not apply to {name}, whose server applies its own template")
    missing = []
    if not (settings.get("tokenizer") or "/" in name or is_local(name)):
        missing.append("--tokenizer ID_OR_DIR, by which prompts are measured and cut")
    if not settings.get("trained_length"):
        missing.append("--trained-length N, the most tokens that its server takes")
    if missing:
        raise InputError(f"{name} is served, so it needs {', and '.join(missing)}")
