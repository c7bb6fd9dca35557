"""What ``demo``, ``fit`` and ``score`` do."""

import contextlib
import copy
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import polars as pl
from torch_geometric.data import Data

from ..data import Amazon, DGraph, YelpChi, synthetic_fraud_graph
from ..data.files import atomic
from .detector import BLSDetector
from .features.labels import has_only_frauds, hold_out, usable_labels
from .features.order import sort_nodes
from .model import archive
from .report.outputs import score_table, suspect_table, write_csv
from .report.staging import replacing
from .tables.read import read_tables

_FILES = (archive.FILE_NAME, "scores.csv", "suspects.csv", "report.html")
_DATA_SETS = {"yelpchi": YelpChi, "amazon": Amazon, "dgraph": DGraph}
_TEST_SHARE = 0.2


def demo(args: Namespace) -> None:
    data = synthetic_fraud_graph(
        num_nodes=3000, num_features=8, degree=12, seed=args.seed
    )
    ids = pl.Series("id", [f"{number:05}" for number in range(data.num_nodes)])
    # The graph's test nodes play the accounts that nobody has looked at yet.
    label = pl.Series("label", data.y.masked_fill(data.test_mask, -1).numpy())
    nodes = pl.DataFrame(
        data.x.numpy(), [f"feature_{n}" for n in range(data.x.size(1))]
    )
    source, target = data.edge_index.numpy()
    tables = {
        "synthetic_nodes.csv": nodes.select(ids, pl.all(), label.replace(-1, None)),
        "synthetic_edges.csv": pl.DataFrame({"src": ids[source], "dst": ids[target]}),
    }
    args.out.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        with atomic(args.out / name) as part:
            table.write_csv(part)
    print(f"Wrote {' and '.join(tables)} in {args.out}")
    data = read_tables(*(args.out / name for name in tables))
    _fit(data, "A synthetic graph, which says nothing about real data", args)


def fit(args: Namespace) -> None:
    if args.dataset:
        graphs = _DATA_SETS[args.dataset](args.root / args.dataset)
        kind = " (a synthetic stand-in)" * getattr(graphs, "is_synthetic", False)
        return _fit(graphs[0], type(graphs).__name__ + kind, args)
    _protect(args, *(args.out / name for name in _FILES))
    data = read_tables(args.nodes, args.edges, join=args.join, **args.columns)
    for kind in ("number", "date", "clock", "category"):
        if names := [name for name, its in data.schema.kinds.items() if its == kind]:
            print(f"Read as {kind}: {', '.join(names)}")
    if derived := len(set(data.schema.features) - data.schema.kinds.keys()):
        print(f"Derived {derived:,} more columns from links, edges and joined tables")
    _print_notes(data)
    _fit(data, ", ".join(path.name for path in _inputs(args)), args)


def score(args: Namespace) -> None:
    model = archive.locate(args.model)
    _protect(args, args.out, model=model)
    detector = BLSDetector.load(model)
    if detector.schema is None:
        raise ValueError(f"{model} was not fitted on tables, so it cannot score any")
    data = read_tables(
        args.nodes, args.edges, join=args.join, schema=detector.schema, **args.columns
    )
    _print_notes(data)
    data, _ = sort_nodes(data)
    scores = detector.predict_proba(data)
    table = score_table(data, scores, detector.threshold, args.budget)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with _writing(args.out), atomic(args.out.resolve()) as part:
        write_csv(table, part)
    print(
        f"Wrote {len(table):,} scores and {table['alert'].sum():,} alerts to {args.out}"
    )


def _fit(data: Data, title: str, args: Namespace) -> None:
    from .report import page  # Scoring should not wait for matplotlib.

    # The folder is claimed first, so that it fails before the training.
    with _writing(args.out), replacing(args.out, _FILES) as paths:
        size = f"{data.num_nodes:,} nodes and {data.num_edges:,} edges"
        print(f"Fitting {size}", flush=True)
        data, place = sort_nodes(data)
        full = copy.copy(data)
        del full.train_mask, full.val_mask, full.test_mask
        detector = _train(data, title, args.seed)
        inputs = detector.model.inputs(full)
        scores = detector.model.scores(inputs)
        found = page.findings(detector, data, full, inputs, scores, place.argsort())
        del inputs
        table = score_table(full, scores, detector.threshold, args.budget)
        suspects = suspect_table(full, scores, detector.threshold)

        detector.save(paths[0])
        write_csv(table, paths[1])
        write_csv(suspects, paths[2])
        paths[3].write_text(page.render(title, found), "utf-8", errors="replace")

    if detector.model.presumes_benign:
        print(page.PRESUMED)
    for name, row in found["metrics"].items():
        print(f"{name}: held-out AP {row['AP']:.3f}, AUC {row['AUC']:.3f}")
    print(f"Alerts among the unlabelled rows: {table['alert'].sum():,}")
    print(f"Suspects among the benign rows: {len(suspects):,}")
    print(f"Wrote {', '.join(_FILES)} in {args.out}")
    if found["warning"]:
        print(found["warning"], file=sys.stderr)


def _train(data: Data, title: str, seed: int) -> BLSDetector:
    """Gives the graph a ``test_mask`` if it has none, and fits on the rest."""
    try:
        if "test_mask" not in data:
            y = usable_labels(data, has_only_frauds(data))
            data.test_mask = hold_out(data, y, _TEST_SHARE, seed)
        return BLSDetector(seed).fit(data)
    except ValueError as error:
        raise ValueError(f"{title}: {error}") from error


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Makes an error name the user's path, and not a temporary one or none."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def _print_notes(data: Data) -> None:
    if data.notes:
        print(data.notes)


def _inputs(args: Namespace) -> Iterator[Path]:
    for paths in (args.nodes, args.edges, *(paths for paths, _ in args.join)):
        yield from paths or ()


def _protect(args: Namespace, *outputs: Path, model: Path | None = None) -> None:
    inputs = [path for path in (*_inputs(args), model) if path and path.exists()]
    for output in outputs:
        for folder in filter(Path.is_dir, inputs):
            if output.resolve().is_relative_to(folder.resolve()):
                raise ValueError(f"{folder} is read as a table. Choose another --out.")
    for output in filter(Path.exists, outputs):
        if not output.is_file():
            raise ValueError(
                f"{output} is no plain file, but one is to be written there"
            )
        if any(map(output.samefile, inputs)):
            raise ValueError(f"{output} is an input. Choose another --out.")
