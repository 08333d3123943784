"""Labels alone beside SemiBoost, on the handwritten digits that come with scikit-learn."""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from dsemiboost.classifier import SemiBoostClassifier
from dsemiboost.progress import Listener

LABELS_PER_DIGIT = 3


def compare_with_labels_alone(progress: Listener) -> str:
    """Fit one learner three ways, and return a table of accuracy on held-out images."""
    images, digits = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(
        images / 5, digits, test_size=500, stratify=digits, random_state=0
    )
    labeled_rows = np.concatenate(
        [np.flatnonzero(y == digit)[:LABELS_PER_DIGIT] for digit in range(10)]
    )
    y_partial = np.full_like(y, -1)
    y_partial[labeled_rows] = y[labeled_rows]

    learner = LogisticRegression(max_iter=1000)
    start = time.perf_counter()
    model = SemiBoostClassifier(learner, random_state=0).fit(X, y_partial, progress=progress)
    seconds = time.perf_counter() - start
    scores = {
        f"{len(labeled_rows)} labels alone": learner.fit(X[labeled_rows], y[labeled_rows]).score(
            X_test, y_test
        ),
        f"{len(labeled_rows)} labels and SemiBoost": model.score(X_test, y_test),
        f"all {len(y):,} labels": learner.fit(X, y).score(X_test, y_test),
    }
    return "\n".join(
        [
            f"Handwritten digits: {len(y):,} images to learn from, {len(y_test)} to test on.",
            "Accuracy of logistic regression with",
            *(f"  {name:26}{score:7.1%}" for name, score in scores.items()),
            f"SemiBoost took {seconds:.1f} s. For your own table:",
            "  dsemiboost fit DATA --label COLUMN --out DIR",
        ]
    )
