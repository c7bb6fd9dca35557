"""Atomic writes, and data sets that load without unpickling."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data, InMemoryDataset


@contextlib.contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A path to write to, which becomes ``path`` if all goes well."""
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        yield Path(folder, "part")
        os.replace(Path(folder, "part"), path)


def _load_tensors(path: str | Path) -> Any:
    try:
        return torch.load(path, weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(
            f"{path} is damaged or holds more than tensors. Delete it, and it will "
            "be made again."
        ) from error


class TensorDataset(InMemoryDataset):
    """A data set of one graph, kept as plain tensors."""

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Data], Data] | None = None,
        pre_transform: Callable[[Data], Data] | None = None,
        force_reload: bool = False,
    ) -> None:
        super().__init__(
            os.fspath(root), transform, pre_transform, force_reload=force_reload
        )
        if self._data is None:  # Some of PyG's data sets have loaded it by now.
            self.load(self.processed_paths[0])

    def load(self, path: str, data_cls: type = Data) -> None:
        # PyG's own falls back to unpickling.
        self.data = Data.from_dict(_load_tensors(path))

    def _store(self, data: Data) -> None:
        if self.pre_transform is not None:
            data = self.pre_transform(data)
        with atomic(self.processed_paths[0]) as part:
            torch.save(data.to_dict(), part)

    def _process(self) -> None:
        # PyG is about to unpickle these two files, so check first that they are safe.
        for name in ("pre_transform.pt", "pre_filter.pt"):
            path = Path(self.processed_dir, name)
            if path.exists() and not self.force_reload:
                _load_tensors(path)
        super()._process()
