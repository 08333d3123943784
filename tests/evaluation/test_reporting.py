import re
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, precision_score, recall_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.naive_bayes import GaussianNB

from dsemiboost import SemiBoostClassifier, estimate_gain, find_label_errors, report, suggest_labels


def create_model():
    return SemiBoostClassifier(LogisticRegression(), n_rounds=2, random_state=0)


def get_section(html, heading):
    """Return the text of each table row under a heading, as a list of cells."""
    section = html.split(f"<h2>{heading}</h2>")[1].split("<h2>")[0]
    rows = re.findall(r"<tr>(.*?)</tr>", section, re.DOTALL)[1:]
    return [re.findall(r"<td[^>]*>(.*?)</td>", row, re.DOTALL) for row in rows]


def test_report_estimate_and_audit_agree_and_need_no_refit(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(SemiBoostClassifier, "fit", None)
    page = report(digits.model, digits.X, digits.y)
    ranked = find_label_errors(digits.model, digits.X, digits.y)
    assert page.gain == estimate_gain(digits.model, digits.X, digits.y)
    assert page.suspects.equals(ranked[ranked["suspect"]])

    page.save(tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text("utf-8")
    assert page._repr_html_() in html
    assert set(re.findall(r'(?:src|href)="(.{10})', html)) == {"data:image"}
    assert re.search(r"<h1[^>]*>([^<]*)", html)[1] == page.gain.verdict
    example = get_section(html, "Groups with no label nearby")[0]
    assert digits.truth[int(example[0])] == 6
    confusions = pd.crosstab(page.gain.held_out["label"], page.gain.held_out["prediction"])
    shown = [[int(n or 0) for n in row] for row in get_section(html, "Confusion matrix")]
    assert shown == confusions.to_numpy().tolist()


def test_rare_class_scores_equal_scikit_learn_and_the_informative_column_leads():
    X, truth = make_blobs([1900, 100], centers=[[0, 0], [0, 3]], random_state=0)
    (X, X_test), (y, y_test) = np.split(X, [600]), np.split(truth, [600])
    y = np.where(np.arange(600) < 200, y, -1)
    model = create_model().fit(X, y)
    html = report(model, X, y, validation=(X_test, y_test)).html

    probabilities, predictions = model.predict_proba(X_test), model.predict(X_test)
    expected = average_precision_score(y_test, probabilities[:, 1])
    assert re.search(rf"<h1>Average precision on\sthe rare class\s*is {expected:.2f}\.", html)
    assert get_section(html, "Scores by class")[1][2:4] == [
        f"{score(y_test, predictions):.1%}" for score in (precision_score, recall_score)
    ]
    assert get_section(html, "Columns that matter most")[0][0] == "x1"
    is_accepted = probabilities.max(axis=1) >= 0.9
    assert [
        "0.9",
        f"{is_accepted.mean():.1%}",
        f"{(predictions == y_test)[is_accepted].mean():.1%}",
        f"{is_accepted.sum():,}",
    ] in get_section(html, "Precision against coverage")


@pytest.mark.filterwarnings("error:Glyph")
def test_report_and_suggestions_apply_the_threshold():
    X, truth = make_blobs(900, centers=[[0, 0], [0, 2]], random_state=0)
    (X, X_test), (y, y_test) = np.split(X, [400]), np.split(truth, [400])
    y = np.where(np.arange(400) < 100, y, -1)
    model = create_model().fit(X, y)
    model.threshold_ = 0.1
    page = report(model, X, y, validation=(X_test, y_test))
    assert page.gain.with_unlabeled.value == pytest.approx(model.score(X_test, y_test))
    shown = [[int(n or 0) for n in row] for row in get_section(page.html, "Confusion matrix")]
    assert shown == pd.crosstab(y_test, model.predict(X_test)).to_numpy().tolist()

    record = model.out_of_fold_
    expected = np.mean((record.probabilities[:, 1] >= 0.1) == record.codes)
    assert estimate_gain(model, X, y).with_unlabeled.value == pytest.approx(expected)
    suggested = suggest_labels(model, X, y, 20)
    assert suggested["prediction"].tolist() == model.predict(X[suggested["row"]]).tolist()


def test_wrong_label_is_listed_and_user_text_is_escaped():
    points, codes = make_blobs(400, centers=[[0, 0], [6, 6]], random_state=0)
    points[7], codes[7] = (0, 0), 1
    X = pd.DataFrame(points, columns=["<u>", "b"]).assign(note="<em>")
    y = pd.Series(np.array(["<b>x</b>", r"猫$\broken$"])[codes]).where(np.arange(400) < 60)
    ids = pd.Series([f"<script>{i}" for i in range(400)], name="<i>")
    had_pyplot = "matplotlib.pyplot" in sys.modules
    page = report(create_model().fit(X, y), X, y, ids=ids)
    assert page.suspects["row"].tolist() == [7]
    assert "<td>&lt;script&gt;7</td>" in page.html
    assert r"</span> 猫$\broken$</td>" in page.html
    assert not re.search("<script|<i>|<b>x|<u>|<em>", page.html)
    assert ("matplotlib.pyplot" in sys.modules) == had_pyplot


def test_many_classes_are_plotted_and_their_confusions_listed():
    centers = np.c_[np.r_[0, np.arange(23)] * 10.0, np.zeros(24)]  # the first two coincide
    X, y = make_blobs(480, centers=centers, cluster_std=0.5, shuffle=False, random_state=0)
    y[1::2] = -1
    model = SemiBoostClassifier(GaussianNB(), n_rounds=1, random_state=0).fit(X, y)
    html = report(model, X, y).html
    assert 'alt="Confusion matrix"' in html
    assert sorted(get_section(html, "Confusion matrix")[0][:2]) == ["0", "1"]


def test_report_says_why_it_has_no_estimate():
    X, truth = make_blobs(60, n_features=1, centers=[[0], [9]], shuffle=False, random_state=0)
    model = create_model()
    assert "Every row has a label" in report(model.fit(X, truth), X, truth).html
    y = np.where(np.arange(60) % 30 == 0, truth, -1)
    assert "Cannot make 2 folds" in report(model.fit(X, y), X, y).html
    model.set_params(similarity="precomputed").fit(X, y, similarity_matrix=rbf_kernel(X))
    assert "cannot be cross-validated" in report(model, X, y).html
