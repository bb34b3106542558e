import numpy as np
import pytest
import torch

import otdist
from otdist._backends.dispatch import PrecisionLevel
from otdist._backends.torch_backend import DifferenceBackend
from otdist._data.measure import Measure, center_measures
from otdist._runtime.context import ExecutionContext, choose_device
from otdist._runtime.imports import is_installed
from otdist._transport.costs.streamed import StreamedCost


def embed(data, device="cpu"):
    return otdist.Embeddings(*data).to(device)


def assert_bounds_contain(result, exact, rtol=1e-3):
    """The bounds are closed and hold `exact`, within the reference's rounding error."""
    assert result.converged
    assert result.lower <= exact + 1e-10 * abs(exact)
    assert result.upper >= exact - 1e-10 * abs(exact)
    assert result.upper - result.lower <= rtol * abs(result.upper)
    assert result.lower <= float(result) <= result.upper


def assert_close(actual, expected, rtol, atol=0.0):
    actual, expected = (
        v.detach().cpu().double().numpy() if isinstance(v, torch.Tensor) else v
        for v in (actual, expected)
    )
    np.testing.assert_allclose(actual, expected, rtol, atol, equal_nan=False)


def leaf(array, device="cpu"):
    return torch.tensor(array, device=device, requires_grad=True)


def assert_near(actual, expected, rtol):
    """Each row is within `rtol` of the expected row's length."""
    actual, expected = (torch.as_tensor(v).detach().cpu().double() for v in (actual, expected))
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max() <= rtol


def create_cost(a, b, p=2, table=None, device="cpu"):
    context = ExecutionContext(choose_device(device))
    measures = [
        Measure.from_embeddings(embed(data), context.device, use_labels=True) for data in (a, b)
    ]
    return StreamedCost(*center_measures(*measures, context), p, context, table)


def skip_without_backend(name):
    if name != "torch" and not is_installed({"keops": "pykeops"}.get(name, name)):
        pytest.skip(f"{name} is not installed")


def use_only_backend(backend_class, monkeypatch):
    skip_without_backend(backend_class.name)
    dtype = torch.float64 if backend_class is DifferenceBackend else torch.float32
    levels = [PrecisionLevel(backend_class, dtype)]
    monkeypatch.setattr("otdist._backends.dispatch.list_precision_levels", lambda *_: levels)
