import os
from pathlib import Path

import pytest
import torch

import torch_bls  # noqa: F401  (defines the operators)

if "PYTEST_XDIST_WORKER" in os.environ:  # Workers' threads would spin for one core.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

# tests/csrc puts kernels that it has built in place of the CPU's.
if library := os.environ.get("TORCH_BLS_TEST_LIBRARY"):
    torch.ops.load_library(library)


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def real_data():
    if "TORCH_BLS_DATA" not in os.environ:
        pytest.skip("TORCH_BLS_DATA is not set")
    return Path(os.environ["TORCH_BLS_DATA"])


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()
