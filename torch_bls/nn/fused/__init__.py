"""PyG's most used convs on the aggregation kernels, with their own parameters."""

from .dispatch import fused_forward, obstacle

__all__ = ["fused_forward", "obstacle"]
