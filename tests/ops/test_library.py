import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import run_python

import torch_bls
from torch_bls.ops import library
from torch_bls.ops.library import KERNELS

X86 = {"AVX512": ["avx2", "default"], "AVX2": ["default"]}


def test_the_kernels_are_in_use(device, capsys):
    torch_bls.show_config()
    assert f"compiled ({KERNELS[device.type]})" in capsys.readouterr().out


def test_a_gpu_that_cannot_launch_runs_plain_torch_and_says_why(monkeypatch):
    launch = mock.Mock(side_effect=[RuntimeError("no kernel image is available"), None])
    monkeypatch.setitem(KERNELS, "cuda", "cuda")
    monkeypatch.setattr(library, "_try_launch", launch)
    monkeypatch.setattr(library, "_launch_faults", {})
    monkeypatch.setattr(library, "_warned", set())
    old, new = torch.device("cuda:0"), torch.device("cuda:1")
    with pytest.warns(
        UserWarning, match="cuda:0 .no kernel image.*TORCH_CUDA_ARCH_LIST"
    ):
        assert not library.uses_kernels(old)
    assert library.uses_kernels(new)
    assert library.describe(old).startswith("plain torch")
    assert library.describe(new) == "compiled (cuda)"
    assert launch.call_count == 2


@pytest.mark.toolchain
@pytest.mark.parametrize("lower", X86.get(torch.backends.cpu.get_cpu_capability(), []))
def test_the_other_instruction_sets(lower):
    files = [
        Path(__file__).with_name(f"test_{name}.py")
        for name in ("select", "kernels", "products")
    ]
    script = (
        "import sys, pytest, torch_bls; torch_bls.show_config();"
        "sys.exit(pytest.main(['-qx', '-k', 'not opcheck', *sys.argv[1:]]))"
    )
    result = run_python(
        "-P", "-c", script, *files, ATEN_CPU_CAPABILITY=lower, CUDA_VISIBLE_DEVICES=""
    )
    assert result.returncode == 0, result.stdout
    assert f"compiled ({lower.replace('default', 'portable')})" in result.stdout


WITHOUT_KERNELS = """
import sys, torch, torch_bls
from torch_bls.data import synthetic_fraud_graph
data = synthetic_fraud_graph(200).to(sys.argv[1])
model = torch_bls.BLSNet(16, rho=0.5).to(sys.argv[1])
meta = torch_bls.select_meta_set(data.edge_index, data.y, data.train_mask)
reweighter = torch_bls.MetaReweighter(model)
for _ in range(3):
    reweighter(model(data.x, data.edge_index), data.y, data.train_mask, meta).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
kept = model.layers[0].convs[0].select(data.x, data.edge_index)
assert 0.5 < kept.float().mean() < 0.6
"""


@pytest.mark.toolchain
@pytest.mark.parametrize("fault", ["were not built", "did not load"])
def test_without_kernels_it_works_and_says_so_once(device, fault, tmp_path):
    package = tmp_path / "torch_bls"
    shutil.copytree(
        Path(torch_bls.__file__).parent, package, ignore=shutil.ignore_patterns("*.so")
    )
    if fault == "did not load":
        for name in ("cuda", "portable"):
            (package / f"ops/_{name}.abi3.so").write_text("not a library")
    result = run_python(
        "-W", "always::UserWarning", "-c", WITHOUT_KERNELS, device, cwd=tmp_path
    )
    assert result.returncode == 0, result.stdout
    assert result.stdout.count(f"torch_bls on '{device}'") == 1
    assert fault in result.stdout
    assert "reinstall" in result.stdout
