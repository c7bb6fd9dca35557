import numpy as np
import polars as pl
import pytest
import torch

from torch_bls import BLSDetector
from torch_bls.data import synthetic_fraud_graph


@pytest.fixture(scope="package", autouse=True)
def _short_training():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch_bls.detector.model.training._MAX_ROUNDS", 2)
        patch.setattr("torch_bls.detector.model.trees._MAX_TREES", 80)
        yield


@pytest.fixture(scope="package")
def make_graph():
    """Two relations, and skewed, constant, missing and categorical columns."""

    def make(seed=0, size=1500, hidden=0.0):
        data = synthetic_fraud_graph(size, 4, 10, 0.15, 0.5, hidden, seed)
        rng = torch.Generator().manual_seed(seed)
        data.x[:, 0] = (5 * data.x[:, 0]).exp()
        data.x[torch.rand(size, generator=rng) < 0.2, 1] = torch.nan
        shop = torch.randint(40, (size, 1), generator=rng)
        data.x = torch.cat([data.x, torch.ones(size, 1), shop], dim=1)
        data.categorical = torch.arange(6) == 5
        source, target = data.edge_index
        data.edge_type = (source + target) % 2
        return data

    return make


@pytest.fixture(scope="package")
def graph(make_graph):
    return make_graph()


@pytest.fixture(scope="package")
def detector(graph, _short_training):
    return BLSDetector().fit(graph)


@pytest.fixture(scope="package")
def tables():
    data = synthetic_fraud_graph(400, 2, 6, 0.2, 0.5, 0)
    ids = pl.Series("id", [f"{n:04}" for n in range(400)])
    nodes = pl.DataFrame(
        {
            "id": ids,
            "amount": (3000 * data.x[:, 0]).double().round(decimals=2).numpy(),
            "age": [None if n % 9 == 0 else 18 + n % 50 for n in range(400)],
            "country": ["España", "Korea, South", "Côte d'Ivoire", "Peru"] * 100,
            "device": [f"d{n % 130}" for n in range(400)],
            "opened": [f"2024-{n % 12 + 1:02}-{n % 28 + 1:02}" for n in range(400)],
            "label": pl.Series(data.y.numpy()).scatter(range(0, 400, 5), None),
        }
    )
    source, target = data.edge_index.numpy()
    return nodes, pl.DataFrame({"src": ids[source], "dst": ids[target]})


@pytest.fixture(scope="package")
def payments():
    """Sixty days, in which terminals 0 to 11 are each compromised for twenty."""
    rng, size = np.random.default_rng(0), 3000
    hour = np.sort(rng.integers(60 * 24, size=size))  # with many ties
    terminal = rng.integers(40, size=size)
    day = hour / 24 - 5 * (terminal - 2)
    is_large = rng.random(size) < 0.02
    is_fraud = ((terminal < 12) & (day >= 0) & (day < 20)) | is_large
    return pl.DataFrame(
        {
            "id": [f"t{number}" for number in range(size)],
            "time": np.datetime64("2024-01-01", "ms") + hour.astype("timedelta64[h]"),
            "card": pl.Series([f"C{n}" for n in rng.integers(90, size=size)]).scatter(
                range(0, size, 50), None
            ),
            "terminal": terminal,
            "amount": (rng.lognormal(3, 0.5, size) * (1 + 9 * is_large)).round(2),
            "way": rng.choice(["Chip", "Online"], size),
            "label": is_fraud.astype(int),
        }
    )
