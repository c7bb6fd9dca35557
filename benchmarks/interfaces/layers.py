"""Selection, layers and models."""

import copy
import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Linear, Module
from torch_geometric import nn
from torch_geometric.data import Data
from torch_geometric.index import index2ptr
from torch_geometric.nn.pool.select.topk import topk

from torch_bls import BLSConv, BLSNet, inspect_selection, unwrap_convs, wrap_convs
from torch_bls.nn import PseudoClassifier, layerwise
from torch_bls.ops import select_neighbors

from .cases import CLASSES, FEATURES, RELATIONS, Pair, case, with_two_types


def selecting(model: Module) -> Module:
    """As after training."""
    for layer in model.modules():
        if isinstance(layer, BLSConv):
            torch.nn.init.normal_(layer.classifier.weight, std=0.2)
            layer.supervised.fill_(True)
            layer.rho = 0.5
    return model


def _top_half(prob: Tensor, col: Tensor, row: Tensor) -> Tensor:
    return topk(-(prob[col] - prob[row]).abs().sum(dim=1), 0.5, row)


def _selection(data: Data, real: torch.dtype, index: torch.dtype) -> Pair:
    col, row = data.edge_index[:, data.edge_index[1].argsort()]
    prob = data.x[:, :CLASSES].softmax(dim=1).to(real)
    csr = index2ptr(row, data.num_nodes).to(index), col.to(index)
    return lambda: select_neighbors(*csr, prob, 0.5), lambda: _top_half(prob, col, row)


for real, index in ((torch.float64, torch.int64), (torch.bfloat16, torch.int32)):
    title = f"`select_neighbors`, {real}, {index}".replace("torch.", "")
    case(title, "PyG's `topk`")(functools.partial(_selection, real=real, index=index))


@case("`BLSConv.select`", "PyG's `topk`")
def _(data: Data) -> Pair:
    conv = selecting(BLSConv(nn.SAGEConv(FEATURES, 24)))
    return (
        lambda: conv.select(data.x, data.edge_index),
        lambda: _top_half(conv.classifier(data.x).detach().sigmoid(), *data.edge_index),
    )


def _step(model: Module, x: Tensor, *edges: Tensor) -> Callable[[], None]:
    x = x.detach().requires_grad_()
    return lambda: model(x, *edges).sum().backward()


def _conv(data: Data, make: Callable[[], Module], dtype: torch.dtype) -> Pair:
    conv = make().to(dtype)
    inputs = [data.x.to(dtype), data.edge_index]
    inputs += [data.edge_type] * isinstance(conv, nn.RGCNConv)
    return _step(selecting(BLSConv(conv)), *inputs), _step(conv, *inputs)


for name, make, dtype in [
    ("SAGE, 40 → 24", lambda: nn.SAGEConv(FEATURES, 24), torch.float32),
    ("SAGE, bfloat16", lambda: nn.SAGEConv(FEATURES, 24), torch.bfloat16),
    ("GCN, float64", lambda: nn.GCNConv(FEATURES, 24), torch.float64),
    ("GAT, 3 heads of 10", lambda: nn.GATConv(FEATURES, 10, 3), torch.float32),
    ("RGCN, 5 relations", lambda: nn.RGCNConv(FEATURES, 24, RELATIONS), torch.float32),
    ("SAGE with max, unfused", lambda: nn.SAGEConv(FEATURES, 24, "max"), torch.float32),
]:
    prepare = functools.partial(_conv, make=make, dtype=dtype)
    case(f"`BLSConv`: {name}", "the bare conv")(prepare)


class _Bare(Module):
    def __init__(self, layer: BLSConv) -> None:
        super().__init__()
        self.conv = layer.conv

    def forward(self, x: Tensor, edges: Tensor, num_targets: None) -> Tensor:
        return self.conv(x, edges.long())


@case("`BLSNet`, 5 relations", "with bare convs", share=0.5)
def _(data: Data) -> Pair:
    model = selecting(BLSNet(FEATURES, 24, num_relations=RELATIONS))
    bare = copy.deepcopy(model)
    for layer in bare.layers:
        layer.convs = torch.nn.ModuleList(map(_Bare, layer.convs))
    inputs = data.x, data.edge_index, data.edge_type
    return _step(model, *inputs), _step(bare, *inputs)


def _scoring(data: Data, model: type) -> Pair:
    bare = model(FEATURES, 24, num_layers=2)
    first, second = selecting(wrap_convs(copy.deepcopy(bare))).convs
    return (
        lambda: layerwise([first, torch.relu, second], data.x, data.edge_index),
        torch.no_grad()(lambda: bare(data.x, data.edge_index)),
    )


for model in (nn.GraphSAGE, nn.GCN):
    prepare = functools.partial(_scoring, model=model)
    case(f"`layerwise`: {model.__name__}", "a bare full batch")(prepare)


def _with_and_without(bare: Module) -> tuple[Module, Module]:
    return selecting(wrap_convs(copy.deepcopy(bare))).eval(), bare.eval()


@case("`layerwise`: two node types", "a bare full batch")
def _(data: Data) -> Pair:
    graph = with_two_types(data)
    typed = nn.to_hetero(nn.GraphSAGE(FEATURES, 24, 2), graph.metadata())
    (model, bare), inputs = (
        _with_and_without(typed),
        (graph.x_dict, graph.edge_index_dict),
    )
    return lambda: layerwise([model], *inputs), torch.no_grad()(lambda: bare(*inputs))


@case("`BLSNet.inference`", "floor: its own full batch", share=0.5)
def _(data: Data) -> Pair:
    model = selecting(BLSNet(FEATURES, 24, num_relations=RELATIONS)).eval()
    inputs = data.x, data.edge_index, data.edge_type
    return lambda: model.inference(*inputs), torch.no_grad()(lambda: model(*inputs))


@case("`inspect_selection`", "floor: a forward pass")
def _(data: Data) -> Pair:
    model, _ = _with_and_without(nn.GraphSAGE(FEATURES, 24, 2))
    return (
        lambda: inspect_selection(model, data.x, data.edge_index, y=data.y),
        torch.no_grad()(lambda: model(data.x, data.edge_index)),
    )


def _exports(data: Data) -> Pair:
    return tuple(
        functools.partial(torch.export.export, model, (data.x, data.edge_index))
        for model in _with_and_without(nn.GraphSAGE(FEATURES, 24, 2))
    )


case("`torch.export` of a wrapped model", "floor: of the bare model", 0.15)(_exports)


@case("running the exported model", "floor: the bare model, exported", share=0.15)
def _(data: Data) -> Pair:
    return tuple(
        functools.partial(torch.no_grad()(export().module()), data.x, data.edge_index)
        for export in _exports(data)
    )


@case("`PseudoClassifier`", "floor: `Linear`")
def _(data: Data) -> Pair:
    ours, plain = PseudoClassifier(FEATURES, CLASSES), Linear(FEATURES, CLASSES)
    return lambda: ours(data.x), lambda: plain(data.x)


@case("building a model and `wrap_convs`", "floor: building it")
def _(data: Data) -> Pair:
    build = functools.partial(nn.GAT, FEATURES, 24, num_layers=3)
    return lambda: wrap_convs(build()), build


@case("`wrap_convs` and `unwrap_convs`", "floor: building the model")
def _(data: Data) -> Pair:
    build = functools.partial(nn.GAT, FEATURES, 24, num_layers=3)
    model = build()
    return lambda: unwrap_convs(wrap_convs(model)), build
