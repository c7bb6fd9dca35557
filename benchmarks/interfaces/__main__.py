"""Every public interface, beside its nearest peer or a floor, on synthetic graphs.

A ratio is the rival's time over ours, so above 1 ours is faster. Growth is our time
on the large graph over that on a tenth of it.
"""

import argparse
import os
import warnings

import torch
from threadpoolctl import threadpool_limits

from ..tables import print_header, print_row, times
from ..timing import race, time_once
from . import data, detector, layers, training  # noqa: F401  (they list the cases)
from .cases import CASES, Case, make_graph

SMALL = 1500
SLOW = 2000  # milliseconds, beyond which a case is not repeated on one thread


def measure(case: Case, size: int, threads: int, alone: bool = False) -> list[float]:
    """Our milliseconds and, unless ``alone``, the rival's."""
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = os.environ["POLARS_MAX_THREADS"] = str(threads)
    with threadpool_limits(threads):
        runs = dict(enumerate(case.prepare(make_graph(size))[: 1 if alone else 2]))
        first = [time_once(run) for run in runs.values()]
        if min(first) > 1000:  # A first call's extra work no longer shows.
            return first
        rounds = 1 if max(first) > 300 else 2
        return list(race(runs, rounds, warm_up=False, turn=60).values())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.interfaces", None, __doc__)
    parser.add_argument("only", nargs="*", default=[""], help="parts of their names")
    parser.add_argument("--large", type=int, default=100_000, help="nodes")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # Both imputers say that they have not converged.
    threads = torch.get_num_threads()
    columns = "small, ms", "small, ratio", "large, ms", "large, ratio", "on one thread"
    print_header("cpu", ["interface", "rival", *columns, "growth"])
    for case in CASES:
        if not any(part in case.name for part in args.only):
            continue
        size = round(case.share * args.large)
        small, large = (measure(case, nodes, threads) for nodes in (SMALL, size))
        single = measure(case, size, 1) if max(large) < SLOW else None
        tenth = small
        if size // 10 != SMALL:
            tenth = measure(case, size // 10, threads, alone=True)
        ratios = [times(ms[1] / ms[0]) if ms else "" for ms in (small, large, single)]
        cells = small[0], ratios[0], large[0], *ratios[1:], times(large[0] / tenth[0])
        print_row(case.name, case.rival, *cells)


if __name__ == "__main__":
    main()
