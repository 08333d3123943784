"""The rounds that a fit took, and the rules that end them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd

from dsemiboost.boosting.loop import Round
from dsemiboost.progress import Listener, Step


class History(NamedTuple):
    rounds: Sequence[Round]
    accuracies: Sequence[float]  # on the validation rows, if there are any; first the baseline's
    stop_reason: str

    @property
    def kept_rounds(self) -> Sequence[Round]:
        """The rounds up to the last that is most accurate: more members lower the variance."""
        if not self.accuracies:
            return self.rounds
        return self.rounds[: len(self.rounds) - int(np.argmax(self.accuracies[::-1]))]

    def to_frame(self, classes: np.ndarray) -> pd.DataFrame:
        """Return the value of `history_`."""
        rounds, labels = self.rounds, classes.tolist()
        columns = {
            "alpha": np.array([round_.alpha for round_ in rounds]),
            "error": np.array([round_.error for round_ in rounds]),
            "objective": np.array([round_.objective for round_ in rounds]),
            "drawn": np.array([round_.n_drawn for round_ in rounds]),
            "seconds": np.array([round_.seconds for round_ in rounds]),
        }
        if self.accuracies:
            columns["validation_accuracy"] = np.array(self.accuracies[1:])
        counts = np.array([r.pseudo_label_counts for r in rounds], int).reshape(-1, len(labels))
        columns |= {f"pseudo_{label}": n for label, n in zip(labels, counts.T, strict=True)}
        return pd.DataFrame(columns, pd.RangeIndex(1, len(rounds) + 1, name="round"))


def collect_history(
    rounds: Iterator[Round],
    n_rounds: int,
    patience: int | None,
    compute_accuracy: Callable[[Sequence[Round]], float] | None,
    report_step: Listener,
) -> History:
    """Take up to `n_rounds` of the lazy `rounds`, and score each if there are validation rows."""
    taken: list[Round] = []
    accuracies = [compute_accuracy(taken)] if compute_accuracy else []
    report_step(Step("Rounds", 0, n_rounds))
    for round_ in islice(rounds, n_rounds):
        taken.append(round_)
        note = f"α {round_.alpha:.3f}, error {round_.error:.3f}"
        report_step(Step("Rounds", len(taken), n_rounds, note))
        if compute_accuracy:
            accuracies.append(compute_accuracy(taken))
            if _should_stop_early(accuracies[1:], patience):
                return History(taken, accuracies, "validation accuracy stopped improving")
    reason = "all rounds ran" if len(taken) == n_rounds else "alpha was not positive"
    return History(taken, accuracies, reason)


def _should_stop_early(accuracies: Sequence[float], patience: int | None) -> bool:
    """Whether none of the last `patience` rounds improved on the earlier rounds."""
    return patience is not None and len(accuracies) - 1 - int(np.argmax(accuracies)) >= patience
