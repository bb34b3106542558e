import pytest
import torch

from otdist._backends import dispatch


@pytest.fixture(autouse=True)
def available_backends(monkeypatch):
    monkeypatch.setattr(dispatch, "_unavailable_backends", set())


@pytest.fixture
def device():
    """With a GPU, Triton compiles its kernels and takes no CPU tensors."""
    return "cuda" if torch.cuda.is_available() else "cpu"
