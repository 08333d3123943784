import csv
import gzip
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from dsemiboost.errors import InputError
from dsemiboost.files import Source, lines, read_table

CLEAN = """id,mass,town,seen,tame,kind
007,1.5,Zürich,2024-01-31,true,cat
008,,Oslo,2024-02-01,false,
NA,1250.25,,2024-03-15,,dog
"""
EXPECTED = pd.DataFrame(
    {
        "mass": [1.5, np.nan, 1250.25],
        "town": ["Zürich", "Oslo", None],
        "seen": pd.to_datetime(["2024-01-31", "2024-02-01", "2024-03-15"]).as_unit("us"),
        "tame": pd.array([True, False, None], "boolean"),
        "y": ["cat", None, "dog"],
        "key": ["007", "008", "NA"],
    }
)
SEMICOLONS = CLEAN.replace(",", ";")
DAY_FIRST = CLEAN.replace("2024-01-31", "31/01/2024").replace("2024-02-01", "01/02/2024")
EQUIVALENT_FILES = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": "Animals seen\n\n" + CLEAN,
    "padded title": "Animals seen,,,,,\n,,,,,\n" + CLEAN,
    "repeated header": CLEAN.replace("cat\n", "cat\n\ufeff" + CLEAN.partition("\n")[0] + "\n"),
    "empty rows": CLEAN.replace("cat\n", "cat\n\n,,,,,\n") + ",,,,,",
    "blanks": CLEAN.replace(",", ", "),
    "markers": CLEAN.replace("008,,", "008,?,").replace("false,", "FALSE,NA"),
    "blanks before quotes": CLEAN.replace(",Oslo", ',  "Oslo"'),
    "invisible marks": CLEAN.replace("cat", "\u200bcat\0"),
    "index that pandas read back": "Unnamed: 0," + "\n7,".join(CLEAN.splitlines()),
    "exponents": SEMICOLONS.replace("1.5", "1,5E+00").replace("1250.25", "+1,25025E+03"),
    "decomposed accent": CLEAN.replace("ü", "u\u0308"),
    "capitals in header": CLEAN.replace("id,", "ID,").replace("kind", "Kind"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "time zones": CLEAN.replace("2024-01-31", "2024-01-31T02:00+02:00").replace(
        "2024-02-01", "2024-02-01T00:00:00Z"
    ),
    "day first": DAY_FIRST.replace("2024-03-15", "15/03/2024"),
}
RESOLVED_BY_OPTION = {
    "encoding": (CLEAN.encode("cp1252"), "cp1252"),
    "thousands": (CLEAN.replace("1250.25", '"1,250.25"'), ","),
    "missing": (CLEAN.replace("008,,", "008,broken,"), "broken"),
    "numbers": (CLEAN.replace("1.5", "$1.5").replace("1250", "$1250"), "Mass"),
    "skip_footer": (CLEAN + "Total,1251.75,,,,\n", 1),
    "header_rows": (CLEAN.replace("kind\n", "kind\n,kg,,,,\n"), 2),
    "skip_rows": ("a,b,c,d,e,f\n" + CLEAN, 1),
}


@pytest.mark.parametrize("form", EQUIVALENT_FILES)
def test_equivalent_dialects_give_the_same_table(form, write_file, read_frame):
    assert_frame_equal(
        read_frame(write_file(EQUIVALENT_FILES[form]), label="kind", id="id"), EXPECTED
    )


@pytest.mark.parametrize("option", RESOLVED_BY_OPTION)
def test_error_names_the_option_that_resolves_it(option, write_file, read_frame):
    content, value = RESOLVED_BY_OPTION[option]
    with pytest.raises(InputError, match=rf"`{option}`|{option}="):
        read_frame(write_file(content), label="kind", id="id")
    assert_frame_equal(
        read_frame(write_file(content), label="kind", id="id", **{option: value}), EXPECTED
    )


@pytest.mark.parametrize(
    ("content", "options", "column", "values"),
    [
        ("a;y\n1.234;p\n12;q\n", {"thousands": "."}, "a", [1234, 12]),
        ("a,y\n01/02/2024,p\n", {"date_format": "%d/%m/%Y"}, "a", [pd.Timestamp("2024-02-01")]),
        ("a,y\n31/1/24,p\n", {"date_format": "%d/%m/%y"}, "a", [pd.Timestamp("2024-01-31")]),
        ("a,y\n31-Jan-24,p\n", {"date_format": "%d-%b-%y"}, "a", [pd.Timestamp("2024-01-31")]),
        ("a;y\n1\u00a0234,5;p\n", {"thousands": " "}, "a", [1234.5]),
        ("a;y\n1,5 %;p\n", {"numbers": "a"}, "a", [1.5]),
        ("a,y\n1,-\n2,p\n", {"text": "y"}, "y", ["-", "p"]),
        ("y,a,b\np,1,2\n,,\nSource: me,,\n", {"skip_footer": 1}, "y", ["p"]),
        ("a|b|y\n1,5|x,y,z|p\n2,5|u,v,w|q\n", {"separator": "|"}, "a", [1.5, 2.5]),
        ("a y\n1   p\n 2 q\n", {"separator": "space"}, "a", [1, 2]),
        ("a,y\n1,Cat\n2,cat\n", {"lowercase": True}, "y", ["cat", "cat"]),
        ("a,y\n1,None\n2,Mild\n", {"text": "y"}, "y", ["None", "Mild"]),
        ("a,y\n1.5,p\n2,q\nx,p\n", {"text": "a"}, "a", ["1.5", "2", "x"]),
    ],
)
def test_ambiguous_input_requires_an_option(
    content, options, column, values, write_file, read_frame
):
    with pytest.raises(InputError, match=rf"{next(iter(options))}[`=]"):
        read_frame(write_file(content), label="y")
    assert read_frame(write_file(content), label="y", **options)[column].tolist() == values


@pytest.mark.parametrize(
    ("content", "options", "values"),
    [
        ('a,b\n"he said, ""hi""",1\n', {}, ['he said, "hi"']),
        ('a,b\n5" nail,1\n"two\nlines",2\n', {}, ['5" nail', "two\nlines"]),
        ("a,b\nbig  cat,1\n'=x,2\n", {}, ["big cat", "=x"]),
        ("a,b\n10.0.0.1,1\n192.168.100.5,2\n", {}, ["10.0.0.1", "192.168.100.5"]),
        (f"a,b\n1,{'x' * 200_000}\n", {}, [1]),
        ("id;a\n1.001;5\n", {"id": "id"}, [5]),
        ("a,b\nUnknown,1\nRed,2\n", {"missing": "unknown", "lowercase": True}, [None, "red"]),
        ("a,b\n-999.0,1\n 5\u00a0,2\n", {"missing": "-999"}, [None, 5]),
        ("a,b\nJan 2024,1\n", {"date_format": "%b %Y"}, [pd.Timestamp("2024-01-01")]),
        ("a,b\n31.01.2024,1/2/24\n", {"date_format": "%d/%m/%y"}, [pd.Timestamp("2024-01-31")]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_cell_values_are_preserved(content, options, values, write_file, read_frame):
    column = read_frame(write_file(content), **options)["a"]
    assert [None if pd.isna(value) else value for value in column] == values


@pytest.mark.parametrize(
    ("written", "labels"),
    [
        (["+1", "-1", "1.0"], [1, -1, 1]),
        (["1.000000e+01", "-1.000000e+00"], [10, -1]),
        (['"1,000"', "1"], ["1,000", "1"]),
        (["+", "-"], ["+", "-"]),
    ],
)
def test_integer_labels_are_detected(written, labels, write_file, read_frame):
    path = write_file("a,y\n" + "".join(f"0,{label}\n" for label in written))
    assert read_frame(path, label="y")["y"].tolist() == labels


def test_literal_quote_does_not_prevent_partitioning(write_file, small_partitions, monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROW_BYTES", 100)
    table = read_table(Source(path=write_file('a,b\n1,5" nail\n' + "2,screw\n" * 200)))
    assert table.features.npartitions > 3
    assert table.features["a"].sum().compute() == 401


def test_footer_is_skipped_at_any_partition_boundary(write_file, read_frame, small_partitions):
    for n_rows in range(47, 52):
        frame = read_frame(write_file("a,b\n" + "1,2\n" * n_rows + "8,8\n9,9\n"), skip_footer=2)
        assert frame["a"].tolist() == [1] * n_rows


@pytest.mark.parametrize("label", ["2", "cat", "column3"])
def test_first_data_row_is_not_used_as_header(label, write_file, read_frame):
    path = write_file("1,2,cat\n3,4,dog\n5,6,cat\n")
    with pytest.raises(InputError, match=r"looks like data.*header=False"):
        read_frame(path, label=label)
    assert read_frame(path, label="column3", header=False)["column1"].tolist() == [1, 3, 5]


def test_numeric_header_is_accepted_with_the_label_name(write_file, read_frame):
    assert read_frame(write_file("0,1,kind\n5,6,cat\n"), label="kind").columns.tolist() == [
        "0",
        "1",
        "y",
    ]


def test_headerless_file_must_match_training_column_count(write_file, read_frame):
    schema = read_table(
        Source(path=write_file("1,2,p\n3,4,q\n"), label="column3", header=False)
    ).schema
    assert read_frame(write_file("5,6\n"), schema).to_numpy().tolist() == [[5, 6]]
    with pytest.raises(InputError, match="4 columns where 3 are expected"):
        read_frame(write_file("9,5,6,7\n"), schema)


def test_header_may_contain_a_newline(write_file, read_frame):
    frame = read_frame(write_file('"net\nmass",b,kind\n1,2,p\n'), label="kind")
    assert frame.iloc[0].tolist() == [1, 2, "p"]
    assert frame.columns[0] == "net\nmass"


def test_type_inference_uses_values_beyond_the_head(
    write_file, read_frame, small_partitions, monkeypatch
):
    monkeypatch.setattr(lines, "HEAD_CHARACTERS", 50)
    start = "a,late,kind\n" + "1,,\n" * 150
    frame = read_frame(write_file(start + "2,red,3.0\n"), label="kind")
    assert (frame["late"].iloc[-1], frame["y"].iloc[-1], frame["y"].dtype) == ("red", 3, "Int64")
    with pytest.raises(InputError, match=r"'a' of .*rows.csv holds '1O' where a number"):
        read_frame(write_file(start + "1O,red,3\n"), label="kind")


def test_leading_zeros_are_kept(write_file, read_frame):
    frame = read_frame(write_file("zip,kind\n02139,007\n10115,7\n"), label="kind")
    assert frame.to_numpy().tolist() == [["02139", "007"], ["10115", "7"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ("a,kind\n", "has no rows"),
        ("a,a,kind\n1,2,p\n", "more than one column named 'a'"),
        ("a,b,kind\n1,2,p\n3,4\n5,6,q\n", "wrong number of cells.*3,4"),
        ('a,kind,b\n1,p,"x\n2,q,z\n', "opens a quote.*1,p"),
        ('a,b,kind\n1,"big,p\n2,x,q\n3,"small,q\n', "opens a quote.*big"),
        ("a,kinds\n1,p\n", "Did you mean 'kinds'"),
        ("a,b,c,kind\nsome 1,2,x,p\n1.5,4,z,q\n2.5,4,z,q\n", "'some 1' where a number"),
        ("kind\np\n", "no columns left"),
    ],
)
def test_malformed_file_error_names_the_cause(content, message, write_file, read_frame):
    with pytest.raises(InputError, match=message):
        read_frame(write_file(content), label="kind")


def test_compressed_and_utf16_files(write_file, read_frame, small_partitions):
    packed = gzip.compress((CLEAN + CLEAN.split("\n", 1)[1] * 9).encode())
    path = write_file(packed, "rows.csv.gz")
    assert read_table(Source(path=path)).features.npartitions > 1
    repeated = pd.concat([EXPECTED] * 10, ignore_index=True)
    assert_frame_equal(read_frame(path, label="kind", id="id", group="id"), repeated)
    wide = write_file(CLEAN.encode("utf-16"))
    assert_frame_equal(read_frame(wide, label="kind", id="id", encoding="utf-16"), EXPECTED)
    with pytest.raises(InputError, match=r"Cannot read .*cut.csv.gz"):
        read_frame(write_file(packed[:-20], "cut.csv.gz"))


def test_prediction_parses_columns_as_training_did(write_file, read_frame):
    training = Source(path=write_file("size,n,kind\nS,1,p\nM,x,q\n"), label="kind", missing="x")
    schema = json.loads(json.dumps(read_table(training).schema))
    frame = read_frame(write_file("N;extra;size\nx;a;42\n3;b;44\n", "new.csv"), schema)
    assert_frame_equal(frame, pd.DataFrame({"size": ["42", "44"], "n": [np.nan, 3]}))
    with pytest.raises(InputError, match=r"no column 'n'.*trained with it"):
        read_frame(write_file("size,other\nS,a\n", "new.csv"), schema)


@pytest.mark.parametrize(
    ("training", "options", "later", "values"),
    [
        ("a,y\nRed,p\nBlue,q\n", {}, "a,b\nRED,1\nGreen,1\n", ["Red", "Green"]),
        ("a,y\nRed,p\nred,q\n", {}, "a,b\nRED,1\nred,1\n", ["RED", "red"]),
        ("a,y\n007,p\n010,q\n", {}, "a,b\n7,1\n10.0,1\n", ["007", "010"]),
        ("a,y\ntrue,p\nfalse,q\n", {}, "a,b\n1,1\n0,1\n", [True, False]),
        ("a;y\n1.234;p\n", {"thousands": "."}, "a,b\n1.250,1\n", [1.25]),
        ("a;y\n1.234;p\n", {"thousands": "."}, "a;version\n1.250;2.1\n", [1250]),
        ("a;y\n1,5;p\n", {"decimal": ","}, "a;b\n1.5;1\n", [1.5]),
        ("a;y\n1,5;p\n", {}, "a;b\n1,250;1\n", [1.25]),
        ("a,y\n2024-01-01,p\n", {}, "a,b\n31.01.2024,1\n", [pd.Timestamp("2024-01-31")]),
        ("a,y\n31/01/2024,p\n", {}, "a,b\n01/02/2024,1\n", [pd.Timestamp("2024-02-01")]),
        ("0,1,y\n1.5,2,p\n", {}, "0,1\n5,6\n", [5]),
    ],
)
def test_schema_normalizes_spelling_of_later_files(
    training, options, later, values, write_file, read_frame
):
    schema = read_table(Source(path=write_file(training), label="y", **options)).schema
    frame = read_frame(write_file(later, "new.csv"), json.loads(json.dumps(schema)))
    assert frame.iloc[:, 0].tolist() == values


def test_schema_normalizes_spelling_of_later_labels(write_file, read_frame):
    schema = read_table(Source(path=write_file("a,y\n1,Cat\n2,Dog\n"), label="y")).schema
    assert read_frame(write_file("a,y\n1,cat\n2,DOG\n", "new.csv"), schema)["y"].tolist() == [
        "Cat",
        "Dog",
    ]


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("a,b\n1,2\n,\n3,4\n,\n\n", [1, None, 3, None]),
        ('a,b\n"",""\n\n,,,\n3,4\n', [None, 3]),
        ('a\n1\n\n""\n3\n\n', [1, None, None, 3]),
    ],
)
def test_rows_without_values_keep_their_position_if_there_is_no_id(
    content, values, write_file, read_frame
):
    schema = read_table(Source(path=write_file("a,y\n1,p\n", "train.csv"), label="y")).schema
    column = read_frame(write_file(content), schema)["a"]
    assert [None if pd.isna(value) else value for value in column] == values


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,y\n01/02/2024,Cat\n03/04/2024,cat\n", "(?s)2 problems.*01/02/2024.*'Cat'"),
        ("a,b,y\n" + "".join(f"{i},{i},p\n" for i in range(30)) + "x,z,q\n", "(?s)'x'.*'z'"),
    ],
)
def test_problems_of_several_columns_are_reported_together(
    content, message, write_file, read_frame
):
    with pytest.raises(InputError, match=message):
        read_frame(write_file(content), label="y")


def test_second_header_row_fills_names_that_merged_cells_leave_empty(write_file, read_frame):
    path = write_file("size,,y\nwidth,height,\n1,2,p\n3,4,q\n")
    with pytest.raises(InputError, match=r"'width,height'.*header_rows=2.*skip_rows=1"):
        read_frame(path, label="y")
    assert read_frame(path, label="y", header_rows=2).columns.tolist() == ["size", "height", "y"]


def test_third_header_row_is_named(write_file, read_frame):
    path = write_file("a,y\nkg,\nfloat,str\n1,p\n2,q\n")
    with pytest.raises(InputError, match=r"Row 3 .*header_rows=3"):
        read_frame(path, label="y", header_rows=2)
    assert read_frame(path, label="y", header_rows=3)["a"].tolist() == [1, 2]


def test_separator_of_training_applies_where_detection_fails(write_file, read_frame):
    training = write_file("a b y\n1 2 p\n", "train.csv")
    schema = read_table(Source(path=training, label="y", separator="space")).schema
    for content in ("b a\n4 3\n", "a;b\n3;4\n"):
        assert read_frame(write_file(content), schema).to_numpy().tolist() == [[3, 4]]


def test_files_with_one_header_may_differ_in_number_format(write_file, read_frame, tmp_path):
    for index, value in enumerate(["1,5", "2,500", "3.5", "oops"]):
        write_file(f"a;b\n1;0\n{value};0\n", f"{index}.csv")
    assert read_frame(f"{tmp_path}/[012].csv")["a"].tolist() == [1, 1.5, 1, 2.5, 1, 3.5]
    with pytest.raises(InputError, match=r"3\.csv holds 'oops'"):
        read_frame(tmp_path)


fragments = st.sampled_from(["a", "é", ",", ";", '"', ', "', "\nb", " c"])
notes = st.lists(fragments, max_size=8).map(lambda text: f"<{''.join(text)}>")


@settings(
    max_examples=12,
    phases=[Phase.generate],
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(st.floats(-1e12, 1e12), notes), min_size=20, max_size=40))
def test_rows_round_trip_at_any_partition_boundary(tmp_path, read_frame, small_partitions, rows):
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("x", "note"), *rows])
    frame = read_frame(tmp_path / "rows.csv")
    assert list(frame.itertuples(index=False, name=None)) == rows


def test_empty_rows_after_a_training_table_are_padding(write_file, read_frame):
    assert read_frame(write_file("a,y\n1,p\n,\n,\n"), label="y")["a"].tolist() == [1]


@pytest.mark.parametrize("header", ['"a","y"', "A,Y", "y,a"])
@pytest.mark.parametrize("value", ["1", "red"])
def test_repeated_header_in_another_spelling_raises(header, value, write_file, read_frame):
    with pytest.raises(InputError, match=r"a row of column names|a row that repeats the header"):
        read_frame(write_file(f"a,y\n{value},p\n{value},q\n{header}\n{value},q\n"), label="y")


def test_repeated_header_beyond_the_head_raises(write_file, read_frame, monkeypatch):
    monkeypatch.setattr(lines, "HEAD_CHARACTERS", 20)
    with pytest.raises(InputError, match="its own name, 'A', in a row that repeats the header"):
        read_frame(write_file("a,y\n" + "1,p\n" * 9 + "A,Y\n"), label="y")


@pytest.mark.parametrize("separator", ",;\t")
def test_separator_of_a_wide_file_is_detected(separator, write_file, read_frame):
    rows = [[f"c{i}" for i in range(1200)], ["1" if separator == "," else "1,0"] * 1200]
    frame = read_frame(write_file("Title\n" + "\n".join(map(separator.join, rows))))
    assert frame.to_numpy().tolist() == [[1] * 1200]


def test_vector_past_the_column_limit_raises(write_file):
    with pytest.raises(InputError, match="the limit is 100,000"):
        read_table(Source(path=write_file("a,v\n" + f"1,[{'1 ' * 100_001}]\n" * 2), header=True))
