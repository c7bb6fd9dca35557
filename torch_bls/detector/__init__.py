"""From tables to ranked alerts. It needs the extra ``detector``."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .detector import BLSDetector
    from .tables.read import read_tables

__all__ = ["BLSDetector", "read_tables"]

_MODULES = {"BLSDetector": ".detector", "read_tables": ".tables.read"}
_PACKAGES = ("jinja2", "lightgbm", "matplotlib", "msgspec", "openpyxl", "polars")


def check_installed() -> None:
    if missing := [name for name in _PACKAGES if not importlib.util.find_spec(name)]:
        raise ImportError(
            f"The detector needs {', '.join(missing)}. Install the extra 'detector': "
            'in a clone of torch_bls, run pip install ".[detector]"'
        )


def __getattr__(name: str) -> Any:
    # On demand, so that the command starts without the extra and can say so.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_installed()
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
