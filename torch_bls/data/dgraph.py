"""DGraph-Fin, from the file that its authors hand out."""

from pathlib import Path

from torch_geometric.datasets import DGraphFin

from . import dgraph_file
from .dgraph_file import NPZ_NAME, ZIP_NAME
from .files import TensorDataset


class DGraph(TensorDataset, DGraphFin):
    """DGraph-Fin: 3,700,550 users of a lending platform, and their emergency contacts.

    The data set is from Huang et al. (2022), and holds one graph:

    - ``x`` is ``[N, 17]``, with -1 for a missing value.
    - ``edge_index`` is ``[2, E]`` and runs from a user to the contact. Each edge has
      an ``edge_type`` and an ``edge_time``.
    - ``y`` is ``[N]``: 0 benign, 1 fraud, -1 unknown.
    - ``background_mask`` marks the users who never borrowed and are never classified.
      PyG's ``DGraphFin`` gives them the labels 2 and 3.
    - ``train_mask``, ``val_mask`` and ``test_mask`` are the file's own split.

    Args:
        root: The folder to keep it in. Download ``DGraphFin.zip`` from
            https://dgraph.xinye.com, which needs an account, and put it or its
            ``dgraphfin.npz`` in ``raw/``. If that file changes, it is read again.
        transform: A function of the graph that is applied on each access.
        pre_transform: A function of the graph that is applied once, before it is
            saved. It may add only tensors.
        force_reload: Whether to read the raw file again.

    Example:
        >>> from torch_bls.data import DGraph, write_synthetic_dgraph
        >>> write_synthetic_dgraph("data/synthetic/raw/DGraphFin.zip", num_nodes=1000)
        >>> dataset = DGraph("data/synthetic")
        >>> dataset[0].x.shape, dataset.is_synthetic
        (torch.Size([1000, 17]), True)
    """

    @property
    def is_synthetic(self) -> bool:
        """Whether the file came from :func:`write_synthetic_dgraph`."""
        return dgraph_file.is_synthetic(Path(self.raw_paths[0]))

    @property
    def raw_file_names(self) -> str:
        has_zip, has_npz = (
            Path(self.raw_dir, n).exists() for n in (ZIP_NAME, NPZ_NAME)
        )
        return NPZ_NAME if has_npz and not has_zip else ZIP_NAME

    @property
    def processed_file_names(self) -> str:
        # With a fixed name, a synthetic graph would outlast its raw file.
        return f"dgraph_{dgraph_file.checksum(Path(self.raw_paths[0])):08x}.pt"

    def download(self) -> None:
        raise FileNotFoundError(
            f"DGraph-Fin cannot be downloaded without an account. Get {ZIP_NAME} from "
            f"{self.url} and put it in {self.raw_dir}. For a synthetic stand-in, call "
            f"torch_bls.data.write_synthetic_dgraph({self.raw_paths[0]!r})."
        )

    def process(self) -> None:
        self._store(dgraph_file.read(Path(self.raw_paths[0])))
