"""A model as one ``.npz`` file of plain arrays and JSON."""

import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import torch

from ...data.files import atomic
from ..features.encoder import Encoder
from ..features.featurizer import Featurizer
from ..features.relations import Layout
from ..tables.schema import Schema
from .calibration import Blend
from .model import Model
from .network import Network

FORMAT, VERSION = "torch_bls.BLSDetector", 1
FILE_NAME = "model.npz"
_ENCODERS = ("features", "structure")


def write(path: str | os.PathLike[str], model: Model, settings: dict[str, Any]) -> None:
    featurizer = model.featurizer._asdict()
    groups = {name: featurizer.pop(name)._asdict() for name in _ENCODERS}
    groups["network"] = model.network.state_dict()
    header = {
        "format": FORMAT,
        "version": VERSION,
        "settings": settings,
        "layout": featurizer.pop("layout")._asdict(),
        "featurizer": featurizer,
        "blend": model.blend._asdict(),
        "threshold": model.threshold,
        "schema": model.schema and model.schema._asdict(),
    }
    texts = {"header": json.dumps(header), "trees": model.trees.model_to_string()}
    arrays: dict[str, Any] = {
        name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()
    }
    for group, tensors in groups.items():
        arrays |= {f"{group}/{name}": value.numpy() for name, value in tensors.items()}
    with atomic(locate(path)) as part, part.open("wb") as file:
        np.savez_compressed(file, **arrays)
        file.flush()
        os.fsync(file.fileno())  # Some disks only now admit to being full.


def locate(path: str | os.PathLike[str]) -> Path:
    """The file itself, or the one that the command writes into a folder."""
    return Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)


def read(path: str | os.PathLike[str]) -> tuple[Model, dict[str, Any]]:
    with locate(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                header = json.loads(arrays["header"].tobytes())
                version = header["version"]
                if (header["format"], version) == (FORMAT, VERSION):
                    return _model(header, dict(arrays)), header["settings"]
        except (
            *(ValueError, KeyError, TypeError, RuntimeError, EOFError, OSError),
            *(zipfile.BadZipFile, zlib.error, lightgbm.basic.LightGBMError),
        ) as error:
            raise ValueError(
                f"{path} is damaged or no saved detector ({error})"
            ) from error
    raise ValueError(
        f"{path} has the format version {version}, but this release of torch_bls "
        f"reads version {VERSION}"
    )


def _model(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Model:
    def group(prefix: str) -> dict[str, torch.Tensor]:
        return {
            name.removeprefix(f"{prefix}/"): torch.tensor(value)
            for name, value in arrays.items()
            if name.startswith(f"{prefix}/")
        }

    features, structure = (Encoder(**group(name)) for name in _ENCODERS)
    state = group("network")
    with torch.device("meta"):  # draws no random number
        network = Network(
            features.width + structure.width,
            len(state["scale"]),
            header["settings"]["rho"],
        )
    network.load_state_dict(state, assign=True)
    return Model(
        Featurizer(
            Layout(**header["layout"]), features, structure, **header["featurizer"]
        ),
        network.eval(),
        lightgbm.Booster(model_str=arrays["trees"].tobytes().decode()),
        Blend(**header["blend"]),
        header["threshold"],
        header["schema"] and Schema(**header["schema"]),
    )
