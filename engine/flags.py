"""The settings that the engine's commands share."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.methods.plugins import load_plugin
from evalsuite.options import Options, count
from evalsuite.settings import add_flags, setting, settings_of
from evalsuite.terminal import Parser

DEFAULT_MODEL = "EleutherAI/pythia-160m"
PLUGIN_HELP = "Python files of methods and metrics"
MODEL, ENGINE = "model", "engine"  # headings of --help. Each pair may have its own settings of the first
_OF_A_TEXT = ("data", "text_field", "join")
_WHOLE = 2**40  # more tokens than any step holds


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([mgt])(i?b?)", text.lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"must be a size such as 2.5GiB, 80GB or 512MiB, not '{text}'")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** ("mgt".index(match[2]) + 2))


def _chunk_size(text: str) -> int:
    return _WHOLE if text == "whole" else count(text)


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """Each is also a keyword of `Engine`. None means that the user left one alone."""

    revision: str | None = setting(MODEL, "R", "the model's branch, tag or commit on the hub")
    tokenizer: str | None = setting(MODEL, "ID_OR_DIR", "take the tokenizer from here")
    trust_remote_code: bool | None = setting(MODEL, None, "run the tokenizer's own code")
    trained_length: int | None = setting(MODEL, "N", "the window, where the config's is wrong", count)
    rope_ratio: str | None = setting(
        MODEL, None, "what ChatGLM's rope_ratio scales", choices=["positions", "base"]
    )
    dtype: str | None = setting(MODEL, None, None, choices=["auto", "float32", "bfloat16", "float16"])

    device: str | None = setting(ENGINE, "DEVICE", "auto, cpu, cuda or cuda:N")
    backend: str | None = setting(
        ENGINE, None, None, choices=["auto", "triton", "flash", "cudnn", "cpu", "reference"]
    )
    eager: bool | None = setting(ENGINE, None, "decode without CUDA graphs")
    chunk_size: int | None = setting(ENGINE, "N", "tokens in one step, or 'whole'", _chunk_size)
    memory_limit: int | None = setting(ENGINE, "SIZE", "such as 40GiB (default: what is free)", size)
    tp: int | None = setting(ENGINE, "N", "split the model among N GPUs, or N processes on a CPU", count)


OF_A_MODEL = tuple(each.name for each in settings_of(EngineSettings, MODEL))
OF_THE_ENGINE = tuple(each.name for each in settings_of(EngineSettings, ENGINE))


def add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plugin", nargs="+", metavar="FILE", help=PLUGIN_HELP)


def load_plugins(arguments: Sequence[str] | None) -> list[str]:
    """Before the other flags are read, since a method's parameters are among them."""
    early = Parser(add_help=False)
    add_plugin_flag(early)
    files = early.parse_known_args(arguments)[0].plugin or ()
    return [name for file in dict.fromkeys(files) for name in load_plugin(file)]


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """For a command that takes one model."""
    parser.add_argument("--model", default=DEFAULT_MODEL, metavar="ID_OR_DIR", help="default: %(default)s")
    parser.add_argument("--adapter", metavar="ID_OR_DIR", help="a PEFT LoRA adapter to merge into it")


def add_text_flags(parser: argparse.ArgumentParser, heading: str) -> None:
    """For a command that reads a text as the perplexity suite does."""
    of_a_text = (each for each in settings_of(Options) if each.name in _OF_A_TEXT)
    helps = {"data": "text files, folders or rows, as for the perplexity suite"}
    add_flags(
        parser, (replace(each, group=heading, help=helps.get(each.name, each.help)) for each in of_a_text)
    )


def text_options(flags: argparse.Namespace) -> Options:
    return Options(**{name: getattr(flags, name) for name in _OF_A_TEXT})


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, settings_of(EngineSettings))


def engine_settings(flags: EngineSettings | argparse.Namespace) -> dict[str, Any]:
    """The keywords for `Engine`."""
    settings = {key: getattr(flags, key) for key in (*OF_A_MODEL, *OF_THE_ENGINE)}
    return {key: value for key, value in settings.items() if value is not None}
