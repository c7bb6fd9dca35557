"""One object that goes from a graph to calibrated fraud scores."""

import copy
import functools
import os
from collections.abc import Callable, Sequence

import polars as pl
import torch
from torch import Tensor
from torch_geometric.data import Data
from tqdm import tqdm

from ..data import fields
from ..ops.inputs import as_index
from ..ops.select import check_rho
from .features.labels import known_labels, unlabelled
from .features.order import sort_nodes
from .model import archive
from .model.calibration import shortlist
from .model.explanation import neighbor_table
from .model.model import Model
from .tables.schema import Schema


class BLSDetector:
    """A BLS network and boosted trees, blended and calibrated on validation nodes.

    It takes a ``Data`` with raw features ``x``, in which NaN is missing, and labels
    ``y``. These attributes are optional:

    - ``edge_index``, with ``edge_type`` and ``edge_time``;
    - ``key``, an integer that identifies each node. Splits are drawn from it, so
      that the order of the nodes changes no score;
    - ``categorical``, a bool for each column of ``x``;
    - ``node_time``: validation then uses the latest nodes, and a node reads only
      the labels of earlier ones;
    - ``train_mask``, ``val_mask`` and ``test_mask``. Test labels are never read.
      Without a ``val_mask``, a fifth of the labels is held out.

    Known labels are inputs to other nodes' scores, and never to their own. If no
    label is benign, the unlabelled nodes stand in for benign ones.

    Args:
        seed: Fixes the split and the training.
        rho: The share of neighbours that the network selects; 1 turns selection off.
        reweight: Whether a :class:`MetaReweighter` weights the labels, for the
            network and the trees alike.
        device: Where the network trains; by default a GPU, if there is one.
        progress: Whether to show progress bars in a terminal.

    Example:
        >>> detector = BLSDetector().fit(data)
        >>> score = detector.predict_proba(data)
        >>> nodes, scores = detector.alerts(budget=20)
        >>> neighbors = detector.explain(nodes[0])
    """

    def __init__(
        self,
        seed: int = 0,
        rho: float = 0.5,
        reweight: bool = True,
        device: str | torch.device | None = None,
        progress: bool = True,
    ) -> None:
        self.seed, self.rho, self.reweight = int(seed), check_rho(rho), bool(reweight)
        default = "cuda" if torch.cuda.is_available() else "cpu"
        self.device, self.progress = torch.device(device or default), progress
        self._model: Model | None = None
        self._data: Data | None = None

    @property
    def model(self) -> Model:
        if self._model is None:
            raise RuntimeError("This detector is not fitted yet. Call fit or load.")
        return self._model

    @property
    def threshold(self) -> float:
        """The score that gave the best F1 on the validation nodes."""
        return self.model.threshold

    @property
    def schema(self) -> Schema | None:
        """How the training tables were read, if there were any."""
        return self.model.schema

    def fit(self, data: Data) -> "BLSDetector":
        """Trains from scratch, and returns the detector."""
        graph = self._graph(data)
        bar = functools.partial(tqdm, disable=None if self.progress else True)
        with torch.enable_grad():
            self._model = Model.fit(
                sort_nodes(graph)[0],
                self.seed,
                self.rho,
                self.reweight,
                self.device,
                bar,
            )
        self._data = graph
        return self

    def predict_proba(self, data: Data | None = None) -> Tensor:
        """Each node's probability of fraud, as a CPU tensor ``[N]``.

        ``data`` may be any graph with the same features, with or without labels.
        Here and below, it defaults to the graph that was fitted.
        """
        model, (graph, place) = self.model, sort_nodes(self._graph(data))
        return model.scores(model.inputs(graph))[place]

    def alerts(
        self, data: Data | None = None, budget: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The nodes to review among those without a known label, and their scores.

        These are the nodes that reach the :attr:`threshold`, highest first, or
        with a ``budget``, that many.
        """
        return self._shortlist(data, unlabelled, budget)

    def suspects(
        self, data: Data | None = None, budget: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The probably missed frauds: as :meth:`alerts`, among benign labels."""
        return self._shortlist(data, lambda graph: known_labels(graph) == 0, budget)

    def explain(
        self, node: int | Sequence[int] | Tensor, data: Data | None = None
    ) -> pl.DataFrame:
        """The neighbours of a node, or of several, with one row for each.

        The columns are ``node``, ``relation``, ``neighbor``, whether the network
        ``kept`` it, the ``affinity`` that decided this (Eq. 5), and the
        neighbour's ``score`` and known ``label``. Each call scores the whole
        graph, so pass all nodes at once.
        """
        model, (graph, place) = self.model, sort_nodes(self._graph(data))
        nodes = torch.atleast_1d(torch.as_tensor(node)).cpu()
        nodes = as_index("node", nodes if len(nodes) else nodes.long(), graph.num_nodes)
        inputs = model.inputs(graph)
        prob = model.network.pseudo_labels(inputs, torch.arange(graph.num_nodes))
        columns = prob, model.scores(inputs), known_labels(graph)
        table = neighbor_table(model, inputs, place[nodes].unique(), *columns)
        given = pl.Series(place.argsort().numpy())
        return table.with_columns(
            node=given[table["node"]], neighbor=given[table["neighbor"]]
        ).sort("node", maintain_order=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which replaces an earlier one only once it is complete."""
        model = self.model
        settings = archive.Settings(self.seed, model.network.rho, self.reweight)
        archive.write(path, model, settings)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "BLSDetector":
        """Reads what :meth:`save` or ``torch-bls fit`` wrote. It unpickles nothing."""
        model, settings = archive.read(path)
        detector = cls(settings.seed, settings.rho, settings.reweight)
        detector._model = model
        return detector

    def _shortlist(
        self, data: Data | None, among: Callable[[Data], Tensor], budget: int | None
    ) -> tuple[Tensor, Tensor]:
        graph, place = sort_nodes(self._graph(data))  # Equal scores go by key.
        score = self.predict_proba(graph)
        nodes, scores = shortlist(score, among(graph), self.threshold, budget)
        return place.argsort()[nodes], scores

    def _graph(self, data: Data | None) -> Data:
        if data is None:
            if self._data is None:
                raise ValueError("Pass 'data': this detector holds no graph")
            return self._data
        fields.check_graph(data)
        graph = copy.copy(data).cpu()
        if not graph.num_nodes:
            raise ValueError("The graph needs some nodes")
        if "edge_index" not in graph:
            for name in ("adj", "adj_t", "edge_type", "edge_time", "edge_attr"):
                if name in graph:
                    raise ValueError(f"The graph has '{name}' but no 'edge_index'")
            graph.edge_index = torch.zeros(2, 0, dtype=torch.long)
        return graph

    def __repr__(self) -> str:
        return (
            f"BLSDetector(seed={self.seed}, rho={self.rho:g}, reweight={self.reweight})"
        )
