"""Starts ``torch-bls``.

Importing anything from ``torch_bls`` imports torch, which takes seconds. This stands
outside the package so that it can catch Ctrl-C before then.
"""

import os
import signal
import sys
import warnings


def main() -> int:
    # An exception inside a compiled module's import may be swallowed, or abort Python.
    usual = signal.signal(signal.SIGINT, _stop)
    with warnings.catch_warnings():  # PyG uses parts of torch that are deprecated.
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", FutureWarning)
        from torch_bls.detector import cli

    return cli.main(on_ready=lambda: signal.signal(signal.SIGINT, usual))


def _stop(*_: object) -> None:
    os.write(sys.stderr.fileno(), b"torch-bls: interrupted\n")
    os._exit(130)
