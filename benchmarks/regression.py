"""Each job of the other benchmarks beside an earlier version of otdist, in alternating calls.

With OMP_NUM_THREADS=1 and --cpu-time, the ratios hold on a machine that is doing other work.
"""

import argparse
import contextlib
import itertools
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import otdist
from benchmarks import sweep
from benchmarks.baseline import Baseline
from benchmarks.datasets import read_fashion
from benchmarks.losses import SHAPES, features
from benchmarks.problems import OVERLAPPING_SHAPES, blobs, draw_overlapping_pair, relu_features

# Each yields a name, and a function from a package to the call that is timed.


def bind_transport(a, b, p=2, method=None, solver=("Certified",)):
    def bind(package):
        options = {"p": p, "solver": getattr(package, solver[0])(*solver[1:]), "device": "cpu"}
        distance = partial(package.otdd, label_distance=method) if method else package.wasserstein
        return lambda: distance(package.Embeddings(*a), package.Embeddings(*b), **options)

    return bind


def bind_function(name, *arguments):
    return lambda package: partial(getattr(package, name), *arguments)


def engine():
    a, b = read_fashion("train", 10_000), read_fashion("test", 10_000)
    yield "Wasserstein, Fashion", bind_transport(a, b)
    yield "OTDD, Fashion", bind_transport(a, b, 2, "gaussian")
    x, y = (a.x[:5000],), (b.x[:5000],)
    mean_cost = float(x[0].var(0).sum() + y[0].var(0).sum())
    for ratio in (0.1, 0.01, 0.001):
        solver = "Sinkhorn", ratio * mean_cost, False
        yield f"Sinkhorn, epsilon {ratio:g} of the mean", bind_transport(x, y, solver=solver)


def gaussians():
    datasets = [blobs(seed, 5000, 512, 100, dtype="f4") for seed in (0, 1)]

    def bind_table(package):
        return partial(package.label_distances, *(package.Embeddings(*each) for each in datasets))

    yield "Label table, 100 x 100", bind_table
    for n, dim in ((50, 384), (2000, 384), (20_000, 384), (500, 2048), (4000, 2048)):
        x, y = (relu_features(seed, n, dim) for seed in (0, 1))
        yield f"Fréchet, {n} x {dim}", bind_function("frechet_distance", x, y)
        if dim == 384 and n <= 2000:
            yield f"KL, {n} x {dim}", bind_function("kl_divergence", x, y)
            yield f"MMD, {n} x {dim}", bind_function("mmd", x, y)


def shapes():
    for n in (50, 500, 2000):
        for name, *problem in sweep.cases(n):
            yield f"{n} rows, {name}", bind_transport(*problem)
        for solver in (("Sinkhorn", 3.0, False), ("Sinkhorn", 3.0), ("GeomLoss", 0.5)):
            yield f"{n} rows, {solver}", bind_transport(*sweep.pair(n, n), solver=solver)


def overlapping():
    for name in OVERLAPPING_SHAPES:
        x, y = draw_overlapping_pair(name)
        yield name, bind_transport((x,), (y,))


def losses():
    def bind_loss(package, name, dim, n):
        labels = torch.arange(n) % (10 if dim == 128 else 3)
        (y,), batches = features(n, dim, 1, 1), itertools.cycle(features(n, dim, 0))
        arguments = {"SinkhornLoss": [y], "OTDDLoss": [labels], "FrechetLoss": []}[name]
        reference = {"SinkhornLoss": None, "OTDDLoss": (y, labels), "FrechetLoss": y}[name]
        loss = getattr(package.nn, name)(reference)
        return lambda: loss(next(batches).clone().requires_grad_(), *arguments).backward()

    for name, (dim, n) in itertools.product(("SinkhornLoss", "OTDDLoss", "FrechetLoss"), SHAPES):
        yield f"{name}, {n} x {dim}", partial(bind_loss, name=name, dim=dim, n=n)


def analyses():
    for n in (50, 500):
        datasets = {seed: blobs(seed, n, 384, 5, dtype="f4")[:2] for seed in range(3)}
        yield f"pairwise, {n} rows", bind_function("pairwise", datasets)
        yield f"rank, {n} rows", bind_function("rank", datasets, datasets[0])
        yield f"explain, {n} rows", bind_function("explain", datasets[0], datasets[1])


def time_alternately(bind, contexts, clock, seconds):
    """Return the minimum time in each context, over at least two calls."""
    calls, times = [], []
    for activate in contexts:
        with activate() as package:
            calls.append(bind(package))
    while len(times) < 2 or (np.sum(times) < seconds and len(times) < 200):
        times.append([])
        for activate, call in zip(contexts, calls, strict=True):
            with activate():
                start = clock()
                call()
                times[-1].append(clock() - start)
    return np.min(times, 0)


def main():
    groups = [engine, gaussians, shapes, overlapping, losses, analyses]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="a directory with an earlier otdist package")
    parser.add_argument("--only", nargs="+", choices=[group.__name__ for group in groups])
    parser.add_argument("--match", default="", help="run only the jobs with this in their name")
    parser.add_argument("--seconds", type=float, default=2.0, help="the time for each short job")
    parser.add_argument("--cpu-time", action="store_true")
    args = parser.parse_args()
    contexts = [partial(contextlib.nullcontext, otdist), Baseline(args.baseline).activate]
    clock = time.process_time if args.cpu_time else time.perf_counter
    print("| job | ms | baseline, ms | ratio |\n|---|--:|--:|--:|")
    for group in groups:
        for name, bind in group() if not args.only or group.__name__ in args.only else ():
            if args.match in name:
                ours, baseline = 1000 * time_alternately(bind, contexts, clock, args.seconds)
                print(
                    f"| {name} | {ours:.4g} | {baseline:.4g} | {ours / baseline:.2f} |", flush=True
                )


if __name__ == "__main__":
    main()
