"""One object that goes from a graph or from tables to calibrated fraud scores."""

import copy
import functools
import os
import warnings
from collections.abc import Callable, Sequence

import polars as pl
import torch
from torch import Tensor
from torch_geometric.data import Data
from tqdm import tqdm

from ..data import fields
from ..ops.inputs import as_index
from ..ops.select import check_rho
from .features.delay import label_delay_of
from .features.labels import known_labels
from .features.order import sort_nodes
from .model import archive, history_file
from .model.calibration import shortlist
from .model.graph_model import GraphModel
from .model.graph_scores import GraphScores
from .model.timed_model import TimedModel
from .model.timed_scores import TimedScores, fit_timed
from .tables.history import History
from .tables.schema import Schema
from .tables.spans import Span

Nodes = int | Sequence[int] | Tensor
Scores = GraphScores | TimedScores


class BLSDetector:
    """Calibrated fraud scores, alerts and their reasons, with no tuning.

    It takes what :func:`~torch_bls.detector.read_tables` returns, or a ``Data`` with
    raw features ``x``, in which NaN is missing, and labels ``y``. These attributes
    are optional:

    - ``edge_index``, with ``edge_type`` and ``edge_time``;
    - ``key``, an integer that identifies each node. Splits are drawn from it, so
      that the order of the nodes changes no score;
    - ``categorical``, a bool for each column of ``x``;
    - ``node_time``: a node's score then depends on no later node or edge, and only
      on the labels that are older than the label delay;
    - ``train_mask``, ``val_mask`` and ``test_mask``. Test labels are never read.
      Without a ``val_mask``, a fifth of the labels is held out.

    A graph is scored by a BLS network and boosted trees. Tables with times are
    scored by boosted trees on features of the past, and the detector keeps their
    history, so that it can be given just the new rows.

    Known labels are inputs to other nodes' scores, and never to their own. If no
    label is benign, the unlabelled nodes stand in for benign ones.

    Args:
        seed: Fixes the split and the training.
        rho: The share of neighbours that the network selects; 1 turns selection off.
        reweight: Whether a :class:`MetaReweighter` weights the labels of a graph,
            for the network and the trees alike.
        device: Where the network trains; by default a GPU, if there is one.
        progress: Whether to show progress bars in a terminal.
        label_delay: How long a label takes to arrive, as for ``read_tables``. If
            neither is given one, a warning names the cautious delay that is assumed.

    Example:
        >>> from torch_bls import BLSDetector
        >>> from torch_bls.data import synthetic_fraud_graph
        >>> data = synthetic_fraud_graph(num_nodes=600, num_features=4)
        >>> detector = BLSDetector(progress=False).fit(data)
        >>> detector.predict_proba(data).shape
        torch.Size([600])
        >>> nodes, scores = detector.alerts(budget=5)
        >>> detector.reasons(nodes).columns
        ['node', 'reason', 'contribution']
    """

    def __init__(
        self,
        seed: int = 0,
        rho: float = 0.5,
        reweight: bool = True,
        device: str | torch.device | None = None,
        progress: bool = True,
        label_delay: Span | None = None,
    ) -> None:
        self.seed, self.rho, self.reweight = int(seed), check_rho(rho), bool(reweight)
        default = "cuda" if torch.cuda.is_available() else "cpu"
        self.device, self.progress = torch.device(device or default), progress
        self._given_delay = label_delay
        self._model: archive.Model | None = None
        self._history: History | None = None
        self._data: Data | None = None

    @property
    def model(self) -> archive.Model:
        if self._model is None:
            raise RuntimeError("This detector is not fitted yet. Call fit or load.")
        return self._model

    @model.setter
    def model(self, model: archive.Model) -> None:
        self._model = model

    @property
    def threshold(self) -> float:
        """The score that gave the best F1 on the validation nodes."""
        return self.model.threshold

    @property
    def schema(self) -> Schema | None:
        """How the training tables were read, if there were any."""
        return self.model.schema

    @property
    def label_delay(self) -> float | None:
        """The delay in use: in seconds for dates, and ``None`` without times."""
        return self.model.label_delay

    def fit(self, data: Data) -> "BLSDetector":
        """Trains from scratch, and returns the detector.

        Args:
            data: The graph or the tables, with their labels.
        """
        graph = self._graph(data)
        delay, assumption = label_delay_of(graph, self._given_delay)
        if assumption:
            warnings.warn(
                f"{assumption} Give the real one as label_delay.", stacklevel=2
            )
        bar = functools.partial(tqdm, disable=None if self.progress else True)
        ordered = sort_nodes(graph)[0]
        if "schema" in graph and graph.schema.has_history:
            self._model, self._history = fit_timed(ordered, delay, self.seed, bar)
        else:
            settings = self.seed, self.rho, self.reweight, self.device
            with torch.enable_grad():
                self._model = GraphModel.fit(ordered, delay, *settings, bar)
            self._history = None
        self._data = graph
        return self

    def predict_proba(self, data: Data | None = None) -> Tensor:
        """Each node's probability of fraud, as a CPU tensor ``[N]``.

        Args:
            data: Any graph or tables with the same features, with or without labels.
                Here and below, it defaults to what was fitted. Timed rows are scored
                after the history, in which they replace the rows with their ids.
        """
        scores, place = self.view(data)
        return scores.score[place]

    def alerts(
        self, data: Data | None = None, budget: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The nodes to review and their scores, highest first, both ``[K]``.

        They are among the nodes without a known label or, given a history, among
        the new rows.

        Args:
            data: The nodes to score.
            budget: How many to return; by default all that reach the :attr:`threshold`.
        """
        return self._shortlist(data, lambda scores: scores.is_open, budget)

    def suspects(
        self, data: Data | None = None, budget: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The probably missed frauds: as :meth:`alerts`, but among benign labels.

        Args:
            data: The nodes to score.
            budget: How many to return; by default all that reach the :attr:`threshold`.
        """
        return self._shortlist(data, suspect_mask, budget)

    def reasons(self, node: Nodes, data: Data | None = None) -> pl.DataFrame:
        """The three main reasons for the score of each node, strongest first.

        The columns are ``node``, the ``reason`` in words, and its ``contribution``
        to the logit of the score. Only what raises the score is a reason.

        Args:
            node: One node or several. A call reads all the data, so pass all at once.
            data: What the nodes index.
        """
        scores, place = self.view(data)
        return _renumbered(scores.reasons(_chosen(node, place)), place, "node")

    def explain(self, node: Nodes, data: Data | None = None) -> pl.DataFrame:
        """The neighbours of a node, or of several, with one row for each.

        The columns are ``node``, ``relation``, ``neighbor``, whether the network
        ``kept`` it, the ``affinity`` that decided this (Eq. 5), and the
        neighbour's ``score`` and known ``label``. The neighbours of a timed row are
        the latest linked rows in ``data``, and all are kept.

        Args:
            node: One node or several. A call reads all the data, so pass all at once.
            data: What the nodes index.
        """
        scores, place = self.view(data)
        table = scores.neighbors(_chosen(node, place))
        return _renumbered(table, place, "node", "neighbor")

    def drift(self, data: Data) -> list[str]:
        """Sentences on how the rows that could be alerts differ from the usual ones.

        Args:
            data: Tables to score.
        """
        return list(self.view(data)[0].drift())

    def update(self, data: Data) -> None:
        """Adds timed rows to the history, where they replace those with their ids.

        Args:
            data: New rows, or stored ones with the labels from their review.
        """
        scores, _ = self.view(data)
        if not isinstance(scores, TimedScores):
            raise ValueError(
                "Only a detector that was fitted on tables with times keeps a history. "
                "Score the earlier nodes together with the new ones."
            )
        self._history = scores.history.compact()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, and beside it any history, as ``NAME.history.npz``.

        Args:
            path: A file, which is replaced only once the new one is complete.
        """
        file, model = archive.locate(path), self.model
        if self._history is not None:
            history_file.write(history_file.beside(file), self._history)
        rho = model.network.rho if isinstance(model, GraphModel) else self.rho
        archive.write(file, model, archive.Settings(self.seed, rho, self.reweight))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "BLSDetector":
        """Reads what :meth:`save` or ``torch-bls fit`` wrote. It unpickles nothing.

        Args:
            path: The file, or the folder that the command wrote.
        """
        file = archive.locate(path)
        model, settings = archive.read(file)
        detector = cls(settings.seed, settings.rho, settings.reweight)
        detector._model = model
        if isinstance(model, TimedModel):
            detector._history = history_file.read(
                history_file.beside(file), model.schema
            )
        return detector

    def view(self, data: Data | None) -> tuple[Scores, Tensor]:
        # Not public: the sorted nodes as the model sees them, and where each one went.
        model, (graph, place) = self.model, sort_nodes(self._graph(data))
        # A plain graph can stand in for tables, but not for their history.
        given = graph.get("schema", None if self._history else model.schema)
        if model.schema is not None and not (given and model.schema.matches(given)):
            raise ValueError(
                "These tables were not read as the training tables were. Pass "
                "read_tables the argument schema=detector.schema."
            )
        if isinstance(model, GraphModel):
            return GraphScores(model, graph), place
        assert self._history is not None
        return TimedScores(model, self._history, graph), place

    def _shortlist(
        self, data: Data | None, among: Callable[[Scores], Tensor], budget: int | None
    ) -> tuple[Tensor, Tensor]:
        scores, place = self.view(data)  # Equal scores go by time and key.
        candidates = among(scores).nonzero().squeeze(1)
        score = scores.scores(candidates)
        best, score = shortlist(score, score >= 0, self.threshold, budget)
        return place.argsort()[candidates[best]], score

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


def suspect_mask(scores: Scores) -> Tensor:
    """The nodes whose benign label can be doubted; none, if the model is doubtful."""
    is_benign = (known_labels(scores.data) == 0) & ~scores.is_open
    return is_benign & (not scores.model.caution)


def _chosen(node: Nodes, place: Tensor) -> Tensor:
    nodes = torch.atleast_1d(torch.as_tensor(node)).cpu()
    nodes = as_index("node", nodes if len(nodes) else nodes.long(), len(place))
    return place[nodes].unique()


def _renumbered(table: pl.DataFrame, place: Tensor, *columns: str) -> pl.DataFrame:
    given = pl.Series(place.argsort().numpy())
    table = table.with_columns(**{name: given[table[name]] for name in columns})
    return table.sort("node", maintain_order=True)
