"""A bound on the memory that steps hold beside the weights and the cache."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from engine.model.config import DeltaNetSpec, LayerSpec, ModelConfig, MoESpec
from engine.model.sizes import layer_input_width
from engine.model.tensor_parallel import TensorParallel
from engine.runtime.decode_tables import SEAT_ROWS
from engine.runtime.planner import RequestPlan
from engine.runtime.sampler import WHOLE_ROWS
from engine.runtime.scheduler import MAX_RUNNING
from engine_kernels.contract import DECODE_TOKENS
from engine_kernels.reference import HEAD_SLICE, Backend

# The partial results of attention that is split over keys, and cuBLAS's own memory.
_KERNEL_SCRATCH = 192 << 20
_BYTES_PER_LOGIT = 48  # while a token is drawn: a few float32 copies, and a sort with its indices


@dataclass(frozen=True)
class Workspace:
    config: ModelConfig
    backend: Backend
    tp: TensorParallel
    chunk_size: int

    def size_bytes(self, plans: Collection[RequestPlan], all_tokens: int) -> int:
        """For running these requests together. They have `all_tokens` between them."""
        tokens, requests = min(self.chunk_size, all_tokens), min(len(plans), MAX_RUNNING)
        decoded = min(tokens, requests * DECODE_TOKENS)
        rotations = max(plan.num_rotations for plan in plans)
        # Seats are a power of two in number, and are shorter where a method needs many rotations.
        table_rows = tokens * rotations + 2 * requests * SEAT_ROWS * min(rotations, 4)
        metadata = table_rows * 4 * self.config.attention.head_dim  # a float32 cosine and sine for each pair
        # The layers' activations are gone by the time that tokens are chosen.
        choosing = _BYTES_PER_LOGIT * min(decoded, WHOLE_ROWS) * self.config.vocab
        step = metadata + max(tokens * self._token_bytes, choosing)
        if not self.backend.fuses_operations:
            return step + 8 * decoded * self.config.vocab
        # CUDA graphs keep a decode step's activations in a pool of their own.
        return step + decoded * self._token_bytes + _KERNEL_SCRATCH

    @cached_property
    def _token_bytes(self) -> int:
        """The most that one token's activations take at once."""
        hidden = self.config.hidden
        # Without fused kernels, an operation makes float32 copies on its way.
        itemsize = self.backend.dtype.itemsize if self.backend.fuses_operations else 8
        # The float32 residual, a copy of it for an output norm, and the blocks' inputs and outputs.
        kept = 8 * hidden + 4 * itemsize * hidden
        kept += (4 + 2 * itemsize) * layer_input_width(
            self.config
        )  # as projected, in float32, and normalised
        widest = max(map(self._widest, set(self.config.layers)))
        return kept + max(itemsize * widest, 12 * HEAD_SLICE)

    def _widest(self, layer: LayerSpec) -> int:
        """The most values that a token has at once inside the layer's mixer or its feed-forward block."""
        mixer, block, tp = layer.mixer, layer.feed_forward, self.tp
        if isinstance(mixer, DeltaNetSpec):
            # The projection, its convolution, the output, and a GPU's two rows for each head of a block.
            shape = tp.local_shape(mixer)
            mixing = 2 * shape.input_width + 2 * shape.output_width + 128 * shape.value_heads
        else:
            # Queries exist as projected, as rotated, and as the outputs of bands and of their merge.
            mixing = mixer.head_dim * (6 * len(tp.local_heads(mixer)) + 2 * len(tp.local_kv_heads(mixer)))
        if isinstance(block, MoESpec):
            picks = block.experts_per_token * (block.expert.hidden // tp.size + self.config.hidden)
            mlps = filter(None, (block.shared_expert, block.beside))
            dense = sum(3 * mlp.hidden // tp.size + 2 * self.config.hidden for mlp in mlps)
            return max(mixing, picks + 4 * block.experts + dense)
        return max(mixing, (2 + block.gated) * block.hidden // tp.size)
