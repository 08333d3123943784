import numpy as np
import pytest
from scipy import sparse
from sklearn.svm import LinearSVC

from dsemiboost.ensemble.linear_svm import solve_linear_svm


@pytest.mark.parametrize("n_classes", [2, 5])
def test_solution_equals_liblinear(n_classes):
    rng = np.random.default_rng(0)
    X = sparse.random_array((300, 200), density=0.03, format="csr", rng=rng)
    y = (X @ rng.normal(size=(200, n_classes)) + np.linspace(0, 1, n_classes)).argmax(axis=1)
    weights = rng.uniform(0.2, 3, 300) * (np.arange(300) % 10 > 0)
    expected = LinearSVC(C=0.3, class_weight="balanced", tol=1e-8).fit(X, y, weights)
    coefficients, intercepts = solve_linear_svm(X, y, 0.3 * weights, seed=0, tolerance=1e-4)
    np.testing.assert_allclose(coefficients, expected.coef_.T, atol=1e-3)
    np.testing.assert_allclose(intercepts, expected.intercept_, atol=1e-3)
