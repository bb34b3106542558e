"""Transport on odd shapes and settings, beside the best peer or a matrix product."""

import csv
import gzip
from functools import partial

import numpy as np
import torch

import otdist
from benchmarks import peers, reference, soak
from benchmarks.measuring import cheapest_within, command_line, measure, one_pass, record
from benchmarks.problems import blobs, relu_features
from benchmarks.reference import Data

# Past this many pairs POT needs minutes and many GiB, and a matrix product stands beside us.
PEER_PAIRS = 40_000_000


def pair(n, m, d=64, classes=5):
    return blobs(0, n, d, classes, 0.5, dtype="f4"), blobs(1, m, d, classes, 0.5, 0.1, "f4")


def weighted(sides):
    rng = np.random.default_rng(0)
    return [side._replace(w=rng.lognormal(0, 2, len(side.x))) for side in sides]


def cases(n):
    yield "d = 64", *pair(n, n), 2, None
    yield "d = 2", *pair(n, n, 2), 2, None
    yield "ReLU, d = 2,048", *(Data(relu_features(seed, n, 2048)) for seed in (0, 1)), 2, None
    yield "sizes 25 to 1", *pair(5 * n, n // 5), 2, None
    yield "heavy weights", *weighted(pair(n, n)), 2, None
    yield "duplicates", *(Data(s.x[np.arange(n) % 30]) for s in pair(n, n)), 2, None
    yield "p = 1", *pair(n, n), 1, None
    for method in ("gaussian", "diagonal", "means", "empirical"):
        yield f"{method} labels", *pair(n, n), 2, method
    for method in ("gaussian", "empirical") if n >= 500 else ():
        yield f"{method} labels, small classes", *pair(n, n, classes=min(n // 25, 200)), 2, method


def beside_peer(name, a, b, p, method):
    a, b = (side if method else side._replace(y=None) for side in (a, b))

    def work():
        result = soak.solve(a, b, p, method, device="cpu")
        assert result.converged
        return result

    if len(a.x) * len(b.x) > PEER_PAIRS:
        return record(name, measure("otdist", work, time_budget_seconds=1), [one_pass(a.x, b.x)])
    peer = partial(peers.pot_labeled, a, b, p, method)
    exact, timing = peer(), {"time_budget_seconds": 1, "repeats": 30}
    runs = [measure(n, w, exact, **timing) for n, w in (("otdist", work), ("POT emd2", peer))]
    return record(name, runs[0], runs[1:])


def shapes(n):
    peers.pot_labeled(*pair(9, 9), 2, None)  # Its import is not timed.
    for name, *problem in cases(n):
        yield beside_peer(f"{n:,} rows, {name}", *problem)


def tiny(_):
    return shapes(50)


def small(_):
    return shapes(500)


def usual(_):
    return shapes(2000)


def large(_):
    return shapes(20_000)


def text(directory):
    if directory is None:
        return
    with gzip.open(directory / "ag_news_test.csv.gz", "rt", encoding="utf-8", newline="") as file:
        labels = np.array([row["label"] for row in csv.DictReader(file)])
    x = otdist.embed(directory / "ag_news_test.csv.gz", device="cpu").features.numpy()
    for n in (50, 500, 3800):
        sides = Data(x[:n], labels[:n]), Data(x[-n:], labels[-n:])
        for method in (None, "gaussian"):
            yield beside_peer(f"{n:,} rows, MiniLM, {method or 'no'} labels", *sides, 2, method)


def solvers(_):
    from geomloss import SamplesLoss

    for n in (50, 500, 5000):
        a, b = pair(n, n)
        x, y = torch.from_numpy(a.x), torch.from_numpy(b.x)
        cost, mass = reference.cost_matrix(a, b), np.full(n, 1 / n)
        epsilon = 0.02 * float(cost.mean())
        exact = reference.entropic_by_scaling(cost, mass, mass, epsilon)
        work = partial(otdist.wasserstein, x, y, solver=otdist.Sinkhorn(epsilon, debias=False))
        ours = measure("otdist", work, exact, time_budget_seconds=1, repeats=30)
        iterate = partial(peers.pot_entropic, x, y, epsilon, "sinkhorn", dtype=torch.float64)
        runs = [(f"{2**k} steps", partial(iterate, steps=2**k)) for k in range(12)]
        peer = cheapest_within("POT", runs, exact, max(ours.error, 1e-6), 8)
        yield record(f"{n:,} rows, Sinkhorn", ours, [peer])
        loss = SamplesLoss(blur=0.5, cost=peers.squared_distances, backend="tensorized")
        exact = float(loss(x.double(), y.double()))
        work = partial(otdist.wasserstein, x, y, solver=otdist.GeomLoss(0.5))
        ours, peer = (
            measure(name, each, exact, time_budget_seconds=1, repeats=30)
            for name, each in (("otdist", work), ("GeomLoss", partial(loss, x, y)))
        )
        yield record(f"{n:,} rows, GeomLoss", ours, [peer])


if __name__ == "__main__":
    jobs = [tiny, small, usual, large, text, solvers]
    command_line(__doc__, jobs, "a directory with ag_news_test.csv.gz")
