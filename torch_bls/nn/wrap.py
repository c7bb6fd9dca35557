"""Wrapping the convs of an existing model, and unwrapping them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch.nn import Module
from torch_geometric.nn import MessagePassing

from .bls_conv import BLSConv
from .conv_call import as_names, takes
from .record import unwatch, watch
from .rho import Rho, RhoArgument

M = TypeVar("M", bound=Module)
Skipped = str | type | Module


def wrap_convs(
    model: M,
    rho: RhoArgument | None = None,
    edge_args: Sequence[str] = (),
    skip: Skipped | Sequence[Skipped] = (),
) -> M:
    """Puts each conv of a model into a :class:`BLSConv`, in place.

    Trained weights stay as they are, and no prediction changes until the pseudo
    classifiers have been trained. Build the optimizer afterwards, so that it holds
    their parameters. If one conv cannot be wrapped, the model is left untouched.

    Args:
        model: Any module that holds ``MessagePassing`` layers.
        rho: The share of neighbours that each layer keeps, or ``"auto"``, which is the
            default for new layers. If it is given, it also applies to layers that are
            wrapped already.
        edge_args: The names of further arguments that have a row for each edge. Each
            applies to the convs that take it.
        skip: The convs to leave as they are, or modules that hold them. Each is
            given as a name from ``model.named_modules()``, a class or the module.

    Returns:
        The same model.

    Example:
        >>> from torch_geometric.nn import GraphSAGE
        >>> from torch_bls import wrap_convs
        >>> model = wrap_convs(GraphSAGE(8, 16, num_layers=2), skip="convs.1")
        >>> print(*model.convs, sep="; ")
        BLSConv(SAGEConv(8, 16, aggr=mean), rho=1 (auto)); SAGEConv(16, 16, aggr=mean)
    """
    if isinstance(model, MessagePassing):
        raise TypeError("This is a single conv: use BLSConv(conv)")
    places = list(_find_convs(model))
    if not places:
        raise ValueError(
            f"{type(model).__name__} holds no MessagePassing layer to wrap"
        )
    if rho is not None:
        Rho(rho)  # A bad value must raise before anything changes.
    skipped = _skipped_convs(places, skip)
    places = [place for place in places if place.conv not in skipped]
    edge_args = as_names(edge_args)
    for name in edge_args:
        if not any(takes(_bare(place.conv), name) for place in places):
            raise ValueError(f"No conv takes '{name}', which is among the 'edge_args'")

    like = next(model.parameters(), torch.empty(0))
    layers = {
        conv: conv if isinstance(conv, BLSConv) else _wrap(conv, like)
        for conv in dict.fromkeys(place.conv for place in places)
    }
    for layer in layers.values():
        layer._edge_args += tuple(n for n in edge_args if takes(layer.conv, n))
        if rho is not None:
            layer.rho = rho
    for place in places:
        place.put(layers[place.conv])
    watch(model, find_layers(model).values())
    return model


def unwrap_convs(model: M, force: bool = False) -> M:
    """Undoes :func:`wrap_convs`, in place.

    The model then has the ``state_dict`` that it had before it was wrapped, and runs
    without torch_bls.

    Args:
        model: A module that holds :class:`BLSConv` layers.
        force: Whether to unwrap layers that drop edges, which changes the scores.

    Returns:
        The same model.

    Raises:
        ValueError: If a layer drops edges and ``force`` is not set. The model is then
            left untouched.

    Example:
        >>> from torch_geometric.nn import GraphSAGE
        >>> from torch_bls import unwrap_convs, wrap_convs
        >>> model = wrap_convs(GraphSAGE(8, 16, num_layers=2))
        >>> unwrap_convs(model).convs[0]
        SAGEConv(8, 16, aggr=mean)
    """
    if isinstance(model, BLSConv):
        raise TypeError("This is a single layer: take its .conv")
    layers = find_layers(model)
    dropping = [name for name, m in layers.items() if m.rho < 1 and m.supervised]
    if dropping and not force:
        raise ValueError(
            f"The layers {dropping} drop edges, so the bare model would give other "
            "scores. Serve the wrapped model, which torch.export and ONNX take, or "
            "pass force=True."
        )
    for place in list(_find_convs(model)):
        place.put(_bare(place.conv))
    for module in model.modules():
        unwatch(module)
    return model


def find_layers(model: Module) -> dict[str, BLSConv]:
    return {name: m for name, m in model.named_modules() if isinstance(m, BLSConv)}


class _Place(NamedTuple):
    path: tuple[str, ...]
    holders: tuple[Module, ...]  # from the model to the conv's parent
    conv: MessagePassing

    def put(self, conv: MessagePassing) -> None:
        self.holders[-1]._modules[self.path[-1]] = conv

    def is_within(self, other: Skipped) -> bool:
        modules = (*self.holders, self.conv, _bare(self.conv))
        if isinstance(other, str):
            return ".".join((*self.path, "")).startswith(other + ".")
        if isinstance(other, type):
            return any(isinstance(module, other) for module in modules)
        return any(module is other for module in modules)


def _find_convs(*holders: Module, path: tuple[str, ...] = ()) -> Iterator[_Place]:
    for name, child in holders[-1]._modules.items():
        if isinstance(child, MessagePassing):
            yield _Place((*path, name), holders, child)
        elif child is not None:
            yield from _find_convs(*holders, child, path=(*path, name))


def _skipped_convs(
    places: list[_Place], skip: Skipped | Sequence[Skipped]
) -> set[MessagePassing]:
    skipped = set()
    for each in [skip] if isinstance(skip, Skipped) else skip:
        if not (found := {place.conv for place in places if place.is_within(each)}):
            names = [".".join(place.path) for place in places]
            raise ValueError(f"'skip' holds {each!r}, but the convs are {names}")
        skipped |= found
    return skipped


def _wrap(conv: MessagePassing, like: torch.Tensor) -> BLSConv:
    layer = BLSConv(conv)
    has_parameters = next(conv.parameters(), None) is not None
    return layer if has_parameters else layer.to(like.device, like.dtype)


def _bare(conv: MessagePassing) -> MessagePassing:
    return conv.conv if isinstance(conv, BLSConv) else conv
