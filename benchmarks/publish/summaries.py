"""The short tables, each derived from the long ones."""

import re
from collections.abc import Iterable

from .pages import experiment, number, parse, read, rows, table

RATIO = "rho 0.5"
CONVS = "SAGE", "GCN", "GAT"
DENSE, SPARSE = ("YelpChi-21", "random", "power law"), "DGraph-shaped"


def span(cells: Iterable[str]) -> str:
    lowest, *_, highest = sorted(list(cells) * 2, key=number)
    return lowest if lowest == highest else f"{lowest} to {highest}"


def layer_ratios(conv: str, width: int, graphs: str | tuple[str, ...]) -> list[str]:
    found = rows("layers", conv=conv, width=str(width))
    return [row[RATIO] for row in found if row["graph"].startswith(graphs)]


def step_ratio(model: str, batch: str) -> str:
    [row] = rows("step", model=model, batch=batch)
    return row["speed-up"]


def headline() -> str:
    def layers(graph: str) -> str:
        return ", ".join(f"{c} {span(layer_ratios(c, 64, graph))}" for c in CONVS)

    def steps(batch: str) -> str:
        return ", ".join(f"{c} {step_ratio(c + 'Conv', batch)}" for c in CONVS[::2])

    narrow = span(r for conv in CONVS[:2] for r in layer_ratios(conv, 16, DENSE))
    [peer], [ours] = (rows("scoring", model=name) for name in ("PyG, CSR", "BLS"))
    page = "docs/benchmarks.md"
    return table(
        ["task", "against", "speed-up", "limit"],
        [
            [
                f"[Training a layer]({page}#layers) of width 64 on YelpChi-21, with "
                "7.7M edges",
                "the fastest of DGL, torch and PyG",
                layers(DENSE[0]),
                f"At width 16 on dense graphs, SAGE and GCN run at {narrow}.",
            ],
            [
                "The same on a large sparse graph (synthetic)",
                "the same",
                layers(SPARSE),
                "On 1,000 nodes, torch's sparse product is faster for SAGE and GCN.",
            ],
            [
                f"[A training step]({page}#mini-batches) of 8,192 seeds out of 3.7M "
                "nodes (synthetic)",
                "PyG with `trim_to_layer`",
                steps("8,192"),
                f"With 1,024 seeds: {steps('1,024')}, and "
                f"{step_ratio('GraphSAGE', '1,024')} for PyG's `GraphSAGE` with only "
                "`wrap_convs`.",
            ],
            [
                f"[Sampling neighbours]({page}#other-parts) (synthetic)",
                "pyg-lib",
                span(row["speed-up"] for row in rows("sampling")),
                "It has no weighted sampling, and none with replacement.",
            ],
            [
                f"[Scoring 3.7M nodes]({page}#scoring-a-whole-graph) (synthetic)",
                "PyG on a CSR tensor",
                f"{peer['BLS is faster by']}, in {ours['seconds']} s",
                "This is for SAGE. Attention is scored in slower chunks.",
            ],
        ],
    )


def layers() -> str:
    cases = {
        "dense graphs, width 64": (64, DENSE),
        "dense graphs, width 16": (16, DENSE),
        "sparse graph, width 64": (64, SPARSE),
        "sparse graph, width 16": (16, SPARSE),
    }
    cells = [
        [name, *(span(layer_ratios(conv, *case)) for conv in CONVS)]
        for name, case in cases.items()
    ]
    small = (rows("small-pyg", conv=conv)[0][RATIO] for conv in CONVS)
    cells.append(["1,000 nodes, width 64, against PyG only", *small])
    return table(["", *(f"`{conv}Conv`" for conv in CONVS)], cells)


def steps() -> str:
    models = {
        "SAGEConv": "two `SAGEConv` layers, with `num_targets`",
        "GATConv": "two `GATConv` layers, with `num_targets`",
        "GraphSAGE": "PyG's `GraphSAGE`, with only `wrap_convs`",
        "GAT": "PyG's `GAT`, with only `wrap_convs`",
        "typed": "`HeteroConv` on time-aware batches, with only `wrap_convs`",
    }
    sizes = "1,024", "8,192"
    return table(
        ["model", *(f"{size} seeds" for size in sizes)],
        (
            [text, *(step_ratio(name, s) for s in sizes)]
            for name, text in models.items()
        ),
    )


def parts() -> str:
    sampling = span(row["speed-up"] for row in rows("sampling"))
    selection = span(row["vs topk"] for row in rows("selection"))
    added = {True: [], False: []}
    for row in rows("reweighter"):
        share = re.search(r"\((.*)\)", row["default rule adds"])[1]
        added[row["graph"] == "1,000 nodes"].append(share)
    search = span(row[conv].lstrip("+") for row in rows("search") for conv in CONVS)
    return table(
        ["part", "result"],
        [
            [
                "[sampling neighbours](results/scale.md#sampling)",
                f"{sampling} as fast as pyg-lib",
            ],
            [
                "[selecting neighbours](results/layers.md#selection-alone)",
                f"{selection} as fast as PyG's `topk`",
            ],
            [
                "[the reweighter](results/training.md#the-reweighter)",
                f"adds {span(added[False])} to a full-batch step, and "
                f"{span(added[True])} on a graph of 1,000 nodes",
            ],
            [
                "[learning `rho`](results/training.md#the-search-for-rho)",
                f"adds {search} to a run of 100 steps",
            ],
        ],
    )


def slower() -> str:
    """The interfaces that a peer clearly beats, at either size."""
    titles = "small, ratio", "large, ratio"
    return table(
        ["interface", "peer", "small graph", "large graph"],
        (
            [row["interface"], row["rival"], *ratios]
            for row in rows("interfaces")
            if not row["rival"].startswith("floor")
            and min(map(number, ratios := [row[title] for title in titles])) < 0.8
        ),
    )


def selection_gains() -> str:
    full, batches = (
        experiment("selection", f"in {mode}")
        for mode in ("full batches", "mini-batches")
    )
    fixed = experiment("selection", "Against a fixed")
    lines = {
        "AP on all edges": (full, "{}"),
        "gain with the default, learned `rho`": (full, "{}, auto"),
        "the same in mini-batches": (batches, "{}, auto"),
        "gain with `rho` fixed at 0.45": (fixed, "{}, 0.45"),
        "gain with 45% of the neighbours kept at random": (fixed, "{}, 0.45 at random"),
        "gain with the best of five fixed values": (fixed, "{}, by validation"),
    }
    convs = "GCN", "GAT", "SAGE"
    return table(
        ["mean of five graphs", *convs],
        (
            [name, *(source[key.format(conv)]["mean"] for conv in convs)]
            for name, (source, key) in lines.items()
        ),
    )


def reweighter_gains() -> str:
    columns = {
        "clean labels": "### Clean labels",
        "hidden fraud, best validation epoch": "AP at the best validation epoch",
        "hidden fraud, last epoch": "AP at the last epoch",
    }
    sources = [experiment("experiments", phrase) for phrase in columns.values()]
    lines = {
        "balanced loss": "AP with a class-balanced loss",
        "default rule": "gain with the reweighter",
        "default, without a meta set": "the same without a meta set",
        '`rule="paper"`': 'gain with `rule="paper"`',
        "oracle": "gain of an oracle that drops the wrong labels",
    }
    return table(
        ["mean of five graphs", *columns],
        (
            [
                name,
                *(source[key]["mean"] if key in source else "" for source in sources),
            ]
            for key, name in lines.items()
        ),
    )


def detector_on_graphs() -> str:
    text = read("detector-graphs")
    clean, hidden = (
        {row[""]: row["mean"] for row in parse(text[text.index(f"AP at {share}") :])}
        for share in ("0%", "40%")
    )
    return table(
        ["mean AP of five graphs", "clean labels", "40% hidden fraud"],
        ([name, clean[name], hidden.get(name, "")] for name in clean),
    )


SUMMARIES = {
    "headline": headline,
    "layers-summary": layers,
    "step-summary": steps,
    "parts-summary": parts,
    "interfaces-summary": slower,
    "selection-summary": selection_gains,
    "reweighter-summary": reweighter_gains,
    "detector-summary": detector_on_graphs,
}
