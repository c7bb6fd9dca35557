"""The ``torch-bls`` command: its arguments, messages and exit codes."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ..config import __version__
from . import check_installed

_EXIT_CODES = (
    "Exit codes: 0 done, 1 a problem with a file, 2 wrong arguments, 130 interrupted."
)
_COLUMN = {
    "id": "node ids (default: id, or else the numbers of the rows)",
    "label": "1 for fraud, 0 for benign, blank for unknown (default: label)",
    "time": "the moment at which a row is scored: a column, DAY,CLOCK for two, or none "
    "(default: time, if present)",
    "src": "the source of an edge (default: src)",
    "dst": "the target of an edge (default: dst)",
    "relation": "the type of an edge (default: relation, if present)",
    "edge_time": "the time of an edge (default: time, if present)",
}
_COLUMN_LISTS = {
    "link": "connect the rows that share a value in any of these",
    "categorical": "read these as categories, even if they hold numbers",
    "ignore": "leave these columns out, in whichever table they are",
    "trust": "vouch that these are known when a row is scored, though they look leaked",
}
_LABEL_VALUES = {
    "fraud": "the labels that mean fraud (default: 1, true, yes, fraud)",
    "benign": "the labels that mean benign (default: 0, false, no, benign)",
    "unknown": "the labels that mean unknown, besides a blank and -1",
}


def main(
    argv: Sequence[str] | None = None, on_ready: Callable[[], object] = lambda: None
) -> int:
    """``on_ready`` is called once the imports are done, before any file is touched."""
    args = _parse(argv)
    try:
        check_installed()
        from . import commands

        on_ready()
        getattr(commands, args.command)(args)
    except KeyboardInterrupt:
        print("torch-bls: interrupted", file=sys.stderr)
        return 130
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"torch-bls: error: {_describe(error)}", file=sys.stderr)
        return 1
    return 0


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="torch-bls",
        description="From tables of accounts and their links to ranked fraud alerts.",
        epilog=_EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, title="commands")

    def command(name: str, summary: str, details: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {details}"
        return commands.add_parser(
            name, help=summary, description=description, epilog=_EXIT_CODES
        )

    demo = command(
        "demo",
        "write synthetic card transactions and fit them",
        "It also writes a later day to score, and a table of accounts with its edges.",
    )
    _add_folder(demo, "--out", "the folder to write", "torch-bls-demo")
    demo.add_argument("--tables-only", action="store_true", help="do not fit them")

    fit = command(
        "fit",
        "test a detector on held-out rows, then train it on all",
        "It writes model.npz, scores.csv, suspects.csv and report.html, and with "
        "times model.history.npz. Example: torch-bls fit --nodes orders.csv --link "
        "card,device --time date --label-delay 7d --out model",
    )
    fit.add_argument(
        "dataset",
        nargs="?",
        type=str.lower,
        choices=["yelpchi", "amazon", "dgraph"],
        help="a published data set, in place of tables",
    )
    _add_tables(fit)
    _add_folder(fit, "--out", "the folder to write")
    _add_folder(fit, "--root", "where data sets are kept", "data")
    _add_columns(fit, [*_COLUMN_LISTS, *_COLUMN])
    fit.add_argument(
        "--label-delay",
        metavar="SPAN",
        help="how long a label takes to arrive, such as 7d or 12h, or a number where "
        "the times are numbers (default: a fifth of the period, up to 30 days)",
    )
    values = fit.add_argument_group("label values, where they are not the usual ones")
    for name, text in _LABEL_VALUES.items():
        _add_list(values, f"--{name}", text)

    score = command(
        "score",
        "score tables with a fitted detector",
        "Labels are optional. A model with times keeps a history, so give it only the "
        "new rows, and any that were reviewed. Without times, include your labelled "
        "rows, which inform the scores of linked rows.",
    )
    score.add_argument("model", type=Path, metavar="DIR", help="what fit wrote")
    _add_tables(score)
    score.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="the CSV file to write"
    )
    score.add_argument(
        "--read-only", action="store_true", help="do not add the rows to the history"
    )
    _add_columns(score, ["ignore"])

    for each in (demo, fit):
        each.add_argument(
            "--seed", type=count, default=0, metavar="N", help="the seed (default: 0)"
        )
    for each in (demo, fit, score):
        each.add_argument(
            "--budget",
            type=count,
            metavar="N",
            help="alert on the N highest scores among the new or unlabelled rows "
            "(default: on all that reach the threshold from validation)",
        )

    args = parser.parse_args(argv)
    if args.command == "demo":
        return args
    options = {*_COLUMN, *_COLUMN_LISTS, *_LABEL_VALUES, "label_delay"}
    args.columns = {k: v for k, v in vars(args).items() if v and k in options}
    own, has_tables = commands.choices[args.command], args.nodes or args.edges
    if any(len(words) < 2 for words in args.join):
        own.error("--join takes a file and its key, as in --join lines.csv order_id=id")
    args.join = [(list(map(Path, files)), key) for *files, key in args.join]
    if getattr(args, "dataset", None):
        if has_tables or args.join or args.columns:
            own.error("a data set takes no tables and no columns")
    elif not has_tables:
        own.error("give --nodes, --edges or both" + ", or a data set" * (own is fit))
    return args


def _add_folder(
    parser: argparse.ArgumentParser, flag: str, text: str, default: str | None = None
) -> None:
    text += f" (default: {default})" if default else ""
    parser.add_argument(
        flag, type=Path, default=default, required=not default, metavar="DIR", help=text
    )


def _add_tables(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "tables, each as one or more CSV (compressed too), xlsx or Parquet files"
    )
    for flag, text in (
        ("--nodes", "the rows to score, with their labels and features"),
        ("--edges", "rows with the ids src and dst; without --nodes, these are scored"),
    ):
        group.add_argument(
            flag, type=Path, nargs="+", action="extend", metavar="FILE", help=text
        )
    group.add_argument(
        "--join",
        nargs="+",
        action="append",
        default=[],
        metavar=("FILE", "THEIRS=OURS"),
        help="a further table, by a column of it and a column of the nodes (one name "
        "if they agree). A parent is looked up, and a child summarised. May repeat.",
    )


def _add_columns(parser: argparse.ArgumentParser, names: list[str]) -> None:
    group = parser.add_argument_group("columns, by name in any letter case")
    for name in names:
        flag = "--" + name.replace("_", "-")
        if name in _COLUMN:
            group.add_argument(flag, metavar="NAME", help=_COLUMN[name])
        else:
            _add_list(group, flag, _COLUMN_LISTS[name])


def _add_list(group: argparse._ArgumentGroup, flag: str, text: str) -> None:
    group.add_argument(
        flag,
        type=lambda given: given.split(","),
        action="extend",
        metavar="A,B",
        help=text,
    )


def count(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number below 2**31")
    return int(text)
