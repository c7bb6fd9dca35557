"""Reasons for the scores of a graph, from the network and the trees together."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor
from torch_geometric.data import Data

from ..features.featurizer import raw_features, with_ratios
from ..features.inputs import CHUNK, Inputs, Rows
from ..features.label_features import PER_RELATION
from ..features.phrases import counted
from ..tables.spans import spell_number, spell_time
from .graph_model import GraphModel
from .graph_trees import tree_columns
from .network import Network
from .reasons import main_reasons, no_reasons

_STEPS = 8  # of the integral over the network's gradient


class Parts(NamedTuple):
    """What each input adds to the logit of some nodes."""

    own: Tensor  # [M, D]
    context: Tensor  # [M, relations, D]
    labels: Tensor  # [M, L]


def contributions(model: GraphModel, inputs: Inputs, nodes: Tensor) -> Parts:
    """Shapley values of the trees and integrated gradients of the network, blended."""
    rows, network = inputs.rows(nodes), model.network
    selected = network.selected_means(
        inputs, network.pseudo_labels(inputs, nodes), nodes
    )
    size, _, relations, own = rows.context.shape
    labels, of_own, context = model.trees.contributions(tree_columns(rows)).split(
        [rows.labels.size(1), own, 3 * relations * own], dim=1
    )
    of_trees = Parts(of_own, context.view(size, 3, relations, own).sum(1), labels)
    of_network = _integrated_gradients(network, rows, selected, usual_rows(model))
    first, second = model.blend.weights
    return Parts(
        *(first * a + second * b for a, b in zip(of_network, of_trees, strict=True))
    )


def usual_rows(model: GraphModel) -> tuple[Rows, Tensor]:
    """A node with median columns and a mean context, and its selected means."""
    featurizer, centre = model.featurizer, model.network.centre
    own, relations, labels = featurizer.widths
    medians = [
        e(e.knots[None, :, e.knots.size(1) // 2])
        for e in (featurizer.features, featurizer.structure)
    ]
    chosen = relations * (model.network.rho < 1)
    sizes = [2 * relations * own, chosen * own, labels]
    context, selected, rates = centre[: sum(sizes)].split(sizes)
    rows = Rows(
        torch.cat(medians, dim=1), context.view(1, 2, relations, own), rates[None]
    )
    return rows, selected.view(1, chosen, own)


@torch.enable_grad()
def _integrated_gradients(
    network: Network, rows: Rows, selected: Tensor, usual: tuple[Rows, Tensor]
) -> Parts:
    starts = [*usual[0], usual[1]]
    ways = [
        end.float() - start
        for end, start in zip([*rows, selected], starts, strict=True)
    ]
    totals = [torch.zeros_like(way) for way in ways]
    for share in (torch.arange(_STEPS) + 0.5) / _STEPS:
        point = [
            (a + share * way).requires_grad_()
            for a, way in zip(starts, ways, strict=True)
        ]
        logits, _ = network(Rows(*point[:3]), point[3])
        slopes = torch.autograd.grad(logits.sum(), point, materialize_grads=True)
        for total, slope, way in zip(totals, slopes, ways, strict=True):
            total += slope * way / _STEPS
    own, context, labels, chosen = totals
    context = context.sum(1)
    context[:, : chosen.size(1)] += chosen
    return Parts(own, context, labels)


def graph_reasons(
    model: GraphModel, data: Data, inputs: Inputs, nodes: Tensor
) -> pl.DataFrame:
    words = _Words(model, data, inputs)
    topics, phrases = zip(*words.of_inputs(), strict=True)
    found = [no_reasons()]
    for part in nodes.split(CHUNK) if len(nodes) else ():
        shares = torch.cat(
            [p.flatten(1) for p in contributions(model, inputs, part)], 1
        )
        found.append(_of_part(part.tolist(), shares.numpy(), topics, phrases))
    return pl.concat(found)


def _of_part(
    nodes: list[int],
    shares: np.ndarray,
    topics: tuple[str, ...],
    phrases: tuple[Callable[[int], str], ...],
) -> pl.DataFrame:
    return main_reasons(nodes, shares, topics, lambda n, row: phrases[n](nodes[row]))


class _Words:
    """A topic for each input, and its phrase for any node."""

    def __init__(self, model: GraphModel, data: Data, inputs: Inputs) -> None:
        self.featurizer, self.data, self.inputs = model.featurizer, data, inputs
        self.x, self.y = raw_features(data)[0], model.labels(data).numpy()
        self.schema = data.get("schema")
        names = [f"feature {number}" for number in range(self.x.size(1))]
        names = list(self.schema.features) if self.schema else names
        self.names = names + [
            f"{names[a]} / {names[b]}" for a, b in self.featurizer.ratios
        ]
        self.texts: dict[str, pl.Series] = {}

    def of_inputs(self) -> list[tuple[str, partial[str]]]:
        """In the order of :class:`Parts`."""
        featurizer = self.featurizer
        layout = featurizer.layout
        relations = range(len(layout.names))
        columns = featurizer.features.sources()
        structure = featurizer.structure.sources()
        found = [(f"column {c}", partial(self.column, c)) for c in columns]
        found += [
            (f"edges {min(c, len(relations))}", partial(self.edges, c))
            for c in structure
        ]
        for r in relations:
            sources = [*columns, *[None] * len(structure)]
            found += [(f"near {r}", partial(self.neighbors, r, c)) for c in sources]
        for r in relations:
            found += [
                (f"frauds {r}", partial(self.frauds, r, n == PER_RELATION - 1))
                for n in range(PER_RELATION)
            ]
        for c in featurizer.repeating:
            # The rows with one value of a link are its neighbours too.
            same = f"same {self.names[c]}"
            topic = layout.names.index(same) if same in layout.names else f"equal {c}"
            found.append((f"frauds {topic}", partial(self.equals, c)))
        return found

    def column(self, number: int, node: int) -> str:
        name, value = self.names[number], float(self._values([node], number)[0])
        if np.isnan(value):
            return f"{name} missing"
        if self.schema and name in self.schema.entities:
            return self._entity(name, node)
        if self.schema and self.schema.kinds.get(name) == "date":
            return f"{name} {spell_time(value, dates=True)}"
        if self.schema and self.featurizer.features.categorical[number]:
            if name not in self.texts:
                self.texts[name] = self.data.words(
                    name, pl.Series(self.x[:, number].double().numpy())
                )
            word = self.texts[name][node]
            return f"{name} {word}" if word else f"its {name}"
        return f"{name} {spell_number(value)}"

    def edges(self, number: int, node: int) -> str:
        if number >= len(self.inputs.relations):
            return "the direction and timing of its edges"
        rows = counted(len(self._near(number, node)), "linked row")
        return f"{self._title(number, node)}: {rows}"

    def neighbors(self, relation: int, number: int | None, node: int) -> str:
        near = self._near(relation, node)
        if not len(near):
            return self.edges(relation, node)
        about = "the links" if number is None else f"the {self.names[number]}"
        if number is not None and self._is_amount(number):
            mean = float(self._values(near, number).nanmean())
            about = f"a mean {self.names[number]} of {spell_number(mean)}"
        rows = counted(len(near), "linked row")
        return f"{self._title(relation, node)}: {about} in {rows}"

    def frauds(self, relation: int, is_far: bool, node: int) -> str:
        near, title = self._near(relation, node), self._title(relation, node)
        if is_far and not (self.y[near] == 1).any():
            far = np.setdiff1d(self.inputs.relations[relation][near].indices, [node])
            return f"{title}: {self._rate(far, node)} two links away"
        return f"{title}: {self._rate(near, node)}"

    def equals(self, number: int, node: int) -> str:
        column = self.x[:, number].nan_to_num(torch.inf)
        same = (column == column[node]).nonzero().squeeze(1).numpy()
        return f"{self.column(number, node)}: {self._rate(same[same != node], node)}"

    def _rate(self, others: np.ndarray, node: int) -> str:
        y = self.y[others]
        if (time := self.featurizer.times(self.data)) is not None:
            y = y[(time[others] + self.featurizer.delay < time[node]).numpy()]
        frauds, labelled = (y == 1).sum(), (y >= 0).sum()
        return f"{counted(frauds, 'fraud')} among {counted(labelled, 'labelled row')}"

    def _near(self, relation: int, node: int) -> np.ndarray:
        matrix = self.inputs.relations[relation]
        return matrix.indices[matrix.indptr[node] : matrix.indptr[node + 1]]

    def _values(self, nodes: list[int] | np.ndarray, number: int) -> Tensor:
        return with_ratios(self.x[nodes], self.featurizer.ratios)[:, number]

    def _is_amount(self, number: int) -> bool:
        is_date = self.schema and self.schema.kinds.get(self.names[number]) == "date"
        return not (is_date or self.featurizer.features.categorical[number])

    def _title(self, relation: int, node: int) -> str:
        name = self.featurizer.layout.names[relation]
        if self.schema and name.removeprefix("same ") in self.schema.entities:
            return self._entity(name.removeprefix("same "), node)
        return name if self.schema else f"relation {name}"

    def _entity(self, name: str, node: int) -> str:
        if name not in self.texts:
            self.texts[name] = self.data.links(name)
        return f"{name} {self.texts[name][node] or 'missing'}"
