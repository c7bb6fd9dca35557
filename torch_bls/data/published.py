"""YelpChi and Amazon, from their published MATLAB files."""

import shutil
import tempfile
import urllib.request
import zipfile
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch_geometric.data import Data

from .files import TensorDataset, atomic
from .split import stratified_split


class _MatDataset(TensorDataset):
    url: ClassVar[str]
    relations: ClassVar[tuple[str, ...]]
    _file_name: ClassVar[str]
    _unlabelled: ClassVar[dict[int, int]] = {}  # leading nodes, by size of the graph

    @property
    def raw_file_names(self) -> str:
        return self._file_name

    @property
    def processed_file_names(self) -> str:
        return f"{Path(self._file_name).stem}.pt"

    @property
    def num_classes(self) -> int:
        return 2

    def download(self) -> None:
        path = self.raw_paths[0]
        try:
            with tempfile.TemporaryFile() as archive:
                with urllib.request.urlopen(self.url, timeout=60) as response:
                    shutil.copyfileobj(response, archive)
                with zipfile.ZipFile(archive) as files, atomic(path) as part:
                    # macOS adds a hidden copy of each file.
                    [name] = [n for n in files.namelist() if Path(n).match("[!.]*.mat")]
                    part.write_bytes(files.read(name))
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise OSError(
                f"Could not get one .mat file from {self.url} ({error}). "
                f"If you have the file, put it at {path}."
            ) from error

    def process(self) -> None:
        data = self._shuffle(self._read(self.raw_paths[0]))
        data.train_mask, data.val_mask, data.test_mask = stratified_split(data.y)
        self._store(data)

    def _read(self, path: str) -> Data:
        from scipy.io import loadmat
        from scipy.sparse import coo_array

        names = ["features", "label", *(f"net_{name}" for name in self.relations)]
        try:
            mat: dict[str, Any] = loadmat(path, variable_names=names, spmatrix=False)
        except Exception as error:  # SciPy raises many kinds for a damaged file.
            raise ValueError(f"{path} is no readable MATLAB file ({error})") from error
        if missing := [name for name in names if name not in mat]:
            raise ValueError(f"{path} lacks {', '.join(missing)}")

        x = torch.tensor(coo_array(mat["features"]).toarray(), dtype=torch.float32)
        y = torch.tensor(coo_array(mat["label"]).toarray().ravel(), dtype=torch.float64)
        if len(y) != len(x) or not ((y == 0) | (y == 1)).all():
            raise ValueError(
                f"{path} needs a label of 0 or 1 for each of its {len(x)} nodes"
            )
        y[: self._unlabelled.get(len(y), 0)] = -1
        edges = []
        for name in names[2:]:
            if mat[name].shape != (len(x), len(x)):
                raise ValueError(f"{name} in {path} is not {len(x)} x {len(x)}")
            edges.append(
                torch.stack([torch.tensor(i) for i in coo_array(mat[name]).nonzero()])
            )
        edge_type = torch.repeat_interleave(torch.tensor([e.size(1) for e in edges]))
        return Data(
            x=x,
            y=y.long(),
            edge_index=torch.cat(edges, dim=1).long(),
            edge_type=edge_type,
        )

    @staticmethod
    def _shuffle(data: Data) -> Data:
        """The published order gives the label away."""
        rng = torch.Generator().manual_seed(1)
        nodes = torch.randperm(data.num_nodes, generator=rng)
        edges = torch.randperm(data.num_edges, generator=rng)
        return Data(
            x=data.x[nodes],
            y=data.y[nodes],
            edge_index=nodes.argsort()[data.edge_index[:, edges]],
            edge_type=data.edge_type[edges],
            original_id=nodes,
        )


class YelpChi(_MatDataset):
    """45,954 reviews of Chicago hotels and restaurants, labelled by Yelp's filter.

    The data is from Rayana and Akoglu (2015), and the graph from Dou et al. (2020). It
    has ``[N, 32]`` features ``x``, ``[N]`` labels ``y`` and a ``[2, E]``
    ``edge_index``. The ``edge_type`` 0 joins reviews by one user, 1 reviews of one
    product in one month, and 2 reviews of one product with one rating.

    The published order of the nodes gives the label away, so nodes and edges are
    shuffled with a fixed seed. ``original_id`` holds the published row of each node.
    ``train_mask``, ``val_mask`` and ``test_mask`` are a stratified 40/20/40 split.

    Args:
        root: The folder to keep it in. ``raw/YelpChi.mat`` is downloaded if missing.
        transform: A function of the graph that is applied on each access.
        pre_transform: A function of the graph that is applied once, before it is
            saved. It may add only tensors.
        force_reload: Whether to read the raw file again.

    Example:
        >>> from torch_bls.data import YelpChi
        >>> YelpChi.relations  # in the order of edge_type
        ('rur', 'rtr', 'rsr')
        >>> data = YelpChi("data/YelpChi")[0]  # downloads  # doctest: +SKIP
    """

    url = "https://data.dgl.ai/dataset/FraudYelp.zip"
    relations = ("rur", "rtr", "rsr")
    _file_name = "YelpChi.mat"


class Amazon(_MatDataset):
    """11,944 reviewers of musical instruments, labelled by their helpful votes.

    The data is from McAuley and Leskovec (2013), and the graph from Dou et al. (2020).
    It has 25 features and three relations, and is shuffled and split as
    :class:`YelpChi` is. The published file stores its first 3,305 nodes as benign
    although they have no label. Here their label is -1.

    Args:
        root: The folder to keep it in. ``raw/Amazon.mat`` is downloaded if missing.
        transform: A function of the graph that is applied on each access.
        pre_transform: A function of the graph that is applied once, before it is
            saved. It may add only tensors.
        force_reload: Whether to read the raw file again.

    Example:
        >>> from torch_bls.data import Amazon
        >>> Amazon.relations  # in the order of edge_type
        ('upu', 'usu', 'uvu')
        >>> data = Amazon("data/Amazon")[0]  # downloads  # doctest: +SKIP
    """

    url = "https://data.dgl.ai/dataset/FraudAmazon.zip"
    relations = ("upu", "usu", "uvu")
    _file_name = "Amazon.mat"
    _unlabelled: ClassVar[dict[int, int]] = {11_944: 3_305}
