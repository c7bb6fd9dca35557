"""What ``demo``, ``fit`` and ``score`` do."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch_geometric.data import Data

from ..data import Amazon, DGraph, YelpChi
from ..data.files import atomic
from . import demo as synthetic
from .detector import BLSDetector
from .features.delay import has_dates, immaturity, label_delay_of
from .features.labels import TooFewLabels
from .features.order import sort_nodes
from .model import archive, history_file
from .model.timed_scores import TimedScores
from .report.backtest import backtest, without_masks
from .report.outputs import score_table, suspect_table, write_csv
from .report.staging import locked, replacing
from .report.verdict import Verdict, judge
from .tables.read import read_tables

_HISTORY = history_file.beside(Path(archive.FILE_NAME)).name
_FILES = (archive.FILE_NAME, "scores.csv", "suspects.csv", "report.html", _HISTORY)
_DATA_SETS = {"yelpchi": YelpChi, "amazon": Amazon, "dgraph": DGraph}


def demo(args: Namespace) -> None:
    names = "transactions", "next_day", "nodes", "edges"
    paths = [args.out / f"synthetic_{name}.csv" for name in names]
    tables = *synthetic.transactions(args.seed), *synthetic.accounts(args.seed)
    args.out.mkdir(parents=True, exist_ok=True)
    for path, table in zip(paths, tables, strict=True):
        with atomic(path) as part:
            table.write_csv(part)
    print(f"Wrote {', '.join(path.name for path in paths)} in {args.out}")
    if args.tables_only:
        return
    delay = f"{synthetic.LABEL_DELAY_DAYS}d"
    data = read_tables(paths[0], link=["card", "terminal"], label_delay=delay)
    _fit(data, "Synthetic card transactions, which say nothing about real data", args)
    print(f"Next: torch-bls score {args.out} --nodes {paths[1]} --out alerts.csv")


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
    history = history_file.beside(model)
    _protect(args, args.out, stored=[model, history])
    keeps_history = history.exists() and not args.read_only
    with contextlib.ExitStack() as stack:
        if keeps_history:
            with _writing(
                history, ". To score without storing the rows, give --read-only."
            ):
                stack.enter_context(locked(model.parent, _FILES))
        detector = BLSDetector.load(model)
        if detector.schema is None:
            raise ValueError(
                f"{model} was not fitted on tables, so it cannot score any"
            )
        options = {"join": args.join, "schema": detector.schema, **args.columns}
        data = read_tables(args.nodes, args.edges, **options)
        _warn([detector.model.caution])
        _print_notes(data)
        scores, _ = detector.view(data)
        table = score_table(scores, args.budget)
        _warn(scores.drift())
        args.out.parent.mkdir(parents=True, exist_ok=True)
        with _writing(args.out), atomic(args.out.resolve()) as part:
            write_csv(table, part)
        alerts, rows = table["alert"].sum(), int(scores.is_open.sum())
        print(f"Wrote {len(table):,} scores to {args.out}")
        print(f"Alerts: {alerts:,} among {rows:,} new or unlabelled rows")
        if keeps_history and isinstance(scores, TimedScores):
            with _writing(history):
                history_file.write(history, scores.history)
            added = len(scores.history.rows) - len(scores.stored.rows)
            print(f"History: {added:,} rows added, {len(table) - added:,} replaced")


def _fit(data: Data, title: str, args: Namespace) -> None:
    from .report import page  # Scoring should not wait for matplotlib.

    # The folder is claimed first, so that it fails before the training.
    with _writing(args.out), replacing(args.out, _FILES) as paths:
        delay, assumption = label_delay_of(data, None)
        warnings = [immaturity(data, delay, is_assumed=bool(assumption))]
        if assumption:
            data.schema.label_delay = delay
            warnings.append(f"{assumption} Give the real delay with --label-delay.")
        _warn(warnings)
        edges = f" and {data.num_edges:,} edges" * bool(data.num_edges)
        print(f"Fitting {data.num_nodes:,} rows{edges}", flush=True)

        data, place = sort_nodes(data)
        try:
            test = backtest(data, delay, args.seed)
            detector = test.detector or BLSDetector(args.seed).fit(data)
        except TooFewLabels as error:
            raise ValueError(f"{title}: {error}") from error
        verdict = judge(test, has_dates(data), args.budget)
        if not verdict.is_useful:
            # At chance, the best F1 comes from alerting on nearly every row.
            threshold, caution = max(detector.threshold, 0.5), verdict.sentence
            detector.model = detector.model._replace(
                threshold=threshold, caution=caution
            )
        scores, _ = detector.view(without_masks(data))
        table, suspects = score_table(scores, args.budget), suspect_table(scores)
        found = page.findings(scores, table, test, verdict, place.argsort())
        found["warnings"] = list(filter(None, [*warnings, found["leak"]]))

        detector.save(paths[0])
        write_csv(table, paths[1])
        write_csv(suspects, paths[2])
        paths[3].write_text(page.render(title, found), "utf-8", errors="replace")
        written = [path.name for path in paths if path.exists()]

    _print_verdict(verdict)
    if detector.model.presumes_benign:
        print(page.PRESUMED)
    print(f"Alerts among the rows that await a label: {table['alert'].sum():,}")
    listed = f"{len(suspects):,}" if verdict.is_useful else "none are listed"
    print(f"Suspects among the benign rows: {listed}")
    print(f"Wrote {', '.join(written)} in {args.out}")
    _warn([found["leak"]])


def _print_verdict(verdict: Verdict) -> None:
    print(verdict.sentence)
    for name, (measures, (low, high)) in verdict.results.items():
        print(
            f"{name}: held-out AP {measures['AP']:.3f}, AUC {measures['AUC']:.3f}; "
            f"95% interval of the AP {low:.3f} to {high:.3f}"
        )


def _warn(sentences: Iterable[str]) -> None:
    for sentence in filter(None, sentences):
        sys.stdout.flush()  # keeps the order where both streams go to one file
        print(sentence, file=sys.stderr)


@contextlib.contextmanager
def _writing(path: Path, remedy: str = "") -> Iterator[None]:
    """Makes an error name the user's path, and not a temporary one or none."""
    try:
        yield
    except OSError as error:
        cause = (error.strerror or str(error)) + remedy
        raise OSError(error.errno, cause, str(path)) from error


def _print_notes(data: Data) -> None:
    if data.notes:
        print(data.notes)


def _inputs(args: Namespace) -> Iterator[Path]:
    for paths in (args.nodes, args.edges, *(paths for paths, _ in args.join)):
        yield from paths or ()


def _protect(args: Namespace, *outputs: Path, stored: Iterable[Path] = ()) -> None:
    inputs = [path for path in (*_inputs(args), *stored) if path.exists()]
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
