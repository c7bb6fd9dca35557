"""Every public name is in the API reference, with its arguments and an example."""

import importlib
import inspect
import re

import pytest
from helpers import ROOT

import torch_bls
from torch_bls.meta.lightning import ReweighterCallback

MODULES = "nn", "meta", "ops", "data", "data.transforms", "metrics", "detector"
PUBLIC = {
    name: getattr(module, name)
    for module in (
        torch_bls,
        *(importlib.import_module(f"torch_bls.{name}") for name in MODULES),
    )
    for name in module.__all__
    if callable(getattr(module, name))
} | {"ReweighterCallback": ReweighterCallback}


def undocumented_arguments(function):
    """Those without an entry under ``Args:`` or ``Attributes:``."""
    entries = re.findall(r"^ +[\\*]*(\w+):", function.__doc__, re.MULTILINE)
    parameters = inspect.signature(function).parameters
    return [p for p in parameters if p not in ("self", "args", "kwargs", *entries)]


def test_every_public_name_is_in_the_reference():
    pages = "".join(path.read_text() for path in ROOT.glob("docs/api/*.rst"))
    listed = set(re.findall(r"auto(?:class|function):: \S+\.(\w+)", pages))
    for module in re.findall(r"automodule:: (\S+)", pages):
        listed |= set(importlib.import_module(module).__all__)
    assert PUBLIC.keys() <= listed


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_with_its_imports(name):
    assert re.search(r">>> (from|import) torch_bls", PUBLIC[name].__doc__)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_and_its_methods_list_their_arguments(name):
    public = PUBLIC[name]
    parts = {name: public}
    for key in vars(public) if inspect.isclass(public) else ():
        method = getattr(public, key, None)
        # Only PyG's loaders call a sampler's methods, and PyG documents them.
        is_shown = key == "__call__" or not key.startswith(("_", "sample_from"))
        is_python = inspect.isfunction(method) or inspect.ismethod(method)
        if is_shown and is_python and method.__doc__:
            parts[key] = method
    missing = {key: undocumented_arguments(part) for key, part in parts.items()}
    assert not any(missing.values()), {k: v for k, v in missing.items() if v}
