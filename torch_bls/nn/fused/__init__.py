"""PyG's most used convs on the aggregation kernels, with their own parameters."""

from .dispatch import Blocks, fused_blocks, fused_forward, obstacle

__all__ = ["Blocks", "fused_blocks", "fused_forward", "obstacle"]
