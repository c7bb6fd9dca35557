"""Turning a sample into a batch, whose edges are declared as sorted by target.

Layers then read them without hashing, sorting or checking them.
"""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info
from torch_geometric.data import Data, HeteroData
from torch_geometric.index import index2ptr
from torch_geometric.loader import LinkLoader, NodeLoader

from ..ops.graph import declaration_of, declare_sorted
from ..ops.sample import gather_rows


class _Sampled:
    """Remembers that its edges are sorted, on another device or in another process."""

    edge_stores: list[Any]

    def _sorted_stores(self) -> list[int]:
        edges = (store.get("edge_index") for store in self.edge_stores)
        return [i for i, e in enumerate(edges) if e is not None and declaration_of(e)]

    def _declare(self, stores: list[int]) -> None:
        for number in stores:
            if not declaration_of(edges := self.edge_stores[number].edge_index):
                declare_sorted(edges)

    def _moved(self, how: str, *args: Any, **kwargs: Any) -> Any:
        stores = self._sorted_stores()
        getattr(super(), how)(*args, **kwargs)
        self._declare(stores)
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return self._moved("to", *args, **kwargs)

    def cuda(self, *args: Any, **kwargs: Any) -> Any:
        return self._moved("cuda", *args, **kwargs)

    def pin_memory(self, *args: Any) -> Any:
        return self._moved("pin_memory", *args)

    def __getstate__(self) -> tuple[dict[str, Any], list[int]]:
        return self.__dict__.copy(), self._sorted_stores()

    def __setstate__(self, state: tuple[dict[str, Any], list[int]]) -> None:
        self.__dict__.update(state[0])
        self._declare(state[1])


class SampledData(_Sampled, Data):
    pass


class SampledHeteroData(_Sampled, HeteroData):
    pass


_SAMPLED = {Data: SampledData, HeteroData: SampledHeteroData}


class _Batches:
    """PyG lays out each batch, and a kernel gathers its node features."""

    data: Any
    transform: Any
    transform_sampler_output: Any

    def collate_fn(self, index: Any) -> Any:
        if isinstance(index, list):  # NumPy reads a list three times as fast.
            index = torch.from_numpy(np.fromiter(index, np.int64, len(index)))
        return super().collate_fn(index)  # type: ignore[misc]

    def filter_fn(self, out: Any) -> Any:
        if self.transform_sampler_output is not None:  # It may change anything.
            return super().filter_fn(out)  # type: ignore[misc]
        # A worker's features go straight to shared memory, which PyG sees to.
        found = [] if get_worker_info() else list(_plain_features(self.data))
        layout: Any = object.__new__(type(self))
        vars(layout).update(vars(self), data=copy.copy(self.data), transform=None)
        for key, name, values in found:
            _nodes(layout.data, key)[name] = values.new_empty(len(values), 0)
        batch = super(_Batches, layout).filter_fn(out)  # type: ignore[misc]
        for key, name, values in found:
            rows = out.node if key is None else out.node[key]
            _nodes(batch, key)[name] = gather_rows(values, rows)
        _declare_edges(batch)
        return batch if self.transform is None else self.transform(batch)


class CSRNodeLoader(_Batches, NodeLoader):
    pass


class CSRLinkLoader(_Batches, LinkLoader):
    pass


def _nodes(data: Any, key: str | None) -> Any:
    return data if key is None else data[key]


def _plain_features(data: Any) -> Iterator[tuple[str | None, str, Tensor]]:
    """The type, the name and the tensor of each attribute that the kernel can read."""
    for store in data.node_stores:
        for name, values in store.items():
            if (
                type(values) is Tensor
                and values.is_cpu
                and values.layout == torch.strided
                and values.is_contiguous()
                and not (
                    values.requires_grad or values.is_quantized or values.is_conj()
                )
                and store.is_node_attr(name)
                and data.__cat_dim__(name, values, store) == 0
            ):
                yield store._key, name, values


def _declare_edges(batch: Any) -> None:
    object.__setattr__(batch, "__class__", _SAMPLED.get(type(batch), type(batch)))
    for store in batch.edge_stores:
        if (edges := store.get("edge_index")) is not None:
            targets = _nodes(batch, store._key and store._key[2])
            ptr = index2ptr(edges[1], sum(targets.num_sampled_nodes))
            declare_sorted(edges, ptr.int())
