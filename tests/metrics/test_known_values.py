import json

import pytest

import otdist
from benchmarks.datasets import read_images
from tests.assertions import assert_close, embed


def read_known_values(shared):
    return json.loads((shared / "known-values.json").read_text())


def read_inputs(shared, case, device):
    return [embed(read_images(shared / "data" / case[s], case[f"{s}_rows"]), device) for s in "ab"]


@pytest.mark.parametrize("index", range(3))
def test_known_values(shared, index, device, route):
    case = read_known_values(shared)["cases"][index]
    a, b = read_inputs(shared, case, device)
    assert_close(otdist.frechet_distance(a, b), case["frechet"], 1e-7)
    results = {"wasserstein": otdist.wasserstein(a, b), "otdd_gaussian_p1": otdist.otdd(a, b, p=1)}
    for method in ("means", "diagonal", "gaussian", "empirical"):
        results[f"otdd_{method}"] = otdist.otdd(a, b, label_distance=method)
    if (name := "otdd_gaussian_sinkhorn_epsilon_20") in case:
        results[name] = otdist.otdd(a, b, solver=otdist.Sinkhorn(20))
    for name, result in results.items():
        assert result.converged, name
        # The known values have eight digits.
        assert result.lower * (1 - 1e-7) <= case[name] <= result.upper * (1 + 1e-7), name


def test_matches_microsoft_otdd_with_its_settings(shared, device):
    case = read_known_values(shared)["microsoft_otdd"]
    solver = otdist.GeomLoss(blur=(2 * 0.1) ** 0.5)
    result = otdist.otdd(*read_inputs(shared, case, device), correction=1, solver=solver)
    assert_close(result.value / 2, case["value"], 1e-3)
