"""The Python API: load a checkpoint once, then generate or score under any method."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Self, TypeVar

from engine.errors import InputError
from engine.model.checkpoint import Checkpoint, locate
from engine.model.decoder import Decoder
from engine.model.tokenizer import Tokenizer
from engine.model.weights import load_decoder
from engine.positions.plan import Plan
from engine.positions.rows import key_maps, share_equal
from engine.positions.scaling import Scaling
from engine.requests import Completion, Generate, LogProbs, Score
from engine.runtime.cache import PagePool, new_cache, pages_for
from engine.runtime.graphs import CudaRecorder
from engine.runtime.hardware import choose_backend
from engine.runtime.jobs import Generation, Job, Scoring
from engine.runtime.loop import run_steps
from engine.runtime.memory import MemoryPlanner
from engine.runtime.scheduler import Chunk, Scheduler
from engine.runtime.step import TableBuilder
from engine.runtime.work import WorkMeter
from engine_kernels.contract import BackendUnavailable

_Result = TypeVar("_Result", Completion, LogProbs)
_DEFAULT_CHUNK_SIZE = {"cpu": 1024, "cuda": 8192}


class Engine:
    """A checkpoint on a device. Weights are read by `load`, or else by the first run.

    `model` and `tokenizer` are hub ids or folders. `chunk_size` is the number of tokens in one step.
    `eager` turns off CUDA graphs.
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
    ) -> None:
        if chunk_size is not None and chunk_size < 1:
            raise InputError(f"the chunk size must be at least 1, not {chunk_size}")
        self._checkpoint = Checkpoint(model, revision)
        self._config = self._checkpoint.config
        self._backend = choose_backend(self._checkpoint, device, dtype, backend)
        self._chunk_size = chunk_size or _DEFAULT_CHUNK_SIZE[self._backend.device.type]
        self._memory = MemoryPlanner(self._config, self._backend, self._chunk_size)
        self._tokenizer_source = None if tokenizer is None else os.fspath(tokenizer)
        self._graphs = not eager and self._backend.graph_safe and self._backend.device.type == "cuda"
        self._decoder: Decoder | None = None

    @property
    def window(self) -> int:
        """The length that the checkpoint was trained for. It is no limit."""
        return self._config.positions.window

    @property
    def device(self) -> str:
        return str(self._backend.device)

    @property
    def dtype(self) -> str:
        return str(self._backend.dtype).removeprefix("torch.")

    @property
    def backend(self) -> str:
        """The kernels in use, in words."""
        return self._backend.describe() + (", decoding with CUDA graphs" if self._graphs else "")

    @property
    def chunk_size(self) -> int:
        return self._chunk_size

    @property
    def fingerprint(self) -> str:
        """A short hash of the config and of samples of the weights."""
        return self._checkpoint.fingerprint

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if source := self._tokenizer_source:
            return Tokenizer(locate(source, None), source)
        return Tokenizer(self._checkpoint.folder, self._checkpoint.name)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Every id that ends an answer, by the configs, the tokenizer or the chat template."""
        return frozenset(self._checkpoint.eos_ids | self.tokenizer.turn_end_ids)

    def load(self) -> Self:
        """Reads the weights now, if they are not read yet."""
        self._loaded()
        return self

    def describe(self, scaling: str) -> str:
        """The whole chain that `scaling` stands for: the checkpoint's own first, and defaults spelled out."""
        chain = Scaling.parse(scaling)
        plan = self._plans(scaling, self.window)[0]
        own = self._config.positions.scaling.with_defaults()
        text = (
            f"the checkpoint's {own}, then {chain.with_defaults()}"
            if own.links
            else str(chain.with_defaults())
        )
        if (window := self._config.positions.window_under(chain)) != self.window:
            text += f", with a window of {window:,}"
        untrained = plan.slopes is not None and self._config.positions.rotary_dim
        return f"{text} (an untrained ablation on a rotary model)" if untrained else text

    def attention_kernels(self, scaling: str, length: int) -> str:
        """What would prefill a prompt of `length` tokens. Raises InputError if the backend cannot."""
        job = Job(0, (), scaling, length, length)
        job.pages = [0]
        size = min(self._chunk_size, length, _DEFAULT_CHUNK_SIZE["cuda"])
        chunks = [Chunk(job, 0, size), Chunk(job, length - size, length)]
        plans = share_equal(self._plans(scaling, length), length)
        rows = (
            band
            for plan in {id(plan): plan for plan in plans}.values()
            for band in TableBuilder(chunks, [plan, plan], self._config).attention_rows()
        )
        try:
            return " and ".join(sorted({name for band in rows for name in self._backend.route(band)}))
        except BackendUnavailable as error:
            raise InputError(f"{scaling}: {error}. The auto and triton backends run every plan") from error

    def check(self, length: int, scaling: str = "native") -> None:
        """Raises InputError unless a request of `length` tokens, output included, can run under `scaling`."""
        unread = self._memory.weight_bytes if self._decoder is None else 0
        self._memory.cache_pages(length, pages_for(length), self._key_copies(scaling, length), unread)
        self.attention_kernels(scaling, length)

    def generate(
        self,
        prompts: Sequence[str | Sequence[int]],
        *,
        max_new_tokens: int,
        scaling: str = "native",
        stop_ids: Collection[int] | None = None,
        stop_strings: Sequence[str] = (),
    ) -> list[Completion]:
        """Continues each prompt greedily. Text is used as it stands, with no chat template."""
        requests = [
            Generate(
                ids,
                max_new_tokens=max_new_tokens,
                scaling=scaling,
                stop_ids=stop_ids,
                stop_strings=stop_strings,
            )
            for ids in self._encode(prompts)
        ]
        return self._in_order(requests, Completion)

    def score(self, texts: Sequence[str | Sequence[int]], *, scaling: str = "native") -> list[LogProbs]:
        """The log-probability of every token but the first, for each text."""
        return self._in_order([Score(ids, scaling=scaling) for ids in self._encode(texts)], LogProbs)

    def run(
        self, requests: Sequence[Generate | Score], *, progress: Callable[[float], object] | None = None
    ) -> Iterator[tuple[int, Completion | LogProbs]]:
        """Runs any mix of requests and methods in one batch, and yields (index, result) as each finishes.

        After every step, `progress` gets an estimate of the share of the work that is done.
        """
        jobs = [self._job(index, request) for index, request in enumerate(requests)]
        if not jobs:
            return
        longest = max(job.total_len for job in jobs)
        # In order of length, so that each method ends up with its longest request.
        lengths = {job.scaling: job.total_len for job in sorted(jobs, key=lambda job: job.total_len)}
        for scaling, length in lengths.items():
            self.check(length, scaling)
        decoder = self._loaded()
        key_copies = max(self._key_copies(scaling, length) for scaling, length in lengths.items())
        pages = self._memory.cache_pages(
            longest, sum(pages_for(job.total_len) + 1 for job in jobs), key_copies
        )
        cache = new_cache(self._config, self._backend, pages, key_copies)
        meter = WorkMeter(self._config, jobs)
        recorder = CudaRecorder(self._backend.device) if self._graphs else None
        for chunks, finished in run_steps(
            decoder, cache, Scheduler(jobs, PagePool(pages), self._chunk_size), recorder
        ):
            if progress:
                progress(meter.advance(chunks))
            for job in finished:
                assert job.result is not None
                yield job.index, job.result

    def _loaded(self) -> Decoder:
        if self._decoder is None:
            self._decoder = load_decoder(self._checkpoint, self._backend)
        return self._decoder

    def _plans(self, scaling: str, length: int) -> list[Plan]:
        return self._config.plans(Scaling.parse(scaling), length, length)

    def _key_copies(self, scaling: str, length: int) -> int:
        return max(len(key_maps(plan)) for plan in self._plans(scaling, length))

    def _job(self, index: int, request: Generate | Score) -> Job:
        if isinstance(request.tokens, str):
            raise InputError("a request takes token ids; encode text with engine.tokenizer.encode")
        vocab = self._config.vocab
        if not 0 <= min(request.tokens) <= max(request.tokens) < vocab:
            raise InputError(f"a token id lies outside the model's {vocab:,}; is this the model's tokenizer?")
        if isinstance(request, Score):
            return Scoring(index, request)
        stop_ids = self.stop_ids if request.stop_ids is None else request.stop_ids
        return Generation(index, request, {id for id in stop_ids if 0 <= id < vocab}, self.tokenizer.decode)

    def _encode(self, texts: Sequence[str | Sequence[int]]) -> list[Sequence[int]]:
        if isinstance(texts, str) or any(isinstance(text, int) for text in texts):
            raise InputError("pass a list of texts or of id lists, even for one")
        return [self.tokenizer.encode(text) if isinstance(text, str) else text for text in texts]

    def _in_order(self, requests: Sequence[Generate | Score], kind: type[_Result]) -> list[_Result]:
        return [result for _, result in sorted(self.run(requests)) if isinstance(result, kind)]
