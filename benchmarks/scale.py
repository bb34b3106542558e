"""Whole datasets, long streams, many datasets and two ranks, on a CPU."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch

import otdist
from benchmarks import peers, reference
from benchmarks.datasets import read_fashion, read_images
from benchmarks.measuring import Run, command_line, measure, one_pass, record
from benchmarks.problems import blobs, relu_features
from otdist._data.embeddings import save_concatenated
from otdist._numerics.matmul import compute_inner_products


def certified(name, a, b):
    """Too large for the reference: the error shown is the width of the bracket."""
    gaps = []
    sides = otdist.Embeddings(*a), otdist.Embeddings(*b)

    def work():
        result = otdist.otdd(*sides, device="cpu")
        assert result.converged
        gaps.append(1 - result.lower / result.upper)

    run = measure("otdist", work, repeats=1)
    run.error = gaps[0]
    return record(f"OTDD, {name}", run, [one_pass(a.x, b.x)])


def growth(data):
    for n in (6000, 15_000, 30_000, 60_000):
        a, b = read_images(data / "mnist_train.npz", n), read_fashion("train", n)
        yield certified(f"MNIST / Fashion, {n:,} a side", a, b)


def train_test(data):
    a, b = (read_images(data / f"mnist_{split}.npz") for split in ("train", "test"))
    yield certified("MNIST train / test, 60,000 x 10,000", a, b)


def classes(data):
    a, b = (blobs(seed, 20_000, 256, 1000, 0.3, dtype="f4") for seed in (0, 1))
    yield certified("1,000 classes a side, 20,000² x 256", a, b)


def out_of_core(data):
    """Working memory leaves out the file's own pages, which the system may drop at will."""
    with tempfile.TemporaryDirectory() as directory:
        paths, blocks = [Path(directory) / side for side in "ab"], []
        for seed, path in enumerate(paths):
            blocks.append(relu_features(seed, 30_000, 384).astype("f2"))
            save_concatenated([otdist.Embeddings(blocks[-1])] * 100, path)
        # A hundred copies of a block have its mean, and its covariance over n.
        moments = [(x.mean(0, dtype="f8"), np.cov(x.T, ddof=0) * 3e6 / (3e6 - 1)) for x in blocks]
        exact = reference.frechet_from_statistics(*moments[0], *moments[1])
        samples, done = [], threading.Event()

        def watch():
            while not done.wait(0.02):
                used = psutil.Process().memory_info()
                samples.append(used.rss - used.shared)

        threading.Thread(target=watch).start()
        try:
            run = measure(
                "otdist",
                lambda: otdist.frechet_distance(*map(otdist.load, paths)),
                exact,
                repeats=1,
            )
        finally:
            done.set()
        run.megabytes = (max(samples) - min(samples)) / 2**20
        yield record("Fréchet, 3,000,000 x 384 a side, float16 files", run)


def many(data):
    """The peer's loop is timed on 5 of the 190 pairs, which all cost the same, and scaled up."""
    sets = {seed: torch.from_numpy(relu_features(seed, 3000, 2048)) for seed in range(20)}
    results = []
    ours = measure(
        "otdist", lambda: results.append(otdist.pairwise(sets, metric="frechet")), repeats=1
    )
    moments = []
    fitting = measure(
        "",
        lambda: moments.extend((x.double().mean(0), x.double().T.cov()) for x in sets.values()),
        repeats=1,
    )
    exact = results[0].values[0, 1:6].numpy()
    loop = measure(
        "",
        lambda: torch.stack([peers.torchmetrics_frechet(*moments[0], *m) for m in moments[1:6]]),
        exact,
    )
    peer = Run(
        "a loop over torchmetrics", fitting.seconds + loop.seconds * 190 / 5, None, loop.error
    )
    yield record("Fréchet, 20 sets of 3,000 x 2,048", ours, [peer])


def two_ranks(data):
    """The time that the command reports for OTDD. A plain product shows what the machine allows."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory) / f"{side}.safetensors" for side in "ab"]
        sides = read_images(data / "mnist_train.npz", 30_000), read_fashion("train", 30_000)
        for side, path in zip(sides, paths, strict=True):
            otdist.Embeddings(*side).save(path)
        runs = []
        for ranks in (2, 1):
            launch = [
                "torch.distributed.run",
                f"--nproc-per-node={ranks}",
                "--master-addr=127.0.0.1",
            ]
            arguments = [
                "-m",
                "otdist",
                "compare",
                *paths,
                "--metric=otdd",
                "--device=cpu",
                "--json",
            ]
            out = subprocess.check_output(
                [sys.executable, "-m", *launch, *arguments], env=environment
            )
            runs.append(
                Run(f"{ranks} of one thread", json.loads(out)["otdd"]["seconds"], None, None)
            )
    yield record("OTDD on ranks, 30,000² x 784", runs[0], runs[1:])
    square, runs = torch.randn(4000, 4000), []
    for threads in (2, 1):
        torch.set_num_threads(threads)
        runs.append(measure(f"{threads} threads", partial(compute_inner_products, square, square)))
    yield record("A plain product", runs[0], runs[1:])


if __name__ == "__main__":
    jobs = [growth, train_test, classes, out_of_core, many, two_ranks]
    command_line(__doc__, jobs, "a directory with mnist_{train,test}.npz", True)
