"""Synthetic rows and a learner's outputs on them, which show whether it still predicts as saved.

The rows are random numbers of the learner's input width. They derive from no training row.
"""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dsemiboost.ensemble.probabilities import predict_class_probabilities

ROW_COUNT = 48
MAX_NONZERO_PER_ROW = 200
MAX_DENSE_COLUMNS = 100_000
TOLERANCE = 1e-5
MIN_VARIATION = 1e-2  # outputs that vary less between rows cannot reveal a change

type Probe = dict[str, Any]  # "rows" (CSR), "layout", "column_names", "outputs"


def record_probes(learner: Any) -> list[Probe]:
    """Return a probe for each kind of input that the learner accepts, or none if uninformative."""
    if not (hasattr(learner, "n_features_in_") and hasattr(learner, "classes_")):
        return []
    names = getattr(learner, "feature_names_in_", None)
    probes = []
    for rows, layout in _generate_rows(int(learner.n_features_in_)):
        probe = {"rows": rows, "layout": layout, "column_names": names}
        with suppress(Exception):  # the learner may reject negative, missing or sparse values
            probe["outputs"] = _compute_outputs(learner, probe)
            if _matches_probe(learner, probe):  # false for randomized or NaN outputs
                probes.append(probe)
    is_informative = any(np.ptp(each["outputs"], axis=0).max() > MIN_VARIATION for each in probes)
    return probes if is_informative else []


def verify_probes(learner: Any, probes: list[Probe]) -> None:
    """Raise an exception unless the learner reproduces the recorded outputs."""
    if not all(_matches_probe(learner, probe) for probe in probes):
        raise ValueError("its predictions differ from those recorded when it was saved")


def _generate_rows(n_features: int) -> Iterator[tuple[sparse.csr_array, str]]:
    rng = np.random.default_rng(0)
    signed = sparse.random_array(
        (ROW_COUNT, n_features),
        density=min(MAX_NONZERO_PER_ROW / n_features, 0.8),
        format="csr",
        rng=rng,
        data_sampler=lambda size: rng.choice(np.r_[-8:0, 1:9] / 4, size),  # compresses well
    )
    scales = np.resize([0.1, 1, 1, 1, 10, 10, 100, 1000], ROW_COUNT)
    signed.data *= np.repeat(scales, np.diff(signed.indptr))
    yield signed, "sparse"
    if n_features <= MAX_DENSE_COLUMNS:
        with_missing = signed.copy()
        with_missing.data[::5] = np.nan
        yield from ((rows, "dense") for rows in (signed, abs(signed), with_missing))


def _compute_outputs(learner: Any, probe: Probe) -> np.ndarray:
    """Return the probabilities, with the predicted class code as a last column."""
    X = probe["rows"]
    if probe["layout"] == "dense":
        X = X.toarray()
        if probe["column_names"] is not None:
            X = pd.DataFrame(X, columns=probe["column_names"])
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        n_classes = int(np.max(learner.classes_)) + 1
        probabilities = predict_class_probabilities(learner, X, n_classes)
        return np.column_stack([probabilities, learner.predict(X.copy())])


def _matches_probe(learner: Any, probe: Probe) -> bool:
    actual, expected = _compute_outputs(learner, probe), probe["outputs"]
    if actual.shape != expected.shape:
        return False
    # Rounding may decide a tie between classes differently on another CPU.
    probabilities = expected[:, :-1]
    is_tied = (probabilities >= probabilities.max(axis=1, keepdims=True) - TOLERANCE).sum(
        axis=1
    ) > 1
    is_close = np.abs(actual - expected) <= TOLERANCE
    return bool(is_close[:, :-1].all() and (is_close[:, -1] | is_tied).all())
