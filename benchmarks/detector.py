"""BLSDetector, its ablations and XGB-Graph on the same splits.

Each finished fit is appended to the results file, so a second run continues the first.
"""

import argparse
import itertools
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch_geometric.data import Data

from torch_bls import BLSDetector, metrics
from torch_bls.data import hide_frauds, stratified_split
from torch_bls.detector.model.calibration import Blend

from .graphs import FILES, load, seeds_of
from .tables import print_columns, print_row
from .xgb_graph import fit_xgb_graph, label_features, neighbor_features

Scores = Iterator[tuple[str, Tensor]]

BASELINE, DETECTOR = "XGB-Graph", "BLSDetector"
WITH_LABELS = "XGB-Graph with label features"
ROWS = [
    BASELINE,
    WITH_LABELS,
    DETECTOR,
    "without its network",
    "without its trees",
    "without BLS",
    "without rates of equal values",
    "given training labels only",
    "given no labels",
]


def xgb_graph(data: Data, seed: int) -> Scores:
    x = neighbor_features(data)
    trees = fit_xgb_graph(x, data, seed)
    yield BASELINE, torch.from_numpy(trees.predict_proba(x.numpy())[:, 1])


def xgb_labels(data: Data, seed: int) -> Scores:
    """Like the detector, it trains on training labels and scores with all known."""
    x = neighbor_features(data)
    fitted, scored = (torch.cat([x, part], dim=1) for part in label_features(data))
    trees = fit_xgb_graph(fitted, data, seed)
    yield WITH_LABELS, torch.from_numpy(trees.predict_proba(scored.numpy())[:, 1])


def one_part(detector: BLSDetector, data: Data, part: int) -> Tensor:
    logits = detector.model.logits(detector.model.inputs(data))[:, [part]]
    return Blend.fit(logits[data.val_mask], data.y[data.val_mask])(logits)


def default(data: Data, seed: int) -> Scores:
    detector = BLSDetector(seed, progress=False).fit(data)
    yield DETECTOR, detector.predict_proba(data)
    yield "without its trees", one_part(detector, data, 0)
    unlabelled = Data(data.x, data.edge_index, edge_type=data.edge_type)
    yield "given no labels", detector.predict_proba(unlabelled)
    unlabelled.y = data.y.where(data.train_mask, -1)
    yield "given training labels only", detector.predict_proba(unlabelled)


def no_bls(data: Data, seed: int) -> Scores:
    detector = BLSDetector(seed, rho=1, reweight=False, progress=False).fit(data)
    yield "without BLS", detector.predict_proba(data)
    # Only with no reweighter do the trees owe nothing to the network.
    yield "without its network", one_part(detector, data, 1)


def no_values(data: Data, seed: int) -> Scores:
    with mock.patch(
        "torch_bls.detector.features.featurizer.repeating_columns", return_value=[]
    ):
        detector = BLSDetector(seed, progress=False).fit(data)
    yield "without rates of equal values", detector.predict_proba(data)


FITS: dict[str, Callable[[Data, int], Scores]] = {
    fit.__name__: fit for fit in (xgb_graph, xgb_labels, default, no_bls, no_values)
}


def calibration_error(y: Tensor, score: Tensor) -> float:
    """The mean gap between score and fraud rate, over ten bins of equal width."""
    gaps = (10 * score).long().bincount((score - y).double())
    return float(gaps.abs().sum() / len(y))


def measure(graph: str, hidden: float, seed: int, fit: str) -> dict[str, dict]:
    full = load(graph)
    train, val, test = stratified_split(full.y, seed=seed)
    y = hide_frauds(full.y, train | val, hidden, seed).masked_fill(test, -1)
    data = Data(full.x, full.edge_index, y=y, edge_type=full.edge_type)
    data.train_mask, data.val_mask = train, val
    start, rows = time.perf_counter(), {}
    for row, score in FITS[fit](data, seed):
        held_out = full.y[test], score[test]
        threshold = metrics.best_threshold(y[val], score[val])
        rows[row] = {
            "AP": metrics.average_precision(*held_out),
            "AUC": metrics.auc(*held_out),
            "G-Mean": metrics.g_mean(*held_out, threshold),
            "calibration error": calibration_error(*held_out),
            "seconds": time.perf_counter() - start,
        }
    return rows


def resume(
    path: Path, runs: Iterable[tuple], measure: Callable[..., dict]
) -> dict[tuple, dict]:
    """The results in a file, after measuring and appending the runs that it lacks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    records = map(json.loads, path.read_text().splitlines())
    results = {tuple(record["run"]): record["rows"] for record in records}
    for run in runs:
        if run not in results:
            results[run] = measure(*run)
            with path.open("a") as file:
                print(json.dumps({"run": run, "rows": results[run]}), file=file)
    return results


def cell(runs: list[float]) -> str:
    spread = f" ± {statistics.stdev(runs):.1f}" if len(runs) > 1 else ""
    return f"{statistics.mean(runs):.1f}{spread}" if runs else ""


def print_tables(
    results: dict[tuple, dict], graphs: list[str], shares: list[float]
) -> None:
    values = defaultdict(list)
    for (graph, hidden, _, _), rows in results.items():
        for row, found in rows.items():
            for metric, value in found.items():
                values[hidden, metric, row, graph].append(100 * value)

    for hidden, metric in itertools.product(
        shares, ("AP", "AUC", "G-Mean", "calibration error")
    ):
        print(f"\nTest {metric} at {hidden:.0%} hidden fraud\n")
        print_columns("", *graphs, "mean")
        for row in ROWS if metric == "AP" else (BASELINE, WITH_LABELS, DETECTOR):
            runs = [values[hidden, metric, row, graph] for graph in graphs]
            mean = [statistics.mean(map(statistics.mean, runs))] if all(runs) else []
            if any(runs):
                print_row(row, *map(cell, runs), cell(mean))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", nargs="+", default=list(FILES))
    parser.add_argument("--hidden", nargs="+", type=float, default=[0.0, 0.4])
    parser.add_argument("--fits", nargs="+", choices=list(FITS), default=list(FITS))
    parser.add_argument("--results", type=Path, default=Path("results/detector.jsonl"))
    args = parser.parse_args()

    runs = (
        (graph, hidden, seed, fit)
        for hidden, graph in itertools.product(args.hidden, args.graphs)
        for seed, fit in itertools.product(seeds_of(graph), args.fits)
    )
    print_tables(resume(args.results, runs, measure), args.graphs, args.hidden)


if __name__ == "__main__":
    main()
