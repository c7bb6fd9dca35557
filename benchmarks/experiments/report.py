"""The docs' pages of results."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import plots, published
from .results import Cells, Results, difference, mean
from .studies import (
    ALL_MODELS,
    AUTO,
    CONVS,
    HIDDEN,
    LARGE,
    LOSSES,
    MODELS,
    PARTS,
    RANDOM,
    RULES,
    VERIFIED,
    Rows,
)
from .trial import Trial

_METRICS = {"auc": "AUC", "g_mean": "G-Mean", "ap": "AP"}
_DEFAULT, _ORACLE = {"loss": "default"}, {"loss": "oracle"} | HIDDEN


def write_report(
    trials: Mapping[Trial, Mapping[str, Any]],
    graphs: Sequence[str],
    pages: Sequence[str],
    out: Path,
) -> None:
    results = Results(trials, graphs)
    out.mkdir(parents=True, exist_ok=True)

    def write(page: str, title: str, *parts: str) -> None:
        opening = (
            f"Written by `python -m benchmarks.experiments --pages {page}`. [When BLS "
            "helps](../when_bls_helps.md) has the method and the outcome in words. "
            "Cells are test scores in percent, or paired differences where they have a "
            "sign, as mean ± deviation over the seeds."
        )
        (out / f"{page}.md").write_text("\n\n".join([title, opening, *parts]) + "\n")

    if "selection" in pages:
        plots.rho_over_training(results, out / "rho.png")
        write("selection", "# Experiments on selection", *_selection(results))
    if "experiments" in pages:
        plots.hidden_fraud(results, out / "hidden_fraud.png")
        plots.ablation(results, out / "ablation.png")
        parts = *_reweighter(results), *_paper(results)
        write("experiments", "# The reweighter and the paper's experiments", *parts)


def _reweighter(results: Results) -> Iterator[str]:
    yield "## The reweighter"
    yield "### Clean labels"
    yield "AP of the class-balanced loss, and what each rule adds to it."
    batches = {"batches": True}
    gain = results.gain(_DEFAULT | batches, batches)
    yield _table(
        results,
        {"balanced loss": results.of({}), "in mini-batches": results.of(batches)},
        _gains(results, RULES, "ap") | {"default rule, in mini-batches": gain},
    )

    yield "### 40% hidden fraud"
    rows = {name: row | HIDDEN for name, row in RULES.items()} | {"oracle": _ORACLE}
    for metric, epoch in (("ap", "best validation"), ("last_ap", "last")):
        gains = _gains(results, rows, metric)
        caption = f"AP at the {epoch} epoch."
        if (gap := mean(gains["oracle"])) > 0:
            caption += (
                f" The default rule recovers {mean(gains['default rule']) / gap:.0%} "
                "of the mean gap to the oracle."
            )
        yield caption
        yield _table(results, {"balanced loss": results.of(HIDDEN, metric)}, gains)

    yield "### Verified labels"
    for by_kind, how in ((False, "at random"), (True, "by kind")):
        rows = {name: row | {"by_kind": by_kind} for name, row in VERIFIED.items()}
        plain, default, control = rows.values()
        gains = _gains(results, rows, "ap")
        gains["meta gradient over that control"] = results.gain(default, control)
        yield f"AP with 40% of the frauds hidden {how}."
        yield _table(results, {"balanced loss": results.of(plain)}, gains)

    yield "### Finding the missed frauds"
    yield "AP at finding the flipped labels, at 40% hidden fraud."
    ours, theirs = _DEFAULT | HIDDEN, {"loss": "cleanlab"} | HIDDEN
    yield _table(
        results,
        {"cleanlab, five runs": results.of(theirs, "suspects")},
        {"`suspects()`, one run": results.gain(ours, theirs, "suspects")},
    )


def _selection(results: Results) -> Iterator[str]:
    for batches, title in ((False, "full batches"), (True, "mini-batches")):
        rows = {model: {"model": model, "batches": batches} for model in ALL_MODELS}
        yield f'## `rho="auto"` in {title}'
        yield "AP of each model on all edges, and what the learned `rho` adds."
        yield _table(
            results,
            {model: results.of(row) for model, row in rows.items()},
            {f"{m}, auto": results.gain(row | AUTO, row) for m, row in rows.items()},
        )

    yield "## `rho` over training"
    yield "![Each layer's rho by training step, as a mean over the seeds](rho.png)"

    yield "## Against a fixed `rho`"
    yield (
        "What each choice adds to the AP on all edges, in full batches. *By "
        "validation* takes the best of five runs, one at each value of the search."
    )
    gains = {}
    for conv in CONVS:
        row, fixed = {"model": conv}, RANDOM["rho"]
        chosen = difference(results.at_best_rho(row, "ap"), results.of(row))
        gains |= {
            f"{conv}, {fixed} at random": results.gain(row | RANDOM, row),
            f"{conv}, {fixed}": results.gain(row | {"rho": fixed}, row),
            f"{conv}, by validation": chosen,
        }
    yield _table(results, {}, gains)


def _paper(results: Results) -> Iterator[str]:
    yield "## The paper's tables and figures"
    yield (
        "*Published* figures are the paper's, on its own YelpChi and Amazon, which "
        "have more features or relations than their kin here."
    )
    large = {f"{name}, width 64": row for name, row in LARGE.items()}
    yield "### Table 2: models"
    yield from _beside_published(results, MODELS | large, published.TABLE_2)
    yield "### Figure 2: hidden fraud"
    yield "![AUC and AP from 0% to 50% hidden fraud](hidden_fraud.png)"
    yield "### Table 3: losses"
    yield from _beside_published(results, LOSSES, published.TABLE_3)
    yield "### Figure 3: the two levels"
    yield "![AUC and AP without each level of selection](ablation.png)"
    for labels, kind in (({}, "on clean labels"), (HIDDEN, "at 40% hidden fraud")):
        rows = {name: row | labels for name, row in PARTS.items()}
        yield f"AP {kind}."
        yield _table(
            results, {"neither": results.of(labels)}, _gains(results, rows, "ap")
        )


def _beside_published(
    results: Results, rows: Rows, figures: Mapping[str, Sequence[float]]
) -> Iterator[str]:
    for place, (metric, title) in enumerate(_METRICS.items()):
        quoted = {} if metric == "ap" else figures
        header = [title, *results.graphs]
        header += ["YelpChi, *published*", "Amazon, *published*"] * bool(quoted)
        lines = []
        for name in dict.fromkeys([*rows, *quoted]):
            cells = results.of(rows[name], metric) if name in rows else {}
            line = [name, *(_cell(cells.get(graph)) for graph in results.graphs)]
            line += [f"*{value:.2f}*" for value in quoted.get(name, ())[place::2]]
            lines.append(line + [""] * (len(header) - len(line)))
        yield _markdown(header, lines)


def _gains(results: Results, rows: Rows, metric: str) -> dict[str, Cells]:
    """Each row's gain over the first."""
    (_, first), *others = rows.items()
    return {name: results.gain(row, first, metric) for name, row in others}


def _table(
    results: Results, scores: Mapping[str, Cells], gains: Mapping[str, Cells]
) -> str:
    lines = [
        [name, *(_cell(v, sign) for v in cells.values()), f"{mean(cells):{sign}.1f}"]
        for rows, sign in ((scores, ""), (gains, "+"))
        for name, cells in rows.items()
    ]
    return _markdown(["", *results.graphs, "mean"], lines)


def _cell(values: np.ndarray | None, sign: str = "") -> str:
    if values is None:
        return ""
    return f"{values.mean():{sign}.1f}\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}" + (
        f"{values.std(ddof=1):.1f}"
    )


def _markdown(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
