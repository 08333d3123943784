import sys
import uuid

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils import murmurhash3_32

from dsemiboost import load
from dsemiboost.data import encodings, pretrained, text
from dsemiboost.data.encoder import Encoder
from dsemiboost.data.frames import infer_feature_types
from dsemiboost.errors import InputError
from tests.problems import assert_same_model, keep_labels, make_classifier

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ALPHABETS = {  # the first code point, the letters in a word, and the word separator
    "latin": (0x61, 6, " "),
    "cyrillic": (0x430, 6, " "),
    "devanagari": (0x915, 4, " "),
    "han": (0x4E00, 2, ""),
    "thai": (0xE01, 5, ""),
}


def make_documents(script="latin", row_count=240):
    """Return texts of three topics. Each has 3 of its topic's 12 words and 3 of 24 shared ones."""
    first_letter, length, separator = ALPHABETS[script]
    rng, topics = np.random.default_rng(0), np.arange(row_count) % 3
    letters = first_letter + rng.integers(2_000 if script == "han" else 26, size=(60, length))
    words = np.array(["".join(map(chr, word)) for word in letters])
    own = 12 * topics[:, None] + rng.integers(12, size=(row_count, 3))
    indices = rng.permuted(np.c_[own, rng.integers(36, 60, size=(row_count, 3))], axis=1)
    return [separator.join(row) for row in words[indices]], topics


DOCUMENTS, TOPICS = make_documents()
WEIGHTS = text.TermWeights.fit(pa.array(DOCUMENTS))


@pytest.mark.parametrize("script", ALPHABETS)
def test_nearest_neighbors_share_the_topic_in_any_script(script):
    documents, topics = make_documents(script, 120)
    frame = pd.DataFrame({"note": documents})
    points = Encoder.fit(frame).transform(frame)
    nearest = np.argsort(points @ points.T, axis=1)[:, -2]
    assert (topics[nearest] == topics).mean() > 0.8


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (DOCUMENTS, "text"),
        (pd.Categorical(DOCUMENTS), "text"),
        (DOCUMENTS[:30], "text"),
        (DOCUMENTS[:100] * 20, "text"),
        (DOCUMENTS[:12] * 20, "category"),
        ([f"Order no. {n}" for n in range(200)], "category"),
        ([f"level {n % 100}" for n in range(900)], "category"),
        ([str(uuid.UUID(int=7**n % 2**128)) for n in range(50, 250)], "category"),
    ],
)
def test_free_text_is_distinguished_from_categories(values, expected):
    assert infer_feature_types(pd.DataFrame({"a": values}))["a"].type == expected


@pytest.mark.parametrize(
    ("family", "options"), [(0, {}), (1, {"analyzer": "char_wb", "ngram_range": (3, 5)})]
)
def test_tfidf_matches_scikit_learn(family, options):
    expected = TfidfVectorizer(sublinear_tf=True, min_df=2, **options).fit_transform(DOCUMENTS)
    actual = WEIGHTS.transform(pa.array(DOCUMENTS))[:, WEIGHTS.buckets // 2**20 == family]
    similarities = (actual @ actual.T).toarray()
    norms = np.sqrt(similarities.diagonal())
    cosines = similarities / np.outer(norms, norms)
    np.testing.assert_allclose(cosines, (expected @ expected.T).toarray(), atol=0.02)


@given(st.lists(st.none() | st.text() | st.sampled_from([*DOCUMENTS, " ".join(DOCUMENTS[:30])])))
def test_row_features_are_independent_of_other_rows(texts):
    texts = pa.array(texts, pa.large_string())
    matrix = WEIGHTS.transform(texts)
    assert np.isin(np.round((matrix * matrix).sum(axis=1), 4), (0, 1)).all()
    np.testing.assert_array_equal(WEIGHTS.transform(texts[1:]).toarray(), matrix[1:].toarray())


@pytest.mark.parametrize("distinct_count", [5, len(DOCUMENTS)])
def test_lsa_captures_the_variance_of_the_exact_svd(distinct_count):
    texts = pa.array(DOCUMENTS[:distinct_count] * 3)
    components, terms = text.fit_lsa(WEIGHTS, texts, 20), WEIGHTS.transform(texts).toarray()
    count = min(distinct_count, 20)
    np.testing.assert_allclose(components.T @ components, np.eye(count), atol=1e-3)
    exact = np.linalg.svd(terms, compute_uv=False)[:count]
    assert np.square(terms @ components).sum() > 0.95 * np.square(exact).sum()


def test_case_and_character_width_do_not_change_features():
    wide = "".join(
        chr(ord(letter) + 0xFEE0) if letter != " " else "\u3000" for letter in DOCUMENTS[0]
    )
    matrix = WEIGHTS.transform(pa.array([DOCUMENTS[0], DOCUMENTS[0].upper(), wide])).toarray()
    np.testing.assert_array_equal(matrix[1:], matrix[[0, 0]])


def test_term_buckets_are_stable():
    """Saved models depend on these hash functions."""
    words, ngrams = ["ab", "中"], [" ab", "ab ", " ab ", "中"]
    pair = murmurhash3_32("ab", positive=True) * 1_000_003 + murmurhash3_32("中", positive=True)
    expected = [abs(murmurhash3_32(word)) % 2**20 for word in words]
    expected += [2**20 + abs(murmurhash3_32(ngram)) % 2**20 for ngram in ngrams]
    weights = text.TermWeights.fit(pa.array(["ab 中", "ab 中"]))
    assert weights.buckets.tolist() == sorted([*expected, 2**21 + pair % 2**20])


@pytest.mark.usefixtures("small_blocks")
def test_text_beside_other_columns_is_learned_on_workers_and_saved(client, tmp_path):
    noise = np.random.default_rng(0).normal(size=len(TOPICS))
    frame = pd.DataFrame({"note": DOCUMENTS, "noise": noise, "color": ["red", "blue"] * 120})
    frame.loc[200, "note"] = None
    y, steps = keep_labels(TOPICS, 10), []
    model = make_classifier(n_rounds=1).fit(
        dd.from_pandas(frame, npartitions=5), y, progress=steps.append
    )
    assert model.score(frame, TOPICS) > 0.9
    assert "text: note; number: noise; category: color" in [step.note for step in steps]
    assert model.diagnostics_["plan"]["working_data"] > len(frame) * 4 * 4 * text.LSA_COMPONENTS
    with dask.config.set(scheduler="synchronous"):
        assert_same_model(make_classifier(n_rounds=1).fit(frame, y), model, frame)
    model.save(tmp_path / "model.zip")
    assert_same_model(load(tmp_path / "model.zip"), model, frame)


def test_text_outside_a_frame_and_a_bare_vectorizer_get_advice():
    frame, y = pd.DataFrame({"note": DOCUMENTS}), keep_labels(TOPICS, 12)
    with pytest.raises(InputError, match=r"X\.to_frame"):
        make_classifier().fit(frame["note"], y)
    learner = make_pipeline(TfidfVectorizer(), LogisticRegression())
    with pytest.raises(InputError, match="TfidfVectorizer, takes one column"):
        make_classifier(estimator=learner).fit(frame, y)


def test_declared_type_changes_the_stored_similarity(tmp_path):
    frame, y = pd.DataFrame({"note": DOCUMENTS[:30] * 4}), keep_labels(TOPICS[:120], 3)
    make_classifier(n_rounds=1, store=tmp_path).fit(frame, y)
    model = make_classifier(n_rounds=1, store=tmp_path, column_types={"note": "text"}).fit(frame, y)
    assert model.diagnostics_["data"]["columns"][0]["type"] == "text"
    assert not model.diagnostics_["similarity"]["reused"]


def test_text_model_without_the_extra_raises_before_loading(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    steps = []
    with pytest.raises(InputError, match="`text` extra"):
        make_classifier(text_model=MINILM).fit(
            pd.DataFrame({"a": DOCUMENTS}), TOPICS, progress=steps.append
        )
    assert not steps


@pytest.mark.text_model
def test_text_model_generalizes_by_meaning_and_is_stored(tmp_path, monkeypatch):
    animals = ["dog", "cat", "horse", "rabbit", "sheep", "goat", "tiger", "wolf"]
    vehicles = ["car", "truck", "bus", "train", "bicycle", "van", "tram", "taxi"]
    forms = ["I saw a {}", "There is a {} outside", "Look at that {}"]
    frame = pd.DataFrame({"note": [f.format(w) for w in animals + vehicles for f in forms]})
    topics = np.repeat([0, 1], 24)
    model = make_classifier(estimator=None, text_model=MINILM, store=tmp_path / "store")
    model.fit(frame, keep_labels(topics, 9)).save(tmp_path / "model.zip")
    unseen = pd.DataFrame({"note": ["a small puppy", "a fast motorbike", None]})
    assert load(tmp_path / "model.zip").predict(unseen).tolist()[:2] == [0, 1]
    pretrained._load_model(MINILM).save(str(tmp_path / "copy"))
    moved = load(tmp_path / "model.zip").set_params(text_model=tmp_path / "copy")
    np.testing.assert_allclose(moved.predict_proba(unseen), model.predict_proba(unseen), atol=1e-4)
    assert pretrained._load_model.cache_info().currsize == 2

    monkeypatch.setattr(encodings, "embed_texts", lambda *_: pytest.fail("embedded again"))
    model.set_params(n_neighbors=5).fit(frame, keep_labels(topics, 12))
    assert (model.transduction_ == topics).mean() > 0.9


@pytest.mark.text_model
def test_unusable_text_model_raises(tmp_path):
    frame = pd.DataFrame({"note": DOCUMENTS})
    with pytest.raises(InputError, match="Cannot load `text_model`"):
        make_classifier(text_model=tmp_path / "absent").fit(frame, TOPICS)
    with pytest.raises(InputError, match="no column holds free text"):
        make_classifier(text_model=MINILM).fit(pd.DataFrame({"a": TOPICS}), TOPICS)
    other = encodings.PretrainedEncoding(0, MINILM, np.eye(384, dtype=np.float32)[0], 1.0)
    with pytest.raises(InputError, match="other embeddings than it gave in training"):
        other.transform(frame)


def test_dense_encoding_from_the_learners_terms_is_identical():
    words = np.random.default_rng(0).choice(["red", "green", "blue", "pink", "gray"], (2, 40, 6))
    frame = pd.DataFrame({"a": map(" ".join, words[0]), "b": map(" ".join, words[1]), "n": 1.5})
    encoder = Encoder.fit(frame)
    extended = encoder.add_learner_features(frame, frame, accepts_sparse=True).transform(frame)
    assert len(encoder.text_positions) == 2
    np.testing.assert_array_equal(
        encoder.transform_with_terms(frame, extended), encoder.transform(frame)
    )
