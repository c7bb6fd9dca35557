"""Checking LightGBM's text model, whose own parser trusts what it reads."""

import numpy as np

# What a tree holds for each split and for each leaf. Contributions need the counts.
_OF_SPLITS = {
    "split_feature": np.int32,
    "threshold": np.float64,
    "decision_type": np.int8,
    "left_child": np.int32,
    "right_child": np.int32,
    "internal_count": np.int32,
}
_OF_LEAVES = {"leaf_value": np.float64, "leaf_count": np.int32}
_NUMERICAL_SPLITS = [0, 2, 4, 6, 8, 10]  # by where missing values go


def checked_text(text: str, width: int) -> str:
    """The same trees on ``width`` columns, written anew from their checked numbers."""
    body, end, _ = text.partition("\nend of trees")
    head, *trees = map(_entries, body.split("\nTree="))
    if not (end and trees and len(trees) == len(head["tree_sizes"].split())):
        raise ValueError("some trees are missing")
    if int(head["max_feature_idx"]) != width - 1:
        raise ValueError("the trees were grown on other features")
    # Without the sizes of the trees, LightGBM parses them in the calling thread.
    lines = [
        "tree\nversion=v4\nnum_class=1\nnum_tree_per_iteration=1\nlabel_index=0",
        f"max_feature_idx={width - 1}\nobjective=binary sigmoid:1",
        "feature_names=" + " ".join(f"Column_{number}" for number in range(width)),
        "feature_infos=" + " ".join(["none"] * width),
    ]
    for number, entries in enumerate(trees):
        tree = _tree(entries, width)
        if tree is None:
            raise ValueError(f"tree {number} is malformed")
        lines += [f"\nTree={number}\nnum_leaves={len(tree['leaf_value'])}\nnum_cat=0"]
        lines += [f"{k}={' '.join(map(repr, v.tolist()))}" for k, v in tree.items()]
    return "\n".join([*lines, "\nend of trees\n"])


def summed_text(texts: list[str]) -> str:
    """One model whose logit is the sum of those of several on the same columns."""
    parts = [text.partition("\nend of trees")[0].split("\nTree=") for text in texts]
    trees = [tree for _, *each in parts for tree in each]
    head = parts[0][0] + "\ntree_sizes=" + " ".join(str(len(tree)) for tree in trees)
    return "\nTree=".join([head, *trees]) + "\nend of trees\n"


def _entries(block: str) -> dict[str, str]:
    return dict(line.split("=", 1) for line in block.splitlines() if "=" in line)


def _tree(entries: dict[str, str], width: int) -> dict[str, np.ndarray] | None:
    leaves = int(entries["num_leaves"])
    tree = {
        name: np.array(entries[name].split(), dtype)
        for name, dtype in (_OF_SPLITS | _OF_LEAVES).items()
    }
    if any(len(v) != leaves - (name in _OF_SPLITS) for name, v in tree.items()):
        return None
    # Every split but the root and every leaf (~0, ~1, ...) has one, earlier parent.
    children = np.stack([tree["left_child"], tree["right_child"]])
    expected = np.r_[-leaves:0, 1 : leaves - 1] if leaves > 1 else []
    is_sound = (
        np.array_equal(np.sort(children, axis=None), expected)
        and ((children < 0) | (children > np.arange(leaves - 1))).all()
        and ((tree["split_feature"] >= 0) & (tree["split_feature"] < width)).all()
        and np.isin(tree["decision_type"], _NUMERICAL_SPLITS).all()
        # An infinite threshold sets only the missing values apart.
        and not np.isnan(tree["threshold"]).any()
        and np.isfinite(tree["leaf_value"]).all()
    )
    return tree if is_sound else None
