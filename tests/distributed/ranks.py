"""Runs one scenario on one rank: `python -m tests.distributed.ranks NAME RANK DIRECTORY`."""

import os
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import otdist
from benchmarks import reference
from benchmarks.problems import blobs
from otdist._backends.torch_backend import TorchBackend
from otdist._runtime.errors import RankError
from otdist.nn import FrechetLoss, FrechetMetric, OTDDLoss, SinkhornLoss
from tests.assertions import assert_bounds_contain, assert_close, assert_near, embed, leaf

A, B = blobs(0, 901, 6, 5, 0.5), blobs(1, 700, 6, 4, 0.5)


def transport(rank, group):
    smallest, rows = TorchBackend.screen, set()
    with mock.patch.object(
        TorchBackend, "screen", lambda s, f, *a: rows.add(len(f)) or smallest(s, f, *a)
    ):
        assert_bounds_contain(otdist.otdd(embed(A), embed(B), group=group), reference.otdd(A, B))
    assert rows == {450 + rank}
    for solver in (otdist.Certified(1e-8), otdist.Sinkhorn(1.0, rtol=1e-6), otdist.GeomLoss(0.5)):
        for n in (901, 1):  # One row leaves a rank with none.
            x = leaf(A.x[:n])
            pair = [
                otdist.otdd(otdist.Embeddings(x, A.y[:n]), embed(B), solver=solver, group=g)
                for g in (group, None)
            ]
            assert_close(pair[0].value, pair[1].value, 1e-5)
            assert_near(*(torch.autograd.grad(each.value, x)[0].flatten() for each in pair), 1e-3)
    for method in ("gaussian", "empirical"):
        table = otdist.label_distances(embed(A), embed(B), label_distance=method, group=group)
        assert_close(table, reference.label_table(A, B, method), 1e-4)
    if rank == 0:  # A group that merely exists is not used.
        otdist.otdd(embed(A), embed(B))


def datasets(rank, group):
    seen = []
    for n in (901, 1):
        actual = otdist.embed(
            (A.x[:n], A.y[:n]), lambda x: seen.append(len(x)) or 2 * x, group=group
        )
        assert_close(actual.features, 2 * A.x[:n], 0)
        assert (actual.labels.tolist(), list(actual.ids)) == (A.y[:n].tolist(), list(range(n)))
    assert sum(seen) == (450, 452)[rank]
    sets = {n: blobs(n, n, 3).x for n in (5000, 4097, 30)}
    for count in (2, 3):  # Two sets make one pair, for two ranks.
        some = dict(list(sets.items())[:count])
        actual = otdist.pairwise(some, metric="frechet", encoder=torch.neg, group=group)
        assert_close(
            actual.values[0, 1:],
            [reference.frechet(sets[5000], x) for x in some.values()][1:],
            1e-8,
        )


def training(rank, group):
    x, y = torch.tensor(A.x[:40]), torch.tensor(A.y[:40])
    for split in (13, 0):
        local = slice(split, None) if rank else slice(split)
        for loss_class in (FrechetLoss, SinkhornLoss, OTDDLoss):
            torch.manual_seed(0)
            model, options = (
                torch.nn.Linear(6, 6).double(),
                {} if loss_class is FrechetLoss else {"rtol": 1e-8},
            )
            labels = [y] if loss_class is OTDDLoss else []
            full = loss_class(embed(B), **options)(model(x), *labels)
            (expected,) = torch.autograd.grad(full, model.weight)
            shared = torch.nn.parallel.DistributedDataParallel(model)
            value = loss_class(embed(B), gather=True, **options)(
                shared(x[local]), *(each[local] for each in labels)
            )
            value.backward()
            assert_close(value, full, 1e-8)
            assert_close(model.weight.grad, expected, 1e-6, 1e-9)
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(6))
        model.add_module("unused", torch.nn.Identity())
        model.unused.metric = metric = FrechetMetric(B.x)
        shared = torch.nn.parallel.DistributedDataParallel(model)
        metric.update(x[local])
        shared(x.float()).sum().backward()  # This broadcasts the buffers of rank 0.
        for _ in range(2):
            assert_close(metric.compute(), reference.frechet(A.x[:40], B.x), 1e-9)


def failures(rank, group):
    def fail(*arguments, **options):
        raise ZeroDivisionError("broken")

    targets = (
        "otdist._backends.torch_backend.TorchBackend.screen",
        "otdist._gaussian.bures._compute_bures_terms",
    )
    cases = [(failing_rank, target) for failing_rank in (0, 1) for target in targets]
    for failing_rank, target in [*cases, (0, "otdist._transport.sparse.search.EdgeSearch.solve")]:
        patch = (
            mock.patch(target, fail)
            if rank == failing_rank
            else mock.MagicMock(__exit__=lambda *_: False)
        )
        with patch, pytest.raises((RankError, ZeroDivisionError), match="broken"):
            otdist.otdd(embed(A), embed(B), group=group)
    with pytest.raises(ValueError, match="NaN"):
        otdist.wasserstein(A.x * (np.nan if rank else 1), B.x, group=group)
    with pytest.raises(ValueError, match="different data"):
        otdist.wasserstein(A.x + rank, B.x, group=group)
    assert otdist.wasserstein(A.x, B.x, group=group).converged
    if rank == 1:
        TorchBackend.screen = lambda *_: os._exit(0)
    with pytest.raises(RankError, match="lost the connection"):
        otdist.wasserstein(A.x, B.x, group=group)


if __name__ == "__main__":
    name, rank, directory = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    dist.init_process_group("gloo", (directory / "store").as_uri(), timedelta(minutes=5), 2, rank)
    with mock.patch("otdist._transport.exact.MAX_STORED_PAIRS", 100_000):
        globals()[name](rank, dist.group.WORLD)
    if name != "failures":
        dist.barrier()
    os._exit(0)
