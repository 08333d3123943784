import threading

import dask
import numpy as np
from dask.diagnostics import Profiler

from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import create_task
from tests.problems import assert_same_model, make_classifier, make_problem

X, y, _ = make_problem()


def test_configured_scheduler_runs_the_tasks():
    task = create_task("thread", threading.get_ident)
    assert Session().compute([task]) != [threading.get_ident()]
    with dask.config.set(scheduler="synchronous"):
        assert Session().compute([task]) == [threading.get_ident()]


def test_dask_profiler_sees_the_tasks_of_a_fit():
    with Profiler() as profiler:
        make_classifier().fit(X, y)
    assert "semiboost_pq" in {dask.utils.key_split(task.key) for task in profiler.results}


def test_fit_ignores_the_callers_floating_point_error_settings():
    with dask.config.set(scheduler="synchronous"), np.errstate(all="raise"):
        model = make_classifier(method="paper").fit(X, y)
    assert_same_model(model, make_classifier(method="paper").fit(X, y), X)
