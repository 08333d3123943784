from concurrent.futures import ThreadPoolExecutor

import lightgbm
import numpy as np
import pytest
from scipy import sparse

from dsemiboost.ensemble import candidates
from dsemiboost.ensemble.portable import apply_operations


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_converted_boosting_equals_lightgbm(n_classes, container, monkeypatch):
    rng, boosters = np.random.default_rng(0), []
    X = rng.integers(-3, 4, (400, 4)).astype(np.float32)
    y = (X.sum(axis=1) % n_classes).astype(int)
    if container is np.array:
        X[::5, 0] = X[300::3, 1] = np.nan  # column 1 is missing only after training

    def record_booster(*arguments):
        boosters.append(lightgbm.engine.train(*arguments))
        return boosters[0]

    monkeypatch.setattr(lightgbm, "train", record_booster)
    operations = candidates.fit_boosting(container(X[:300]), y[:300], None, seed=0)
    actual = apply_operations(operations, container(X))
    expected = boosters[0].predict(X).reshape(400, -1)
    np.testing.assert_allclose(actual[:, -expected.shape[1] :], expected, atol=1e-12)


def test_concurrent_text_fits_give_one_model():
    X = sparse.random_array((2_000, 3_000), density=0.01, format="csr", rng=0)
    y = np.arange(2_000) % 4

    def fit_and_predict(_):
        return apply_operations(candidates.fit_linear_svm(X, y, None, 0, True, C=1), X)

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(fit_and_predict, range(4))
    np.testing.assert_array_equal(others, [first] * 3)
