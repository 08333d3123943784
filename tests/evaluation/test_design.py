import numpy as np
from sklearn.metrics.pairwise import rbf_kernel

from dsemiboost.evaluation.design import NOISE_VARIANCE, select_design


def test_each_selected_row_minimizes_the_exact_posterior_variance():
    rng = np.random.default_rng(0)
    coordinates, weights = rng.normal(size=(40, 5)), rng.random(40)
    kernel = rbf_kernel(coordinates, gamma=1 / coordinates.var(axis=0).sum())

    def compute_total_variance(rows):
        observed = kernel[np.ix_(rows, rows)] + NOISE_VARIANCE * np.eye(len(rows))
        return weights @ np.diag(kernel - kernel[:, rows] @ np.linalg.solve(observed, kernel[rows]))

    expected = [0, 1, 2]
    for _ in range(8):
        remaining = np.setdiff1d(np.arange(40), expected)
        expected.append(min(remaining, key=lambda row: compute_total_variance([*expected, row])))
    selected = select_design(coordinates, weights, np.arange(40) < 3, np.arange(3, 40), 8)
    assert selected.tolist() == expected[3:]
