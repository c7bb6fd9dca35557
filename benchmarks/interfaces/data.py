"""Data sets, splits, loaders, transforms and statistics."""

import functools
from collections.abc import Callable, Iterable

import numpy as np
import polars as pl
import scipy.io
import torch
import torch_geometric.transforms as pyg
from scipy.sparse.csgraph import connected_components
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, SimpleImputer
from sklearn.model_selection import train_test_split
from torch_geometric import utils
from torch_geometric.data import Data
from torch_geometric.datasets import DGraphFin, FakeDataset
from torch_geometric.nn import TemporalEncoding
from torch_geometric.sampler.utils import to_csc

from torch_bls import data as ours
from torch_bls.data import transforms as T

from .cases import FEATURES, RELATIONS, Pair, case, new_folder, with_two_types


def _fake(data: Data, degree: int, channels: int) -> Callable[[], object]:
    return lambda: FakeDataset(1, data.num_nodes, degree, channels, num_classes=2)


@case("`synthetic_fraud_graph`", "floor: PyG's `FakeDataset`")
def _(data: Data) -> Pair:
    make = functools.partial(ours.synthetic_fraud_graph, data.num_nodes, FEATURES, 12)
    return make, _fake(data, 6, FEATURES)  # which adds the reverse edges


@case("`synthetic_dgraph`", "floor: PyG's `FakeDataset`")
def _(data: Data) -> Pair:
    return lambda: ours.synthetic_dgraph(data.num_nodes), _fake(data, 1, 17)


@case("`write_synthetic_dgraph`", "floor: its arrays, and `np.savez`")
def _(data: Data) -> Pair:
    folder, size = new_folder(), data.num_nodes
    return (
        lambda: ours.write_synthetic_dgraph(folder / "ours.zip", size),
        lambda: np.savez(folder / "plain", **ours.synthetic_dgraph_arrays(size)),
    )


@case("`DGraph`", "PyG's `DGraphFin`")
def _(data: Data) -> Pair:
    root = new_folder()
    ours.write_synthetic_dgraph(root / "raw/DGraphFin.zip", data.num_nodes)
    return (
        lambda: ours.DGraph(root, force_reload=True)[0],
        lambda: DGraphFin(str(root), force_reload=True)[0],
    )


@case("`YelpChi`, `Amazon`", "floor: `loadmat`")
def _(data: Data) -> Pair:
    path, size = new_folder() / "raw/YelpChi.mat", data.num_nodes
    arrays = {"features": data.x.numpy(), "label": data.y.clamp(min=0).numpy()}
    for kind, name in enumerate(ours.YelpChi.relations):
        edges = data.edge_index[:, data.edge_type % 3 == kind]
        arrays[f"net_{name}"] = utils.to_scipy_sparse_matrix(edges, None, size).tocsc()
    path.parent.mkdir()
    scipy.io.savemat(path, arrays, do_compression=True)
    return (
        lambda: ours.YelpChi(path.parents[1], force_reload=True)[0],
        lambda: scipy.io.loadmat(path),
    )


@case("`stratified_split`", "scikit-learn")
def _(data: Data) -> Pair:
    def twice() -> None:
        nodes = (data.y >= 0).nonzero().flatten().numpy()
        for share in (0.4, 1 / 3):
            labels = data.y.numpy()[nodes]
            nodes = train_test_split(nodes, train_size=share, stratify=labels)[1]

    return lambda: ours.stratified_split(data.y), twice


@case("`hide_frauds`", "floor: one `randperm`")
def _(data: Data) -> Pair:
    hide = functools.partial(ours.hide_frauds, data.y, data.train_mask, 0.4)
    return hide, lambda: torch.randperm(data.num_nodes)


@case("`neighbor_loader`, 10 batches", "PyG's `k_hop_subgraph`")
def _(data: Data) -> Pair:
    seeds, size = torch.arange(data.num_nodes // 10), data.num_nodes // 100
    loader = ours.neighbor_loader(data, [-1, -1], seeds, size)

    def plain() -> None:
        for batch in seeds.split(size):
            nodes, _, _, edges = utils.k_hop_subgraph(
                batch, 2, data.edge_index, True, data.num_nodes, directed=True
            )
            for key, value in data.items():
                if key != "edge_index":
                    value[edges if key.startswith("edge") else nodes]

    return lambda: list(loader), plain


def _epochs(loader: Iterable[object], rival: Iterable[object]) -> Pair:
    return lambda: sum(1 for _ in loader), lambda: sum(1 for _ in rival)


# The peer of the next three is pyg-lib, which benchmarks.scale runs in its own process.


@case("`neighbor_loader`, two node types", "floor: the same batches of a `Data`")
def _(data: Data) -> Pair:
    seeds, size = torch.arange(data.num_nodes // 10), data.num_nodes // 100
    return _epochs(
        ours.neighbor_loader(with_two_types(data), [-1, -1], ("a", seeds), size),
        ours.neighbor_loader(Data(data.x, data.edge_index), [-1, -1], seeds, size),
    )


@case("`neighbor_loader` with times", "floor: disjoint batches without times")
def _(data: Data) -> Pair:
    seeds = torch.arange(data.num_nodes // 10)
    make = functools.partial(ours.neighbor_loader, data, [5, 5], seeds)
    now = data.edge_time.max().repeat(len(seeds))  # so that both draw equally many
    return _epochs(make(input_time=now, time_attr="edge_time"), make(disjoint=True))


@case("`link_loader`", "floor: `neighbor_loader` on the edges' ends")
def _(data: Data) -> Pair:
    ends = torch.randperm(data.num_nodes)[: data.num_nodes // 10 * 2].view(2, -1)
    return _epochs(
        ours.link_loader(data, [5, 5], ends, data.y[ends[0]], batch_size=512),
        ours.neighbor_loader(data, [5, 5], ends.t().flatten(), batch_size=1024),
    )


@case("building a `CSRSampler`", "PyG's `to_csc`")
def _(data: Data) -> Pair:
    def unseen() -> Data:
        return Data(data.x, data.edge_index.clone())

    return lambda: ours.CSRSampler(unseen(), [5, 5]), lambda: to_csc(unseen())


@case("`add_meta_seeds`, an epoch", "floor: without them")
def _(data: Data) -> Pair:
    plain, loader = (ours.neighbor_loader(data, [5, 5], data.train_mask) for _ in "ab")
    return _epochs(ours.add_meta_seeds(loader, torch.arange(64)), plain)


@case("`observe`", "floor: similarities and components")
def _(data: Data) -> Pair:
    def parts() -> None:
        torch.cosine_similarity(*data.x[data.edge_index])
        connected_components(utils.to_scipy_sparse_matrix(data.edge_index))

    return lambda: ours.observe(data), parts


def _with_gaps(data: Data, columns: int) -> Data:
    x = data.x[:, :columns].cumsum(dim=1)
    x = x.masked_fill(torch.rand_like(x) < 0.3, torch.nan)
    return Data(x, train_mask=data.train_mask)


@case("`FlagMissing`", "`SimpleImputer`")
def _(data: Data) -> Pair:
    gaps = _with_gaps(data, FEATURES)
    peer = SimpleImputer(strategy="constant", add_indicator=True)
    return lambda: T.FlagMissing()(gaps), lambda: peer.fit_transform(gaps.x.numpy())


@case("`ImputeMissing`", "`IterativeImputer`")
def _(data: Data) -> Pair:
    gaps, peer = _with_gaps(data, 6), IterativeImputer(add_indicator=True)
    x = gaps.x.double().numpy()
    return (
        lambda: T.ImputeMissing()(gaps),
        lambda: peer.fit(x[data.train_mask]).transform(x),
    )


def _degrees(data: Data) -> object:
    counts = [utils.degree(side, data.num_nodes) for side in data.edge_index]
    return torch.cat([data.x, torch.stack(counts, dim=1).log1p()], dim=1)


def _type_counts(data: Data) -> object:
    kinds = utils.one_hot(data.edge_type, RELATIONS)
    counts = [utils.scatter(kinds, side, 0, data.num_nodes) for side in data.edge_index]
    return torch.cat([data.x, torch.cat(counts, dim=1).log1p()], dim=1)


def _intervals(data: Data) -> None:
    gap = pl.col("time").sort().diff()
    for side in data.edge_index:
        table = pl.DataFrame({"node": side.numpy(), "time": data.edge_time.numpy()})
        table.group_by("node").agg(mean=gap.mean(), low=gap.min(), high=gap.max())


def _encoding(data: Data) -> object:
    target, time = data.edge_index[1], data.edge_time
    age = utils.scatter(time, target, 0, data.num_nodes, "max")[target] - time
    return TemporalEncoding(8)(age.float())


def _snapshots(data: Data) -> object:
    return [data.edge_subgraph(data.edge_time < t * 10**9) for t in (1.1, 1.2, 2)]


def _transform(data: Data, transform: Callable, rival: Callable) -> Pair:
    return lambda: transform(data), lambda: rival(data)


for transform, name, rival in [
    (
        T.RemoveBackground(),
        "floor: `subgraph`",
        lambda d: d.subgraph(~d.background_mask),
    ),
    (T.FlagBackground(), "PyG's `Constant`", pyg.Constant()),
    (
        T.BackgroundRelations(),
        "floor: one gather",
        lambda d: d.background_mask[d.edge_index],
    ),
    (T.AddReverseEdges(), "PyG's `ToUndirected`", pyg.ToUndirected()),
    (T.AddDegrees(), "PyG's `degree`", _degrees),
    (T.AddEdgeTypeCounts(RELATIONS), "PyG's `scatter`", _type_counts),
    (T.AddEdgeIntervals(), "Polars' `group_by`", _intervals),
    (T.EncodeEdgeTime(), "PyG's `TemporalEncoding`", _encoding),
    (T.TemporalSplit(), "floor: `edge_subgraph`", _snapshots),
]:
    prepare = functools.partial(_transform, transform=transform, rival=rival)
    case(f"`{type(transform).__name__}`", name)(prepare)
