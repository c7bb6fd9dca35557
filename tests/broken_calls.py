"""Calling kernels with one argument broken, which must raise or return."""

import contextlib

from helpers import break_argument


def count_refusals(rng, calls):
    """``calls`` maps each operator to valid arguments. Each is broken twenty times."""
    refused = 0
    for op, call in 20 * list(calls.items()):
        args = list(call)
        place = rng.choice([i for i, a in enumerate(args) if not isinstance(a, bool)])
        if getattr(args[place], "ndim", 1) == 0:
            args[place] = args[place][None]
        args[place] = break_argument(rng, args[place])
        refused += 1
        with contextlib.suppress(RuntimeError):
            op(*args)
            refused -= 1
    return refused
