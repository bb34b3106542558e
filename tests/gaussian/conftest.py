import pytest


@pytest.fixture(params=["eigenvalues", "polar"], autouse=True)
def nuclear_norm_method(request, monkeypatch):
    """Run each test on a CPU with eigenvalues, and again with the GPU's polar iteration."""
    monkeypatch.setattr(
        "otdist._gaussian.nuclear_norm.uses_polar_iteration",
        lambda device: request.param == "polar" or device.type != "cpu",
    )
