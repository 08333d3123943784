"""Finding regions of the graph with far fewer labels than rows, such as a class without labels."""

import numpy as np
from scipy import sparse
from scipy.special import betainc

from dsemiboost.reliability.novelty import diffuse_sources

TAIL_FRACTIONS = np.linspace(0.02, 0.3, 15)
SIGNIFICANCE = 0.002
MAX_LABEL_RATE = 0.5  # in an uncovered region, relative to the mean rate


def find_uncovered_nodes(
    graph: sparse.csr_array, label_weights: np.ndarray, folds: list[np.ndarray]
) -> np.ndarray:
    """Mask the unlabeled nodes of lowest label density, if held-out labels avoid such nodes.

    If the labels are a random sample, the density at a held-out label has a uniform rank among the
    unlabeled nodes. A significant lack of low ranks shows a region that no label stands for.

    Parameters
    ----------
    graph : symmetric sparse array of shape (n_nodes, n_nodes)
    label_weights : float32 ndarray of shape (n_nodes,)
        Weights under which the labels have the rows' class fractions. Zero if unlabeled.
    folds : list of ndarray
        Disjoint sets of labeled nodes.
    """
    is_unlabeled = label_weights == 0
    if not (any(map(len, folds)) and is_unlabeled.any()):
        return np.zeros_like(is_unlabeled)
    sources = np.tile(label_weights[:, None], len(folds) + 1)
    for index, fold in enumerate(folds):
        sources[fold, index] = 0
    *by_fold, density = diffuse_sources(graph, sources).T
    is_in_tail = np.vstack(
        [
            values[fold, None] <= np.quantile(values[is_unlabeled], TAIL_FRACTIONS)
            for fold, values in zip(folds, by_fold, strict=True)
        ]
    )
    weights = label_weights[np.concatenate(folds)].astype(np.float64)
    observed, n_effective = (
        weights @ is_in_tail / weights.sum(),
        weights.sum() ** 2 / (weights @ weights),
    )
    best = np.argmax(MAX_LABEL_RATE * TAIL_FRACTIONS - observed)
    fraction, count = TAIL_FRACTIONS[best], observed[best] * n_effective
    p_value = betainc(n_effective - count, count + 1, 1 - fraction)  # the binomial distribution
    if not (p_value < SIGNIFICANCE and observed[best] < MAX_LABEL_RATE * fraction):
        return np.zeros_like(is_unlabeled)
    return is_unlabeled & (density <= np.quantile(density[is_unlabeled], fraction))
