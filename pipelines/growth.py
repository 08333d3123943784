"""Measure the default's accuracy against the number of unlabeled rows, for docs/accuracy.md.

    python pipelines/growth.py [ROWS ...]

Three classes are the arms of a twisted spiral in four dimensions, with narrow gaps between them.
The 30 labels are the same at every size. Only a dense sample of unlabeled rows reveals the gaps.
"""

import argparse

import numpy as np

from dsemiboost import SemiBoostClassifier

N_CLASSES = 3
LABELS_PER_CLASS = 10
TEST_ROWS = 20_000
GAP = 0.3  # the empty fraction of the angle from one arm to the next


def make_spiral(n_rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return rows and their classes. A smaller `n_rows` gives a prefix of the same rows."""
    arm, offset, area, height, depth = np.random.default_rng(seed).random((n_rows, 5)).T
    classes, radius = (arm * N_CLASSES).astype(int), np.sqrt(0.3 + 0.7 * area)
    angle = 2 * np.pi * (classes + (1 - GAP) * offset) / N_CLASSES + 5 * radius + 3 * height
    columns = radius * np.cos(angle), radius * np.sin(angle), 2 * height, 2 * depth
    return np.column_stack(columns).astype(np.float32), classes


def measure_accuracy(n_unlabeled: int, seed: int) -> float:
    """Return the test accuracy in percent."""
    X, truth = make_spiral(TEST_ROWS + 1_000 + n_unlabeled, seed)
    candidates = np.arange(TEST_ROWS, TEST_ROWS + 1_000)
    labeled = np.concatenate(
        [candidates[truth[candidates] == code][:LABELS_PER_CLASS] for code in range(N_CLASSES)]
    )
    X_train = np.vstack([X[labeled], X[TEST_ROWS + 1_000 :]])
    y_train = np.r_[truth[labeled], np.full(n_unlabeled, -1)]
    model = SemiBoostClassifier(random_state=seed, verbose=False).fit(X_train, y_train)
    return 100 * model.score(X[:TEST_ROWS], truth[:TEST_ROWS])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", type=int, default=[0, 10_000, 100_000, 1_000_000])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    for n_unlabeled in args.rows:
        scores = [measure_accuracy(n_unlabeled, seed) for seed in range(args.seeds)]
        print(
            f"{n_unlabeled:>10,} rows: {np.mean(scores):.1f}%, worst {min(scores):.1f}%", flush=True
        )


if __name__ == "__main__":
    main()
