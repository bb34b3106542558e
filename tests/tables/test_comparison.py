"""Matching, encoding and scaling of columns across the inputs of a call, and its report."""

import json

import numpy as np
import pytest
import torch

import otdist
from otdist._cli.app import main

pd = pytest.importorskip("pandas")


def create_table(seed, row_count, zones, missing_fraction):
    rng = np.random.default_rng(seed)
    income = rng.normal(50_000, 20_000, row_count)
    income[: int(missing_fraction * row_count)] = np.nan
    columns = {"income": income, "rate": rng.normal(seed, 1, row_count) / 100}
    columns |= {"member": rng.random(row_count) < 0.4, "zone": rng.choice(zones, row_count)}
    return pd.DataFrame(columns | {"label": np.arange(row_count) % 2})


A = create_table(0, 40, ["north", "south"], 0.1)
B = create_table(5, 30, ["south", "airport"], 0.3).iloc[:, ::-1].rename(columns=" {}".format)
C = create_table(1, 20, ["east"], 0).rename(columns=str.upper)


def encode_together(*tables, is_scaled=True):
    """The reference: encode the concatenated tables with pandas, and split them again."""
    pooled = pd.concat([table.rename(columns=lambda c: c.strip().lower()) for table in tables])
    numbers = pooled[["income", "rate", "member"]].astype(float)
    numbers = numbers.fillna(numbers.mean())
    numbers = (numbers - numbers.mean()) / numbers.std(ddof=0) if is_scaled else numbers
    matrix = np.c_[numbers, pooled["income"].isna(), pd.get_dummies(pooled["zone"])]
    return np.split(matrix, np.cumsum(list(map(len, tables)))[:-1])


def compute_frechet(a, b, **options):
    return otdist.compare_datasets(a, b, "frechet", floor=False, **options)["frechet"].value


@pytest.mark.parametrize("form", ["table", "embeddings", "statistics", "t.npz", "t.safetensors"])
@pytest.mark.parametrize("scaling", ["auto", "standard", "none"])
def test_inputs_share_one_encoding_and_scale(tmp_path, form, scaling):
    b = B if form == "table" else otdist.embed(B)
    if form == "statistics":
        b = otdist.Gaussian.fit(b)
    elif "." in form:
        b.save(b := tmp_path / form)
    expected = float(otdist.frechet_distance(*encode_together(A, B, is_scaled=scaling != "none")))
    assert compute_frechet(A, b, feature_scaling=scaling) == pytest.approx(expected, rel=1e-6)


def test_analyses_use_one_scale_for_all_inputs():
    a, b, c = encode_together(A, B, C)
    expected = [float(otdist.frechet_distance(each, c)) for each in (a, b)]
    matrix = otdist.pairwise({"a": A, "b": B, "c": C}, metric="frechet")
    assert matrix.values[:2, 2].tolist() == pytest.approx(expected)
    ranking = otdist.rank({"a": A, "b": B}, C, metric="frechet", correct=False)
    assert [candidate.value for candidate in ranking] == pytest.approx(expected)
    explanation = otdist.explain(A, B, permutations=0)
    assert explanation.frechet == pytest.approx(compute_frechet(A, B))


@pytest.mark.parametrize("distance", [otdist.frechet_distance, otdist.wasserstein, otdist.mmd])
def test_distance_functions_match_columns_and_keep_units(distance):
    expected = float(distance(*encode_together(A, B, is_scaled=False)))
    assert float(distance(A, B)) == pytest.approx(expected, rel=1e-6)
    assert float(distance(otdist.embed(A), otdist.embed(B))) == pytest.approx(expected, rel=1e-6)


def test_embeddings_of_a_data_frame_keep_their_column_names(rng):
    table = pd.DataFrame(rng.normal(size=(20, 3)) + np.array([0, 5, 10]), columns=["u", "v", "w"])
    a, b = (otdist.Embeddings(each, [0, 1] * 10) for each in (table, table[["w", "u", "v"]]))
    assert float(otdist.otdd(a, b)) < 1e-9
    assert float(otdist.frechet_distance(otdist.Gaussian.fit(table), b)) < 1e-9


def test_unit_of_a_column_changes_no_result():
    a, b = (table.rename(columns=str.strip).assign(constant=0.1) for table in (A, B))
    expected = otdist.compare_datasets(a, b)
    actual = otdist.compare_datasets(*(t.assign(income=t.income / 1000 - 7) for t in (a, b)))
    assert expected["frechet"].value > 3  # The shift of 5 deviations in the rate.
    for metric in ("frechet", "otdd"):
        assert actual[metric].value == pytest.approx(expected[metric].value, rel=1e-6)


def test_constant_column_is_not_scaled_by_its_rounding_error():
    assert compute_frechet(A.assign(fee=0.1), A.assign(fee=np.float32(0.1))) < 1e-9


def test_vectors_and_arrays_are_not_rescaled(rng, tmp_path):
    x, y = rng.normal(size=(2, 20, 3)) * [1, 10, 100]
    expected = float(otdist.frechet_distance(x, y))
    np.savetxt(tmp_path / "x.csv", x, delimiter=",")
    numbered = [pd.DataFrame(each).add_prefix("f") for each in (x, y)]
    lists = [pd.DataFrame({"embedding": list(each)}) for each in (x, y)]
    named = pd.DataFrame(y, columns=["u", "v", "w"])
    for pair in ((x, y), numbered, lists, (x, named), (tmp_path / "x.csv", named)):
        assert compute_frechet(*pair) == pytest.approx(expected)
    deviations = np.r_[x, y].std(0)
    expected = float(otdist.frechet_distance(x / deviations, y / deviations))
    assert compute_frechet(x, y, feature_scaling="standard") == pytest.approx(expected)


def test_lacking_columns_are_named():
    other = A.rename(columns={"rate": "height"})
    for compare in (otdist.compare_datasets, otdist.wasserstein):
        with pytest.raises(ValueError, match="b lacks 'rate', and a lacks 'height'"):
            compare(A, other)
    for a in (A, otdist.embed(A)):
        assert compute_frechet(a, other, exclude_columns=["rate", "height"]) < 1e-9
        assert compute_frechet(a, other, column=["zone", "income"]) < 1e-9
    with pytest.raises(ValueError, match="'zone' has the type category in a but number in b"):
        compute_frechet(A, A.assign(zone=1.5))


def test_column_without_values_in_one_table_is_a_difference():
    for name in ("income", "zone"):
        assert compute_frechet(A, A.assign(**{name: None})) > 0.5
    assert compute_frechet(A.assign(note=None), A) < 1e-9


def test_largest_table_decides_the_role_of_a_column(rng):
    large = pd.DataFrame({"u": rng.random(120), "city": [f"c{i % 30}" for i in range(120)]})
    large["email"] = [f"user{i}@example.org" for i in range(120)]
    large["children"] = ["0", "1"] * 50 + ["2+"] * 20
    expected = {"u": "number", "city": "category", "children": "category"}
    for small in (large[:20], large[:6]):
        comparison = otdist.compare_datasets(small, large, floor=False)
        assert comparison.a.used_columns == comparison.b.used_columns == expected


def test_many_categories_are_hashed_alike(rng):
    table = pd.DataFrame({"u": 1.5, "city": [f"c{i % 300}" for i in range(900)]})
    few = table[table.index % 300 < 100]
    assert otdist.embed(table).dim == 257 and otdist.embed(few).dim == 101
    assert compute_frechet(table, table[::-1]) < 1e-9
    assert 0 < compute_frechet(table, few) < compute_frechet(table, few.assign(city="c0"))


def test_encoder_receives_the_same_columns_from_every_table():
    weights = torch.arange(12.0).double().view(6, 2)
    options = {"encoder": lambda rows: rows.cpu() @ weights, "feature_scaling": "none"}
    assert compute_frechet(A, A.iloc[::-1, ::-1], **options) < 1e-3
    a, b = (otdist.embed(table, options["encoder"]) for table in (A, A.iloc[:, ::-1]))
    with pytest.raises(ValueError, match="different orders"):
        otdist.frechet_distance(a, b)
    renamed = otdist.embed(A.replace({"north": "west"}), options["encoder"])
    with pytest.raises(ValueError, match="different columns or categories"):
        otdist.frechet_distance(a, renamed)
    with pytest.raises(ValueError, match="different orders"):
        compute_frechet(otdist.embed(A), A.iloc[:, ::-1], **options)


@pytest.mark.parametrize("command", ["compare", "pairwise", "rank", "explain", "embed"])
def test_command_reports_how_it_read_each_input(tmp_path, capsys, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    A.assign(customer_id=range(40)).to_csv("a.csv", index=False)
    B.to_parquet("b.parquet")
    options = {"embed": ["-o", "a.npz"], "explain": ["b.parquet", "--permutations", "0"]}
    outputs = []
    for extra in ([], ["--json"]):
        with pytest.raises(SystemExit, match="0"):
            main([command, "a.csv", *options.get(command, ["b.parquet"]), *extra])
        outputs.append(capsys.readouterr().out)
    assert "a.csv: 40 rows" in outputs[0] and "labels from column 'label'" in outputs[0]
    assert "'income', 'rate' (number); 'member' (boolean); 'zone' (category)" in outputs[0]
    assert "excluded: 'customer_id' (identifier)" in outputs[0]
    result = json.loads(outputs[1])
    (report,) = (s for s in result.get("sets", [result.get("a", result)]) if s["path"] == "a.csv")
    assert report["excluded_columns"] == {"customer_id": "identifier"}
    assert report["feature_scaling"] == ("none" if command == "embed" else "standard")
