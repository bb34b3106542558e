import copy
import gc

import numpy as np
import pytest
import torch

import otdist
from benchmarks import reference
from benchmarks.problems import blobs
from benchmarks.reference import Data
from otdist.nn import FrechetLoss, OTDDLoss, SinkhornLoss
from tests.assertions import assert_close, assert_near, embed, leaf

LOSS_CLASSES = [FrechetLoss, SinkhornLoss, OTDDLoss]


def call(loss, *datasets):
    """Each dataset is features and labels, and only OTDD is given the labels."""
    return loss(*(part for data in datasets for part in data[: 1 + isinstance(loss, OTDDLoss)]))


def exact(loss_class, a, b, epsilon, p=2, debias=True):
    if loss_class is FrechetLoss:
        return reference.frechet(a, b)
    return reference.sinkhorn(
        a, b, epsilon, debias, p, "gaussian" if loss_class is OTDDLoss else None
    )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-6, 0), (1e6, 0), (1, 1e4)])
@pytest.mark.parametrize("loss_class", LOSS_CLASSES)
def test_both_forms_equal_the_reference_at_the_default_epsilon(
    loss_class, scale, offset, dtype, device
):
    a, b = (
        s._replace(x=(s.x * scale + offset).astype(dtype))
        for s in (blobs(0, 40, 6), blobs(1, 70, 6))
    )
    expected = exact(loss_class, a, b, 0.1 * b.x.astype("f8").var(0).sum())
    x, y, z = (leaf(data.x, device) for data in (a, a, b))
    fixed, free = (
        call(loss_class(embed(b)).to(device), (x, a.y)),
        call(loss_class(), (y, a.y), (z, b.y)),
    )
    assert fixed.dtype == x.dtype
    assert_close(torch.stack([fixed, free]), expected, 1e-3)
    (fixed + free).backward()
    assert_near(x.grad.flatten(), y.grad.flatten(), 2e-2)
    assert z.grad.abs().sum() > 0


@pytest.mark.parametrize("ratio", [1e-5, 1e-3, 0.1, 100])
@pytest.mark.parametrize(("p", "debias"), [(2, True), (2, False), (1, True)])
@pytest.mark.parametrize("loss_class", LOSS_CLASSES[1:])
def test_any_epsilon_with_weights_and_warm_starts(loss_class, p, debias, ratio, rng, device):
    b = blobs(1, 50, 4, dtype="f4")._replace(w=rng.integers(0, 4, 50))
    epsilon = ratio * reference.cost_matrix(b, b, p).mean()
    loss = loss_class(embed(b), epsilon=epsilon, p=p, debias=debias)
    for seed, shift in ((2, 0), (3, 30), (4, 0)):
        a = blobs(seed, 30, 4, shift=shift, dtype="f4")
        actual = call(loss, (leaf(a.x, device), a.y))
        assert_close(actual, exact(loss_class, a, b, epsilon, p, debias), 1e-3, 1e-6 * epsilon)


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("p", [2, 1])
@pytest.mark.parametrize("loss_class", LOSS_CLASSES)
def test_gradcheck_on_both_inputs(loss_class, p, stored, device, monkeypatch):
    if not stored:
        monkeypatch.setattr("otdist._nn.divergence._fits_storage", lambda *_: False)
        monkeypatch.setattr("otdist._gaussian.bures._MAX_STORED_CHUNKS", 0)
    a, b = blobs(0, 7, 5, 2, 0.3), blobs(1, 9, 5, 2, 0.3)
    loss = loss_class() if loss_class is FrechetLoss else loss_class(epsilon=2.0, p=p, rtol=1e-9)
    datasets = leaf(a.x, device), leaf(b.x, device)
    check = {"eps": 1e-4, "atol": 1e-5, "fast_mode": True, "nondet_tol": 1e-9}
    assert torch.autograd.gradcheck(lambda x, y: call(loss, (x, a.y), (y, b.y)), datasets, **check)


def test_the_default_epsilon_carries_no_gradient():
    x, y = leaf(blobs(0, 20, 3).x), leaf(blobs(1, 30, 3).x)
    epsilon = 0.1 * y.detach().var(0, correction=0).sum().item()
    gradients = [
        torch.autograd.grad(SinkhornLoss(epsilon=e, rtol=1e-9)(x, y), y)[0] for e in (None, epsilon)
    ]
    assert_close(*gradients, 0, 1e-8)


@pytest.mark.parametrize("stored", [True, False])
def test_leading_dimensions(rng, stored, device, monkeypatch):
    if not stored:
        monkeypatch.setattr("otdist._nn.divergence._fits_storage", lambda *_: False)
    x, y = (
        leaf(rng.normal(size=(2, 3, 10, 4)), device),
        leaf(rng.normal(size=(3, 12, 4)) * [[[1]], [[2]], [[3]]], device),
    )
    weights = x.new_tensor(rng.normal(size=(2, 3)))
    batched = SinkhornLoss(rtol=1e-8)(x, y)
    separate = torch.stack(
        [SinkhornLoss(rtol=1e-8)(u, v) for row in x for u, v in zip(row, y, strict=True)]
    ).view(2, 3)
    assert_close(batched, separate, 1e-7)
    for pair in zip(
        *(torch.autograd.grad((v * weights).sum(), (x, y)) for v in (batched, separate)),
        strict=True,
    ):
        assert_close(*pair, 0, 1e-6)
    assert_close(SinkhornLoss(y[0], rtol=1e-8)(x)[:, 0], separate[:, 0], 1e-7)


DEGENERATE = {
    "identical": lambda a: (a, a),
    "identity covariances": lambda a: (Data(np.r_[np.eye(8), -np.eye(8)], [0] * 16),) * 2,
    "one row of a class, others missing": lambda a: (Data(a.x[:3], [0, 0, 7]), a),
    "one repeated point": lambda a: (a, Data(np.ones((4, 8)), [0] * 4)),
    "a collapsed batch": lambda a: (Data(np.ones((4, 8)), [0, 0, 1, 1]), a),
}


@pytest.mark.parametrize("case", DEGENERATE)
@pytest.mark.parametrize("loss_class", LOSS_CLASSES)
def test_degenerate_batches(loss_class, case, device):
    a, b = DEGENERATE[case](blobs(0, 20, 8))
    x, y = (leaf(data.x.astype("f4"), device) for data in (a, b))
    value = call(loss_class(), (x, a.y), (y, b.y))
    assert_close(value, exact(loss_class, a, b, 0.1 * b.x.var(0).sum() or 1), 1e-3, 1e-6)
    assert all(g.isfinite().all() for g in torch.autograd.grad(value, (x, y)))


@pytest.mark.parametrize("loss_class", LOSS_CLASSES)
def test_modes_and_module_conversions_change_nothing(loss_class, device):
    a, b = blobs(0, 40, 16, dtype="f4"), blobs(1, 90, 16, dtype="f4")
    x = leaf(a.x, device)
    loss = loss_class(embed(b)).to(device).half()
    with torch.inference_mode():  # Frameworks validate before they train.
        first = call(loss, (x, a.y))
    with torch.autocast(device, torch.bfloat16):
        value = call(copy.deepcopy(loss), (x, a.y))
        low = call(loss, (x.bfloat16(), a.y))
    (value + low).backward()
    assert x.grad.isfinite().all() and low.dtype == torch.float32
    assert_close(torch.stack([first, value]), call(loss_class(embed(b)), (x, a.y)).item(), 2e-3)
    if device == "cpu":
        with torch.device("meta"):
            call(loss_class(embed(b)), (x, a.y)).backward()


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo hides it, unless it is an error.
@pytest.mark.parametrize("loss_class", LOSS_CLASSES)
def test_inside_a_compiled_step(loss_class):
    a, b = blobs(0, 30, 4, dtype="f4"), blobs(1, 40, 4, dtype="f4")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)

    def step(loss, x, y):
        return 2 * call(loss, (model(x).tanh(), y))

    inputs = torch.tensor(a.x), torch.tensor(a.y)
    steps = step, torch.compile(step, backend="aot_eager")
    # Each has a loss of its own, since a second call would start from the first one's potentials.
    values = (each(loss_class(embed(b)), *inputs) for each in steps)
    eager, compiled = (torch.autograd.grad(value, model.weight)[0] for value in values)
    assert_near(compiled.flatten(), eager.flatten(), 1e-5)


@pytest.mark.parametrize("loss_class", LOSS_CLASSES)
def test_reference_is_cached_and_tensor_count_is_constant(loss_class, monkeypatch):
    a, b = blobs(0, 12, 3), blobs(1, 500, 3)
    loss, x = loss_class(embed(b)), leaf(a.x)

    def tensors_after(steps):
        for _ in range(steps):
            call(loss, (x, a.y)).backward()
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    before = tensors_after(3)
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        tensors_after(1)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert [500, 500] not in shapes
    assert tensors_after(40) == before


def test_a_queue_gives_the_value_and_gradient_of_the_larger_sample():
    a, b = blobs(0, 50, 4), blobs(1, 60, 4)
    loss = FrechetLoss(b.x, queue=25)
    for start in range(0, 40, 10):
        loss(torch.tensor(a.x[start : start + 10]))
    loss.eval()(torch.tensor(b.x))
    x, full = leaf(a.x[40:]), leaf(a.x[15:])
    value = loss(x)
    (value + otdist.frechet_distance(full, b.x)).backward()
    assert_close(value, reference.frechet(a.x[15:], b.x), 1e-9)
    assert_close(x.grad, full.grad[-10:], 1e-7)


@pytest.mark.parametrize("loss_class", LOSS_CLASSES)
def test_bad_batches(loss_class):
    a = blobs(0, 10, 4)
    x, loss = torch.tensor(a.x), loss_class(embed(a))
    for features, message in (
        (x / 0, "infinity in row 0"),
        (x[:, :3], "3 columns"),
        (x[:0], "no rows"),
    ):
        with pytest.raises(ValueError, match=message):
            call(loss, (features, a.y))
    with pytest.raises(ValueError, match="reference or a second batch"):
        call(loss_class(), (x, a.y))


def test_a_flow_descends_and_keeps_its_labels():
    a, b = blobs(0, 60, 2), blobs(1, 60, 2, shift=5)
    source = embed(a._replace(y=np.array(list("pqr"))[a.y]))
    values = [
        reference.otdd(a._replace(x=otdist.nn.flow(source, embed(b), steps=k).features.numpy()), b)
        for k in (0, 3, 20)
    ]
    assert values[0] > 5 * values[1] > 25 * values[2]
    assert (otdist.nn.flow(source, embed(b), steps=1).labels == source.labels).all()
    assert_close(source.features, blobs(0, 60, 2).x, 0)


def test_a_retained_loss_holds_no_gradient_after_backward():
    x, loss = leaf(blobs(0, 23, 7).x), SinkhornLoss(blobs(1, 30, 7).x)
    values = [loss(x) for _ in range(3)]
    sum(values).backward()
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    assert {id(each) for each in tensors if each.shape == x.shape} <= {id(x), id(x.grad)}
