"""Groups of labeled rows that are copies of each other, and so must share a fold."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components
lazy import faiss

from dsemiboost.rows import Rows, hash_rows, stack_rows, take_rows, view_rows

MAX_COPIES = 32  # of a near-duplicate; exact copies have no limit
MAX_SEARCH_ROWS = 30_000  # the search is quadratic; among more labels only exact copies are found
MAX_REFERENCE_ROWS = 4000
MIN_GAP = 1.4  # the next labeled row is this many times farther away than the farthest copy
MIN_PAIR_GAP = 2  # the same for a single copy, since close pairs also occur by chance
MIN_EXCESS = 4  # copies are this many times more frequent among labeled than among unlabeled rows
MIN_EXPECTED = 3  # with fewer unlabeled rows expected among the copies, their absence says little
MIN_UNTESTED_GAP = 4  # and so this gap is required
MAX_COMPARED_COLUMNS = 24
MAX_VALUE_FREQUENCY = 0.02  # of a rare value, among the unlabeled rows
MAX_LABELED_FREQUENCY = 0.1  # among the labeled rows, if there are no others
MIN_SHARED_FRACTION = 0.6  # of the information in a row's rare values


def group_duplicates(
    labeled_points: np.ndarray,
    unlabeled_points: np.ndarray,
    groups: np.ndarray | None = None,
    rows: tuple[Rows, Rows] | None = None,
) -> np.ndarray:
    """Give duplicate and near-duplicate labeled rows the same group id.

    Duplicates are equal, or share most of their rare values, or lie in a small ball with a wide gap
    to the next labeled row. A value or ball that is as frequent among the unlabeled rows, as in
    discrete data, does not count: new rows will repeat it too.

    Parameters
    ----------
    labeled_points : float32 ndarray of shape (n_labels, n_components)
    unlabeled_points : float32 ndarray of shape (n_unlabeled, n_components)
        A uniform sample. It may be empty.
    groups : ndarray of shape (n_labels,), optional
        Integer ids of rows that the user says belong together. They are merged with the duplicates.
    rows : pair of tables, optional
        The labeled and the unlabeled rows, whose columns the points may mix.

    Returns
    -------
    ndarray of shape (n_labels,)
        Group ids from 0, in the order of each group's first row.
    """
    n_labels, step = len(labeled_points), 1 + len(unlabeled_points) // MAX_REFERENCE_ROWS
    reference = unlabeled_points[::step]
    _, first_rows, values = np.unique(
        view_rows(np.vstack([labeled_points, reference])), return_index=True, return_inverse=True
    )
    label_counts = np.bincount(values[:n_labels], minlength=len(first_rows))
    reference_counts = np.bincount(values[n_labels:], minlength=len(first_rows))
    is_common = MIN_EXCESS * reference_counts * n_labels > (label_counts - 1) * len(reference)
    is_common &= reference_counts > 0
    rare = np.flatnonzero(~is_common[values[:n_labels]])
    originals = first_rows[values[rare]]

    links = [np.stack([rare, originals]), _link_shared_values(labeled_points, reference)]
    if rows is not None:
        links.append(_link_shared_values(rows[0], take_rows(rows[1], slice(None, None, step))))
    if 1 < len(distinct := np.unique(originals)) <= MAX_SEARCH_ROWS:
        links.append(distinct[_link_near_duplicates(labeled_points[distinct], reference)])
    return _join_links(links, groups, n_labels)


def group_distinctive_copies(points: np.ndarray, X: Rows, groups: np.ndarray) -> np.ndarray:
    """Like `group_duplicates` for labeled rows X alone. Equal rows of common values stay apart."""
    links = [_link_shared_values(X, take_rows(X, slice(0)))]
    if len(distinct := np.unique_all(view_rows(points)).indices) > 1:
        links.append(distinct[_link_near_duplicates(points[distinct], points[:0])])
    return _join_links(links, groups, len(points))


def _join_links(links: list[np.ndarray], groups: np.ndarray | None, n_labels: int) -> np.ndarray:
    """Number the connected components of `links` and of the user's `groups`."""
    if groups is not None:
        unique = np.unique_all(groups)
        links.append(np.stack([np.arange(n_labels), unique.indices[unique.inverse_indices]]))
    edges = np.hstack(links)
    graph = sparse.coo_array((np.ones(edges.shape[1]), tuple(edges)), (n_labels, n_labels))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def _link_shared_values(labeled: Rows, reference: Rows) -> np.ndarray:
    """Return the (2, n_links) pairs of rows that share more rare values than chance explains.

    Such copies can differ widely in another column, such as the time at which each was recorded.
    """
    n_labels, n_reference = labeled.shape[0], reference.shape[0]
    own, others = np.split(_factorize_columns(stack_rows([labeled, reference])), [n_labels])
    label_counts = np.bincount(own.ravel())[own]
    if n_reference:
        frequencies = (np.bincount(others.ravel(), minlength=own.max() + 1)[own] + 1) / n_reference
        is_rare = frequencies <= MAX_VALUE_FREQUENCY + 1 / n_reference
    else:  # the copies themselves then raise a value's frequency
        frequencies = label_counts / n_labels
        is_rare = frequencies <= MAX_LABELED_FREQUENCY
    is_rare &= label_counts <= MAX_COPIES + 1
    information = is_rare * -np.log(frequencies)
    entries = np.sqrt(information[is_rare]), (np.nonzero(is_rare)[0], own[is_rare])
    values, totals = sparse.csr_array(entries, (n_labels, own.max() + 1)), information.sum(axis=1)
    shared = (values @ values.T).tocoo()
    # The second bound is the information at which one pair in a hundred tables would match.
    required = MIN_SHARED_FRACTION * np.maximum(totals[shared.row], totals[shared.col])
    is_copy = shared.data >= np.maximum(required, np.log(50 * n_labels**2))
    return np.stack([shared.row[is_copy], shared.col[is_copy]])


def _factorize_columns(table: Rows) -> np.ndarray:
    """Number the values of some evenly spaced columns, or of the least sparse ones.

    No two columns share a number.
    """
    if sparse.issparse(table):
        order = np.argsort(-np.bincount(table.indices, minlength=table.shape[1]), kind="stable")
        table = table[:, order[:MAX_COMPARED_COLUMNS]].toarray()
    frame = pd.DataFrame(table, copy=False).iloc[:, :: 1 + table.shape[1] // MAX_COMPARED_COLUMNS]
    columns = (hash_rows(each) if each.dtype.kind == "O" else each for _, each in frame.items())
    codes = np.column_stack([pd.factorize(each, use_na_sentinel=False)[0] for each in columns])
    return codes + len(codes) * np.arange(codes.shape[1])


def _link_near_duplicates(points: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the (2, n_links) pairs of distinct `points` that are near-duplicates."""
    squared, neighbors = faiss.knn(points, points, min(MAX_COPIES + 2, len(points)))
    # Column j describes the ball that holds a point and its j + 1 nearest neighbors.
    radii, gaps = squared[:, 1:-1], squared[:, 2:] / np.maximum(squared[:, 1:-1], 1e-30)
    n_copies = np.arange(1, radii.shape[1] + 1)
    n_expected = n_copies * len(reference) / len(points)
    min_gaps = np.where(n_expected < MIN_EXPECTED, MIN_UNTESTED_GAP, MIN_GAP)
    min_gaps[:1] = np.maximum(min_gaps[:1], MIN_PAIR_GAP)
    is_group = gaps > min_gaps**2
    if len(reference):
        # A ball that also holds its share of unlabeled rows is a cluster of the data.
        to_reference = faiss.knn(points, reference, min(MAX_COPIES, len(reference)))[0]
        n_allowed = np.minimum(n_expected / MIN_EXCESS, to_reference.shape[1] - 1).astype(int)
        is_group &= to_reference[:, n_allowed] > radii
    sizes = (is_group * n_copies).max(axis=1, initial=0)
    rows, ranks = np.nonzero(np.arange(squared.shape[1]) <= sizes[:, None])
    links = sparse.csr_array(
        (np.ones(len(rows)), (rows, neighbors[rows, ranks])), (len(points),) * 2
    )
    return np.stack((links * links.T).nonzero())
