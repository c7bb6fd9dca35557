"""Wrapping every conv of an existing model."""

from typing import TypeVar

import torch
from torch.nn import Module
from torch_geometric.nn import MessagePassing

from .bls_conv import BLSConv

M = TypeVar("M", bound=Module)


def wrap_convs(model: M, rho: float = 0.5) -> M:
    """Puts each conv of ``model`` into a :class:`BLSConv`, in place.

    Trained weights stay as they are, and no prediction changes until the pseudo
    classifiers have been supervised. Build the optimizer afterwards, so that it
    holds them. If one conv cannot be wrapped, the model is left untouched.

    Args:
        model: Any module that holds ``MessagePassing`` layers.
        rho: The share of neighbours that each layer keeps.

    Returns:
        The same model.

    Example:
        >>> model = wrap_convs(GraphSAGE(8, 16, num_layers=2, out_channels=2))
        >>> model.convs[0]
        BLSConv(SAGEConv(8, 16, aggr=mean), rho=0.5)
    """
    if isinstance(model, MessagePassing):
        raise TypeError("This is a single conv: use BLSConv(conv)")
    places = _find_convs(model)
    if not places:
        raise ValueError(
            f"{type(model).__name__} holds no MessagePassing layer to wrap"
        )
    like = next(model.parameters(), torch.empty(0))
    wrappers = {}
    for _, _, conv in places:
        if conv not in wrappers and not isinstance(conv, BLSConv):
            wrappers[conv] = BLSConv(conv, rho)
            if next(conv.parameters(), None) is None:
                wrappers[conv].to(like.device, like.dtype)
    for parent, name, conv in places:
        parent._modules[name] = wrappers.get(conv, conv)
    return model


def _find_convs(parent: Module) -> list[tuple[Module, str, MessagePassing]]:
    places = []
    for name, child in parent._modules.items():
        if isinstance(child, MessagePassing):
            places.append((parent, name, child))
        elif child is not None:
            places += _find_convs(child)
    return places
