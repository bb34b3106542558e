"""What each fast path of the transport engine saves: a job with the path, and with it disabled."""

import argparse
import contextlib
import math
import signal
import time
from functools import partial
from unittest import mock

import numpy as np
import torch

import otdist
from benchmarks import soak, sweep
from benchmarks.datasets import read_fashion
from benchmarks.problems import blobs, draw_overlapping_pair
from otdist._runtime.imports import import_quietly

TRANSPORT = "otdist._transport"
TIMEOUT_SECONDS = 100


def bind(x, y, solver=None):
    return partial(otdist.wasserstein, x, y, solver=solver or otdist.Certified(), device="cpu")


def list_cases():
    """Yield the path, its job, the call, and the patches that disable the path."""
    small, medium, large = ([data.x for data in sweep.pair(n, n)] for n in (500, 1500, 5000))
    yield "stored matrix", "500² x 64", bind(*small), {f"{TRANSPORT}.exact.MAX_STORED_PAIRS": 0}
    patches = {f"{TRANSPORT}.stored_simplex.MAX_DENSE_SIMPLEX_PAIRS": math.inf}
    yield "simplex on candidates", "1,500² x 64", bind(*medium), patches
    patches = {f"{TRANSPORT}.duplicates.MAX_MERGED_PAIRS": 0}
    yield (
        "merged duplicates",
        "5,000², 30 distinct",
        bind(*(x[np.arange(5000) % 30] for x in large)),
        patches,
    )
    patches = {f"{TRANSPORT}.exact._is_on_line": lambda cost: False}
    yield "sorting", "20,000² x 1", bind(*draw_overlapping_pair("plane", 0.4, dim=1)), patches
    plane = draw_overlapping_pair("plane", 0.5)
    patches = {f"{TRANSPORT}.costs.pruning.MIN_PRUNED_PAIRS": math.inf}
    yield "pruned passes", "plane, 25,000²", bind(*plane), patches
    patches = {
        f"{TRANSPORT}.warm_start._MAX_ALWAYS_MERGED_DIM": 0,
        f"{TRANSPORT}.warm_start._OVERLAP_FRACTION": 0,
    }
    yield "start from merged points", "plane, 25,000²", bind(*plane), patches
    patches = {f"{TRANSPORT}.sparse.search._MAX_SMALL_POINTS": math.inf}
    clusters = draw_overlapping_pair("clusters", 0.5, 2, 30, 60)
    yield "simplex in a trust region", "60 clusters, 25,000² x 30", bind(*clusters), patches
    patches = {f"{TRANSPORT}.sparse.newton._MAX_DENSE_SIZE": 0}
    yield (
        "Newton on tall problems",
        "100,000 x 100",
        bind(*draw_overlapping_pair("tall", 0.5)),
        patches,
    )
    images = read_fashion("test", 10_000).x
    transposed = images.reshape(-1, 28, 28).transpose(0, 2, 1).reshape(-1, 784)
    patches = {f"{TRANSPORT}.sparse.search.EdgeSearch._anneal": lambda search: None}
    yield "Sinkhorn on the edges", "Fashion, transposed", bind(images, transposed), patches
    solver = otdist.Sinkhorn(0.13, debias=False)
    pair = images[:5000], images[5000:]
    yield "Sinkhorn on the edges", "entropic, Fashion 5,000²", bind(*pair, solver), patches
    patches = {f"{TRANSPORT}.entropic._SMALL_EPSILON_FRACTION": 0}
    yield "sparse entropic plans", "entropic, Fashion 5,000²", bind(*pair, solver), patches
    x = blobs(0, 3000, 2, 1).x
    patches = {f"{TRANSPORT}.sparse.solver.SparseSolver._regularize": lambda _, iterate: iterate}
    yield (
        "sparse Newton",
        "entropic, 3,000² x 2",
        bind(x, x[:-10], otdist.Sinkhorn(4e-6, False)),
        patches,
    )
    rng = np.random.default_rng(0)
    centers = 10 * rng.normal(size=(20, 2))
    clusters = [centers[rng.integers(20, size=n)] + rng.normal(size=(n, 2)) for n in (6000, 5000)]
    patches = {f"{TRANSPORT}.coarse_newton._MIN_ACCELERATED_STEPS": math.inf}
    yield (
        "Newton on groups",
        "entropic, 20 clusters, 6,000 x 5,000",
        bind(*clusters, otdist.Sinkhorn(0.05)),
        patches,
    )
    call = partial(soak.solve, *sweep.pair(1000, 1000, classes=40), 2, "empirical")
    yield (
        "batched class pairs",
        "40 x 40 classes",
        call,
        {"otdist._metrics.empirical_table._batch_classes": lambda _: []},
    )
    x, y = (torch.from_numpy(each[:256]) for each in small)
    call = partial(otdist.nn.SinkhornLoss(), x, y)
    yield (
        "stored costs in a loss",
        "one step, 256² x 64",
        call,
        {"otdist._nn.divergence._fits_storage": lambda *_: False},
    )


def raise_timeout(*_):
    raise TimeoutError


def time_call(call, patches):
    """Return the minimum processor time of a call, as text."""
    signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, TIMEOUT_SECONDS)
    with contextlib.ExitStack() as stack:
        stack.callback(signal.setitimer, signal.ITIMER_PROF, 0)
        for target, value in patches.items():
            stack.enter_context(mock.patch(target, value))
        times = []
        while sum(times) < 1:
            start = time.process_time()
            try:
                call()
            except TimeoutError:
                return f"> {TIMEOUT_SECONDS}"
            times.append(time.process_time() - start)
    return f"{min(times):.2g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="run only the paths with this in their name")
    args = parser.parse_args()
    torch.set_num_threads(1)
    import_quietly("ot")  # The import is not timed.
    print("| fast path | job | seconds | without it |\n|---|---|--:|--:|")
    for path, job, call, patches in list_cases():
        if args.match in path:
            seconds = time_call(call, {}), time_call(call, patches)
            print(f"| {path} | {job} | {seconds[0]} | {seconds[1]} |", flush=True)


if __name__ == "__main__":
    main()
