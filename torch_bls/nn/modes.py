"""Running modules in ``eval()`` mode for a while."""

import contextlib
from collections.abc import Iterable, Iterator

from torch.nn import Module


@contextlib.contextmanager
def evaluating(owners: Iterable[object]) -> Iterator[None]:
    modules = [m for each in owners if isinstance(each, Module) for m in each.modules()]
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
