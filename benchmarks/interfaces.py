"""Every other function, module and command, on small, typical and large inputs."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import otdist
from benchmarks import peers, reference
from benchmarks.measuring import Run, command_line, measure, one_pass, record
from benchmarks.problems import blobs, relu_features

ROW_COUNTS = (50, 2000, 20_000)


def measure_with_peer(job, ours, name, peer, exact=None):
    runs = [
        measure(tool, function, exact, time_budget_seconds=1, repeats=30)
        for tool, function in (("otdist", ours), (name, peer))
    ]
    return record(job, runs[0], runs[1:])


def create_features(n, d):
    return [torch.from_numpy(relu_features(seed, n, d)) for seed in (0, 1)]


def generate_feature_pairs():
    return ((f"{n:,} x {d:,}", *create_features(n, d)) for d in (2, 384, 2048) for n in ROW_COUNTS)


def frechet(_):
    peers.torchmetrics_frechet_of_rows(*create_features(50, 2))  # Its import is not timed.
    for name, x, y in generate_feature_pairs():
        ours, peer = (
            partial(f, x, y) for f in (otdist.frechet_distance, peers.torchmetrics_frechet_of_rows)
        )
        exact = reference.frechet(x.numpy(), y.numpy())
        yield measure_with_peer(f"frechet_distance, {name}", ours, "torchmetrics", peer, exact)


def moments(_):
    for name, x, y in generate_feature_pairs():
        yield measure_with_peer(
            f"Gaussian.fit, {name}",
            partial(otdist.Gaussian.fit, x),
            "torch.cov",
            lambda x=x: (x.double().mean(0), x.double().T.cov()),
        )
        metric, fixed = otdist.nn.FrechetMetric(y), otdist.Gaussian.fit(y)

        def run_epoch(x=x, metric=metric):
            metric.reset()
            for batch in x.split(64):
                metric.update(batch)
            return metric.compute()

        peer = partial(peers.torchmetrics_epoch, x.split(64), fixed.mean, fixed.covariance)
        exact = reference.frechet(x.numpy(), y.numpy())
        yield measure_with_peer(f"FrechetMetric, {name}", run_epoch, "torchmetrics", peer, exact)


def others(_):
    for n in ROW_COUNTS:
        x, y = create_features(n, 384)
        ours, peer = (partial(f, x, y) for f in (otdist.kl_divergence, peers.torch_kl))
        yield measure_with_peer(
            f"kl_divergence, {n:,} x 384", ours, "torch.distributions", peer, float(peer())
        )
        x, y = x[:8000], y[:8000]
        for kernel, bandwidth in (("gaussian", 3.0), ("cubic", None)):
            ours = partial(otdist.mmd, x, y, kernel=kernel, bandwidth=bandwidth)
            peer = partial(peers.plain_mmd, x, y, bandwidth)
            yield measure_with_peer(
                f"mmd, {kernel}, {len(x):,} x 384", ours, "torch", peer, float(peer())
            )
    for count, d in ((1, 50), (200, 64), (1, 2048)):
        rows = torch.from_numpy(relu_features(0, 2 * count * d, d)).double().view(count, -1, d)
        matrices = rows.mT @ rows
        ours, peer = (partial(f, matrices) for f in (otdist.sqrtm, peers.spectral_root))
        yield measure_with_peer(f"sqrtm, {count} of {d:,} x {d:,}", ours, "torch.linalg.eigh", peer)


def create_labeled_datasets(n, count):
    return [blobs(seed, n, 384, 5, 0.2, 0.02 * seed, "f4") for seed in range(count)]


def analysis(_):
    """The peer is POT on one pair of the size compared, times the number of comparisons."""
    for n in ROW_COUNTS:
        datasets = create_labeled_datasets(n, 4)
        target, *candidates = (otdist.Embeddings(*each) for each in datasets)
        sources = dict(enumerate(candidates))
        for name, function, solves in (
            ("pairwise, 3 sets", partial(otdist.pairwise, sources), [(3, n)]),
            ("rank, 3 sets", partial(otdist.rank, sources, target), [(80, min(n // 2, 1000))]),
            (
                "explain",
                partial(otdist.explain, candidates[0], target),
                [(1, n), (100, min(n, 400))],
            ),
        ):
            others = [one_pass(datasets[0].x, datasets[1].x)]
            if max(size for _, size in solves) <= 2000:
                seconds = sum(count * measure_pot_solve(datasets, size) for count, size in solves)
                others = [Run("POT emd2 for each", seconds, None, None)]
            yield record(
                f"{name}, {n:,} x 384", measure("otdist", function, time_budget_seconds=2), others
            )


def measure_pot_solve(datasets, size):
    a, b = (reference.Data(x[:size], y[:size]) for x, y, _ in datasets[:2])
    return measure(
        "", partial(peers.pot_labeled, a, b, 2, "gaussian"), time_budget_seconds=2
    ).seconds


def correlation(_):
    from scipy import stats

    for n in ROW_COUNTS:
        x, y = np.random.default_rng(0).normal(size=(2, n))
        yield measure_with_peer(
            f"correlate, {n:,} pairs",
            partial(otdist.correlate, x, y),
            "scipy.stats",
            lambda x=x, y=y: (stats.linregress(x, y), stats.spearmanr(x, y)),
        )


def files(_):
    for n in ROW_COUNTS:
        (data,) = create_labeled_datasets(n, 1)
        with tempfile.TemporaryDirectory() as directory:
            safetensors_path, npz_path = Path(directory, "a.safetensors"), Path(directory, "a.npz")

            def save_and_load(data=data, path=safetensors_path):
                otdist.Embeddings(*data).save(path)
                otdist.load(path)

            peer = partial(peers.numpy_round_trip, npz_path, x=data.x, y=data.y)
            yield measure_with_peer(f"save and load, {n:,} x 384", save_and_load, "NumPy", peer)


def commands(_):
    def measure_command(name, *arguments, directory=None):
        command = [sys.executable, *arguments]
        function = partial(subprocess.run, command, cwd=directory, check=True, capture_output=True)
        return measure(name, function, time_budget_seconds=5, repeats=3)

    baseline = measure_command("importing torch", "-c", "import torch")
    yield record("otdist --help", measure_command("otdist", "-m", "otdist", "--help"), [baseline])
    yield record(
        "import otdist", measure_command("otdist", "-c", "from otdist import *"), [baseline]
    )
    for n in ROW_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            for name, data in zip("abc", create_labeled_datasets(n, 3), strict=True):
                np.savez(Path(directory, f"{name}.npz"), x=data.x, y=data.y)
            table = np.random.default_rng(0).normal(size=(n, 2))
            np.savetxt(
                Path(directory, "t.csv"), table, "%f", ",", header="distance,score", comments=""
            )
            for arguments in (
                "compare a.npz b.npz",
                "embed a.npz -o a.safetensors",
                "pairwise a.npz b.npz c.npz --no-cache",
                "rank a.npz b.npz c.npz",
                "explain a.npz b.npz",
                "correlate t.csv",
            ):
                ours = measure_command(
                    "otdist", "-m", "otdist", *arguments.split(), directory=directory
                )
                yield record(f"otdist {arguments.split()[0]}, {n:,} rows", ours, [baseline])


if __name__ == "__main__":
    command_line(__doc__, [frechet, moments, others, analysis, correlation, files, commands])
