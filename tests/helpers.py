import contextlib
import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from torch.testing import assert_close

from torch_bls import BLSConv

ROOT = Path(__file__).parents[1]


def make_csr(degrees, num_cols, device="cpu", dtype=torch.int64):
    rowptr = torch.tensor([0, *degrees]).cumsum(0)
    col = torch.randint(num_cols, (int(rowptr[-1]),))
    return rowptr.to(device, dtype), col.to(device, dtype)


def make_edges(sources, targets=None, count=120, device="cpu"):
    """Unsorted, with duplicates, self loops and an isolated last node."""
    sizes = sources, targets or sources
    edges = torch.stack([torch.randint(size - 1, (count,)) for size in sizes])
    edges = torch.cat([edges, edges[:, :5], torch.arange(3).repeat(2, 1)], dim=1)
    return edges[:, torch.randperm(edges.size(1))].to(device)


def break_argument(rng, value):
    if isinstance(value, int):  # None is so large that it would be allocated.
        return rng.choice([-1, 0, 1, value - 1, -(2**63), 2**63 - 1, 2**31 + 5])
    if isinstance(value, (list, tuple)) and value and rng.random() < 0.9:
        place = rng.randrange(len(value))
        return [
            break_argument(rng, v) if i == place else v for i, v in enumerate(value)
        ]
    if not isinstance(value, torch.Tensor) or value.dim() == 0:
        return value
    is_index = value.dtype in (torch.int32, torch.int64)
    if is_index and value.numel() and rng.random() < 0.8:
        limits, broken = torch.iinfo(value.dtype), value.clone()
        flat, top = broken.view(-1), int(value.max())
        if rng.random() < 0.2:
            return flat[torch.randperm(len(flat))].view_as(value)
        for _ in range(rng.choice([1, 1, 5])):
            near = min(top + rng.choice([1, 9]), limits.max)
            wrong = [-1, 0, near, 10**6, limits.min, limits.max]
            flat[rng.choice([0, -1, rng.randrange(len(flat))])] = rng.choice(wrong)
        return broken
    return rng.choice(
        [
            lambda: value[:-1].clone(),
            lambda: value[:0],
            lambda: value[..., :0],
            lambda: value[None],
            lambda: value.new_zeros(()),
            lambda: value.flatten(),
            lambda: value.repeat_interleave(2, 0)[::2],
            lambda: value[:1].expand_as(value),
            lambda: value.to(rng.choice([torch.int16, torch.int64, torch.float64])),
        ]
    )()


def activate(model):
    """Gives each BLSConv a pseudo classifier and a rho as if it had been trained."""
    for layer in model.modules():
        if isinstance(layer, BLSConv):
            for parameter in layer.classifier.parameters():
                torch.nn.init.normal_(parameter, std=0.3)
            layer.supervised.fill_(True)
            if layer.is_auto:
                layer.rho = 0.5
    return model


def output_and_gradients(call, leaves):
    out = call()
    out = out[0] if isinstance(out, tuple) else out
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    signal = torch.arange(out.numel(), device=out.device).view(out.shape).to(out.dtype)
    grads = torch.autograd.grad(out, leaves, signal.cos(), materialize_grads=True)
    return out, grads


def assert_equals_bare(layer, x, edge_index, run=None, **per_edge):
    """Outputs and all gradients match the bare conv's on the kept edges."""
    mask = layer.select(x, edge_index)
    bare = copy.deepcopy(layer.conv)
    inputs = [*(x if isinstance(x, tuple) else [x]), *per_edge.values()]
    kept = {name: value[mask] for name, value in per_edge.items()}
    kept_edges = torch.stack([edge_index[0][mask], edge_index[1][mask]]).long()
    actual = output_and_gradients(
        lambda: (layer if run is None else run)(x, edge_index, **per_edge),
        [*inputs, *layer.conv.parameters()],
    )
    expected = output_and_gradients(
        lambda: bare(x, kept_edges, **kept), [*inputs, *bare.parameters()]
    )
    loose = {"rtol": 1e-3, "atol": 1e-4} if actual[0].dtype == torch.float32 else {}
    assert_close(actual, expected, **loose)
    return mask


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_page(name):
    """Runs the Python blocks of a page of the manual. Returns their variables."""
    text, names = (ROOT / f"docs/{name}.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


def run_python(*args, cwd=ROOT, **env):
    return subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=os.environ | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
        check=False,
    )
