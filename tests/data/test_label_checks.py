"""Labels that may be markers, misspellings or descriptions, and not classes."""

import numpy as np
import pandas as pd
import pytest

from dsemiboost.data.labels import LabelCoder, count_values
from dsemiboost.data.stray_labels import find_description_label, find_misspelled_labels
from dsemiboost.data.validation import validate_data
from dsemiboost.errors import InputError
from dsemiboost.files import Source, read_table
from tests.problems import make_problem

X, y, truth = make_problem(300, per_class=15)
FRAME = pd.DataFrame(X, columns=[*"abcd"])
ROWS = np.arange(300)
NAMES = np.array(["spam", "ham", "eggs"], dtype=object)


@pytest.mark.parametrize(
    "marker", ["unknown", "Unlabeled", "?", "NA", "pending", "none", -999, 99, 0]
)
def test_undeclared_marker_raises_and_its_advice_resolves_it(marker):
    classes = NAMES if isinstance(marker, str) else np.arange(1, 4)
    labels = np.where(y < 0, marker, classes[y])
    with pytest.raises(InputError) as error:
        validate_data(X, labels)
    assert f"unlabeled={marker!r}" in str(error.value)
    assert validate_data(X, labels, unlabeled=marker)["labeled_rows"] == 45
    assert len(validate_data(X, labels, unlabeled=None)["classes"]) == 4


@pytest.mark.parametrize("marker", ["<unk>", "n.a.", "not_reviewed", "???", "-999", "99"])
def test_marker_name_raises_beside_a_few_empty_labels(marker):
    labels = np.where(ROWS < 150, NAMES[truth], marker)
    labels[0] = None
    with pytest.raises(InputError, match="ambiguous whether that is a class"):
        LabelCoder.from_counts([count_values(labels)], "auto")


def test_large_class_is_a_marker_only_if_it_mixes_the_others():
    frame = FRAME.assign(a=FRAME["a"] + 50 * truth, id=ROWS, day=pd.to_datetime(ROWS, unit="D"))
    with pytest.raises(InputError, match=r"resemble those of other classes.*unlabeled=0"):
        validate_data(frame, np.where(ROWS < 150, truth + 1, 0))
    is_kept = (truth == 0) | (ROWS < 24)
    severities = np.array(["none", "mild", "severe"])[truth[is_kept]]
    assert len(validate_data(frame[is_kept], severities)["classes"]) == 3


def test_name_of_a_large_class_decides_if_features_are_uninformative():
    noise, codes = np.random.default_rng(0).normal(size=(900, 3)), np.r_[[0] * 840, [1, 2] * 30]
    with pytest.raises(InputError, match="unlabeled=0"):
        validate_data(noise, codes)
    assert len(validate_data(noise, NAMES[codes])["classes"]) == 3


@pytest.mark.parametrize(
    ("labels", "class_count"),
    [
        (ROWS < 6, 2),
        (ROWS % 100, 100),
        (np.array([0, 1, 99])[truth], 3),
        (np.array(["none", "mild", "severe"])[truth], 3),
        (np.array(["AS", "EU", "NA", None])[y], 3),
        (np.array(["unknown", "known", "other", None])[y], 3),
        (np.array([*"aAb", None])[y], 3),
        (np.where(ROWS == 0, "class 7", np.where(truth, "class 1", "class 2")), 3),
    ],
)
def test_unambiguous_labels_are_accepted(labels, class_count):
    assert len(validate_data(X, labels)["classes"]) == class_count


@pytest.mark.parametrize(
    "typo",
    [
        "spma",
        "spam.",
        "ｓｐａｍ",
        "Spam",
        "spam ",
        "spaam",
        "spm",
        "psam",
        "'spam'",
        "spam!",
        "sp-am",
        "sp4m",
        "sp@m",
        "span",
        "spam\u200b",
    ],
)
def test_misspelled_label_is_found(typo):
    assert find_misspelled_labels({"spam": 100, "ham": 90, typo: 1}) == [(typo, "spam")]


def test_digit_in_place_of_a_letter_is_found_in_a_short_label():
    assert find_misspelled_labels({"dog": 100, "cat": 90, "d0g": 1, "cot": 1}) == [("d0g", "dog")]


@pytest.mark.parametrize(
    "counts",
    [
        {"spam": 9, "scam": 8},
        {"type A": 99, "type B": 1},
        {"cat": 99, "bat": 1},
        {"C": 9, "C#": 1},
        {"card_lost": 99, "card_cost": 1},
        {"Iran": 400, "Iraq": 25},
        {"1 2": 9, "12": 9},
        {"Iran": 400, "Iraq": 1, "Peru": 2, "Chad": 1},
        {"t1dm": 99, "t2dm": 1},
    ],
)
def test_similar_classes_are_not_misspellings(counts):
    assert find_misspelled_labels(counts) == []


def test_misspelled_label_raises_unless_declared():
    labels = pd.Series(np.where(ROWS == 0, "spma", NAMES[truth]), name="kind")
    with pytest.raises(InputError, match=r"'spma'.*'spam'.*column_types={'kind': 'category'}"):
        validate_data(X, labels)
    assert len(validate_data(X, labels, column_types={"kind": "category"})["classes"]) == 4


def test_description_row_above_strings_raises_and_its_advice_resolves_it(tmp_path):
    path = tmp_path / "survey.csv"
    frame = pd.DataFrame({"color": NAMES[truth[::-1]], "kind": np.where(y < 0, None, NAMES[y])})
    lines = frame.to_csv(index=False).split("\n")
    path.write_text("\n".join([lines[0], "Favorite color,Kind of meal", *lines[1:]]))
    table = read_table(Source(path=path, label="kind"))
    with pytest.raises(InputError, match=r"'Kind of meal'.*header_rows=2"):
        validate_data(table.features, table.labels)
    table = read_table(Source(path=path, label="kind", header_rows=2))
    assert validate_data(table.features, table.labels)["labeled_rows"] == 45


@pytest.mark.parametrize(
    "counts",
    [
        {"Peru": 40, "Costa Rica": 1, "Chad": 30},
        {"Costa Rica": 1, "Peru": 2, "Chad": 30},
        {"Costa Rica": 1, "Switzerland": 40, "Chad": 30},
        {"Costa Rica": 1, "Chad": 30},
        {100: 1, 1: 40, 2: 30},
    ],
)
def test_rare_class_is_not_a_description(counts):
    assert find_description_label(counts) is None


def test_label_nan_beside_missing_labels_raises_and_its_advice_resolves_it():
    labels = np.array(["eng", "fra", "nan", None])[y]
    with pytest.raises(InputError, match=r"unlabeled='nan'.*unlabeled=None"):
        validate_data(X, labels)
    assert validate_data(X, labels, unlabeled="nan")["labeled_rows"] == 30
    assert validate_data(X, labels, unlabeled=None)["labeled_rows"] == 45


def test_label_nan_in_a_file_can_be_a_class(tmp_path):
    path = tmp_path / "rows.csv"
    FRAME.assign(kind=np.array(["eng", "fra", "nan", None])[y]).to_csv(path, index=False)
    with pytest.raises(InputError, match="'nan' in column 'kind' is ambiguous"):
        read_table(Source(path=path, label="kind"))
    table = read_table(Source(path=path, label="kind", text=["kind"]))
    assert validate_data(table.features, table.labels, unlabeled=None)["labeled_rows"] == 45


def test_all_markers_are_named_at_once():
    labels = np.where(y < 0, np.where(ROWS % 2, "?", "unknown"), NAMES[y])
    with pytest.raises(InputError, match=r"unlabeled=\['(\?|unknown)', '(\?|unknown)'\]"):
        validate_data(X, labels)
    assert validate_data(X, labels, unlabeled=["?", "unknown"])["labeled_rows"] == 45


def test_label_unlabeled_is_never_a_class_by_default():
    labels = np.where(y < 0, np.where(ROWS % 9, None, "Unlabeled"), NAMES[y])
    with pytest.raises(InputError, match="unlabeled='Unlabeled'"):
        validate_data(X, labels)


@pytest.mark.parametrize(
    "classes", [["NA", "Europe", "Asia"], ["None", "1", "2"], ["none", "true", "false"]]
)
def test_class_named_like_a_marker_beside_an_unlabeled_file_raises(classes, tmp_path):
    FRAME[y >= 0].assign(kind=np.take(classes, y[y >= 0])).to_csv(tmp_path / "a.csv", index=False)
    FRAME[y < 0].to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(InputError, match=f"{classes[0]!r} in column 'kind' is ambiguous"):
        read_table(Source(path=tmp_path, label="kind"))
    table = read_table(Source(path=tmp_path, label="kind", text="kind"))
    assert table.labels.nunique().compute() == 3
