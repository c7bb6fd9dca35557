"""The peer to beat: boosted trees on features and their neighbourhood means."""

import itertools

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import spmm, to_torch_csr_tensor
from xgboost import XGBClassifier

from torch_bls.detector.features.featurizer import Featurizer


def neighbor_features(data: Data) -> Tensor:
    """``x``, and its means at one and two hops in each relation."""
    columns = [data.x]
    for relation in data.edge_type.unique():
        edges = data.edge_index[:, data.edge_type == relation]
        adjacency = to_torch_csr_tensor(edges.flip(0), size=data.num_nodes)
        columns.append(spmm(adjacency, data.x, "mean"))
        columns.append(spmm(adjacency, columns[-1], "mean"))
    return torch.cat(columns, 1)


def label_features(data: Data) -> tuple[Tensor, Tensor]:
    """The detector's own: from the training labels, and from all known labels."""
    featurizer, inputs = Featurizer.fit(data, data.y.where(data.train_mask, -1), [], 0)
    return inputs.labels, featurizer.label_features(data, data.y, inputs.relations)


def fit_xgb_graph(x: Tensor, data: Data, seed: int) -> XGBClassifier:
    """Validation stops each early, and picks the learning rate and the class weight."""
    y, train, val = data.y, data.train_mask, data.val_mask
    balanced = float((y[train] == 0).sum() / (y[train] == 1).sum())
    models = [
        XGBClassifier(
            n_estimators=500,
            max_depth=6,
            learning_rate=rate,
            scale_pos_weight=weight,
            early_stopping_rounds=50,
            eval_metric="aucpr",
            n_jobs=torch.get_num_threads(),
            random_state=seed,
        ).fit(x[train], y[train], eval_set=[(x[val], y[val])], verbose=False)
        for rate, weight in itertools.product((0.1, 0.3), (balanced, 1.0))
    ]
    return max(models, key=lambda model: model.best_score)
