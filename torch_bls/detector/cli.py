"""The ``torch-bls`` command: its arguments, messages and exit codes."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ..config import __version__
from . import check_installed

_EXIT_CODES = (
    "Exit codes: 0 done, 1 a problem with a file, 2 wrong arguments, 130 interrupted."
)
_COLUMN = {
    "id": "node ids (default: id)",
    "label": "1 for fraud, 0 for benign, blank for unknown (default: label)",
    "time": "node times, to evaluate on the latest (default: time, if present)",
    "src": "the source of an edge (default: src)",
    "dst": "the target of an edge (default: dst)",
    "relation": "the type of an edge (default: relation, if present)",
    "edge_time": "the time of an edge (default: time, if present)",
}
_COLUMN_LISTS = {
    "link": "connect the rows that share a value in any of these",
    "categorical": "read these as categories, even if they hold numbers",
    "ignore": "leave these node columns out",
}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    try:
        check_installed()
        from . import commands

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
        "write synthetic tables and fit them",
        "The tables show the format that fit expects.",
    )
    _add_folder(demo, "--out", "the folder to write", "torch-bls-demo")

    fit = command(
        "fit",
        "train a detector and report on it",
        "It writes model.npz, scores.csv, suspects.csv and report.html. Example: "
        "torch-bls fit --nodes orders.csv --link card,device --time date --out model",
    )
    fit.add_argument(
        "dataset",
        nargs="?",
        type=str.lower,
        choices=["yelpchi", "amazon", "dgraph"],
        help="a published data set, in place of tables",
    )
    _add_tables(fit, required=False)
    _add_folder(fit, "--out", "the folder to write")
    _add_folder(fit, "--root", "where data sets are kept", "data")
    _add_columns(fit, [*_COLUMN_LISTS, *_COLUMN])

    score = command(
        "score",
        "score tables with a fitted detector",
        "Labels are optional. Rows that have one inform their neighbours' scores, so "
        "include your labelled history.",
    )
    score.add_argument("model", type=Path, metavar="DIR", help="what fit wrote")
    _add_tables(score, required=True)
    score.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="the CSV file to write"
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
            help="alert on the N highest scores among the unlabelled rows "
            "(default: on all that reach the threshold from validation)",
        )

    args = parser.parse_args(argv)
    given = vars(args).items()
    args.columns = {k: v for k, v in given if v and k in _COLUMN | _COLUMN_LISTS}
    if args.command == "fit":
        if args.dataset and (args.nodes or args.edges or args.columns):
            fit.error("a data set takes no tables and no columns")
        if not (args.dataset or (args.nodes and (args.edges or args.link))):
            fit.error("give --nodes with --edges or --link, or the name of a data set")
    return args


def _add_folder(
    parser: argparse.ArgumentParser, flag: str, text: str, default: str | None = None
) -> None:
    text += f" (default: {default})" if default else ""
    parser.add_argument(
        flag, type=Path, default=default, required=not default, metavar="DIR", help=text
    )


def _add_tables(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--nodes",
        type=Path,
        required=required,
        metavar="FILE",
        help="CSV (compressed too) or Parquet, with an id, a label and features",
    )
    parser.add_argument(
        "--edges", type=Path, metavar="FILE", help="likewise, with the ids src and dst"
    )


def _add_columns(parser: argparse.ArgumentParser, names: list[str]) -> None:
    group = parser.add_argument_group("columns, by name in any letter case")
    for name in names:
        flag = "--" + name.replace("_", "-")
        if name in _COLUMN:
            group.add_argument(flag, metavar="NAME", help=_COLUMN[name])
        else:
            group.add_argument(
                flag,
                type=lambda text: text.split(","),
                action="extend",
                metavar="A,B",
                help=_COLUMN_LISTS[name],
            )


def count(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number below 2**31")
    return int(text)
