"""Forward plus backward of each loss beside its peers, on a new batch at every step."""

import itertools
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import otdist
from benchmarks import peers, reference
from benchmarks.measuring import cheapest_within, command_line, measure, record
from benchmarks.problems import relu_features
from otdist.nn import FrechetLoss, OTDDLoss, SinkhornLoss

SHAPES = list(itertools.product((128, 2048), (128, 512, 2048)))
WAITING = ("_local_scalar_dense", "nonzero", "unique", "bincount", "_linalg_eigh", "_linalg_svd")


class Counting(TorchDispatchMode):
    """Operations that would each launch a kernel on a GPU, and those that would wait for it."""

    def __init__(self):
        super().__init__()
        self.launches = self.waits = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.launches += not function.is_view
        self.waits += any(name in str(function) for name in WAITING)
        return function(*args, **(kwargs or {}))


def counted(run, work):
    mode, tolist = Counting(), torch.Tensor.tolist

    def listing(tensor):
        mode.waits += 1
        return tolist(tensor)

    with mock.patch.object(torch.Tensor, "tolist", listing), mode:
        work()
    run.name += f" ({mode.launches} launches, {mode.waits} waits)"
    return run


def stepper(loss, batches):
    """Steps through the batches, and returns the value on the first one."""
    stream, first = itertools.cycle(batches), []

    def step():
        x, *labels = next(stream)
        value = loss(x.clone().requires_grad_(), *labels)
        value.backward()
        first.append(value.item())
        return first[0]

    return step


def timed(name, loss, batches, exact, count=False):
    step = stepper(loss, batches)
    run = measure(name, step, exact, time_budget_seconds=1.5, repeats=30)
    return counted(run, step) if count else run


def features(n, d, seed, count=4):
    return torch.from_numpy(relu_features(seed, count * n, d)).split(n)


def sinkhorn(_):
    from geomloss import SamplesLoss

    for d, n in SHAPES:
        batches, (y,) = [(x,) for x in features(n, d, 0)], features(n, d, 1, 1)
        x, epsilon = batches[0][0], 0.1 * float(y.double().var(0, correction=0).sum())
        mass = np.full(n, 1 / n)
        terms = [
            reference.entropic_by_scaling(
                reference.cost_matrix(u.numpy(), v.numpy()), mass, mass, epsilon
            )
            for u, v in ((x, y), (x, x), (y, y))
        ]
        exact = terms[0] - (terms[1] + terms[2]) / 2
        small = d == n == 128
        # Neither side is given as fixed, since GeomLoss has no way to be told.
        ours = timed("otdist", partial(SinkhornLoss(), other=y), batches, exact, small)
        default = timed("GeomLoss, default call", partial(SamplesLoss(), y), batches, None, small)
        entropic = partial(peers.geomloss_entropic, y=y, epsilon=epsilon, debias=True)
        schedules = [
            (f"scaling {scaling}", stepper(partial(entropic, scaling=scaling), batches))
            for scaling in (0.1, 0.5, 0.7, 0.9, 0.95, 0.99)
        ]
        matched = cheapest_within("GeomLoss", schedules, exact, max(ours.error, 1e-4), 2)
        yield record(f"SinkhornLoss, {n} x {d}", ours, [matched, default])


def frechet(_):
    for d, n in SHAPES:
        batches, (y,) = [(x,) for x in features(n, d, 0)], features(5000, d, 1, 1)
        exact, small = reference.frechet(batches[0][0].numpy(), y.numpy()), d == n == 128
        ours = timed("otdist", FrechetLoss(y), batches, exact, small)
        peer = timed("autograd through eigvalsh", peers.eigh_frechet_loss(y), batches, exact, small)
        yield record(f"FrechetLoss, {n} x {d}", ours, [peer])


def otdd(_):
    for d, n in SHAPES:
        classes = 10 if d == 128 else 3  # The peer takes over a second for each pair at d = 2,048.
        labels = torch.arange(n) % classes
        centers = 0.3 * torch.randn(classes, d, generator=torch.Generator().manual_seed(0))[labels]
        batches = [(x + centers, labels) for x in features(n, d, 0)]
        fixed = features(n, d, 1, 1)[0] + centers, labels
        epsilon = 0.1 * float(fixed[0].double().var(0, correction=0).sum())
        sides = otdist.Embeddings(*batches[0]), otdist.Embeddings(*fixed)
        exact = float(otdist.otdd(*sides, solver=otdist.Sinkhorn(epsilon, rtol=1e-5)))
        ours = timed("otdist", OTDDLoss(fixed), batches, exact, d == n == 128)
        peer = partial(
            peers.dense_otdd, right=fixed, epsilon=epsilon, right_table=peers.spectral_table(fixed)
        )
        other = timed(
            "roots + GeomLoss", lambda *batch, peer=peer: peer(batch), batches, exact, d == n == 128
        )
        yield record(f"OTDDLoss, {n} x {d}, {classes} classes", ours, [other])


def memory(_):
    """The peak over steps 200 to 2,000, above what the process held at step 200."""
    batches, (y,) = features(128, 128, 0), features(512, 128, 1, 1)
    labels = torch.arange(512) % 4
    for loss in (FrechetLoss(y), SinkhornLoss(y), OTDDLoss((y, labels))):
        extra = (labels[:128],) if isinstance(loss, OTDDLoss) else ()
        step = stepper(loss, [(x, *extra) for x in batches])
        for _ in range(200):
            step()
        run = measure("otdist", lambda step=step: sum(step() for _ in range(1800)), repeats=1)
        yield record(f"{type(loss).__name__}, 1,800 more steps", run)


if __name__ == "__main__":
    command_line(__doc__, [sinkhorn, frechet, otdd, memory])
