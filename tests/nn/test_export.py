import pytest
import torch
from helpers import activate, make_edges, run_python
from torch.export import Dim
from torch.testing import assert_close
from torch_geometric.nn import GAT, GCN, GraphSAGE

from torch_bls import BLSNet, inspect_selection, wrap_convs

pytestmark = pytest.mark.toolchain

SHAPES = {"x": {0: Dim.DYNAMIC}, "edge_index": {1: Dim.DYNAMIC}}
MODELS = {
    "SAGE": lambda: wrap_convs(GraphSAGE(4, 8, 2, 2), 0.3),
    "GCN": lambda: wrap_convs(GCN(4, 8, 2, 2), 0.3),
    "GAT": lambda: wrap_convs(GAT(4, 8, 2, 2, heads=2), 0.3),
    "GAT without loops": lambda: wrap_convs(GAT(4, 2, 1, add_self_loops=False), 0.3),
    "BLSNet": lambda: BLSNet(4, 8, 1, "sage", rho=0.3),
}


def graph(nodes):
    return torch.randn(nodes, 4), make_edges(nodes, count=6 * nodes)


@pytest.mark.parametrize("name", MODELS)
def test_onnx_runtime_gives_the_eager_result_on_other_graphs(name, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, path = activate(MODELS[name]()).eval(), tmp_path / "model.onnx"
    torch.onnx.export(model, graph(20), path, dynamic_shapes=SHAPES, verbose=False)
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    lonely = torch.randn(1, 4), torch.zeros(2, 0, dtype=torch.long)
    for x, edge_index in (graph(57), graph(4), lonely):
        [out] = session.run(None, {"x": x.numpy(), "edge_index": edge_index.numpy()})
        assert_close(torch.from_numpy(out), model(x, edge_index), rtol=1e-4, atol=1e-5)
    assert inspect_selection(model, *graph(57))[0].kept < 0.5


def test_an_exported_program_loads_without_torch_bls(tmp_path):
    model, inputs = activate(MODELS["GAT"]()).eval(), graph(57)
    model.convs[1].supervised.fill_(False)
    program = torch.export.export(model, graph(20), dynamic_shapes=SHAPES)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((inputs, model(*inputs).detach()), tmp_path / "case.pt")
    script = (
        "import sys, torch; sys.modules['torch_bls'] = None;"
        "inputs, wanted = torch.load('case.pt');"
        "out = torch.export.load('model.pt2').module()(*inputs);"
        "torch.testing.assert_close(out, wanted)"
    )
    result = run_python("-c", script, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
