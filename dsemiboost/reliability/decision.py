"""The class that a model predicts from its probabilities, wherever that is shown or scored."""

from typing import NamedTuple

import numpy as np


class Decisions(NamedTuple):
    codes: np.ndarray
    confidence: np.ndarray  # the probability of each predicted class


def decide_classes(probabilities: np.ndarray, threshold: float | None) -> Decisions:
    """Take each row's likeliest class, or of two the second from the probability `threshold`."""
    if threshold is None:
        codes = probabilities.argmax(axis=1)
    else:
        codes = (probabilities[:, 1] >= threshold).astype(np.intp)
    return Decisions(codes, probabilities[np.arange(len(codes)), codes])
