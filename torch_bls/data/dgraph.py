"""DGraph-Fin, from the file that its authors hand out."""

from pathlib import Path

from torch_geometric.datasets import DGraphFin

from . import dgraph_file
from .dgraph_file import NPZ_NAME, ZIP_NAME
from .files import TensorDataset


class DGraph(TensorDataset, DGraphFin):
    """3,700,550 users of a lending platform, and whom they gave as emergency contacts.

    From Huang et al. (2022). An edge runs from a user to the contact, and has an
    ``edge_type`` and an ``edge_time``. In ``x``, -1 is a missing value. ``y`` is 0,
    1 or -1, and ``background_mask`` marks the users who never borrowed, whom PyG's
    ``DGraphFin`` gives the labels 2 and 3. The three masks are the file's own split.

    Args:
        root: The folder to keep it in. Download ``DGraphFin.zip`` from
            https://dgraph.xinye.com, which needs an account, and put it or its
            ``dgraphfin.npz`` in ``raw/``. If that file changes, it is read again.
        transform: Applied on each access.
        pre_transform: Applied once, before saving. It may add only tensors.
        force_reload: Reads the raw file again.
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
        # Or a synthetic graph would live on once the real file has taken its place.
        return f"dgraph_{dgraph_file.checksum(Path(self.raw_paths[0])):08x}.pt"

    def download(self) -> None:
        raise FileNotFoundError(
            f"DGraph-Fin cannot be downloaded without an account. Get {ZIP_NAME} from "
            f"{self.url} and put it in {self.raw_dir}. For a synthetic stand-in, call "
            f"torch_bls.data.write_synthetic_dgraph({self.raw_paths[0]!r})."
        )

    def process(self) -> None:
        self._store(dgraph_file.read(Path(self.raw_paths[0])))
