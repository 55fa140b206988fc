"""The flags that the engine's commands share. Each defaults to None, so that a given one stands out."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

from engine.methods.plugins import load_plugin
from evalsuite.options import count
from evalsuite.terminal import Parser

DEFAULT_MODEL = "EleutherAI/pythia-160m"
# Each is also a keyword of `Engine`.
OF_A_MODEL = ("revision", "tokenizer", "trained_length", "rope_ratio", "trust_remote_code", "dtype")
OF_THE_ENGINE = ("device", "backend", "eager", "chunk_size", "memory_limit", "tp")
OF_A_SERVER = ("endpoint", "api_key_env", "concurrency")  # of a served model, beside some of OF_A_MODEL
DEFAULT_CONCURRENCY = 8
_WHOLE = 2**40  # more tokens than any step holds


def add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plugin", nargs="+", metavar="FILE", help="Python files of methods")


def load_plugins(arguments: Sequence[str] | None, more: Sequence[str] = ()) -> list[str]:
    """Before the other flags are read, since a method's parameters are among them."""
    early = Parser(add_help=False)
    add_plugin_flag(early)
    files = early.parse_known_args(arguments)[0].plugin or ()
    return [name for file in dict.fromkeys([*more, *files]) for name in load_plugin(file)]


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--revision", metavar="R", help="the model's branch, tag or commit on the hub")
    add("--tokenizer", metavar="ID_OR_DIR", help="take the tokenizer from here")
    add("--trust-remote-code", action="store_true", default=None, help="run the tokenizer's own code")
    add("--trained-length", type=count, metavar="N", help="the window, where the config's is wrong")
    add("--rope-ratio", choices=["positions", "base"], help="what ChatGLM's rope_ratio scales")

    add = parser.add_argument_group("engine").add_argument
    add("--dtype", choices=["auto", "float32", "bfloat16", "float16"])
    add("--device", help="auto, cpu, cuda or cuda:N")
    add("--backend", choices=["auto", "triton", "flash", "cudnn", "cpu", "reference"])
    add("--eager", action="store_true", default=None, help="decode without CUDA graphs")
    add("--chunk-size", type=_chunk_size, metavar="N", help="tokens in one step, or 'whole'")
    add("--memory-limit", type=size, metavar="SIZE", help="such as 40GiB (default: what is free)")
    add("--tp", type=count, metavar="N", help="split the model among N GPUs, or N processes on a CPU")


def engine_settings(flags: argparse.Namespace) -> dict[str, Any]:
    settings = {key: getattr(flags, key) for key in (*OF_A_MODEL, *OF_THE_ENGINE)}
    return {key: value for key, value in settings.items() if value is not None}


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([mgt])(i?b?)", text.lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"must be a size such as 2.5GiB, 80GB or 512MiB, not '{text}'")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** ("mgt".index(match[2]) + 2))


def _chunk_size(text: str) -> int:
    return _WHOLE if text == "whole" else count(text)
