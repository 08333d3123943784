"""Loading the arguments of `fit` as validated blocks on the workers, according to a plan."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from dsemiboost.boosting.plan import Plan, ProblemSize, make_plan
from dsemiboost.boosting.settings import FitSettings
from dsemiboost.data.features import Features, estimate_feature_count, is_lazy, is_sparse
from dsemiboost.data.labels import LabelCoder
from dsemiboost.data.source import RowSource, read_sources
from dsemiboost.data.table import BlockTable
from dsemiboost.data.targets import Targets
from dsemiboost.data.validation import DataValidator, ValidatedData
from dsemiboost.errors import Setting
from dsemiboost.evidence.baseline import selects_columns
from dsemiboost.execution.preflight import check_worker_access, inspect_workers
from dsemiboost.execution.session import Session
from dsemiboost.progress import Listener, Step, show_progress
from dsemiboost.rows import make_spans
from dsemiboost.similarity.base import SimilarityMatrix
from dsemiboost.similarity.build import build_similarity
from dsemiboost.similarity.distances import check_not_distances
from dsemiboost.similarity.migration import migrate_entries
from dsemiboost.similarity.points import Points
from dsemiboost.similarity.precomputed import validate_matrix


@dataclass(frozen=True)
class Problem:
    plan: Plan
    table: BlockTable  # the learner's columns
    points: Points  # the similarity's columns
    targets: Targets
    coder: LabelCoder
    matrix: Any  # a precomputed S, or None
    part_lengths: dict[str, Any]  # of each source
    statistics: dict[str, Any]  # of the columns and classes


@contextmanager
def open_session(
    settings: FitSettings, X: Any, listener: Listener | None = None
) -> Iterator[Session]:
    """Yield a supervised session that shows its progress and holds the store's lock."""
    with ExitStack() as stack:
        if listener is None and settings.verbose:
            listener = stack.enter_context(show_progress())
        if settings.store:
            stack.enter_context(settings.store.acquire_lock())
        session = Session.from_context(lazy_input=is_lazy(X), listener=listener)
        stack.enter_context(session.supervise_tasks())
        yield session


def load_problem(
    session: Session, settings: FitSettings, X: Any, sources: dict[str, RowSource], matrix: Any
) -> Problem:
    learner_features = Features.from_table(X, settings.learner_columns, "learner_columns")
    loader = TableLoader(session, settings, X)
    sources = read_sources(session, sources)
    validator, n_rows = loader.create_validator(sources), sources["X"].n_rows
    matrix = None if matrix is None else validate_matrix(matrix, n_rows)

    plan = loader.make_plan(n_rows, validator, matrix)
    data, points = loader.load_table(validator, plan)
    if matrix is not None:
        check_not_distances(matrix, points.table)
    assert data.targets
    assert data.coder
    table, keep_layout = points.table, selects_columns(settings.estimator)
    # With equal columns, the learner and S share one table, and so its encoder.
    if keep_layout or learner_features.exclude_columns(data.removed_positions) != table.features:
        table = data.select_features(X, learner_features, keep_layout)
    return Problem(
        plan,
        table,
        points,
        data.targets,
        data.coder,
        matrix,
        {name: source.lengths for name, source in sources.items()},
        data.statistics,
    )


class TableLoader:
    """Checks the columns and the workers at once, and loads X only if its plan fits."""

    def __init__(self, session: Session, settings: FitSettings, X: Any) -> None:
        self._session, self._settings, self._X = session, settings, X
        estimate_feature_count(X)  # rejects a table that is too wide before it is read
        self._compared = Features.from_table(X, settings.similarity_columns, "similarity_columns")
        config = settings.similarity
        # The neighbor search needs dense points.
        self._is_embedded = config.is_embedded or (config.kind == "knn" and is_sparse(X))
        self._capacity = inspect_workers(session, settings.estimator)
        if settings.store:
            check_worker_access(session, settings.store.lock_file, Setting("store"))

    def make_plan(self, n_rows: int, validator: DataValidator, matrix: Any) -> Plan:
        config, store = self._settings.similarity, self._settings.store
        size = ProblemSize(
            n_rows,
            validator.estimate_row_width(),
            validator.n_classes,
            layout="sparse" if config.kind == "knn" or is_sparse(matrix) else "all pairs",
            n_neighbors=config.n_neighbors,
            is_embedded=self._is_embedded,
            is_precomputed=matrix is not None,
        )
        free_disk = store.get_available_bytes(n_rows) if store else None
        plan = make_plan(size, self._settings.tiles, self._capacity, store is not None, free_disk)
        self._session.report_step(Step("plan", 1, 1, str(plan)))
        return plan

    def create_validator(self, sources: dict[str, RowSource]) -> DataValidator:
        settings = self._settings
        options = settings.unlabeled, settings.column_types, settings.text_model
        return DataValidator(self._session, self._X, sources, *options)

    def load_table(self, validator: DataValidator, plan: Plan) -> tuple[ValidatedData, Points]:
        """Return all columns of X, and the points made from those that S compares."""
        if self._settings.store:
            migrate_entries(self._session, self._settings.store)
        data = validator.load_data(make_spans(plan.n_rows, plan.block_rows), self._settings.store)
        return data, Points(data.select_features(self._X, self._compared), self._is_embedded)

    def load_similarity(self, source: RowSource) -> SimilarityMatrix:
        """Build the S of X alone, with no labels, or load it from the store."""
        validator, settings = self.create_validator({"X": source}), self._settings
        plan = self.make_plan(source.n_rows, validator, matrix=None)
        _, points = self.load_table(validator, plan)
        return build_similarity(points, settings.similarity, plan.tiles, settings.store)
