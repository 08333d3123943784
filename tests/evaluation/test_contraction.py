import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components
from sklearn.linear_model import LogisticRegression

from dsemiboost import SemiBoostClassifier
from dsemiboost.evaluation.contraction import contract_similarity
from dsemiboost.evaluation.sample import open_sampler


def test_contraction_reuses_stored_matrix_and_keeps_gap_that_sample_misses(tmp_path):
    # Two parallel lines. The gap exceeds 10 row spacings of the table, but not of the sample.
    position, line = np.tile(np.linspace(0, 1, 500), 2), np.repeat([0, 1], 500)
    X = pd.DataFrame({"a": position, "b": position + 0.08 * line})
    y = pd.Series(line, name="line").where(np.arange(1000) % 100 == 0)
    options = {"store": tmp_path, "column_types": {"line": "category"}}
    model = SemiBoostClassifier(LogisticRegression(), n_rounds=1, **options).fit(X, y)
    with open_sampler(model, X, y) as sampler:
        sample = sampler.draw_sample(None, 60)
        graph, row_counts = contract_similarity(model, sampler, sample)

    assert connected_components(sample.graph)[0] == 1
    assert connected_components(graph)[1].tolist() == line[sample.rows].tolist()
    assert np.bincount(line[sample.rows], row_counts).tolist() == [500, 500]
    assert len([path for path in (tmp_path / "similarity").iterdir() if path.is_dir()]) == 1
