"""Headers, and cells as people and programs write them."""

import json

import numpy as np
import pytest

import otdist
from tests.assertions import assert_close

JANUARY_31, FEBRUARY_1 = 19_753, 19_754  # Of 2024, in days since 1970.


@pytest.fixture
def embed_text(tmp_path):
    def embed(content, encoder=None, name="t.csv", **options):
        (tmp_path / name).write_bytes(content.encode())
        return otdist.embed(tmp_path / name, encoder, **options)

    return embed


def count_characters(texts):
    return np.array([[len(text)] for text in texts])


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ('u,v\n"1,234.5",1\n"2,000",2\n', {}, [1234.5, 2000]),
        ('u,v\n"1,234",1\n950,2\n', {}, [1234, 950]),
        ("u;v\n1.234,5;1\n2.000;2\n", {}, [1234.5, 2000]),
        ("u;v\n1.234;1,5\n950;2\n", {}, [1234, 950]),
        ("u;v\n1.234;1.5\n950;2\n", {}, [1.234, 950]),
        ("u;v\n1,234;1\n2,500;2\n", {}, [1.234, 2.5]),
        ("u;v\n1\u00a0234,5;1\n−2,5;2\n", {}, [1234.5, -2.5]),
        ("u\tv\n1,5\t1\n2\t2\n", {}, [1.5, 2]),
        ("u\tv\n1,234\t1\n950\t2\n", {"decimal": ","}, [1.234, 950]),
        ("u\tv\n1,234\t1\n950\t2\n", {"decimal": "."}, [1234, 950]),
        ("wert\n1,5\n2,25\n", {}, [1.5, 2.25]),
        ('u,v\n"$1,200.50",1\n-$3,2\n', {}, [1200.5, -3]),
        ("u,v\n5%,1\n7.5%,2\n", {}, [5, 7.5]),
        ("u,v\n12.5 kg,1\n7 kg,2\n", {}, [12.5, 7]),
        ("u,v\nYes,1\nno,2\n", {}, [1, 0]),
        ("u,v\n01:00:30,1\n1 days 00:00:00,2\n", {}, [3630, 86_400]),
        ("u,v\n2024-01-31,1\n2024-02-01 12:00:00,2\n", {}, [JANUARY_31, FEBRUARY_1 + 0.5]),
        ("u,v\n2024-01-31T02:00+02:00,1\n2024-02-01,2\n", {}, [JANUARY_31, FEBRUARY_1]),
        ("u,v\n31/01/2024,1\n01/02/2024,2\n", {}, [JANUARY_31, FEBRUARY_1]),
        ("u,v\n1/31/24,1\n2/1/24 6:00 PM,2\n", {}, [JANUARY_31, FEBRUARY_1 + 0.75]),
        ("u,v\n31 Jan 2024,1\n01.02.2024,2\n", {}, [JANUARY_31, FEBRUARY_1]),
        ("u,v\n01/02/2024,1\n", {"day_first": True}, [FEBRUARY_1]),
        ("u,v\n02/01/2024,1\n", {"day_first": False}, [FEBRUARY_1]),
        ("Exported by,Ada\n\nu,v,w\n1.5,2.5,3.5\n4,5.5,6\n", {}, [1.5, 4]),
        ("Size,,Mass\nu,v,w\n-,-,-\n1.5,2.5,3.5\n4,5.5,6\n", {}, [1.5, 4]),
        ("sep=;\nu;v\n1,5;2\n4;5\n", {}, [1.5, 4]),
        ("u,v\n1.5,2.5\nu,v\n4,5.5\n", {}, [1.5, 4]),
        ("id,u,v\n1,1.5,2.5\n2,4,5.5\nTotal,5.5,8\n", {}, [1.5, 4]),
        ("2019,2020\n1.5,2.5\n4,5.5\n", {}, [1.5, 4]),
        ("1,2,3,4\n5,6,7,8\n", {}, [1, 5]),
        ("0,1\n4,2\n", {"header": False}, [0, 4]),
        ("0,1\n4,2\n", {"header": True}, [4]),
    ],
)
def test_first_column_has_expected_values(embed_text, content, options, expected):
    assert_close(embed_text(content, **options).features[:, 0], expected, 1e-12)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("u\tv\n1,234\t1\n950\t2\n", "row 0 has '1,234' in column 'u'.*pass decimal="),
        ("u;v\n1.234;1\n950;2\n", "row 0 has '1.234' in column 'u'.*pass decimal="),
        ("u,v\n01/02/2024,1\n03/04/2024,2\n", "'01/02/2024'.*pass day_first="),
        ("u,v\n2024-02-30,1\n2024-01-01,2\n2024-01-02,3\n", "row 0 has '2024-02-30'"),
        ("about 1.5,2.5,3.5\n4.5,5.5,6.5\n7.5,8.5,9.5\n", "may be a header or data"),
        ("1,2,3,4\n1.5,2.5,3.5,4.5\n", "may be a header or data"),
        ("hello there\ngood day\nbye now\n", "may be a header or data; pass header="),
        ("1,2,3\n4,5\n6,7,8\n", "row 1 has 2 cells but row 0 has 3"),
        ("u,v,w\n1.5,2.5,3.5\n4.5,5", "truncated"),
        ("embedding\n[0.1 0.2 ... 0.3]\n", "abbreviated with '...'"),
        ("tweet,likes\nwhat a day,3\nnot my week,50\n", "leave out 'tweet' with exclude_columns="),
        ("u,v,label\n1,2,0\n3,4,-100\n", "1 rows have the label -100"),
        ("u,v,label\n1,2,a\n3,4,A\n", "'A', 'a' differ only in letter case"),
        ("u,digit,v\n" + "0.5,0,1.5\n2.5,1,3.5\n" * 2, "'digit' may be the label"),
        ("f0,kind,f1,f2\n" + "5,0,15,7\n25,1,35,9\n" * 2, "'kind' may be the label"),
    ],
)
def test_ambiguous_cells_are_rejected(embed_text, content, message):
    with pytest.raises(ValueError, match=message):
        embed_text(content)


def test_headerless_table_keeps_its_first_row_and_finds_its_label(embed_text):
    actual = embed_text("".join(f"{i}.5,{i * i}.25,setosa\n" for i in range(12)))
    assert (len(actual), actual.dim, actual.classes) == (12, 2, ("setosa",))


@pytest.mark.parametrize("options", [{}, {"header": False, "column": 1, "label_column": 0}])
def test_headerless_text_columns_are_found_by_position(embed_text, options):
    content = "".join(f"{('ham', 'spam')[i % 2]}\tmessage {i}\n" for i in range(12))
    actual = embed_text(content, count_characters, "t.tsv", **options)
    assert actual.features[:, 0].tolist() == [9] * 10 + [10] * 2
    assert list(actual.labels) == ["ham", "spam"] * 6


@pytest.mark.parametrize(
    ("name", "content", "lengths"),
    [
        ("t.tsv", 'text\tlabel\n"Quite so\t0\nplain\t1\nit ends"\t0\nmore\t1\n', [9, 5, 8, 4]),
        ("t.csv", 'text,label,a,b\n"x, y",1\n"z",0\n"w ""q""",1\n', [4, 1, 5]),
        ("t.csv", 'text,label\n"a \\"b\\" c",1\nd,0\n', [7, 1]),
        ("t.csv", 'label, text\n1, "a, b"\n0, c\n', [4, 1]),
        ("t.csv", "text\n#love this\n#hate it\n", [10, 8]),
        ("t.jsonl", '{"text": "abc"}\n{"text": 12}\n{"text": "de"}\n', [3, 2, 2]),
        ("t.txt", "1984\nBrave New World\n", [4, 15]),
    ],
)
def test_text_loses_no_row_and_no_character(embed_text, name, content, lengths):
    assert embed_text(content, count_characters, name).features[:, 0].tolist() == lengths


@pytest.mark.parametrize(
    "template", ["[{}, {}]", "[ {}\n {}]", "({}, {})", "{} {}", "tensor([{}, {}])", "{{{},{}}}"]
)
def test_vectors_written_as_strings_are_vectors(embed_text, template):
    expected = [[0.5, -1.25], [2.5, 0.001]]
    content = "embedding,label\n" + "".join(f'"{template.format(*row)}",0\n' for row in expected)
    assert embed_text(content).features.tolist() == expected


@pytest.mark.parametrize(
    "content",
    [
        "1.5 2\n-3 4e2\n",
        "# made by savetxt\n1.5\t2\n-3\t400\n",
        "   x    y\n 1.5    2 \n  -3  400\n",
    ],
)
def test_text_file_of_numbers_is_numbers(embed_text, content):
    assert embed_text(content, name="t.txt").features.tolist() == [[1.5, 2], [-3, 400]]


@pytest.mark.parametrize(
    "document",
    [
        {"u": [1.5, -3], "v": [2, 400]},
        {"u": {"0": 1.5, "1": -3}, "v": {"0": 2, "1": 400}},
        {"version": 1, "data": [{"u": 1.5, "v": 2}, {"u": -3, "v": 400}]},
        [{"u": 1.5, "v": 2}, {"v": 400, "u": -3}],
    ],
)
def test_json_layouts_agree(embed_text, document):
    actual = embed_text(json.dumps(document), name="t.json")
    assert actual.features.tolist() == [[1.5, 2], [-3, 400]]


def test_late_real_value_in_json_lines_is_not_rounded(embed_text):
    actual = embed_text('{"u": 1}\n' * 25_000 + '{"u": 1.5}\n', name="t.jsonl")
    assert actual.features[-1].tolist() == [1.5]


@pytest.mark.parametrize("content", ["u,v\n1.5,2\n-3,400\n", "u,v,note\n1.5,2\n-3,400,\n"])
def test_large_file_is_read_through_a_temporary_file(embed_text, monkeypatch, content):
    for module in ("table", "delimited"):
        monkeypatch.setattr(f"otdist._embedding.sources.tables.{module}.MAX_IN_MEMORY_BYTES", 0)
    assert embed_text(content).features.tolist() == [[1.5, 2], [-3, 400]]
