"""Batches whose edges the layers read as they are, with no hash, sort or check."""

from collections.abc import Callable
from typing import Any

from torch_geometric.data import Data, HeteroData
from torch_geometric.index import index2ptr

from ..ops.graph import declaration_of, declare_sorted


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


def hand_over(batch: Any, transform: Callable[[Any], Any] | None) -> Any:
    """Declares the edges of a batch from ``CSRSampler``, and then transforms it."""
    object.__setattr__(batch, "__class__", _SAMPLED.get(type(batch), type(batch)))
    for store in batch.edge_stores:
        if (edges := store.get("edge_index")) is not None:
            targets = batch if store._key is None else batch[store._key[2]]
            ptr = index2ptr(edges[1], sum(targets.num_sampled_nodes))
            declare_sorted(edges, ptr.int())
    return batch if transform is None else transform(batch)
