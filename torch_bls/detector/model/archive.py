"""A model as one ``.npz`` file of plain arrays and JSON, checked as it is read."""

import os
import zipfile
import zlib
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from msgspec import Meta, Struct

from ...data.files import atomic
from ..features.encoder import Encoder
from ..features.featurizer import Featurizer, Ratios
from ..features.relations import Layout
from ..tables.schema import Schema
from .calibration import Blend
from .migration import from_version_1
from .model import Model
from .network import Network
from .trees import Trees

FORMAT, VERSION = "torch_bls.BLSDetector", 2
FILE_NAME = "model.npz"
MAX_BYTES = 2**30  # decompressed
_ENCODERS = ("features", "structure")
_DAMAGE = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError),
    *(RuntimeError, EOFError, OSError, MemoryError),
    *(zipfile.BadZipFile, zlib.error, msgspec.MsgspecError),
)

Share = Annotated[float, Meta(ge=0, le=1)]


class Settings(Struct, forbid_unknown_fields=True):
    seed: int
    rho: Annotated[float, Meta(gt=0, le=1)]
    reweight: bool


class _Header(Struct, forbid_unknown_fields=True):
    format: str
    version: int
    settings: Settings
    layout: Layout
    ratios: Ratios
    repeating: list[int]
    fraud_rate: Share
    timed: bool
    weights: Annotated[
        list[Annotated[float, Meta(gt=0)]], Meta(min_length=2, max_length=2)
    ]
    bias: float
    threshold: Share
    presumes_benign: bool
    schema: Schema | None


def write(path: str | os.PathLike[str], model: Model, settings: Settings) -> None:
    featurizer = model.featurizer._asdict()
    groups = {name: featurizer.pop(name)._asdict() for name in _ENCODERS}
    groups["network"] = model.network.state_dict()
    header = _Header(
        FORMAT,
        VERSION,
        settings,
        **featurizer,
        **model.blend._asdict(),
        threshold=model.threshold,
        presumes_benign=model.presumes_benign,
        schema=model.schema,
    )
    texts = {"header": msgspec.json.encode(header), "trees": model.trees.text.encode()}
    arrays: dict[str, Any] = {k: np.frombuffer(v, np.uint8) for k, v in texts.items()}
    for group, tensors in groups.items():
        arrays |= {f"{group}/{name}": value.numpy() for name, value in tensors.items()}
    with atomic(locate(path)) as part, part.open("wb") as file:
        np.savez_compressed(file, **arrays)
        file.flush()
        os.fsync(file.fileno())  # Some disks only now admit to being full.


def locate(path: str | os.PathLike[str]) -> Path:
    """The file itself, or the one that the command writes into a folder."""
    return Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)


def read(path: str | os.PathLike[str]) -> tuple[Model, Settings]:
    path = locate(path)
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
                assert stored.zip is not None
                if sum(entry.file_size for entry in stored.zip.infolist()) > MAX_BYTES:
                    raise ValueError(f"it unpacks to more than {MAX_BYTES:,} bytes")
                arrays = dict(stored)
            header = msgspec.json.decode(arrays.pop("header").tobytes())
            if header["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']!r}")
            if header["version"] == 1:
                header, arrays = from_version_1(header, arrays)
            if header["version"] == VERSION:
                checked = msgspec.convert(header, _Header)
                return _model(checked, arrays), checked.settings
        except _DAMAGE as error:
            cause = " ".join(str(error).split())[:300]
            cause = f"it lacks {cause}" if isinstance(error, KeyError) else cause
            raise ValueError(
                f"{path} is damaged or no saved detector ({cause})"
            ) from error
    raise ValueError(
        f"{path} has the format version {header['version']!r}, but this release of "
        f"torch_bls reads versions 1 to {VERSION}"
    )


def _model(header: _Header, arrays: dict[str, np.ndarray]) -> Model:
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
        header.timed,
    )
    _check(featurizer, header.schema)
    return Model(
        featurizer,
        _network(groups["network"], featurizer.widths, header.settings.rho),
        Trees(text, featurizer.widths),
        Blend(header.weights, header.bias),
        header.threshold,
        header.presumes_benign,
        header.schema,
    )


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
