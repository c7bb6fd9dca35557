"""The detector, its tables and its command."""

import copy
import functools
import subprocess
import sys
from pathlib import Path

import lightgbm
import numpy as np
import polars as pl
import torch
from torch_geometric.data import Data

from torch_bls import BLSDetector
from torch_bls.detector import read_tables
from torch_bls.detector.tables.spans import DAY

from .. import analyst
from ..xgb_graph import fit_xgb_graph, neighbor_features
from .cases import Pair, Run, case, make_graph, new_folder

_SHARE = 0.15
_KEYS, _WINDOWS = ["card", "terminal"], "LightGBM on hand-made windows"


def _split(data: Data) -> Data:
    graph = Data(data.x, data.edge_index, y=data.y, edge_type=data.edge_type)
    graph.train_mask, graph.val_mask = data.train_mask, (data.y >= 0) & ~data.train_mask
    return graph


@functools.cache
def _detector() -> BLSDetector:
    return BLSDetector(progress=False).fit(_split(make_graph(3000)))


@functools.cache
def _tables(size: int) -> tuple[Path, Path]:
    data, folder = make_graph(size), new_folder()
    ids = pl.Series("id", [f"{number:08}" for number in range(size)])
    label = pl.Series("label", data.y.numpy()).replace(-1, None)
    device = pl.Series(data.edge_index[1, :size].numpy()).cast(pl.String)
    device = ("d" + device).alias("device")
    nodes = pl.DataFrame(data.x.numpy()).select(ids, label, device, pl.all())
    nodes.write_csv(folder / "nodes.csv")
    source, target = data.edge_index.numpy()
    pl.DataFrame({"src": ids[source], "dst": ids[target]}).write_csv(
        folder / "edges.csv"
    )
    return folder / "nodes.csv", folder / "edges.csv"


@case("`read_tables`", "floor: Polars' `read_csv`")
def _(data: Data) -> Pair:
    paths = _tables(data.num_nodes)
    return lambda: read_tables(*paths), lambda: [pl.read_csv(path) for path in paths]


@case("`read_tables` with `link`", "floor: Polars' `read_csv`")
def _(data: Data) -> Pair:
    path, _ = _tables(data.num_nodes)
    return lambda: read_tables(path, link=["device"]), lambda: pl.read_csv(path)


@case("`BLSDetector.fit`", "XGB-Graph, best of four", _SHARE)
def _(data: Data) -> Pair:
    graph = _split(data)
    return (
        lambda: BLSDetector(progress=False).fit(graph),
        lambda: fit_xgb_graph(neighbor_features(graph), graph, seed=0),
    )


@case("`predict_proba` on a graph", "XGB-Graph", _SHARE)
def _(data: Data) -> Pair:
    small, graph, detector = _split(make_graph(3000)), _split(data), _detector()
    trees = fit_xgb_graph(neighbor_features(small), small, seed=0)
    return (
        lambda: detector.predict_proba(graph),
        lambda: trees.predict_proba(neighbor_features(graph).numpy()),
    )


@case("`explain`, 100 nodes", "floor: `predict_proba`", _SHARE)
def _(data: Data) -> Pair:
    graph, detector = _split(data), _detector()
    return (
        lambda: detector.explain(torch.arange(100), graph),
        lambda: detector.predict_proba(graph),
    )


@case("`reasons`, 100 nodes", "floor: `predict_proba`", _SHARE)
def _(data: Data) -> Pair:
    graph, detector = _split(data), _detector()
    return (
        lambda: detector.reasons(torch.arange(100), graph),
        lambda: detector.predict_proba(graph),
    )


@functools.cache
def _payments(size: int) -> pl.DataFrame:
    """Ninety days. The terminals' sizes follow the graph's power law."""
    data = make_graph(size)
    card, terminal = data.edge_index[:, :size].numpy()
    columns = {
        "time": np.arange(size) * 90 * DAY // size,
        "card": card // 50,
        "terminal": terminal // 20,
        "amount": data.x[:, 0].double().exp().numpy(),
        "y": (data.y == 1).long().numpy(),
    }
    return pl.DataFrame(columns).with_row_index("id")


def _fit_timed(rows: pl.DataFrame) -> BLSDetector:
    data = read_tables(rows, label="y", link=_KEYS, label_delay=7 * DAY)
    return BLSDetector(progress=False).fit(data)


def _windows(rows: pl.DataFrame) -> pl.DataFrame:
    spans = [DAY, 7 * DAY, 30 * DAY]
    return rows.select("amount", *analyst.windows(rows, _KEYS, spans, 7 * DAY))


def _fit_windows(rows: pl.DataFrame) -> lightgbm.Booster:
    is_early = np.arange(len(rows)) < 0.8 * len(rows)
    y = rows["y"].to_numpy()
    return analyst.fit_lightgbm(_windows(rows), y, is_early, ~is_early, seed=0)


@case("`BLSDetector.fit` on timed rows", f"{_WINDOWS}, best of eight", 0.5)
def _(data: Data) -> Pair:
    rows = _payments(data.num_nodes)
    return lambda: _fit_timed(rows), lambda: _fit_windows(rows)


@functools.cache
def _timed_models(size: int) -> tuple[BLSDetector, lightgbm.Booster]:
    """Fitted on few rows. The history has all but the last day."""
    few = _payments(3000)
    detector, rows = _fit_timed(few), _payments(size)
    detector.update(read_tables(rows[: -size // 90], schema=detector.schema))
    return detector, _fit_windows(few)


def _score_new(size: int, count: int) -> Pair:
    (detector, trees), rows = _timed_models(size), _payments(size)
    new = rows[-count:]

    def by_windows() -> np.ndarray:
        is_linked = pl.any_horizontal(pl.col(k).is_in(new[k].implode()) for k in _KEYS)
        needed = rows.filter(is_linked, pl.col("time") >= new[0, "time"] - 38 * DAY)
        return trees.predict(_windows(needed)[-count:].to_numpy())

    return (
        lambda: detector.predict_proba(read_tables(new, schema=detector.schema)),
        by_windows,
    )


@case("`predict_proba`, a day of timed rows", _WINDOWS)
def _(data: Data) -> Pair:
    return _score_new(data.num_nodes, data.num_nodes // 90)


@case("`predict_proba`, one timed row", _WINDOWS)
def _(data: Data) -> Pair:
    return _score_new(data.num_nodes, 1)


@case("`drift` and `update`, a day of timed rows", "floor: `predict_proba`")
def _(data: Data) -> Pair:
    detector = _timed_models(data.num_nodes)[0]
    new = read_tables(
        _payments(data.num_nodes)[-data.num_nodes // 90 :], schema=detector.schema
    )
    return (
        lambda: (detector.drift(new), copy.copy(detector).update(new)),
        lambda: detector.predict_proba(new),
    )


@case("`save` and `load`", "floor: NumPy, on its arrays", _SHARE)
def _(data: Data) -> Pair:
    path, detector = new_folder() / "model.npz", _detector()
    detector.save(path)
    arrays = dict(np.load(path))
    return (
        lambda: (detector.save(path), BLSDetector.load(path)),
        lambda: (np.savez_compressed(path, **arrays), dict(np.load(path))),
    )


def _python(*args: object) -> Run:
    command = [sys.executable, *map(str, args)]
    return lambda: subprocess.run(command, check=True, capture_output=True)


def _command(data: Data, *args: object) -> Run:
    nodes, edges = _tables(data.num_nodes)
    return _python(
        "-m", "torch_bls.detector", *args, "--nodes", nodes, "--edges", edges
    )


@functools.cache
def _model() -> Path:
    _command(make_graph(3000), "fit", "--out", folder := new_folder())()
    return folder


@case("`torch-bls fit`, `demo`", "floor: one fit, without the test", _SHARE)
def _(data: Data) -> Pair:
    script = (
        "import sys; from torch_bls.detector import *;"
        "BLSDetector().fit(read_tables(*sys.argv[1:]))"
    )
    floor = _python("-c", script, *_tables(data.num_nodes))
    return _command(data, "fit", "--out", new_folder()), floor


@case("`torch-bls score`", "floor: importing PyG", _SHARE)
def _(data: Data) -> Pair:
    score = _command(data, "score", _model(), "--out", new_folder() / "scores.csv")
    return score, _python("-c", "import torch_geometric")
