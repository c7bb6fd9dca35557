"""select_neighbors beside PyG's topk, the best plain torch, and one gather."""

import torch
from torch import Tensor
from torch_geometric.index import index2ptr
from torch_geometric.nn.pool.select.topk import topk

from torch_bls.ops import select_neighbors

from .shapes import GRAPHS, TITLES, parser
from .tables import print_header, print_row, times
from .timing import peak_megabytes, race


def packed_sort(rowptr: Tensor, row: Tensor, col: Tensor, prob: Tensor) -> Tensor:
    """The top half of each row by one sort of (row, distance) packed in 64 bits."""
    distance = (prob[col] - prob[row]).abs_()
    order = (row << 32 | distance.view(torch.int32)).argsort(stable=True)
    last = rowptr[:-1] + (rowptr.diff() - 1).clamp_(min=0) // 2
    return distance <= distance[order[last.clamp_(max=len(col) - 1)]][row]


def measure(name: str, device: str) -> None:
    edge_index, num_nodes = GRAPHS[name](1)
    edge_index = edge_index.to(device)
    col, row = edge_index[:, edge_index[1].argsort(stable=True)]
    rowptr = index2ptr(row, num_nodes)
    torch.manual_seed(0)
    prob = torch.randn(num_nodes, device=device).mul(2).sub(2).sigmoid()
    mask = select_neighbors(rowptr, col, prob, 0.5)
    assert torch.equal(mask, packed_sort(rowptr, row, col, prob))
    pair, tied = torch.stack([1 - prob, prob], dim=1), prob.round()

    ms = race(
        {
            "topk": lambda: topk(1 - (prob[col] - prob[row]).abs(), 0.5, row),
            "sort": lambda: packed_sort(rowptr, row, col, prob),
            "gather": lambda: prob[col],
            "ours": lambda: select_neighbors(rowptr, col, prob, 0.5),
            "pair": lambda: select_neighbors(rowptr, col, pair, 0.5),
            "tied": lambda: select_neighbors(rowptr, col, tied, 0.5),
        },
        rounds=5,
    )
    first = [ms[key] for key in ("topk", "sort", "gather", "ours")]
    peak = peak_megabytes(lambda: select_neighbors(rowptr, col, prob, 0.5))
    ratio, extra = times(ms["topk"] / ms["ours"]), max(peak - len(col) / 1e6, 0)
    print_row(TITLES[name], *first, ratio, ms["pair"], ms["tied"], f"{extra:.1f}")


if __name__ == "__main__":
    args = parser(__doc__, ["yelpchi", "amazon", "dgraph", "small"]).parse_args()
    columns = "PyG topk", "packed sort", "gather", "ours", "vs topk", "ours, [N, 2]"
    print_header(
        args.device, ["graph", *columns, "ours, mass ties", "MB beyond the mask"]
    )
    for graph in args.graphs:
        measure(graph, args.device)
