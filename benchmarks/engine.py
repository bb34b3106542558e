"""The engine beside its peers on a CPU, each checked against the float64 references."""

from functools import partial

import numpy as np
import torch

import otdist
from benchmarks import peers, reference
from benchmarks.datasets import read_fashion, read_images
from benchmarks.measuring import cheapest_within, command_line, measure, record
from benchmarks.problems import blobs, relu_features


def tensors(data):
    return torch.from_numpy(data.x), torch.from_numpy(data.y)


def image_pairs(directory, rows):
    fashion = read_fashion("test", rows)
    if directory is not None:
        digits = read_images(directory / "mnist_test.npz", rows)
        yield "MNIST / Fashion", digits, fashion
        yield "MNIST train / test", read_images(directory / "mnist_train.npz", rows), digits
    yield "Fashion train / test", read_fashion("train", rows), fashion


def certified(distance, a, b, exact):
    """Times `distance` from arrays to value, and insists on closed bounds around `exact`."""

    def work():
        result = distance(otdist.Embeddings(*a), otdist.Embeddings(*b), device="cpu")
        assert result.converged and result.lower <= exact <= result.upper, (result, exact)
        return result

    return measure("otdist", work, exact)


def otdd(directory):
    for name, a, b in image_pairs(directory, 10_000):
        exact = reference.otdd(a, b)
        ours = certified(otdist.otdd, a, b, exact)
        work = partial(peers.dense_otdd, tensors(a), tensors(b))
        yield record(f"OTDD, {name}", ours, [measure("spectral roots + GeomLoss", work, exact)])


def wasserstein(directory):
    for name, a, b in image_pairs(directory, 10_000):
        exact = reference.wasserstein(a, b)
        ours = certified(otdist.wasserstein, a, b, exact)
        peer = measure("POT emd2", partial(peers.pot_exact, tensors(a)[0], tensors(b)[0]), exact)
        yield record(f"Wasserstein, {name}", ours, [peer])


def table(directory):
    a, b = (blobs(seed, 5000, 512, 100, dtype="f4") for seed in (0, 1))
    a, b = (side._replace(y=np.argsort(side.y, kind="stable").argsort() // 50) for side in (a, b))
    exact = reference.label_table(a, b)
    sides = otdist.Embeddings(*a), otdist.Embeddings(*b)
    ours = measure("otdist", partial(otdist.label_distances, *sides, device="cpu"), exact)
    # Every pair costs the peer the same, so it is timed on a tenth of them and scaled up.
    tenth = tuple(part[a.y < 10] for part in tensors(a))
    peer = measure("spectral roots", partial(peers.spectral_table, tenth, tensors(b)), exact[:10])
    peer.seconds *= 10
    yield record("Label table, 100 x 100", ours, [peer])


def frechet(directory):
    a, b = (relu_features(seed, 10_000, 2048) for seed in (0, 1))
    moments = [torch.from_numpy(m) for x in (a, b) for m in (x.mean(0, dtype="f8"), np.cov(x.T))]
    exact = reference.frechet(a, b)

    def from_statistics():
        return otdist.frechet_distance(otdist.Gaussian(*moments[:2]), otdist.Gaussian(*moments[2:]))

    peer = measure("torchmetrics", partial(peers.torchmetrics_frechet, *moments), exact)
    yield record("Fréchet from statistics", measure("otdist", from_statistics, exact), [peer])
    x, y = torch.from_numpy(a[:500]), torch.from_numpy(b[:500])
    exact = reference.frechet(a[:500], b[:500])
    peer = measure("torchmetrics", partial(peers.torchmetrics_frechet_of_rows, x, y), exact)
    ours = measure("otdist", partial(otdist.frechet_distance, x, y), exact, repeats=10)
    yield record("Fréchet from 500 rows", ours, [peer])


def sinkhorn(directory):
    a, b = read_fashion("train", 5000), read_fashion("test", 5000)
    x, y = tensors(a)[0], tensors(b)[0]
    cost, mass = reference.cost_matrix(a, b), np.full(5000, 1 / 5000)
    for ratio in (0.1, 0.01, 0.001):
        epsilon = ratio * float(cost.mean())
        exact = reference.entropic_by_scaling(cost, mass, mass, epsilon)
        solver = otdist.Sinkhorn(epsilon, debias=False)
        ours = measure("otdist", partial(otdist.wasserstein, x, y, solver=solver), exact)
        assert ours.error <= 1e-3
        schedules = [
            (f"scaling {scaling}", partial(peers.geomloss_entropic, x, y, epsilon, scaling))
            for scaling in (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98)
        ]
        # The plain kernel is POT's fastest method. In float32 it underflows at a small epsilon.
        dtype = torch.float32 if ratio >= 0.1 else torch.float64
        iterate = partial(peers.pot_entropic, x, y, epsilon, "sinkhorn", dtype=dtype)
        runs = [(f"{2**k} steps", partial(iterate, steps=2**k)) for k in range(12)]
        others = [
            cheapest_within(name, settings, exact, max(ours.error, 1e-6), 8)
            for name, settings in (("GeomLoss", schedules), ("POT", runs))
        ]
        yield record(f"Sinkhorn, epsilon {ratio:g} of the mean cost", ours, others)


if __name__ == "__main__":
    jobs = [frechet, sinkhorn, wasserstein, otdd, table]
    command_line(__doc__, jobs, "a directory with mnist_{train,test}.npz")
