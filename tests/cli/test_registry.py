"""The metric registry, through the functions and commands that read it."""

import inspect
import json
from typing import Annotated, TypedDict

import numpy as np
import pytest

import otdist
from otdist._metrics.registry import METRICS, SHARED_OPTIONS, Metric, MetricOptions

MEANS = {"a.npy": 0.0, "b.npy": 1.0, "c.npy": 4.0}
SOURCES = {name: name for name in MEANS}


class ExcessOptions(TypedDict, total=False):
    excess_scale: Annotated[float, "Multiplies the excess."]


def compute_excess(a, b, *, excess_scale=1.0):
    """An asymmetric metric: by how much the mean of `a` exceeds that of `b`."""
    x, y = a.get_embeddings("a").features, b.get_embeddings("b").features
    return excess_scale * (x.mean() - y.mean()).clamp_min(0)


@pytest.fixture
def new_metric(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, mean in MEANS.items():
        np.save(name, np.full((8, 2), mean))
    METRICS.append(
        Metric(
            "excess",
            compute_excess,
            "The excess of the mean.",
            requires="rows",
            options=ExcessOptions,
            is_symmetric=False,
            note="scaled by {excess_scale:g}.",
        )
    )
    yield
    METRICS.pop()


def test_functions_accept_a_new_metric(new_metric):
    comparison = otdist.compare_datasets("c.npy", "b.npy", ["excess", "frechet"], excess_scale=2)
    assert [result.value for result in comparison.values()] == pytest.approx([6, 18])
    assert comparison["excess"].floor < 6 and "excess: scaled by 2." in comparison.notes
    matrix = otdist.pairwise(SOURCES, metric="excess")
    assert matrix.values.tolist() == [[0, 0, 0], [1, 0, 0], [4, 3, 0]]
    # An asymmetric metric is averaged over both directions.
    ranking = otdist.rank(SOURCES, "c.npy", metric="excess")
    assert {row.name: row.value for row in ranking} == {"c.npy": 0, "b.npy": 1.5, "a.npy": 2}


def test_commands_accept_a_new_metric(new_metric, run_cli):
    def run_json(*arguments):
        options = "--metric", "excess", "--excess-scale", 2, "--json"
        return json.loads(run_cli(*arguments, *options).stdout)

    assert run_json("compare", "c.npy", "b.npy")["excess"]["value"] == 6
    assert run_json("pairwise", *MEANS)["values"][2] == [8, 6, 0]
    assert [row["value"] for row in run_json("rank", "c.npy", *MEANS)["ranking"]] == [0, 3, 4]
    help_text = run_cli("compare", "--help").stdout
    assert "The excess of the mean." in help_text and "--excess-scale" in help_text


@pytest.mark.parametrize("metric", METRICS, ids=lambda metric: metric.name)
def test_entry_lists_the_options_of_its_function(metric):
    parameters = inspect.signature(metric.load_function()).parameters.keys()
    # The analyses apply `samples` as they read the datasets.
    assert metric.option_types.keys() == parameters - {"a", "b", "samples", *SHARED_OPTIONS}
    assert metric.option_types.items() <= MetricOptions.__annotations__.items()
