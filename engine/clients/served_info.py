"""What can be said of a served model without its server. It stands where a checkpoint has a `ModelInfo`."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from engine.clients.messages import MessageTokenizer
from engine.clients.server import DEFAULT_CONCURRENCY, Server
from engine.errors import InputError
from engine.methods.facets import PROMPT, Pieces
from engine.methods.positions.plan import Context
from engine.methods.spec import Chain
from engine.model.hub import locate
from engine.requests import Generate


class ServedInfo:
    """The methods that it is asked about have passed `refuse_unless_prompt_method`."""

    quantization = None  # a server does not say

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.window: int = settings["trained_length"]
        self.server = Server.at(settings["endpoint"], settings.get("api_key_env"))
        self.concurrency: int = settings.get("concurrency", DEFAULT_CONCURRENCY)
        self.name: str = settings["model"]  # on the server
        self._settings = settings

    @cached_property
    def tokenizer(self) -> MessageTokenizer:
        settings = self._settings
        source = settings.get("tokenizer", self.name)
        try:
            folder = locate(source, None)
        except InputError as error:
            raise InputError(f"{error}. Name a tokenizer for the served model with --tokenizer") from error
        return MessageTokenizer(folder, source, settings.get("trust_remote_code", False))

    def cut(self, request: Generate) -> Pieces:
        """What is left of a request under its method."""
        length = len(request.tokens)
        ctx = self._context(length, length + request.max_new_tokens)
        return Chain.parse(request.scaling).split(Pieces([request], bos_ids=[]), ctx)

    def describe(self, spec: str) -> str:
        self.cut(Generate([0], max_new_tokens=1, scaling=spec))  # which refuses bad parameters
        return Chain.parse(spec).describe(self._context(self.window, self.window))

    def reach(self, spec: str) -> float | None:
        return Chain.parse(spec).reach(self._context(self.window, self.window))

    def cuts_prompts(self, spec: str) -> bool:
        return bool(Chain.parse(spec).of_facet(PROMPT))

    def equivalent_methods(
        self, specs: Sequence[str], lengths: Sequence[tuple[int, int]]
    ) -> list[tuple[str, str]]:
        """Pairs each method with the first one that cuts as much at every (prompt, total) length."""

        def cuts(spec: str) -> tuple[int, ...]:
            requests = (Generate(range(n), max_new_tokens=total - n, scaling=spec) for n, total in lengths)
            return tuple(self.cut(request).cut_tokens for request in requests)

        firsts: dict[tuple[int, ...], str] = {}
        return [(first, spec) for spec in specs if (first := firsts.setdefault(cuts(spec), spec)) != spec]

    def _context(self, prompt_len: int, total_len: int) -> Context:
        """The architecture is unknown, and a prompt method reads only lengths."""
        unknown: dict[str, Any] = dict.fromkeys(("heads", "kv_heads", "head_dim", "rotary_dim", "base"), 0)
        return Context(
            layer=0, trained_len=self.window, prompt_len=prompt_len, total_len=total_len, **unknown
        )
