"""The LM head, taken in slices of the vocabulary so that a chunk's logits never exist at once."""

import torch
from torch import Tensor

from engine_kernels.reference import Backend

SLICE = 2048


class Head:
    def __init__(self, backend: Backend, weight: Tensor) -> None:
        self._backend = backend
        self._slices = [backend.pack(rows) for rows in weight.split(SLICE)]

    def logits(self, hidden: Tensor) -> Tensor:
        """For the few rows that are about to generate."""
        return torch.cat([self._backend.linear(hidden, rows) for rows in self._slices], dim=1)

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        target_logits = torch.zeros(len(targets), dtype=torch.float32, device=targets.device)
        slice_of_target, normalisers = targets // SLICE, []
        for index, rows in enumerate(self._slices):
            logits = self._backend.linear(hidden, rows).float()
            columns = (targets % SLICE).clamp(max=logits.shape[1] - 1)
            picked = logits.gather(1, columns[:, None])[:, 0]
            target_logits = picked.where(slice_of_target == index, target_logits)
            normalisers.append(logits.logsumexp(1))
        return target_logits - torch.stack(normalisers).logsumexp(0)
