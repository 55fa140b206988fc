"""Launches the Triton kernel. The other operations are PyTorch's."""

from contextlib import nullcontext

import torch
import triton
from torch import Tensor

from engine_kernels.contract import PAGE, Alibi, Batch
from engine_kernels.gpu.attention import paged_attention
from engine_kernels.reference import Backend


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> None:
        super().__init__(device, dtype)
        self._block_dim = max(16, triton.next_power_of_2(head_dim))
        # Exact float32 products do not use tensor cores, and their operands take more registers.
        if dtype == torch.float32:
            self.tile_rows, self._block_keys = 32, 16
        elif self._block_dim > 128:
            self.tile_rows, self._block_keys = 64, 32
        else:
            self.tile_rows, self._block_keys = 128, 32

    def describe(self) -> str:
        return f"{self.name} (interpreted)" if interpreting() else self.name

    def attend(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: Batch,
        lo: Tensor,
        hi: Tensor,
        scale: float,
        softcap: float | None = None,
        alibi: Alibi | None = None,
    ) -> tuple[Tensor, Tensor]:
        assert keys.stride() == values.stride()
        q = q.contiguous()
        _, heads, head_dim = q.shape
        kv_heads = keys.shape[1]
        out, lse = torch.empty_like(q), torch.empty(q.shape[:2], dtype=torch.float32, device=q.device)
        bias = (alibi.slopes, alibi.query_positions, alibi.key_positions) if alibi else (None,) * 3
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            paged_attention[len(batch.tiles), kv_heads](
                *(q, keys, values, batch.page_table, batch.tiles, lo, hi, *bias, out, lse),
                page_stride=keys.stride(0),
                table_stride=batch.page_table.stride(0),
                key_position_stride=alibi.key_positions.stride(0) if alibi else 0,
                scale=scale,
                softcap=softcap or 0.0,
                HEADS=heads,
                GROUP=heads // kv_heads,
                HEAD_DIM=head_dim,
                PAGE=PAGE,
                BLOCK_ROWS=self.tile_rows,
                BLOCK_KEYS=self._block_keys,
                BLOCK_DIM=self._block_dim,
                SOFTCAP=softcap is not None,
                ALIBI=alibi is not None,
                num_warps=8,
                num_stages=2,
            )
        return out, lse
