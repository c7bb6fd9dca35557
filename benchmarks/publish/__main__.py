"""Runs benchmarks with their published options, and puts their tables into the docs.

It then derives the short tables and the plots again. Without names it does only that.
"""

import argparse
import subprocess
import sys
import time

from . import pages, plots, summaries

_SMALL = "layers --graphs small --widths 64 --forms edge_index EdgeIndex CSR"
_SUMS = "SAGE GCN GIN GraphConv"
_OTHERS = "GAT GATv2 Transformer RGCN APPNP Cheb GEN"
# For each table of the docs, the module of this package that prints it, with options.
COMMANDS = {
    "layers": "layers --dgl DGL_PYTHON",
    "small-pyg": f"{_SMALL} --only-pyg --convs {_SUMS} {_OTHERS}",
    "small-csr": f"{_SMALL} --convs {_SUMS}",
    "variants": "layers.variants --convs SAGE",
    "selection": "selection",
    "step": "scale --parts step --rounds 2",
    "memory": "scale --parts memory --batch-sizes 8192",
    "sampling": "scale --parts sampling --pyg-lib PYG_LIB_PYTHON",
    "scoring": "scale --parts scoring --rounds 1",
    "reweighter": "reweighter",
    "search": "auto_rho --graphs YelpChi-21 Amazon-UPU Tolokers",
    "interfaces": "interfaces",
    "daily": "detector_cost",
    # These measure accuracy. They take hours, and resume from the folder results/.
    "detector-timed": "detector_transactions",
    "detector-tables": "detector_tables",
    "detector-graphs": "detector",
}


def measure(name: str, pythons: dict[str, str]) -> bool:
    """Whether the benchmark succeeded. If not, its table stays as it was."""
    command, start = f"benchmarks.{COMMANDS[name]}", time.monotonic()
    words = [sys.executable, "-m", *(pythons.get(w, w) for w in command.split())]
    lines = []
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    print(f"\n{name}: {(time.monotonic() - start) / 60:.1f} minutes", flush=True)
    if process.returncode == 0:
        pages.write(name, f"From `python -m {command}`:\n\n{''.join(lines).strip()}")
    return process.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", None, __doc__)
    parser.add_argument("names", nargs="*", help=f"all, or of {', '.join(COMMANDS)}")
    parser.add_argument("--dgl", help="a Python that has DGL")
    parser.add_argument("--pyg-lib", help="a Python that has pyg-lib")
    args = parser.parse_args()
    names = list(COMMANDS) if args.names == ["all"] else args.names
    if unknown := [name for name in names if name not in COMMANDS]:
        parser.error(f"there is no table {unknown[0]!r}")
    if "layers" in names and not args.dgl:
        parser.error("the table 'layers' needs --dgl")
    if "sampling" in names and not args.pyg_lib:
        parser.error("the table 'sampling' needs --pyg-lib")

    pythons = {"DGL_PYTHON": args.dgl, "PYG_LIB_PYTHON": args.pyg_lib}
    failed = [name for name in names if not measure(name, pythons)]
    for name, summary in summaries.SUMMARIES.items():
        pages.write(name, summary())
    plots.layers(pages.DOCS / "images/layers.svg")
    plots.selection(pages.DOCS / "images/selection.svg")
    if failed:
        raise SystemExit(f"These failed, and keep their tables: {' '.join(failed)}")


if __name__ == "__main__":
    main()
