"""The Python API: load a checkpoint once, then generate or score under any method."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Self, TypeVar

from engine.errors import InputError
from engine.methods.positions.position_map import PositionMap
from engine.methods.spec import Chain
from engine.model.tensor_parallel import TensorParallel
from engine.model.tokenizer import Tokenizer
from engine.model.weights import load_decoder
from engine.model_info import ModelInfo
from engine.parallel.driver import Driver
from engine.requests import Completion, Generate, LogProbs, Request, Result, Score, spec_of
from engine.runtime.core import DEFAULT_CHUNK_SIZE, EngineCore
from engine.runtime.divergence import run_with_baselines
from engine.runtime.executor import Executor
from engine.runtime.graphs import CudaRecorder
from engine.runtime.hardware import choose_backend

log = logging.getLogger(__name__)

_Result = TypeVar("_Result", Completion, LogProbs)


class Engine:
    """A checkpoint on a device. Weights are read by `load`, or else by the first run.

    `model`, `tokenizer` and `adapter` are hub ids or folders. `chunk_size` is the number of tokens in a step.
    `eager` turns off CUDA graphs. `memory_limit` is in bytes. `tp` splits the model among so many processes.
    Wherever a spec is taken as `scaling`, `method` is another name for it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        dtype: str = "auto",
        device: str = "auto",
        backend: str = "auto",
        chunk_size: int | None = None,
        eager: bool = False,
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        adapter: str | os.PathLike[str] | None = None,
        trained_length: int | None = None,
        rope_ratio: str | None = None,
        trust_remote_code: bool = False,
        memory_limit: int | None = None,
        tp: int = 1,
    ) -> None:
        counts = {
            "chunk_size": chunk_size,
            "trained_length": trained_length,
            "memory_limit": memory_limit,
            "tp": tp,
        }
        for name, value in counts.items():
            if value is not None and not (isinstance(value, Integral) and value >= 1):
                raise InputError(f"{name} must be a whole number, at least 1, not {value!r}")
        self._info = ModelInfo(
            model,
            revision=revision,
            tokenizer=tokenizer,
            adapter=adapter,
            trained_length=trained_length,
            rope_ratio=rope_ratio,
            trust_remote_code=trust_remote_code,
        )
        self._core = open_core(self._info, dtype, device, backend, chunk_size, eager, memory_limit, tp)

    @property
    def window(self) -> int:
        """The length that the checkpoint was trained for. It is no limit."""
        return self._info.window

    @property
    def device(self) -> str:
        return str(self._core.executor.backend.device)

    @property
    def dtype(self) -> str:
        return str(self._core.executor.backend.dtype).removeprefix("torch.")

    @property
    def quantization(self) -> str | None:
        """The format that the weights are stored in, if they are quantised. They run in `dtype`."""
        quantization = self._info.checkpoint.quantization
        return quantization.name if quantization else None

    @property
    def backend(self) -> str:
        """The kernels in use, in words."""
        executor = self._core.executor
        parts = [executor.backend.describe()]
        if executor.new_recorder:
            parts.append("decoding with CUDA graphs")
        if executor.tp.size > 1:
            parts.append(f"on {executor.tp.size} ranks")
        return ", ".join(parts)

    @property
    def chunk_size(self) -> int:
        return self._core.chunk_size

    @property
    def fingerprint(self) -> str:
        """A short hash of the config and of all the weights."""
        return self._info.checkpoint.fingerprint

    @property
    def tokenizer(self) -> Tokenizer:
        return self._info.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer) -> None:
        self._info.tokenizer = tokenizer

    @property
    def stop_ids(self) -> frozenset[int]:
        """Every id that ends an answer, by the configs, the tokenizer or the chat template."""
        return self._info.stop_ids

    @stop_ids.setter
    def stop_ids(self, ids: frozenset[int]) -> None:
        self._info.stop_ids = ids

    def load(self) -> Self:
        """Reads the weights now, if they are not read yet."""
        self._core.executor.load()
        return self

    def describe(self, scaling: str = "native", *, method: str | None = None) -> str:
        """The chain that a spec stands for: the checkpoint's scaling first, and defaults spelled out."""
        return self._info.describe(spec_of(scaling, method))

    def reach(self, scaling: str = "native", *, method: str | None = None) -> float | None:
        """The length that a spec is made for, which may be infinite. None if its methods do not say."""
        return self._info.reach(spec_of(scaling, method))

    def positions(self, length: int, scaling: str = "native", *, method: str | None = None) -> PositionMap:
        """The wavelengths and distances with which a spec scores `length` tokens. It needs no weights."""
        return self._info.positions(length, spec_of(scaling, method))

    def check(
        self, length: int, scaling: str = "native", *, generates: bool = True, method: str | None = None
    ) -> str:
        """Raises InputError unless a request of `length` tokens, output included, can run under the spec.

        Returns the attention kernels that would prefill it, in words.
        """
        core, chain = self._core, Chain.parse(spec_of(scaling, method))
        plan = core.new_planner().plan_at(chain, length)
        core.memory.must_run_layerwise(plan, generates, core.room())
        window = self._info.config.attention.sliding_window
        if window and length > window and not chain.is_baseline:
            log.warning("Every layer of this model sees only %d tokens, whatever the method.", window)
        return " and ".join(sorted(core.attention_kernels(plan)))

    def generate(
        self,
        prompts: Iterable[str | Iterable[int]],
        *,
        max_new_tokens: int,
        scaling: str = "native",
        stop_ids: Iterable[int] | None = None,
        stop_strings: Iterable[str] = (),
        temperature: float = 0.0,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int = 0,
        draws: int = 1,
        method: str | None = None,
    ) -> list[Completion]:
        """Continues each prompt, as `Generate` does. Text is used as it stands, with no chat template.

        The list has `draws` completions of the first prompt, then as many of the second, and so on.
        """
        if not (isinstance(draws, Integral) and draws >= 1):
            raise InputError(f"draws must be a whole number, at least 1, not {draws!r}")
        if draws > 1 and not temperature:
            raise InputError("draws needs a temperature above 0, since greedy outputs are all the same")
        # Made once, because the stop ids and strings may be iterators.
        template = Generate(
            [0],
            max_new_tokens=max_new_tokens,
            scaling=spec_of(scaling, method),
            stop_ids=stop_ids,
            stop_strings=stop_strings,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
        )
        firsts = [replace(template, tokens=ids) for ids in self._encode(prompts)]
        seeds = [int(seed) + (draw << 64) for draw in range(draws)]  # far from those of the next seed
        return self._in_order([replace(first, seed=each) for first in firsts for each in seeds], Completion)

    def score(
        self, texts: Iterable[str | Iterable[int]], *, scaling: str = "native", method: str | None = None
    ) -> list[LogProbs]:
        """The log-probability of every token but the first, for each text."""
        requests = [Score(ids, scaling=scaling, method=method) for ids in self._encode(texts)]
        return self._in_order(requests, LogProbs)

    def run(
        self,
        requests: Iterable[Request],
        *,
        progress: Callable[[float], object] | None = None,
        on_error: Callable[[int, Exception], object] | None = None,
    ) -> Iterator[tuple[int, Result]]:
        """Runs any mix of requests and methods, and yields (index, result) as each finishes.

        After every step, `progress` gets an estimate of the share of the work that is done. With `on_error`,
        a request that fails while it runs is passed to that, and the others go on.
        """
        return run_with_baselines(self._core, requests, progress, on_error)

    def _encode(self, texts: Iterable[str | Iterable[int]]) -> list[Any]:
        is_one = isinstance(texts, str | Mapping)
        listed = [] if is_one else list(texts)
        if is_one or any(isinstance(text, Integral) or getattr(text, "ndim", 1) == 0 for text in listed):
            raise InputError("pass a list of texts or of id lists, even for one")
        return [self.tokenizer.encode(text) if isinstance(text, str) else text for text in listed]

    def _in_order(self, requests: Sequence[Request], kind: type[_Result]) -> list[_Result]:
        return [result for _, result in sorted(self.run(requests)) if isinstance(result, kind)]


def open_core(
    info: ModelInfo,
    dtype: str = "auto",
    device: str = "auto",
    backend: str = "auto",
    chunk_size: int | None = None,
    eager: bool = False,
    memory_limit: int | None = None,
    tp: int = 1,
) -> EngineCore:
    """The runtime behind an `Engine`, whose arguments these are. It reads no weights yet."""
    checkpoint, config, parallel = info.checkpoint, info.config, TensorParallel(0, tp)
    ops = choose_backend(checkpoint, parallel, device, dtype, backend)
    read_weights = partial(load_decoder, checkpoint, config, parallel, ops)
    if tp > 1:
        executor: Executor = Driver(
            config, ops, read_weights, parallel, checkpoint=checkpoint, backend_name=backend
        )
    else:
        graphs = not eager and ops.graph_safe and ops.device.type == "cuda"
        new_recorder = partial(CudaRecorder, ops.device) if graphs else None
        executor = Executor(config, ops, read_weights, new_recorder=new_recorder)
    return EngineCore(
        executor, chunk_size or DEFAULT_CHUNK_SIZE[ops.device.type], memory_limit, vocabulary=info
    )
