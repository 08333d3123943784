"""The S of a whole table, contracted to the rows of a sample as a fit contracts it to its nodes."""

from contextlib import nullcontext

import numpy as np
from scipy import sparse

from dsemiboost.boosting.problem import TableLoader
from dsemiboost.boosting.settings import FitSettings, resolve_settings
from dsemiboost.classifier import SemiBoostClassifier
from dsemiboost.evaluation.sample import RowSample, TableSampler
from dsemiboost.evidence.contraction import UNASSIGNED, assign_rows, contract_matrix
from dsemiboost.evidence.propagation import link_duplicates
from dsemiboost.execution.tasks import map_tasks, reduce_tree
from dsemiboost.similarity.sparsify import sparsify_matrix

SIMILARITY_PARAMETERS = (
    "n_neighbors",
    "similarity_columns",
    "text_model",
    "store",
    "storage_options",
)


def contract_similarity(
    model: SemiBoostClassifier, sampler: TableSampler, sample: RowSample
) -> tuple[sparse.csr_array, np.ndarray]:
    """Build the default method's S, or load it from the model's store, and contract it.

    Returns
    -------
    graph : symmetric sparse array of shape (n_sample_rows, n_sample_rows)
    row_counts : ndarray of shape (n_sample_rows,)
        The number of the table's rows that are assigned to each row of `sample`.
    """
    session, settings = sampler.session, _resolve_similarity_settings(model, sample)
    with settings.store.acquire_lock() if settings.store else nullcontext():
        loader = TableLoader(session, settings, sampler.table)
        S = sparsify_matrix(loader.load_similarity(sampler.source))

        node_rows = session.broadcast_value("node-rows", sample.rows)
        assignment, _ = assign_rows(S, node_rows)
        counts = map_tasks("count-rows", _count_assigned, assignment, n_nodes=len(sample.rows))
        tasks = contract_matrix(S, assignment, node_rows), reduce_tree("count-rows", sum, counts)
        graph, row_counts = session.compute(tasks, phase="Contracting")
    return link_duplicates(graph, sample.points), row_counts


def _resolve_similarity_settings(model: SemiBoostClassifier, sample: RowSample) -> FitSettings:
    # `column_types` may also name the labels, which are not validated here.
    declared = {
        key: column_type
        for key, column_type in (model.column_types or {}).items()
        if key in sample.column_types or isinstance(key, int)
    }
    parameters = {name: getattr(model, name) for name in SIMILARITY_PARAMETERS}
    default = SemiBoostClassifier(column_types=declared, **parameters)
    return resolve_settings(default.get_params(deep=False), has_matrix=False)


def _count_assigned(assignment: np.ndarray, n_nodes: int) -> np.ndarray:
    return np.bincount(assignment[assignment != UNASSIGNED], minlength=n_nodes)
