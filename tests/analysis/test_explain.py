import json
from html.parser import HTMLParser

import numpy as np
import pytest

import otdist
from benchmarks import reference
from benchmarks.problems import blobs
from tests.assertions import assert_close, embed

NAMES = np.array(["<script>alert(1)</script>", "$x$", "=1+1"])


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources = [], "", []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_terms_crossed_classes_and_outliers_match_references(device):
    a, b = blobs(0, 90, 4, gap=4), blobs(1, 80, 4, gap=4, shift=1)
    a.x[17] += 30
    weights = np.r_[0, np.ones(89)]
    data_a, data_b = a._replace(y=NAMES[a.y], w=weights), b._replace(y=NAMES[[1, 0, 2]][b.y])
    result = otdist.explain(
        embed(data_a), embed(data_b), label_weight=2, permutations=19, device=device
    )
    assert_close(result.value, reference.otdd(data_a, data_b, label_weight=2), 1e-6)
    assert_close(
        result.mean_share * result.frechet, np.square(a.x[1:].mean(0) - b.x.mean(0)).sum(), 1e-9
    )
    plan = (
        otdist.otdd(embed(data_a), embed(data_b), label_weight=2).plan.to_dense().cpu().numpy()[1:]
    )
    assert_close(
        result.feature_share * result.value,
        (plan * reference.cost_matrix(data_a, data_b)).sum(),
        1e-6,
    )
    assert_close(result.proportions_b, np.unique(data_b.y, return_counts=True)[1] / 80, 1e-9)
    assert {crossing[:2] for crossing in result.crossed} == {
        (NAMES[0], NAMES[1]),
        (NAMES[1], NAMES[0]),
    }
    assert (result.outliers_a[0].id, result.outliers_a[0].label) == (17, data_a.y[17])
    assert json.loads(json.dumps(result.to_dict()))["rows"] == [89, 80]


@pytest.mark.parametrize("p", [1, 2])
def test_outlier_costs_and_flows_match_the_plan_with_a_zero_weight_class(p, rng):
    a, b = blobs(0, 45, 4), blobs(1, 40, 4)
    a = a._replace(w=rng.uniform(1, 2, 45) * (a.y != 1))
    result = otdist.explain(embed(a), embed(b), p=p, outliers=99, permutations=0)
    plan = otdist.otdd(embed(a), embed(b), p=p).plan.to_dense().cpu().numpy()
    costs = (plan * np.linalg.norm(a.x[:, None] - b.x, axis=2) ** p).sum(1)
    expected = {row: costs[row] / plan[row].sum() for row in np.flatnonzero(a.w)}
    assert {row.id: row.cost for row in result.outliers_a} == pytest.approx(expected)
    assert_close(result.flows, np.eye(3)[a.y].T[[0, 2]] @ plan @ np.eye(3)[b.y], 1e-9, 1e-15)


def test_p_values_and_floors_separate_shift_from_sampling_noise():
    def explain_shift(seed, shift):
        a, b = blobs(2 * seed, 60, 3, gap=0.7), blobs(2 * seed + 1, 40, 3, gap=0.7, shift=shift)
        return otdist.explain(embed(a), embed(b._replace(y=2 - b.y)), permutations=19)

    same, shifted = [explain_shift(seed, 0) for seed in range(12)], explain_shift(0, 2)
    for p_values in (
        [each.p_value for each in same],
        [each.frechet_chance.p_value for each in same],
    ):
        assert 0.3 < np.mean(p_values) < 0.8
    assert 0.7 < np.mean([each.value / each.floor for each in same]) < 1.3
    assert shifted.p_value == shifted.frechet_chance.p_value == 0.05
    assert shifted.value > 2 * shifted.floor


def test_html_is_self_contained_and_escapes_text(tmp_path, rng):
    def create_dataset():
        return [f"<img src=x> {i}" for i in range(30)], list(NAMES) * 10

    result = otdist.explain(
        create_dataset(),
        create_dataset(),
        encoder=lambda t: rng.normal(size=(len(t), 2)),
        permutations=0,
    )
    result.save_html(tmp_path / "page.html")
    page = ParsedPage(tmp_path / "page.html")
    assert not {"script", "img", "link"} & set(page.tags)
    assert all(text in page.text for text in (*NAMES, f"<img src=x> {result.outliers_a[0].id}"))


def test_unlabeled_images_get_thumbnails(tmp_path, photos):
    result = otdist.explain(
        photos[:20], photos[20:] / 255, encoder="pixels", size=4, outliers=3, permutations=1
    )
    assert (result.metric, result.flows) == ("wasserstein", None)
    result.save_html(tmp_path / "page.html")
    assert [source[:15] for source in ParsedPage(tmp_path / "page.html").sources] == [
        "data:image/png;"
    ] * 6
    with pytest.raises(ValueError, match="Certified"):
        otdist.explain(photos, photos, solver=otdist.Sinkhorn(1))
