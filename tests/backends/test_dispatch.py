import subprocess
import sys

import pytest
import torch

import otdist
from benchmarks import reference
from benchmarks.problems import blobs
from otdist._backends import dispatch, torch_backend
from otdist._runtime.context import ExecutionContext
from tests.assertions import assert_bounds_contain, assert_close, leaf


@pytest.mark.parametrize(
    ("device_type", "n", "d", "capability", "expected"),
    [
        ("cpu", 100_000, 3, None, ["TorchBackend"]),
        ("cpu", 100_000, 784, None, ["BfloatBackend", "TorchBackend"]),
        ("cuda", 1000, 784, (9, 0), ["TorchBackend"]),
        ("cuda", 10_000, 784, (9, 0), ["HalfTritonBackend", "TritonBackend", "TorchBackend"]),
        ("cuda", 100_000, 784, (8, 0), ["HalfTritonBackend", "TritonBackend", "TorchBackend"]),
        ("cuda", 10_000, 3, (8, 9), ["TritonBackend", "TorchBackend"]),
        ("cuda", 100_000, 784, (7, 5), ["TorchBackend"]),
        ("cuda", 100_000, 3, (7, 5), ["KeopsBackend"]),
    ],
)
def test_auto_follows_its_rules(device_type, n, d, capability, expected, monkeypatch):
    monkeypatch.setattr(ExecutionContext, "get_storage_bytes", lambda self: 1 << 30)
    monkeypatch.setattr(dispatch, "is_installed", lambda module: True)
    monkeypatch.setattr(dispatch, "has_cpu_bfloat16", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    levels = dispatch.list_precision_levels(n * n, d, ExecutionContext(torch.device(device_type)))
    assert [level.backend_class.__name__ for level in levels][:-2] == expected


def test_a_kernel_that_does_not_compile_falls_back_and_warns_once(device, monkeypatch):
    kernels = pytest.importorskip("otdist._backends.triton_kernels")

    def fail(*arguments, **options):
        raise RuntimeError("ptxas failed")

    for kernel in (kernels.screen, kernels.softmin):
        monkeypatch.setattr(kernel, "run", fail)
    a, b = blobs(0, 200, 20), blobs(1, 190, 20)
    with pytest.warns(otdist.BackendWarning, match="ptxas failed") as caught:
        results = [otdist.wasserstein(a.x, b.x, backend="triton", device=device) for _ in range(2)]
    assert len(caught) == 1
    for actual in results:
        assert actual.backend == "torch"
        assert_bounds_contain(actual, reference.wasserstein(a, b))


def test_out_of_memory_retries_with_smaller_tiles(monkeypatch):
    a, b = blobs(0, 700, 8), blobs(1, 600, 8)
    solver, x = otdist.Sinkhorn(30.0, debias=False), leaf(a.x)
    expected = otdist.wasserstein(x, b.x, solver=solver).value
    expected = expected, torch.autograd.grad(expected, x)[0]
    allocate, limit = torch_backend.allocate, 200_000

    def allocate_within_limit(shape, dtype, device):
        if shape[0] > limit:
            raise torch.OutOfMemoryError("full")
        return allocate(shape, dtype, device)

    monkeypatch.setattr("otdist._runtime.context.CPU_STORAGE_BYTES", 1 << 23)
    monkeypatch.setattr(torch_backend, "allocate", allocate_within_limit)
    actual = otdist.wasserstein(x, b.x, solver=solver).value
    assert_close(actual, expected[0], 1e-5)
    assert_close(torch.autograd.grad(actual, x)[0], expected[1], 0, 1e-5)
    limit = 0
    with pytest.raises(torch.OutOfMemoryError, match="smallest tiles"):
        otdist.wasserstein(x, b.x, solver=solver)


def test_a_named_backend_that_cannot_run_is_an_error(monkeypatch):
    x = torch.eye(3)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        otdist.wasserstein(x, x, backend="triton")
    monkeypatch.setattr("otdist._runtime.imports.is_installed", lambda module: False)
    with pytest.raises(ImportError, match=r"pip install 'otdist\[keops\]'"):
        otdist.wasserstein(x, x, backend="keops")


def test_the_default_loads_no_compiler_and_prints_nothing():
    code = (
        "import sys, torch, otdist; x = torch.rand(1800, 12); otdist.wasserstein(x, x + 1);"
        "assert not {'pykeops', 'otdist._backends.triton_kernels'} & set(sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
