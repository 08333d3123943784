from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits, make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from dsemiboost import SemiBoostClassifier

Digits = namedtuple("Digits", "model X y truth flipped")


@pytest.fixture(scope="session")
def moons():
    """Two arcs, labeled at 12 rows each: the frame, its labels and the truth."""
    X, codes = make_moons(900, noise=0.06, random_state=0)
    frame = pd.DataFrame(X, columns=["a", "b"], index=np.arange(900) + 5000)
    truth = pd.Series(np.array(["lower", "upper"])[codes], frame.index)
    return frame, truth.where(truth.groupby(truth).cumcount() < 12), truth


@pytest.fixture(scope="session")
def model(moons):
    model = SemiBoostClassifier(KNeighborsClassifier(11), n_rounds=3, random_state=0)
    return model.fit(*moons[:2])


@pytest.fixture(scope="session")
def digits():
    """A fitted model with its X and y, the truth, and the flipped rows. No 6 has a label."""
    X, truth = load_digits(return_X_y=True, as_frame=True)
    X, y = X / 16, truth.where(truth != 6).sample(frac=1, random_state=0)
    y = y.where(y.groupby(y).cumcount() < 20).sort_index()
    flipped = y.dropna().sample(30, random_state=0).index
    y[flipped] = y[flipped].map(
        dict(zip([0, 1, 2, 3, 4, 5, 7, 8, 9], [3, 4, 5, 7, 8, 9, 0, 1, 2], strict=True))
    )
    y = y.astype("Int64")
    model = SemiBoostClassifier(LogisticRegression(tol=1e-2), n_rounds=2, random_state=0)
    return Digits(model.fit(X, y), X, y, truth, flipped)
