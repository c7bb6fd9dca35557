"""Mini-batch training under Lightning, on a synthetic graph. Run it again to resume.

python examples/lightning_training.py --devices 2
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor
from torch.utils.data import DistributedSampler
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader

from torch_bls import BLSNet, MetaReweighter, metrics, select_meta_set
from torch_bls.data import neighbor_loader, synthetic_fraud_graph
from torch_bls.meta.lightning import ReweighterCallback


class FraudModel(L.LightningModule):
    def __init__(self, data: Data) -> None:
        super().__init__()
        self.data, self.net = data, BLSNet(data.num_features, conv="sage")
        self.meta = select_meta_set(data.edge_index, data.y, data.train_mask)
        self.reweighter = MetaReweighter(self.net)

    def configure_callbacks(self) -> L.Callback:
        return ReweighterCallback(self.reweighter)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def train_dataloader(self) -> NodeLoader:
        seeds = self.data.train_mask.nonzero().flatten()
        # With an order and draws that follow the epoch, a resumed run repeats exactly.
        order = DistributedSampler(seeds, self.trainer.world_size, self.global_rank)
        options = {"sampler": order, "generator": torch.Generator()}
        return neighbor_loader(
            self.data, [10, 5], seeds, 256, meta=self.meta, **options
        )

    def on_train_epoch_start(self) -> None:
        torch.manual_seed(
            self.current_epoch * self.trainer.world_size + self.global_rank
        )

    def training_step(self, batch: Data) -> Tensor:
        sizes = batch.num_sampled_nodes, batch.num_sampled_edges
        logits = self.net(batch.x, batch.edge_index, None, *sizes)
        return self.reweighter(
            logits, batch.y, batch.train_mask, self.meta, batch.n_id, batch.batch_size
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path("results/lightning"))
    args = parser.parse_args()

    torch.manual_seed(0)
    data = synthetic_fraud_graph()
    model, last = FraudModel(data), args.folder / "last.ckpt"
    trainer = L.Trainer(
        max_epochs=args.epochs,
        devices=args.devices,
        default_root_dir=args.folder,
        callbacks=ModelCheckpoint(args.folder, "last", enable_version_counter=False),
        log_every_n_steps=1,
    )
    trainer.fit(model, ckpt_path=last if last.exists() else None, weights_only=True)
    if trainer.is_global_zero:
        score = model.net.inference(data.x, data.edge_index).softmax(dim=1)[:, 1]
        ap = metrics.average_precision(data.y[data.test_mask], score[data.test_mask])
        print(f"Synthetic graph: test AP {ap:.6f}")
