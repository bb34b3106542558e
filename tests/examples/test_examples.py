"""The example scripts at reduced size, and the Python blocks in the docs."""

import re
import runpy
import sys

import pytest

from tests.conftest import ROOT
from tests.distributed.test_two_ranks import torchrun

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def find_numbers(pattern, text):
    return [float(match) for match in re.findall(pattern, text)]


def test_domain_adaptation_improves_accuracy(run_example):
    plain, adapted = find_numbers(
        r": ([\d.]+) ±", run_example("domain_adaptation.py", "--steps", 80)
    )
    assert adapted > plain


def test_logged_metric_decreases():
    values = find_numbers(
        r"Fréchet ([\d.]+)", torchrun(ROOT / "examples" / "logged_metric.py").stdout
    )
    assert len(values) == 5 and values[-1] < values[0]


def test_dataset_flow_converges(run_example, tmp_path):
    pytest.importorskip("matplotlib")
    values = find_numbers(r"OTDD (\S+)", run_example("dataset_flow.py", tmp_path / "flow.png"))
    assert values == sorted(values, reverse=True) and values[-1] < values[0] / 100
    assert (tmp_path / "flow.png").stat().st_size > 10_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_in_docs_run(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), namespace)
    assert "otdist" in namespace
