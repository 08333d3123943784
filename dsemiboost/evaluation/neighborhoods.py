"""What the neighbor graph shows about the labels: where none is near, and which reach farthest."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from dsemiboost.errors import InputError
from dsemiboost.evaluation.sample import RowSample, open_sampler
from dsemiboost.progress import Listener
from dsemiboost.reliability.novelty import compute_novelty, diffuse_sources
from dsemiboost.rows import group_indices, make_spans, normalize_rows
lazy from dsemiboost.classifier import SemiBoostClassifier

GRAPH_ROWS = 10_000  # labeled and unlabeled rows each
MIN_REGION_NOVELTY = np.log(4)  # labels are this much sparser than average in an unlabeled region
MIN_REGION_ROWS = 10
MIN_EXPECTED_LABELS = 2  # a smaller region often lacks a label by chance
MAX_QUERY_ROWS = 1000
QUERY_BATCH_ROWS = 100


def find_unlabeled_regions(sample: RowSample, graph: sparse.csr_array) -> list[np.ndarray]:
    """Find large connected groups of rows with no label nearby in `graph`.

    Returns each group's indices into `sample`, the largest group first. Within a group, the rows
    nearest to its mean come first.
    """
    if not sample.is_labeled.any():
        return []
    is_novel = compute_novelty(graph, sample.is_labeled) > MIN_REGION_NOVELTY
    nodes = np.flatnonzero(is_novel & ~sample.is_labeled)
    n_components, components = connected_components(graph[nodes][:, nodes], directed=False)
    min_rows = max(MIN_REGION_ROWS, MIN_EXPECTED_LABELS / sample.is_labeled.mean())
    regions = []
    for members in group_indices(components, n_components):
        if len(members) >= min_rows:
            points = sample.points[nodes[members]]
            distances = np.linalg.norm(points - points.mean(axis=0), axis=1)
            regions.append(nodes[members[np.argsort(distances, kind="stable")]])
    return sorted(regions, key=len, reverse=True)


def compute_total_influence(sample: RowSample) -> np.ndarray:
    """Return each labeled row's fraction of the influence on all unlabeled rows of `sample`."""
    density = diffuse_sources(sample.graph, sample.is_labeled.astype(np.float32))
    shares = np.where(sample.is_labeled | (density == 0), 0, 1 / np.maximum(density, 1e-30))
    totals = _diffuse_backward(sample, shares[:, None])[sample.is_labeled, 0]
    return totals / max(totals.sum(), 1e-30)


def find_influential_labels(
    model: SemiBoostClassifier,
    X: Any,
    y: Any,
    rows: Any,
    n: int = 3,
    *,
    ids: Any = None,
    progress: Listener | None = None,
) -> pd.DataFrame:
    """Find the labeled rows that influence some training rows most.

    A label's influence on a row is its fraction of the visits to labeled rows by random walks
    from that row over the neighbor graph, along which a fit spreads the labels.

    Parameters
    ----------
    model : SemiBoostClassifier
    X, y
        The training data, in any form that `fit` takes.
    rows : int or sequence of int
        Positions in X of at most 1,000 rows to explain.
    n : int, default=3
        The number of labeled rows for each. Fewer are returned if the walks reach fewer.
    ids : array or series, optional
        An id for each row, copied to the result.
    progress : callable, optional
        Takes each `dsemiboost.progress.Step`, in place of the bars.

    Returns
    -------
    DataFrame
        The labeled row's id and position `row`, the `explained_row`, the `label`, its `influence`
        from 0 to 1, and the columns of X if it is a frame.
    """
    rows = np.atleast_1d(rows)
    if rows.dtype.kind not in "iu" or not 1 <= len(rows) <= MAX_QUERY_ROWS or n < 1:
        raise InputError(
            f"rows must hold 1 to {MAX_QUERY_ROWS:,} integer positions, and n must be at least 1."
        )
    with open_sampler(model, X, y, ids=ids, progress=progress) as sampler:
        sample = sampler.draw_sample(GRAPH_ROWS, GRAPH_ROWS, rows)
    if len(missing := np.setdiff1d(rows, sample.rows)):
        raise InputError(f"rows holds {missing[0]}, but X has {sample.n_rows:,} rows.")

    labeled, frames = np.flatnonzero(sample.is_labeled), []
    for span in make_spans(len(rows), QUERY_BATCH_ROWS):
        starts = (sample.rows[:, None] == rows[span]).astype(np.float32)
        influence = normalize_rows(_diffuse_backward(sample, starts)[labeled].T)
        strongest = np.argsort(-influence, axis=1, kind="stable")[:, :n]
        queries, ranks = np.nonzero(np.take_along_axis(influence, strongest, axis=1))
        indices = labeled[strongest[queries, ranks]]
        frames.append(
            sample.describe_rows(
                indices,
                explained_row=rows[span][queries],
                label=sample.classes[sample.codes[indices]],
                influence=influence[queries, strongest[queries, ranks]],
            )
        )
    return pd.concat(frames)


def _diffuse_backward(sample: RowSample, starts: np.ndarray) -> np.ndarray:
    """Apply the transpose of `diffuse_sources`, which on a symmetric graph is a rescaling of it."""
    degrees = np.maximum(sample.graph.sum(axis=1), 1e-30)[:, None].astype(np.float64)
    return degrees * diffuse_sources(sample.graph, starts / degrees)
