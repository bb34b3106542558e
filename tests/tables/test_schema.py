"""Column types, identifiers and labels, which are the same for every source of a table."""

import io
import pickle
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import otdist
from otdist import Embeddings
from otdist._embedding.options import EmbeddingOptions
from otdist._embedding.pipeline import Pipeline
from tests.assertions import assert_close

pd = pytest.importorskip("pandas")

TABLE = pd.DataFrame(
    {
        "customer_id": [7, 8, 9, 10],
        "fare": [1.5, None, 2.5, 8.0],
        "member": [True, False, False, True],
        "zone": ["north", "South", None, "south "],
        "day": pd.to_datetime(["1970-01-02", "1970-01-03", "1970-01-05", "1970-02-01"]),
        "label": ["cat", "Cat", "cat ", "dog"],
    }
)
# fare, its missing indicator, member, three zones of which the first is missing, and day.
FEATURES = [
    [1.5, 0, 1, 0, 1, 0, 1],
    [4.0, 1, 0, 0, 0, 1, 2],
    [2.5, 0, 0, 1, 0, 0, 4],
    [8.0, 0, 1, 0, 0, 1, 31],
]


def write_file(name, method, **options):
    def write(table, directory):
        getattr(table, method)(directory / name, **options)
        return directory / name

    return write


def write_shards(table, directory):
    table[:1].to_parquet(directory / "train-0.parquet")
    table[1:].iloc[:, ::-1].to_parquet(directory / "train-1.parquet")
    return directory


def write_archive(table, directory):
    with zipfile.ZipFile(directory / "t.zip", "w") as archive:
        archive.writestr("data/0.parquet", table.to_parquet())
    return directory / "t.zip"


def create_hub_dataset(table, directory=None):
    return pytest.importorskip("datasets").Dataset.from_pandas(table)


SOURCES = {
    "pandas": lambda table, directory: table,
    "polars": lambda table, directory: pytest.importorskip("polars").from_pandas(table),
    "csv": write_file("t.csv", "to_csv", index=False),
    "german csv": write_file("t.csv", "to_csv", index=False, sep=";", decimal=",", na_rep="NA"),
    "tsv": write_file("t.tsv.gz", "to_csv", index=False, sep="\t"),
    "jsonl": write_file("t.jsonl", "to_json", orient="records", lines=True, date_format="iso"),
    "parquet": write_file("t.parquet", "to_parquet"),
    "shards": write_shards,
    "archive": write_archive,
    "hub": create_hub_dataset,
    "hub stream": lambda table, directory: create_hub_dataset(table).to_iterable_dataset(),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_of_a_table_agrees(tmp_path, source):
    actual = otdist.embed(SOURCES[source](TABLE, tmp_path))
    assert actual.features.tolist() == FEATURES
    assert list(actual.labels) == ["cat", "cat", "cat", "dog"]
    assert actual.report == {
        "label_source": "column 'label'",
        "used_columns": {"fare": "number", "member": "boolean", "zone": "category", "day": "date"},
        "excluded_columns": {"customer_id": "identifier"},
    }


def test_series_and_pairs_are_sources():
    table = pd.DataFrame({"text": [f"line {i}" for i in range(12)], "label": list("abc") * 4})[8:]
    for source in (table, table["text"], (table["text"], table["label"])):
        actual = otdist.embed(source, lambda texts: np.array([[len(text)] for text in texts]))
        assert actual.features[:, 0].tolist() == [6, 6, 7, 7]
    actual = otdist.embed((TABLE.drop(columns="label"), [0, 1, 0, 1]))
    assert (actual.features.tolist(), actual.classes) == (FEATURES, (0, 1))
    assert otdist.embed([{"u": 1, "v": "a"}, {"u": 2, "v": "b"}]).features.tolist() == [
        [1, 1, 0],
        [2, 0, 1],
    ]


@pytest.mark.parametrize(
    ("name", "values", "is_identifier"),
    [
        ("customer_id", np.arange(40) // 2, True),
        ("PassengerId", range(1000, 1040), True),
        ("USERID", range(40), True),
        ("RowNumber", range(40), True),
        ("order no", range(40), True),
        ("email", [f"user{i}@example.org" for i in range(40)], True),
        ("Name", [f"Smith{i}, Mr. John Harris" for i in range(40)], True),
        ("ticket", [f"A/5 {i}" if i % 4 == 0 else str(i) for i in range(40)], True),
        ("listingid", range(40), True),
        ("madrid", np.arange(40) % 9 + 2, False),
        ("amount_paid", range(1000, 1040), False),
        ("uv_index", np.arange(40) % 9 + 2, False),
        ("age", np.arange(40) // 4 + 20, False),
        ("dependents", ["0", "1", "2", "3+"] * 10, False),
        ("body", ["sedan", "van"] * 20, False),
    ],
)
def test_identifier_is_excluded_unless_selected(rng, name, values, is_identifier):
    table = pd.DataFrame({name: values, "u": rng.random(40), "v": rng.random(40)})
    expected = {name: "identifier"} if is_identifier else {}
    assert otdist.embed(table).report["excluded_columns"] == expected
    selected = otdist.embed(table, lambda items: np.ones((len(items), 1)), column=name)
    assert list(selected.report["used_columns"]) == [name]


def test_long_columns_of_distinct_strings_keep_their_types():
    rows = range(12_000)
    table = pd.DataFrame({"token": [f"x{i}" for i in rows], "mass": [f"{i} kg" for i in rows]})
    table["time"] = pd.date_range("2024-01-01", periods=len(rows), freq="min").strftime("%FT%TZ")
    table["city"] = [f"c{i % 200}" for i in rows]
    report = otdist.embed(table).report
    assert report["used_columns"] == {"mass": "number", "time": "date", "city": "category"}
    assert report["excluded_columns"] == {"token": "identifier"}


@pytest.mark.parametrize(
    ("target", "classes", "reason"),
    [
        (np.linspace(0, 1, 40), None, "real-valued target"),
        (np.arange(40) * 1000, None, "real-valued target"),
        (-1, None, "withheld labels"),
        (-100, None, "withheld labels"),
        (None, None, "withheld labels"),
        ([-1, 1] * 20, (-1, 1), None),
        ([0.5, 1.5] * 20, ("0.5", "1.5"), None),
        (np.arange(40) * 1.0, tuple(range(40)), None),
    ],
)
def test_target_is_classes_only_if_categorical(rng, target, classes, reason):
    actual = otdist.embed(pd.DataFrame({"u": rng.random(40), "v": 0.5, "target": target}))
    assert (actual.dim, actual.classes) == (2, classes)
    assert actual.report["excluded_columns"].get("target") == reason


def test_label_rules_apply_to_a_dataset_and_not_to_a_batch(rng, tmp_path):
    x = rng.normal(size=(8, 2))
    assert Embeddings(x, [-1] * 8).labels is None
    assert Embeddings(x, ["Dog", "dog", " dog", "cat"] * 2).classes == ("cat", "dog")
    for labels, classes in (([-1] * 4 + [1] * 4, (-1, 1)), (["Ox"] * 2 + ["ox"] * 6, ("ox",))):
        assert otdist.embed((x, labels), torch.clone, batch_size=2).classes == classes
    withheld = [(x[:4], np.full(4, -1)), (x[4:], np.full(4, -1))]
    assert list(otdist.compare_datasets((x, [0, 1] * 4), withheld)) == ["frechet"]


def test_ignore_index_is_never_a_class(rng):
    x, labels = torch.tensor(rng.normal(size=(8, 2))), torch.tensor([0, 1, -100, 1] * 2)
    with pytest.raises(ValueError, match="2 rows have the label -100"):
        otdist.otdd(Embeddings(x, labels), Embeddings(x, labels))
    with pytest.raises(ValueError, match="2 rows have the label -100"):
        otdist.nn.OTDDLoss()(x, labels, x, labels)
    with pytest.raises(ValueError, match="2 rows have the label -100"):
        otdist.embed((x, labels), torch.clone)
    masked = Embeddings(x, labels, labels != -100)
    assert otdist.otdd(masked, masked).classes_a == (0, 1)


def encode_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("storage", ["paths", "structs", "bytes"])
def test_image_column_is_read_as_images(photos, tmp_path, storage):
    images = [photos[0, ..., 0], *photos[1:4]]  # The first is grayscale.
    (tmp_path / "img").mkdir()
    for index, pixels in enumerate(images):
        (tmp_path / "img" / f"{index}.png").write_bytes(encode_png(pixels))
    cells = {
        "paths": [f"img/{index}.png" for index in range(4)],
        "structs": [{"bytes": encode_png(pixels), "path": None} for pixels in images],
        "bytes": list(map(encode_png, images)),
    }
    table = pd.DataFrame({"file": cells[storage], "width": 28, "label": [0, 1] * 2})
    table.to_parquet(tmp_path / "t.parquet", row_group_size=3)
    for encoder in ("pixels", lambda batch: batch.mean((2, 3))):
        options = {} if encoder == "pixels" else {"column": "file"}
        actual = otdist.embed(tmp_path / "t.parquet", encoder, batch_size=2, **options)
        assert_close(actual.features, otdist.embed(tmp_path / "img", encoder).features, 0)
        assert actual.labels.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("storage", ["paths", "structs"])
def test_audio_column_is_read_as_audio(tmp_path, storage):
    pytest.importorskip("soundfile").write(tmp_path / "0.wav", np.full(160, 0.25), 16_000)
    struct = {"bytes": (tmp_path / "0.wav").read_bytes(), "path": None}
    table = pd.DataFrame({"clip": ["0.wav" if storage == "paths" else struct], "label": [3]})
    table.to_parquet(tmp_path / "t.parquet")
    assert otdist.embed(tmp_path / "t.parquet", torch.clone).features.tolist() == [[0.25] * 160]


def test_parquet_source_can_be_sent_to_a_spawned_worker(tmp_path):
    vectors = np.arange(12.0).reshape(6, 2)
    pd.DataFrame({"embedding": list(vectors)}).to_parquet(tmp_path / "t.parquet", row_group_size=2)
    source = Pipeline(tmp_path / "t.parquet", None, EmbeddingOptions()).source
    assert_close(pickle.loads(pickle.dumps(source)).read(slice(1, 5)).items, vectors[1:5], 0)


def test_missing_image_is_named(tmp_path):
    (tmp_path / "t.csv").write_text("image,label\nabsent.png,0\n")
    with pytest.raises(otdist.MissingFileError, match=r"absent\.png"):
        otdist.embed(tmp_path / "t.csv", "pixels")


def test_partition_directories_are_a_column(tmp_path):
    TABLE.drop(columns="label").assign(label=[0, 0, 1, 1]).to_parquet(
        tmp_path, partition_cols=["label"]
    )
    actual = otdist.embed(tmp_path)
    assert (actual.features.tolist(), actual.labels.tolist()) == (FEATURES, [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (TABLE, {"header": False}, "header does not apply"),
        (TABLE, {"exclude_columns": "fair"}, "exclude_columns has 'fair'"),
        (TABLE, {"column": 6}, "column is 6, but the columns are"),
        (TABLE, {"decimal": ";"}, "decimal must be one of"),
        (np.ones((2, 2)), {"day_first": True}, "day_first does not apply"),
        (np.ones((2, 2)), {"exclude_columns": [0]}, "exclude_columns does not apply"),
    ],
)
def test_option_that_cannot_apply_is_rejected(source, options, message):
    with pytest.raises(ValueError, match=message):
        otdist.embed(source, **options)
