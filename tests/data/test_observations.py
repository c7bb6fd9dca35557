import math
import sys
from collections import Counter, defaultdict
from itertools import permutations
from statistics import fmean

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import homophily

from torch_bls.data import observe
from torch_bls.data.transforms import AddReverseEdges


def mean(values):
    values = [value for value in values if not math.isnan(value)]
    return fmean(values) if values else math.nan


def component_sizes(nodes, neighbors):
    left, sizes = set(nodes), []
    while left:
        found = [left.pop()]
        for node in found:
            found += (new := left & neighbors[node])
            left -= new
        sizes.append(len(found))
    return sizes


def oracle(data):
    """The table's rows about edges, node by node and path by path."""
    y, background = data.y.tolist(), data.background_mask.tolist()
    ins, outs, times = defaultdict(list), defaultdict(list), defaultdict(list)
    neighbors, nodes = defaultdict(set), range(len(y))
    for i, j, t in zip(*data.edge_index.tolist(), data.edge_time.tolist(), strict=True):
        outs[i].append(j)
        ins[j].append(i)
        times[i].append(t)
        if i != j:
            neighbors[i].add(j)
            neighbors[j].add(i)

    def interval(i):
        own = times[i]
        return (max(own) - min(own)) / (len(own) - 1) if len(own) > 1 else math.nan

    def cosine(i, j):
        return float(torch.cosine_similarity(*data.x[[i, j]].nan_to_num(-1), dim=0))

    measures = {"out-edge interval": interval}
    for side, ends in [("in", ins), ("out", outs)]:
        measures[f"{side}-degree"] = lambda i, ends=ends: len(ends[i])
        measures[f"background among {side}-neighbours"] = lambda i, ends=ends: mean(
            background[j] for j in ends[i]
        )
        if "x" in data:
            measures[f"similarity to {side}-neighbours"] = lambda i, ends=ends: mean(
                cosine(i, j) for j in ends[i]
            )
    table = {
        (name, group): mean(measure(i) for i in nodes if y[i] == label)
        for name, measure in measures.items()
        for label, group in enumerate(["benign", "fraud"])
    }
    curve = {
        k: mean(interval(i) for i in nodes if y[i] == 1 and len(outs[i]) == k)
        for k in range(2, 11)
    }

    labelled = data.y.cpu() >= 0
    rank = labelled.cumsum(0) - 1

    def ratio(pairs):
        pairs = torch.tensor(pairs).t()
        return homophily(rank[pairs], data.y.cpu()[labelled], method="edge_insensitive")

    def through(middles):
        known = ([j for j in neighbors[i] if y[j] >= 0] for i in middles)
        return ratio([pair for ends in known for pair in permutations(ends, 2)])

    targets = [i for i in nodes if not background[i]]
    sizes = component_sizes(targets, neighbors)
    overall = {
        "components": len(component_sizes(nodes, neighbors)),
        "components without background": len(sizes),
        "single nodes without background": sizes.count(1),
        "homophily, direct": ratio(
            [(i, j) for i in targets for j in neighbors[i] if min(y[i], y[j]) >= 0]
        ),
        "homophily through targets": through(targets),
        "homophily through background": through(i for i in nodes if background[i]),
    }
    return table | {(name, "all"): value for name, value in overall.items()}, curve


def assert_equals_oracle(data):
    found, (table, curve) = observe(data), oracle(data)
    actual = {(name, group): found.table[name][group] for name, group in table}
    assert actual == pytest.approx(table, rel=1e-5, abs=1e-5)
    assert found.intervals["fraud"] == pytest.approx(curve, nan_ok=True)
    return found


def test_against_brute_force(timed_graph, monkeypatch):
    monkeypatch.setattr("torch_bls.data.statistics._CHUNK", 50)
    found = assert_equals_oracle(timed_graph)
    frauds = timed_graph.x[timed_graph.y == 1].tolist()
    counts = Counter(sum(not value >= 0 for value in row) for row in frauds)
    shares = {k: counts[k] / len(frauds) for k in range(max(counts) + 1)}
    assert found.missing["fraud"] == pytest.approx(shares)
    assert found.table["share without missing values"]["fraud"] == counts[0] / 9
    first_row = str(found).splitlines()[2].replace(" ", "")
    assert first_row == "|nodes|17|9|12|40|"
    assert str(observe(AddReverseEdges()(timed_graph))) == str(found)


def test_real_transfers_against_brute_force(eth_phishing):
    found = assert_equals_oracle(eth_phishing)
    assert found.table["nodes"]["fraud"] == 1660
    assert found.table["homophily through background"]["all"] > 0


def test_only_the_given_labels_are_read(timed_graph):
    train = timed_graph.train_mask
    expected = str(observe(timed_graph, index=train))
    assert expected != str(observe(timed_graph))
    timed_graph.y[~train] = 1
    assert str(observe(timed_graph, index=train)) == expected


def test_paths_through_a_hub_are_not_listed():
    size = 200_001  # 4e10 paths
    leaves = torch.arange(1, size)
    y = torch.cat([torch.tensor([-1]), leaves % 2])
    star = Data(edge_index=torch.stack([leaves, 0 * leaves]), y=y, num_nodes=size)
    table = observe(star).table
    assert table["homophily through targets"]["all"] == 0
    assert math.isnan(table["homophily, direct"]["all"])


def test_background_labels_are_refused(timed_graph):
    timed_graph.y[timed_graph.background_mask] = 2
    with pytest.raises(ValueError, match="background_mask"):
        observe(timed_graph)


@pytest.mark.parametrize(
    ("absent", "num_panels"), [([], 7), (["x", "edge_time", "background_mask"], 3)]
)
def test_the_figure(timed_graph, tmp_path, absent, num_panels):
    pytest.importorskip("matplotlib")
    timed_graph.num_nodes = 40
    for key in absent:
        del timed_graph[key]
    found = observe(timed_graph, path := tmp_path / "new/figure.svg", title="Made up")
    image = path.read_text()
    assert image.count('id="axes_') == num_panels
    assert f"<!-- {found.table['out-degree']['fraud']:.3g} -->" in image
    assert "<!-- Made up -->" in image


def test_only_the_figure_needs_matplotlib(timed_graph, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch_bls.data.figures", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    observe(timed_graph)
    with pytest.raises(ImportError, match=r"pip install .*\[plot\]"):
        observe(timed_graph, tmp_path / "figure.png")
