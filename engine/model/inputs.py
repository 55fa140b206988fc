"""The tensors that the decoder is given for one step. `runtime/metadata.py` builds them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from torch import Tensor

from engine.methods.positions.attention_input import AttentionInput
from engine_kernels.contract import AttentionCall, BlockList, KeyBounds, PreparedBounds, Rotation
from engine_kernels.delta_net import PreparedRuns, RecurrentStates


@dataclass(frozen=True)
class LayerCache:
    """One layer's pages of the KV cache."""

    keys: list[Tensor]  # one rotated copy for each key map of a plan
    values: Tensor


@dataclass(frozen=True)
class BandCall:
    """One call of the attention kernel, for one band. Requests whose plans lack it have empty bounds."""

    key_copy: int
    rotation: Rotation  # of the queries
    bounds: PreparedBounds
    blocks: BlockList | None = None  # in sparse prefill, where a band may take several calls


@dataclass(frozen=True)
class CustomCall:
    """One call of a method's attention function, for the chunk of one request."""

    function: Callable[[AttentionInput], Tensor]
    first_row: int  # in the step
    first_token: int  # in its request
    rotation: Rotation
    bounds: KeyBounds


@dataclass(frozen=True)
class KeptCall:
    """One more call of the kernel for a band, over the entries that compressed contexts have kept.

    Its pages have one KV head. Its tokens are the step's, once for each KV head in turn.
    """

    keys: Tensor
    values: Tensor
    bounds: PreparedBounds
    kv_heads: int


class Stopwatch:
    """Adds up the host's time inside `with` blocks."""

    seconds = 0.0

    def __enter__(self) -> None:
        self.seconds -= time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.seconds += time.perf_counter()


@dataclass(frozen=True)
class BlockChoice:
    """The arguments of `Backend.top_blocks`."""

    summaries: Tensor
    completed: Tensor | None  # the first slots of the blocks that this step fills, which need a summary
    bounds: PreparedBounds
    size: int
    count: int
    stopwatch: Stopwatch


@dataclass(frozen=True)
class SelectedCall:
    """The attention of the requests under one rule that limits what is read after the boundary.

    Its pages and its tokens are as for a `KeptCall`, but hold those requests' later entries too.
    """

    cache: LayerCache
    kv_heads: int
    slot_mapping: Tensor
    parts: Sequence[tuple[int, PreparedBounds]]  # each with its band's place among the step's
    choice: BlockChoice | None


@dataclass(frozen=True)
class LiveCall:
    """Attention over one request's entries that are in no page, since a method keeps changing them."""

    rows: slice
    bands: Sequence[int]  # the places of the request's bands among the step's
    # From its queries by band, its keys by copy and its values, to its output and log-sum-exp.
    attend: Callable[[Sequence[Tensor], Sequence[Tensor], Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Observed:
    """Tensors that the layer fills, for eviction rules to read."""

    q: Tensor  # of every row, as projected
    lse: Tensor | None
    is_stored: bool = False  # whether an earlier pass has filled `q`, and stored the keys and values


class Probe(Protocol):
    """Measures the attention of some of one request's rows in one layer. It is shown each call of a step."""

    first_row: int  # of its request, in the step

    def see_pages(self, call: AttentionCall) -> None: ...
    def see_kept(self, call: AttentionCall) -> None: ...
    def see_selected(self, call: AttentionCall) -> None: ...
    def call_custom(self, function: Callable[[AttentionInput], Tensor], x: AttentionInput) -> Tensor: ...


@dataclass(frozen=True)
class AttentionMetadata:
    """What one attention layer needs for a step. Layers with equal plans and block tables share it."""

    slot_mapping: Tensor  # where each token's key and value go: page * PAGE + offset
    key_rotations: list[Rotation]  # by key copy
    # The rows whose queries are needed, if not all are. The fields below cover only these rows.
    query_rows: Tensor | None = None
    bands: Sequence[BandCall] = ()
    head_gain: Tensor | None = None  # [tokens, heads, 1], where the gain differs by head
    custom_calls: Sequence[CustomCall] = ()
    kept_calls: Sequence[KeptCall | None] = ()  # by band, where contexts are compressed
    selected_calls: Sequence[SelectedCall] = ()
    only_selected: bool = False  # whether those serve every request, so that none reads the ordinary pages
    live_calls: Sequence[LiveCall] = ()
    observed: Observed | None = None
    probes: Sequence[Probe] = ()


@dataclass(frozen=True)
class RecurrentMetadata:
    """What a recurrent layer needs for a step."""

    runs: PreparedRuns
    query_rows: Tensor | None = None  # the rows whose outputs are needed, if not all are


LayerMetadata: TypeAlias = AttentionMetadata | RecurrentMetadata
LayerMemory: TypeAlias = LayerCache | RecurrentStates


@dataclass(frozen=True)
class ModelInput:
    tokens: Tensor
    metadata: Sequence[LayerMetadata]  # by layer
