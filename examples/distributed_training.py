"""Mini-batches in several processes, on a synthetic graph. Run it again to resume.

torchrun --standalone --nproc-per-node 2 examples/distributed_training.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from torch_bls import BLSNet, MetaReweighter, metrics, select_meta_set
from torch_bls.data import neighbor_loader, synthetic_fraud_graph


def train(epochs: int, checkpoint: Path, device: torch.device) -> None:
    torch.manual_seed(0)
    data = synthetic_fraud_graph()
    model = BLSNet(data.num_features, conv="sage").to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    reweighter = MetaReweighter(model)
    parts = {"model": model, "optimizer": optimizer, "reweighter": reweighter}
    done = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, device, weights_only=True)
        done = saved["epochs"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    parallel = DistributedDataParallel(model)

    meta = select_meta_set(data.edge_index, data.y, data.train_mask)
    seeds = data.train_mask.nonzero().flatten()
    order = DistributedSampler(seeds)
    loader = neighbor_loader(data, [10, 5], seeds, 256, meta=meta, sampler=order)
    for epoch in range(done, epochs):
        # With an order and draws that follow the epoch, a resumed run repeats exactly.
        order.set_epoch(epoch)
        torch.manual_seed(epoch * dist.get_world_size() + dist.get_rank())
        for batch in loader:
            batch = batch.to(device)
            optimizer.zero_grad()
            sizes = batch.num_sampled_nodes, batch.num_sampled_edges
            logits = parallel(batch.x, batch.edge_index, None, *sizes)
            reweighter(
                logits, batch.y, batch.train_mask, meta, batch.n_id, batch.batch_size
            ).backward()
            optimizer.step()
        if dist.get_rank() == 0:  # Every rank holds the whole state.
            state = {name: part.state_dict() for name, part in parts.items()}
            checkpoint.parent.mkdir(parents=True, exist_ok=True)
            torch.save(state | {"epochs": epoch + 1}, checkpoint.with_suffix(".part"))
            checkpoint.with_suffix(".part").replace(checkpoint)

    if dist.get_rank() == 0:
        score = model.inference(data.x, data.edge_index).softmax(dim=1)[:, 1]
        ap = metrics.average_precision(data.y[data.test_mask], score[data.test_mask])
        print(f"Synthetic graph: test AP {ap:.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument(
        "--checkpoint", type=Path, default=Path("results/distributed.pt")
    )
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun, as --help shows")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    train(args.epochs, args.checkpoint, device)
    dist.destroy_process_group()
