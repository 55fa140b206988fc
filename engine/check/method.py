"""`check --plugin`: picks a small model that suits each method, and prints how it does in its tests."""

import argparse
from collections.abc import Sequence

import torch

from engine.check.conformance import findings, small_model
from engine.check.subject import Subject, applies_at
from engine.errors import InputError
from engine.methods.spec import Chain
from engine.model.checkpoint import Checkpoint
from engine.model.config import ModelConfig
from engine.model.weights import random_decoder
from engine.runtime.hardware import backend_for, choose_device

_WINDOW = 384  # holds a whole page, so that prompts inside it can share one


def check_methods(chains: Sequence[Chain], flags: argparse.Namespace) -> bool:
    passed = True
    for chain in chains:
        if chain.is_baseline:
            raise InputError(f"{chain} adds nothing to a plan, so there is nothing to check")
        # The small model has no scaling of its own to keep or strip.
        chain = Chain(tuple(link for link in chain.links if not link.method.is_baseline))
        config = _model_for(chain, flags)
        device = choose_device(flags.device or "auto")
        backend = backend_for(config, device, torch.float32, flags.backend or "auto")
        spec = config.attention
        kind = f"{config.positions.rotary_dim // 2} rotary pairs" if config.positions.rotary_dim else "ALiBi"
        print(
            f"{chain}: {len(config.layers)} random layers, {spec.heads} heads on {spec.kv_heads}, {kind}, "
            f"a window of {config.positions.window:,}; float32, backend {backend.describe()}"
        )
        for line, ok in findings(Subject(chain, random_decoder(config, backend))):
            print(f"  {'ok    ' if ok else 'FAILED'}  {line}", flush=True)
            passed &= ok
    return passed


def _model_for(chain: Chain, flags: argparse.Namespace) -> ModelConfig:
    window = flags.trained_length or _WINDOW
    if flags.model:
        real = Checkpoint(flags.model, flags.revision, None, flags.rope_ratio, flags.trained_length).config
        small = small_model(window, real.positions.rotary_dim, real.positions.base, len(real.layers))
        spec = real.attention
        return small.with_attention(heads=spec.heads, kv_heads=spec.kv_heads, head_dim=spec.head_dim)
    rotary, alibi = (small_model(window, rotary_dim) for rotary_dim in (24, 0))
    return alibi if not applies_at(chain, rotary, window) and applies_at(chain, alibi, window) else rotary
