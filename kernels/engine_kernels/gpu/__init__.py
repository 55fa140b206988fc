"""The GPU backends: Triton kernels, and attention from FlashAttention or cuDNN."""
