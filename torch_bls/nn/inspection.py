"""Seeing which edges a model drops, and why."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..ops.inputs import as_labels
from .bls_conv import BLSConv
from .conv_call import ConvCall
from .modes import evaluating
from .neighborhood import affinity, pseudo_labels
from .node_types import as_key, declared_types
from .wrap import find_layers

__all__ = ["LayerSelection", "SelectionReport", "affinity", "inspect_selection"]

_CLASSES = ("benign", "fraud")


class LayerSelection(NamedTuple):
    """What one call of a layer selected. Its edges are in the order of that call.

    Attributes:
        name: The layer's name in the model.
        rho: The share of neighbours that the layer keeps.
        edge_index: The ``[2, E]`` sources and targets of the messages.
        affinity: The ``[E]`` affinities of Eq. 5. They are NaN if the layer got no
            floating-point features.
        mask: An ``[E]`` bool mask of the kept edges.
        kept: The share of all edges that is kept.
        kept_by_class: The ``[2, 2]`` kept shares by the class of the source (the row)
            and of the target (the column), where 0 is benign and 1 is fraud. An entry
            is NaN if there is no such edge, or if no labels were given.

    Example:
        >>> import torch
        >>> from torch_geometric.nn import GraphSAGE
        >>> from torch_bls import inspect_selection, wrap_convs
        >>> model = wrap_convs(GraphSAGE(8, 16, num_layers=2))
        >>> x, edge_index = torch.randn(3, 8), torch.tensor([[1, 2], [0, 0]])
        >>> first = inspect_selection(model, x, edge_index)[0]
        >>> first.name, first.mask, first.affinity
        ('convs.0', tensor([True, True]), tensor([1., 1.]))
    """

    name: str
    rho: float
    edge_index: Tensor
    affinity: Tensor
    mask: Tensor
    kept: float
    kept_by_class: Tensor


class SelectionReport(list[LayerSelection]):
    """A list with one :class:`LayerSelection` for each call of a layer.

    It prints as a table. There, a column such as ``benign>fraud`` holds the kept share
    of the edges from benign sources to fraud targets.

    Args:
        iterable: The entries, as for a ``list``.

    Example:
        >>> import torch
        >>> from torch_geometric.nn import GraphSAGE
        >>> from torch_bls import inspect_selection, wrap_convs
        >>> model = wrap_convs(GraphSAGE(8, 16, num_layers=2))
        >>> x, edge_index = torch.randn(3, 8), torch.tensor([[1, 2], [0, 0]])
        >>> report = inspect_selection(model, x, edge_index, y=torch.tensor([1, 0, 1]))
        >>> [(layer.name, layer.kept) for layer in report]
        [('convs.0', 1.0), ('convs.1', 1.0)]
        >>> str(report).split()[:6]
        ['layer', 'rho', 'edges', 'kept', 'benign>benign', 'benign>fraud']
    """

    def __repr__(self) -> str:
        pairs = [f"{a}>{b}" for a in _CLASSES for b in _CLASSES]
        rows = [["layer", "rho", "edges", "kept", *pairs]]
        for layer in self:
            shares = layer.kept, *layer.kept_by_class.flatten().tolist()
            cells = [layer.name, f"{layer.rho:g}", f"{len(layer.mask):,}"]
            rows.append(cells + [f"{s:.0%}" if s == s else "-" for s in shares])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])
            for name, *cells in rows
        )


@torch.no_grad()
def inspect_selection(
    model: Module,
    *inputs: Any,
    y: Tensor | Mapping[str, Tensor] | None = None,
    **named_inputs: Any,
) -> SelectionReport:
    """Runs one forward pass in ``eval()`` mode, and reports what each layer kept.

    Args:
        model: A module with :class:`BLSConv` layers.
        *inputs: The model's positional arguments.
        y: The ``[N]`` node labels, or a dictionary of them by node type. With them, the
            kept share is also given by the classes of an edge's two ends.
        **named_inputs: The model's keyword arguments.

    Returns:
        A :class:`~torch_bls.nn.SelectionReport` with an entry for each layer call.

    Example:
        >>> import torch
        >>> from torch_geometric.nn import GraphSAGE
        >>> from torch_bls import inspect_selection, wrap_convs
        >>> model = wrap_convs(GraphSAGE(8, 16, num_layers=2))
        >>> x, edge_index = torch.randn(3, 8), torch.tensor([[1, 2], [0, 0]])
        >>> report = inspect_selection(model, x, edge_index, y=torch.tensor([1, 0, 1]))
        >>> report[0].name, report[0].kept  # An untrained layer keeps every edge.
        ('convs.0', 1.0)
    """
    if not (layers := find_layers(model)):
        raise ValueError("The model has no BLSConv, and so selects nothing")
    report = SelectionReport()

    def add(name: str, layer: BLSConv, args: Any, kwargs: Any) -> None:
        kwargs = {key: arg for key, arg in kwargs.items() if key != "num_targets"}
        call = ConvCall(layer.conv, layer._names, args, kwargs)
        report.append(_describe(name, layer, call, _labels_of_ends(name, layer, y)))

    with evaluating([model]), contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            hook = functools.partial(add, name)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        model(*inputs, **named_inputs)
    return report


def _labels_of_ends(
    name: str, layer: BLSConv, y: Tensor | Mapping[str, Tensor] | None
) -> list[Tensor | None]:
    types = declared_types(name, layer)
    if isinstance(y, Mapping):
        by_key = {as_key(kind): labels for kind, labels in y.items()}
        return [by_key.get(kind) for kind in types or ("", "")]
    if y is not None and types is not None and types[0] != types[1]:
        raise ValueError(f"'{name}' joins two node types: pass y={{node_type: labels}}")
    return [y, y]


def _describe(
    name: str, layer: BLSConv, call: ConvCall, labels: list[Tensor | None]
) -> LayerSelection:
    ends = torch.stack(call.ends()).long()
    mask = layer.select(call.x, call.adjacency)
    affinities = torch.full(mask.shape, torch.nan, device=mask.device)
    if call.has_features:
        source, target = pseudo_labels(layer.classifier, call).probabilities()
        affinities = affinity(source[ends[0]], target[ends[1]])

    by_class = torch.full((2, 2), torch.nan)
    if labels[0] is not None and labels[1] is not None:
        at_source, at_target = (
            as_labels(y).to(ends.device)[end].clamp(max=1)
            for y, end in zip((labels[0], labels[1]), ends, strict=True)
        )
        known = (at_source >= 0) & (at_target >= 0)
        cell = (2 * at_source + at_target)[known]
        kept, total = cell[mask[known]].bincount(minlength=4), cell.bincount(None, 4)
        by_class = (kept / total).view(2, 2).cpu()
    kept_share = float(mask.double().mean())
    return LayerSelection(name, layer.rho, ends, affinities, mask, kept_share, by_class)
