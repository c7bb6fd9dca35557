"""A model as one ``.npz`` file of plain arrays and JSON, checked as it is read."""

import os
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from msgspec import Meta, Struct

from ..features.encoder import Encoder
from ..features.featurizer import Featurizer, Ratios
from ..features.past import Past, Positive, as_matrix
from ..features.relations import Layout
from ..tables.history import History
from ..tables.schema import Schema
from . import npz
from .calibration import Blend
from .drift import Share, Usual
from .graph_model import GraphModel
from .graph_trees import tree_width
from .migration import MIGRATIONS
from .network import Network
from .pseudo import PseudoClassifiers
from .timed_model import TimedModel
from .trees import Trees

FORMAT, VERSION = "torch_bls.BLSDetector", 3
FILE_NAME = "model.npz"
_ENCODERS = ("features", "structure")
_SHARED = "threshold", "presumes_benign", "schema", "usual", "caution"

Model = GraphModel | TimedModel


class Settings(Struct, forbid_unknown_fields=True):
    seed: int
    rho: Annotated[float, Meta(gt=0, le=1)]
    reweight: bool


class _Header(Struct, forbid_unknown_fields=True, tag_field="kind", kw_only=True):
    settings: Settings
    weights: list[Positive]
    bias: float
    threshold: Share
    presumes_benign: bool
    schema: Schema | None
    usual: Usual | None = None
    caution: str = ""


class _GraphHeader(_Header, tag="graph"):
    layout: Layout
    ratios: Ratios
    repeating: list[int]
    fraud_rate: Share
    delay: Annotated[float, Meta(ge=0)]


class _TimedHeader(_Header, tag="timed"):
    past: Past
    pseudo_ends: list[float] | None


def write(path: Path, model: Model, settings: Settings) -> None:
    shared = {name: getattr(model, name) for name in _SHARED} | model.blend._asdict()
    texts = {"trees": model.trees}
    arrays: npz.Arrays = {}
    header: _Header
    if isinstance(model, TimedModel):
        ends, pseudo = model.pseudo or (None, [])
        header = _TimedHeader(model.past, ends, settings=settings, **shared)
        texts |= {f"pseudo/{number}": trees for number, trees in enumerate(pseudo)}
    else:
        featurizer = model.featurizer._asdict()
        groups = {name: featurizer.pop(name)._asdict() for name in _ENCODERS}
        groups["network"] = model.network.state_dict()
        header = _GraphHeader(settings=settings, **featurizer, **shared)
        for group, tensors in groups.items():
            arrays |= {
                f"{group}/{name}": each.numpy() for name, each in tensors.items()
            }
    arrays |= {name: npz.as_array(trees.text.encode()) for name, trees in texts.items()}
    fields = {"format": FORMAT, "version": VERSION} | msgspec.to_builtins(header)
    npz.write(path, fields, arrays, compress=True)


def locate(path: str | os.PathLike[str]) -> Path:
    """The file itself, or the one that the command writes into a folder."""
    return Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)


def read(path: Path) -> tuple[Model, Settings]:
    with npz.reading(path, FORMAT, "saved detector") as (fields, arrays):
        version = fields.pop("version")
        while version in MIGRATIONS:
            (fields, arrays), version = MIGRATIONS[version](fields, arrays), version + 1
        if version == VERSION:
            header = msgspec.convert(fields, _GraphHeader | _TimedHeader)
            if isinstance(header, _TimedHeader):
                return _timed_model(header, arrays), header.settings
            return _graph_model(header, arrays), header.settings
    raise ValueError(
        f"{path} has the format version {version!r}, but this release of torch_bls "
        f"reads versions 1 to {VERSION}"
    )


def _shared(header: _Header, models: int) -> dict[str, Any]:
    if len(header.weights) != models:
        raise ValueError(f"its blend needs {models} weights")
    blend = Blend(header.weights, header.bias)
    return {name: getattr(header, name) for name in _SHARED} | {"blend": blend}


def _timed_model(header: _TimedHeader, arrays: npz.Arrays) -> TimedModel:
    if header.schema is None or not header.schema.has_history:
        raise ValueError("its schema has no times")
    past, ends, pseudo = header.past, header.pseudo_ends, None
    # Describing no rows shows that the parts agree, and how many features there are.
    nothing = History.empty(header.schema), np.zeros(0, np.int64)

    def trees(name: str, width: int) -> Trees:
        return Trees(arrays[name].tobytes().decode(), width)

    if ends is not None:
        if ends != sorted(ends):
            raise ValueError("its periods are not in order")
        width = as_matrix(past.without_labels(*nothing)).size(1)
        periods = [trees(f"pseudo/{number}", width) for number in range(len(ends) + 1)]
        pseudo = PseudoClassifiers(ends, periods)
    width = as_matrix(past.features(*nothing, pseudo and np.zeros_like)).size(1)
    return TimedModel(past, pseudo, trees("trees", width), **_shared(header, 1))


def _graph_model(header: _GraphHeader, arrays: npz.Arrays) -> GraphModel:
    text = arrays.pop("trees").tobytes().decode()
    groups: dict[str, dict[str, torch.Tensor]] = {"network": {}}
    groups |= {name: {} for name in _ENCODERS}
    for entry, value in arrays.items():
        group, _, name = entry.partition("/")
        if group not in groups:
            raise ValueError(f"the entry {entry!r} is unknown")
        groups[group][name] = torch.tensor(value)

    features, structure = (Encoder(**groups[name]) for name in _ENCODERS)
    featurizer = Featurizer(
        header.layout,
        features,
        structure,
        header.ratios,
        header.repeating,
        header.fraud_rate,
        header.delay,
    )
    _check(featurizer, header.schema)
    network = _network(groups["network"], featurizer.widths, header.settings.rho)
    trees = Trees(text, tree_width(*featurizer.widths))
    return GraphModel(featurizer, network, trees, **_shared(header, 2))


def _check(featurizer: Featurizer, schema: Schema | None) -> None:
    featurizer.features.check()
    featurizer.structure.check()
    size = featurizer.num_features
    columns = [*featurizer.repeating, *(n for pair in featurizer.ratios for n in pair)]
    if (
        not all(0 <= column < size for column in columns)
        or len(featurizer.structure.knots) != featurizer.layout.structure_width
    ):
        raise ValueError("its parts disagree on the features")
    if schema and len(schema.relations) < len(schema.link) + 4 * schema.scores_edges:
        raise ValueError("its schema lacks some relations")


def _network(
    state: dict[str, torch.Tensor], widths: tuple[int, int, int], rho: float
) -> Network:
    for name, value in state.items():
        if value.dtype != torch.float32 or not value.isfinite().all():
            raise ValueError(f"the network's {name!r} must be finite float32 numbers")
    with torch.device("meta"):  # draws no random number
        network = Network(widths, rho)
    network.load_state_dict(state, assign=True)
    if (network.scale <= 0).any():
        raise ValueError("the network's 'scale' must be positive")
    return network.eval()
