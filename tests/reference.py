"""The formulas of docs/method.md, written out directly in float64 with no code of the package."""

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.base import clone


def compute_rbf(X, sigma):
    return np.exp(-cdist(X, X, "sqeuclidean") / sigma**2)


def compute_knn(X, k, sigma=None):
    squares = cdist(X, X, "sqeuclidean")
    np.fill_diagonal(squares, np.inf)
    kth = np.sort(squares, axis=1)[:, [k - 1]]
    weights = np.exp(-4 * squares / kth if sigma is None else -squares / sigma**2)
    W = np.where(squares <= kth, weights, 0)
    return (W + W.T) / 2


def compute_pq(S, signs, H, C):
    """The paper's equations 9 and 10. `signs` is ±1, or 0 for the unlabeled rows that H covers."""
    unlabeled = signs == 0
    among = S[np.ix_(unlabeled, unlabeled)]
    to_plus, to_minus = (S[np.ix_(unlabeled, signs == sign)].sum(axis=1) for sign in (1, -1))
    p = np.exp(-2 * H) * to_plus + C / 2 * (among * np.exp(H[None] - H[:, None])).sum(axis=1)
    q = np.exp(2 * H) * to_minus + C / 2 * (among * np.exp(H[:, None] - H[None])).sum(axis=1)
    return p, q


def compute_binary_objective(S, signs, H, C):
    unlabeled = signs == 0
    to_labels = S[np.ix_(~unlabeled, unlabeled)] * np.exp(-2 * np.outer(signs[~unlabeled], H))
    among = S[np.ix_(unlabeled, unlabeled)] * np.exp(H[:, None] - H[None])
    return to_labels.sum() + C * among.sum()


def run_semiboost(X, y, S, learner, n_rounds):
    """The paper's algorithm with the top-10% draw. Yields p, q, F, α and then H for each round."""
    signs, unlabeled = np.where(y < 0, 0, 2 * y - 1), np.flatnonzero(y < 0)
    C, H = (y >= 0).sum() / len(unlabeled), np.zeros(len(unlabeled))
    for _ in range(n_rounds):
        p, q = compute_pq(S, signs, H, C)
        F = compute_binary_objective(S, signs, H, C)
        top = np.sort(np.argsort(-np.abs(p - q))[: round(0.1 * len(H))])
        rows, labels = np.r_[np.flatnonzero(y >= 0), unlabeled[top]], np.r_[y[y >= 0], (p > q)[top]]
        h = 2 * clone(learner).fit(X[rows], labels).predict(X[unlabeled]) - 1
        alpha = np.log(np.where(h > 0, p, q).sum() / np.where(h > 0, q, p).sum()) / 4
        if alpha <= 0:
            return
        H = H + alpha * h
        yield p, q, F, alpha, H


def compute_objective(S, L, H, C):
    """F for any number of classes, over the unlabeled rows."""
    gaps = H[:, None, :] - H[:, :, None]  # [i, c, k] is H_ik - H_ic
    others = 1 - np.eye(H.shape[1])
    to_labels = (L[:, :, None] * np.exp(gaps) * others).sum()
    return to_labels + C / 2 * (S[:, :, None] * np.exp(H[:, None] - H[None])).sum()
