"""Selected edges, and one call of each operator and mode on them."""

import torch
from helpers import make_csr
from torch.testing import assert_close

from torch_bls.ops import plain
from torch_bls.ops.aggregate import aggregate, degree
from torch_bls.ops.attention import ADDITIVE, DOT, SCALAR, attend
from torch_bls.ops.dtypes import wide
from torch_bls.ops.graph import Neighbors, declare_sorted, graph_of
from torch_bls.ops.select import edge_mask, select


def make_neighbors(
    device, degrees, cols=50, is_sorted=False, classes=1, rho=0.6, added=True
):
    ptr, col = make_csr(degrees, cols, device)
    edges = torch.stack([col, torch.repeat_interleave(ptr.diff())])
    edges = declare_sorted(edges) if is_sorted else edges[:, torch.randperm(len(col))]
    graph = graph_of(edges, cols, len(degrees), loops=cols >= len(degrees))
    prob = torch.rand(cols + len(degrees), classes, device=device)
    pair = prob.to(torch.float64 if classes == 3 else prob.dtype).split(
        [cols, len(degrees)]
    )
    found = select(graph, pair, torch.tensor(rho)) if rho < 1 else Neighbors(graph)
    return found.with_loops(added, not added)


def make_cases(neighbors, dtype, heads, channels):
    """By name: a function on the kernels, the same in plain torch, and the inputs."""
    graph, width, real = neighbors.graph, heads * channels, wide(dtype)
    sources, targets, slots = graph.num_sources, graph.num_targets, neighbors.num_slots

    def random(*shape, dtype=dtype):
        return torch.randn(shape, device=graph.device).to(dtype).requires_grad_()

    def sums(*args):
        padded = [*args, *[None] * (6 - len(args))]
        return plain.aggregate(neighbors, False, *padded, dtype)

    def attention(score, extra, dropout):
        def ours(key, query, value, bias, more=None):
            torch.manual_seed(1)
            options = {"slope": 0.2, "dropout": dropout, "bias": bias}
            options |= {extra: more} if extra else {}
            return attend(neighbors, score, heads, key, query, value, **options)

        def theirs(key, query, value, bias, more=None):
            torch.manual_seed(1)
            seed = torch.randint(2**62, (), device=graph.device) if dropout else None
            att, edge = (more, None) if extra == "att" else (None, more)
            job = score, heads, key, query, value, att, edge, 0.2, dropout, seed, bias
            return plain.attend(neighbors, *job)

        return ours, theirs

    x, y, bias = random(sources, width), random(targets, width), random(width)
    scales = [random(size, dtype=real).detach() for size in (targets, sources)]
    scalars = [random(size, heads, dtype=real) for size in (sources, targets)]
    edge, small = random(slots, heads, dtype=real), (y / channels**0.5).detach()
    att = (random(width, dtype=real) / channels**0.5).detach().requires_grad_()
    summed = (lambda *args: aggregate(neighbors, *args)), sums
    return {
        "sum": (*summed, [x]),
        "scaled": (*summed, [x, None, *scales]),
        "weighted": (*summed, [x, random(slots, dtype=real), *scales, y]),
        "scalar": (*attention(SCALAR, "edge", 0.3), [*scalars, x, bias, edge]),
        "additive": (*attention(ADDITIVE, "att", 0), [x, y, x, bias, att]),
        "dot": (
            *attention(DOT, None, 0),
            [random(sources, width), small.requires_grad_(), x, bias],
        ),
    }


def results_of(function, inputs):
    out = function(*inputs)
    leaves = [x for x in inputs if x is not None and x.requires_grad]
    signal = (
        torch.arange(out.numel(), device=out.device).view_as(out).cos().to(out.dtype)
    )
    return out, *torch.autograd.grad(out, leaves, signal, materialize_grads=True)


def assert_equals_plain(neighbors, dtype, heads, channels):
    tolerance = {torch.float64: 1e-11, torch.float32: 2e-4}.get(dtype, 0.07)
    assert torch.equal(edge_mask(neighbors), plain.mask(neighbors))
    assert torch.equal(degree(neighbors), plain.degree(neighbors))
    if neighbors.selection is not None:
        uncounted = neighbors._replace(
            selection=neighbors.selection._replace(degree=None)
        )
        assert torch.equal(degree(uncounted), degree(neighbors))
    for name, (ours, theirs, inputs) in make_cases(
        neighbors, dtype, heads, channels
    ).items():
        for a, b in zip(
            results_of(ours, inputs), results_of(theirs, inputs), strict=True
        ):
            scale = float(b.detach().abs().max()) if b.numel() else 0
            atol = tolerance * max(1, scale)
            assert_close(
                a, b, rtol=0, atol=atol, msg=lambda m, name=name: f"{name}: {m}"
            )
