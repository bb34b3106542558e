import gzip
import json
import os
import subprocess
import sys

import duckdb
import numpy as np
import pytest

import otdist
from tests.assertions import assert_close

TEXTS = ['a "fine", cheap toy', "#1 buy; it's\ngreat", "", "NA", "naïve '); DROP TABLE t; --"]
LABELS = [1, 0, 1, 0, 10]


def read_texts(path, **options):
    texts_read = []

    def encoder(texts):
        texts_read.extend(texts)
        return np.zeros((len(texts), 1))

    actual = otdist.embed(path, encoder, batch_size=2, **options)
    return texts_read, None if actual.labels is None else actual.labels.tolist()


def format_csv(delimiter=",", header=("text", "label"), line_ending="\n"):
    quoted = ['"' + text.replace('"', '""') + '"' for text in TEXTS]
    rows = [header, *zip(quoted, map(str, LABELS), strict=True)]
    return "".join(delimiter.join(row) + line_ending for row in rows)


TABLE_FILES = {
    "plain.csv": format_csv(),
    "semicolons.CSV": format_csv(";"),
    "tabs.tsv": format_csv("\t"),
    "case.csv": format_csv(header=(" Text", "LABEL")),
    "bom.csv": "\ufeff" + format_csv(),
    "title.csv": "Reviews of May\n\n" + format_csv(),
    "sheet.csv": "Reviews,\n,\n" + format_csv() + ",\n\n",
    "spaces.csv": format_csv() + "  \n",
    "line ends.csv": format_csv().replace(",1\n", ",1\r\n"),
    "tabs and line ends.tsv": format_csv("\t").replace("\t1\n", "\t1\r\n"),
    "semicolons and spaces.csv": "Reviews\n" + format_csv(";") + "  \n",
    "odd [1]*'.csv": format_csv(),
    "lines.jsonl": "\n\n".join(
        json.dumps({"id": 7, "label": y, "text": t}) for t, y in zip(TEXTS, LABELS, strict=True)
    ),
}


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("name", TABLE_FILES)
def test_text_table_is_read_in_every_dialect(tmp_path, name, is_compressed):
    path, content = tmp_path / (name + ".gz" * is_compressed), TABLE_FILES[name].encode()
    path.write_bytes(gzip.compress(content) if is_compressed else content)
    assert read_texts(path) == (TEXTS, LABELS)


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("f0,f1,label\n1.5,2,a\n-3,4e2,b\n", ["a", "b"]),
        ("f0;f1;class\n1,5;2;01\n-3;400;1\n", ["01", "1"]),
        (",0,1\n0,1.5,2\n1,-3,400\n", None),
        ("0,1\n1.5,2\n-3,400\n", None),
        ("1.5,2\r\n\r\n-3,400\r\n", None),
        ("id,x,y,target\n8,1.5,2,1.0\n9,-3,400,0.0\n", [1, 0]),
    ],
)
def test_numeric_table_is_read_in_every_dialect(tmp_path, content, labels):
    (tmp_path / "t.csv").write_bytes(content.encode())
    actual = otdist.embed(tmp_path / "t.csv")
    assert_close(actual.features, [[1.5, 2], [-3, 400]], 0)
    assert (None if actual.labels is None else actual.labels.tolist()) == labels
    assert list(actual.ids) == [0, 1]


def test_parquet_text_and_list_columns_are_read(tmp_path):
    path = tmp_path / "t.parquet"
    duckdb.sql(
        "SELECT 'row ' || i AS text, [i, -i]::FLOAT[] AS embedding, i AS label FROM range(3) t(i)"
    ).write_parquet(str(path))
    with pytest.raises(ValueError, match="from 'text', 'embedding', 'label'"):
        otdist.embed(path)
    assert_close(otdist.embed(path, column="embedding").features, [[0, 0], [1, -1], [2, -2]], 0)
    assert read_texts(path, column="text", label_column=False) == (
        ["row 0", "row 1", "row 2"],
        None,
    )


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"title,summary,stars\na b,c d,1\n", {}, "from 'title', 'summary', 'stars'"),
        (b"text,label\na,1\n", {"column": "txt"}, "column is 'txt', but the columns are"),
        (b"text,class,category\na,1,2\n", {}, "could each be the label"),
        (b"text,label\na,1\nb,\n", {}, "row 1 has no label"),
        (b"u,v\n1,2\n3,4\n5,inf\n", {}, "row 2 has no finite number in column 'v'"),
        (b"u,v\n1,2\n3,4\n5,ca. 6\n", {}, "row 2 has 'ca. 6' in column 'v'"),
        (b"text,label\n", {}, "no rows"),
        (b"", {}, "no rows"),
        (b"0,1\n4,2\n", {}, "may be a header or data"),
        (b"text,label\ncaf\xe9,1\n", {}, "(?i)utf-8"),
        (b'text,label\r\n"a" b,1\nc,0\n', {}, "quoting is ambiguous"),
        (b"text,label\na,1\nb, and c,0\nd,1\n", {}, "t.csv: .*no header"),
    ],
)
def test_ambiguous_table_error_names_cause(tmp_path, content, options, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        otdist.embed(tmp_path / "t.csv", lambda items: np.zeros((len(items), 1)), **options)


@pytest.mark.parametrize("header", ["u,v,digit", "digit,u,v"])
def test_integer_column_beside_real_features_requires_label_option(tmp_path, header):
    rows = [{"u": i / 3, "v": i / 7, "digit": i // 150} for i in range(300)]
    lines = [",".join(str(row[name]) for name in header.split(",")) for row in rows]
    (path := tmp_path / "t.csv").write_text("\n".join([header, *lines]))
    with pytest.raises(ValueError, match="'digit' may be the label or a feature"):
        otdist.embed(path)
    assert otdist.embed(path, label_column=False).dim == 3
    assert otdist.embed(path, label_column="digit").classes == (0, 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_garbage_collecting_open_table_in_forked_worker_does_not_crash_or_hang(tmp_path):
    (tmp_path / "t.csv").write_text("u,v\n" + "0.5,1.5\n" * 600_000)
    code = (
        "import gc, os, otdist; gc.disable(); cycle = [otdist.embed_batches('t.csv')];"
        "next(cycle[0]); cycle.append(cycle); del cycle; child = os.fork();"
        "child or os._exit(0 * gc.collect()); assert os.waitpid(child, 0)[1] == 0"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=60)


def test_reordered_columns_are_never_compared_by_position(tmp_path):
    (tmp_path / "a.csv").write_text("u,v\n1,2\n3,5\n")
    (tmp_path / "b.csv").write_text("V,U\n2,1\n5,3\n")
    a = otdist.embed(tmp_path / "a.csv")
    assert otdist.frechet_distance(a, otdist.embed(tmp_path / "b.csv")) == 0
    with pytest.raises(ValueError, match="different orders"):
        otdist.Moments().update(a).update(otdist.embed(tmp_path / "b.csv"))
    assert otdist.frechet_distance(a, otdist.embed(tmp_path / "b.csv", column=["u", "v"])) == 0


def test_text_files_and_directories_are_read(tmp_path):
    (tmp_path / "lines.txt").write_bytes("\ufeffone\r\n\r\ntwö\r\n".encode())
    assert read_texts(tmp_path / "lines.txt") == (["one", "twö"], None)
    for label in ("neg", "pos"):
        (tmp_path / "reviews" / label).mkdir(parents=True)
        (tmp_path / "reviews" / label / "0.txt").write_text(f"{label}\nreview")
    assert read_texts(tmp_path / "reviews") == (["neg\nreview", "pos\nreview"], ["neg", "pos"])


def test_unquoted_tsv_with_mixed_line_endings_keeps_quotes(tmp_path):
    (tmp_path / "t.tsv").write_bytes(b'text\tlabel\r\n"a" he said\t1\nb, c\t0\n')
    assert read_texts(tmp_path / "t.tsv") == (['"a" he said', "b, c"], [1, 0])


def test_rows_may_omit_trailing_cells(tmp_path):
    (tmp_path / "t.csv").write_text("text,label,note\na,1\nb,0\nc,1,x\n")
    assert read_texts(tmp_path / "t.csv") == (["a", "b", "c"], [1, 0, 1])


def test_single_column_is_not_split_at_other_delimiters(tmp_path):
    (tmp_path / "t.csv").write_text('text\na; b\nc|d\n"e, f"\n')
    assert read_texts(tmp_path / "t.csv", column="text") == (["a; b", "c|d", "e, f"], None)


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        ([1], "rows 0 and 1 differ in length"),
        (None, "rows 0 and 1 differ in length"),
        ([1, None], "row 1 has no finite number in column 'embedding'"),
        (["one", "two"], r"t\.jsonl: .*(one|two)"),
    ],
)
def test_invalid_list_cell_error_names_cause(tmp_path, vector, message):
    lines = [json.dumps({"embedding": value, "label": 0}) for value in ([1, 2], vector)]
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    with pytest.raises(ValueError, match=message) as raised:
        otdist.embed(tmp_path / "t.jsonl")
    assert "SELECT" not in str(raised.value)
