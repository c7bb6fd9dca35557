import pytest
import torch
import torch.nn.functional as F
from helpers import activate, make_edges
from torch.testing import assert_close
from torch_geometric.nn import (
    GATConv,
    GraphSAGE,
    HeteroConv,
    Linear,
    SAGEConv,
    to_hetero,
    to_hetero_with_bases,
)

from torch_bls import (
    BLSConv,
    MetaReweighter,
    inspect_selection,
    pseudo_loss,
    wrap_convs,
)

SIZES = {"account": 30, "device_id": 12, "ip": 8}
LINKS = [("account", "device_id"), ("device_id", "ip"), ("account", "account")]
TYPES = sorted({(a, "to", b) for link in LINKS for a, b in (link, link[::-1])})
METADATA = list(SIZES), TYPES


@pytest.fixture
def graph(device):
    x = {
        kind: torch.randn(n, 3 + i, device=device)
        for i, (kind, n) in enumerate(SIZES.items())
    }
    return x, {t: make_edges(SIZES[t[0]], SIZES[t[2]], device=device) for t in TYPES}


@pytest.fixture
def labels(device):
    nodes = torch.arange(30, device=device)
    return nodes % 2, nodes < 20


class Net(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv1, self.conv2, self.head = conv(), conv(), Linear(6, 2)

    def forward(self, x, edge_index):
        return self.head(self.conv2(self.conv1(x, edge_index).relu(), edge_index))


def stack(conv):
    return to_hetero(Net(conv), METADATA)


MODELS = {
    "lazy": lambda: stack(lambda: BLSConv(SAGEConv(-1, 6))),
    "attention": lambda: stack(
        lambda: BLSConv(GATConv((-1, -1), 6, add_self_loops=False))
    ),
    "last layer a conv": lambda: wrap_convs(
        to_hetero(GraphSAGE(-1, 6, 2, 2), METADATA)
    ),
    "HeteroConv": lambda: HeteroConv(
        {t: BLSConv(SAGEConv((-1, -1), 2)) for t in TYPES}
    ),
}


@pytest.mark.parametrize("rule", ["suspicion", "paper"])
@pytest.mark.parametrize("name", MODELS)
def test_every_side_of_every_layer_is_trained(device, graph, labels, name, rule):
    model, (y, mask) = MODELS[name]().to(device), labels
    reweighter = MetaReweighter(model, rule=rule, node_type="account")
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        out = model(*graph)
        assert {kind: len(rows) for kind, rows in out.items()} == SIZES
        reweighter(out, y, mask, ~mask).backward()
        optimizer.step()
    for path, layer in model.named_modules():
        if isinstance(layer, BLSConv):
            assert layer.supervised
            assert layer.classifier.weight.ne(0).float().mean() >= (
                0.3 if "account" in path else 0.6
            )


def test_an_unlabelled_side_learns_from_its_neighbours(device, graph, labels):
    (x, edges), (y, mask) = graph, labels
    pair, edge_index = (
        (x["account"], x["device_id"]),
        edges["account", "to", "device_id"],
    )
    layer = BLSConv(SAGEConv((3, 4), 2), node_types=("account", "device"))
    activate(layer.to(device))(pair, edge_index)
    own, other = (z[:, 0] for z in layer.classifier(pair))
    account, used = edge_index[:, mask[edge_index[0]]]
    wanted = F.binary_cross_entropy_with_logits(own[mask], y[mask].float())
    wanted += F.binary_cross_entropy_with_logits(other[used], y[account].float())
    assert_close(pseudo_loss(layer, y, mask, node_type="account"), wanted)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_pair_is_of_one_type_or_needs_its_types(
    device, graph, labels, compiler, compiled
):
    (x, edges), (y, mask) = (graph[0]["account"], graph[1]), labels
    edge_index = edges["account", "to", "device_id"]
    layer = activate(BLSConv(SAGEConv(3, 2)).to(device))
    run = (
        torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    )
    wanted = sum(
        F.binary_cross_entropy_with_logits(
            z[:20, 0], y[: len(z[:20])].float(), reduction="sum"
        )
        for z in layer.classifier((x, x[:12]))
    )
    for targets in (x[:12], x[:12].clone()):
        run((x, targets), edge_index)
        assert_close(pseudo_loss(layer, y, mask), wanted / 20)
    for targets in (x[1:13], torch.cat([x, x])):
        run((x, targets), edge_index)
        with pytest.raises(ValueError, match="`node_types`"):
            pseudo_loss(layer, y, mask)


def edges_within(edges, hops, account):
    """The edges along which a bare model of that depth reads, for one account."""
    like = next(iter(edges.values()))
    reached = {kind: like.new_zeros(n, dtype=torch.bool) for kind, n in SIZES.items()}
    reached["account"][account] = True
    for _ in range(hops):
        kept = {t: e[:, reached[t[2]][e[1]]] for t, e in edges.items()}
        for (source, _, _), e in kept.items():
            reached[source][e[0]] = True
    return kept


@pytest.mark.parametrize("name", ["lazy", "attention"])
def test_a_layer_reads_nothing_that_the_bare_one_does_not(device, graph, labels, name):
    x, edges = graph
    edges = {t: e[:, :45] for t, e in edges.items()}
    model = MODELS[name]().to(device)
    model(x, edges)
    pseudo_loss(model, *labels, node_type="account")
    whole = activate(model)(x, edges)["account"]
    assert min(layer.kept for layer in inspect_selection(model, x, edges)) < 0.8
    for account in range(10):
        part = edges_within(edges, 2, account)
        assert_close(model(x, part)["account"][account], whole[account])


def test_labels_on_the_edges_between_two_types(device, graph):
    x, edges = graph
    kind = "account", "to", "device_id"
    ends, pair = edges[kind], (x["account"], x["device_id"])
    y = (torch.rand(ends.size(1), device=device) < 0.3).long()
    layer = activate(BLSConv(SAGEConv((3, 4), 2), node_types=kind[::2]).to(device))
    layer(pair, ends)
    wanted = sum(
        F.binary_cross_entropy_with_logits(z[end, 0], y.float())
        for z, end in zip(layer.classifier(pair), ends, strict=True)
    )
    assert_close(pseudo_loss(layer, y, y >= 0, None, kind, ends), wanted)
    with pytest.raises(ValueError, match=r"must be \[2, M\]"):
        pseudo_loss(layer, y, y >= 0, node_type=kind)


def test_a_layer_that_no_label_reaches_keeps_every_edge(device, graph, labels):
    apart = [("account", "to", "account"), ("ip", "to", "device_id")]
    with pytest.warns(UserWarning, match="do not get updated"):
        model = HeteroConv({t: BLSConv(SAGEConv(-1, 2)) for t in apart}).to(device)
    model(*graph)
    pseudo_loss(model, *labels, node_type="account")
    assert [bool(model.convs[t].supervised) for t in apart] == [True, False]


def test_misuse_is_named(device, graph, labels):
    model = MODELS["lazy"]().to(device)
    model(*graph)
    with pytest.raises(ValueError, match="pass the labelled 'node_type'"):
        pseudo_loss(model, *labels)
    with pytest.raises(ValueError, match="No BLSConv touches 'user'"):
        pseudo_loss(model, *labels, node_type="user")
    with pytest.raises(ValueError, match="add_self_loops"):
        stack(lambda: BLSConv(GATConv(-1, 6)))
    with pytest.raises(TypeError, match="Use to_hetero"):
        to_hetero_with_bases(wrap_convs(GraphSAGE(4, 4, 1)), METADATA, num_bases=2)
