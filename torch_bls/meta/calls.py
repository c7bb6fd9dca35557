"""Taking the last pass of a model's layers, and checking that the labels fit it."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..nn import BLSConv
from ..nn.layer_call import LayerCall
from ..nn.node_types import declared_types
from ..nn.record import Pass, take
from ..ops.checks import check_range
from .labels import Labels


class Call(NamedTuple):
    name: str
    layer: BLSConv
    types: tuple[str, str]  # of the nodes that send and that receive
    record: LayerCall

    def sides(self) -> list[tuple[str, Tensor]]:
        """The node type and the pseudo logits of each side that has its own."""
        sides = zip(self.types, self.record.labels[::-1], strict=True)
        return [(kind, logits) for kind, logits in sides if logits is not None]


class ModelPass(NamedTuple):
    calls: list[Call]
    searching: list[BLSConv]  # the layers for whose rho this is a new training step
    output: Any  # of the model, if it is known


def take_pass(layers: dict[str, BLSConv], labels: Labels) -> ModelPass:
    records = [(layer.record, layer.training) for layer in layers.values()]
    is_step = torch.is_grad_enabled() and any(r.is_waiting[True] for r, _ in records)
    passes = take(records)
    calls = []
    for (name, layer), last in zip(layers.items(), passes, strict=True):
        _check_pass(name, layer, last)
        for record in last.calls if last else ():
            calls.append(Call(name, layer, _types(name, layer, record, labels), record))
    if layers and not any(passes):
        raise RuntimeError("No BLSConv has run with gradients. Call the model first.")
    _check_types(calls, labels)
    if not labels.types[0]:  # The model's one type needs no name.
        calls = [call._replace(types=("", "")) for call in calls]
    _check_rows(calls, labels)
    searching = [m for m in layers.values() if is_step and m.training and m.is_auto]
    return ModelPass(calls, searching, next((p.output for p in passes if p), None))


def _check_pass(name: str, layer: BLSConv, last: Pass | None) -> None:
    if last is not None and last.displaced and not last.is_watched and name:
        raise RuntimeError(
            f"'{name}' ran more than once since the last loss, and cannot tell whether "
            "that was one pass or several. Call wrap_convs(model) once, which makes "
            "each call of the model a pass, and then call the model itself."
        )
    latest = layer.record.latest
    if last is not None or latest is None or latest.has_grad or not latest.training:
        return
    learns = any(p.requires_grad for p in layer.classifier.parameters())
    if learns and not latest.is_watched and not layer.supervised:
        raise RuntimeError(
            f"'{name or layer}' ran without gradients, so its pseudo classifier cannot "
            "learn. Call the model first, with gradients. Give torch's checkpoint "
            "use_reentrant=False, and put a frozen layer in eval() mode."
        )


def _types(
    name: str, layer: BLSConv, record: LayerCall, labels: Labels
) -> tuple[str, str]:
    if (declared := declared_types(name, layer)) is not None:
        return declared
    own, *others = set(labels.types)
    is_nested = True
    if record.pair is not None:  # PyG's (x, x[:batch_size]) has one type.
        source, target = record.pair[:: -1 if layer.flow == "target_to_source" else 1]
        first = source[: len(target)]  # A view of it needs no wait for the device.
        is_nested = first.is_set_to(target) or torch.equal(first, target)
    if others or not is_nested:
        raise ValueError(
            f"Cannot tell which nodes '{name or layer}' joins. Give this BLSConv its "
            "`node_types`, and pass the labelled `node_type`."
        )
    return own, own


def _check_types(calls: list[Call], labels: Labels) -> None:
    known = {kind for call in calls for kind in call.types}
    if labels.types[0]:
        if known and not known & set(labels.types):
            raise ValueError(
                f"No BLSConv touches '{labels.types[0]}' nodes, only {sorted(known)}"
            )
    elif len(named := sorted(known - {""})) > 1:
        raise ValueError(
            f"The model has the types {named}: pass the labelled 'node_type'"
        )


def _check_rows(calls: list[Call], labels: Labels) -> None:
    """Row ``i`` of every layer must be the node that the labels call ``i``."""
    seen: dict[str, dict[int, str]] = defaultdict(dict)
    for call in calls:
        for kind, logits in call.sides():
            seen[kind].setdefault(len(logits), call.name or str(call.layer))
    cut = {call.record.num_targets for call in calls if len(set(call.types)) == 1}

    for end, kind in enumerate(labels.types):
        if not (sizes := seen[kind]):
            continue
        most, given = max(sizes), labels.train.num_nodes
        if labels.ends is not None:
            low, high = labels.node_ranges[end]
            if low < 0 or high >= most:
                check_range("label_index", labels.ends[end], most)
        elif most > given or (most < given and not labels.is_batch):
            raise ValueError(
                f"'y' has {given} labels, but '{sizes[most]}' ran on {most} nodes. For "
                "labels on edges, or on some of the nodes, pass 'label_index'. For "
                "labels on whole graphs, use your own loss, and give pseudo_loss each "
                "node's graph's label, y[batch]."
            )
        if (fewer := sizes.keys() - cut - {most}) and not labels.is_batch:
            raise ValueError(
                f"'{sizes[max(fewer)]}' ran on {max(fewer)} of the {most} nodes. If "
                "those are the first nodes of a trimmed mini-batch, pass 'batch_size'. "
                "After pooling, leave the conv unwrapped, with wrap_convs(skip=...)."
            )
