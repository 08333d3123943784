"""What a fit keeps in its store so that it can resume: the seed, L, and each round."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from dsemiboost.boosting.loop import Round
from dsemiboost.boosting.settings import FitSettings
from dsemiboost.data.table import compute_fingerprint
from dsemiboost.data.targets import Targets
from dsemiboost.ensemble.fingerprint import fingerprint_estimator
from dsemiboost.errors import InputError
from dsemiboost.evidence.baseline import Baseline
from dsemiboost.evidence.build import LabelEvidence
from dsemiboost.evidence.cross_validation import FoldPredictions
from dsemiboost.execution.tasks import make_meta, map_blocks, map_tasks
from dsemiboost.persistence import archive
from dsemiboost.progress import logger
from dsemiboost.similarity.base import SimilarityMatrix
from dsemiboost.storage import Location, StorageIOError
from dsemiboost.storage.blocks import ArrayGroup, DamagedBlockError
from dsemiboost.storage.store import StoreEntry

CHECKPOINT_FORMAT = 10  # raise it with any change that gives one seed other evidence or rounds

# The stored name of each field of `Round`, in order.
_ROUND_KEYS = (
    "member",
    "alpha",
    "error",
    "objective",
    "pseudo_labels",
    "drawn",
    "seconds",
    "disagreement",
)


class Checkpoint:
    """A fit's entry in the store. Without an entry, it saves and loads nothing."""

    def __init__(self, entry: StoreEntry | None, estimator: Any) -> None:
        self._entry, self._estimator = entry, estimator
        self._is_evidence_reused = False

    @property
    def facts(self) -> dict[str, Any]:
        """The entries of `diagnostics_`."""
        key = {"fingerprint": self._entry.key} if self._entry else {}
        return key | {"evidence_reused": self._is_evidence_reused}

    def load_or_save_seed(self, new_seed: int) -> int:
        """Return the seed with which this fit was first started."""
        if self._entry is None:
            return new_seed
        if "seed" not in self._entry.attributes:
            self._entry.update_attributes(seed=new_seed)
        return self._entry.attributes["seed"]

    def load_or_compute_evidence(
        self, S: SimilarityMatrix, n_classes: int, compute_evidence: Callable[[], LabelEvidence]
    ) -> LabelEvidence:
        """Return the evidence, with L kept on the workers. Compute it if it is not stored."""
        session, entry, chunks = S.session, self._entry, S.row_order.chunks[0]
        if entry is None:
            evidence = compute_evidence()
            return evidence._replace(L=session.cache_blocks(evidence.L, phase="Evidence")[0])
        groups, folds = (entry.group / "evidence").list_blocks(len(chunks)), entry.group / "folds"

        def load_evidence() -> LabelEvidence:
            arrays = {name: folds.read_array(name) for name in entry.attributes["folds"]}
            meta = make_meta(np.float32, n_classes)
            L = map_blocks("read-evidence", _read_evidence, groups, meta=meta, chunks=chunks)
            return LabelEvidence(
                session.cache_blocks(L, phase="Evidence")[0],
                entry.attributes["evidence"],
                FoldPredictions.from_arrays(arrays) if arrays else None,
            )

        if "evidence" in entry.attributes:
            with suppress(DamagedBlockError):
                stored, self._is_evidence_reused = load_evidence(), True
                return stored
        L, facts, predictions = compute_evidence()
        session.compute(map_tasks("write-evidence", _write_evidence, groups, L), phase="Evidence")
        folds.write_arrays(**(arrays := predictions.to_arrays() if predictions else {}))
        entry.update_attributes(evidence=facts, folds=list(arrays))
        return load_evidence()

    def load_rounds(self, max_rounds: int) -> list[Round]:
        """Return the finished rounds, up to the first that is missing or unreadable."""
        rounds: list[Round] = []
        while self._entry and len(rounds) < max_rounds:
            if not (file := self._locate_round(len(rounds) + 1)).exists():
                break
            try:
                content = archive.read_content(file, like=self._estimator)
            except StorageIOError:
                raise
            except InputError as error:
                logger.warning("Round %d is fitted again. %s", len(rounds) + 1, error)
                break
            rounds.append(Round(*(content[key] for key in _ROUND_KEYS)))
        return rounds

    def save_rounds(self, rounds: Iterator[Round], first_number: int) -> Iterator[Round]:
        """Yield the same rounds, each after it has been written to the store."""
        is_saving = self._entry is not None
        for number, round_ in enumerate(rounds, start=first_number):
            if is_saving:
                try:
                    content = dict(zip(_ROUND_KEYS, round_, strict=True))
                    archive.write_content(self._locate_round(number), content)
                except archive.UnsavableError as error:
                    logger.warning("Rounds are not checkpointed. %s", error)
                    is_saving = False
            yield round_

    def _locate_round(self, number: int) -> Location:
        assert self._entry
        return self._entry.group.create_file_directory("rounds") / f"{number:04}.zip"


def open_checkpoint(
    settings: FitSettings, S: SimilarityMatrix, baseline: Baseline, targets: Targets
) -> Checkpoint:
    """Open the store's entry for everything that determines the evidence and the rounds."""
    method, learner = settings.method, baseline.learner
    if settings.store is None:
        return Checkpoint(None, learner.estimator)
    labels = [a for a in (targets.codes, targets.weights, targets.groups) if a is not None]
    class_shares = settings.get_class_shares(targets.classes)
    key = {  # without n_rounds, so that a longer fit continues a shorter one
        "checkpoint_format": CHECKPOINT_FORMAT,
        "similarity": S.facts["fingerprint"],
        "row_order": compute_fingerprint(S.session, S.row_order),  # L is stored in it
        "features": baseline.table.fingerprint,  # as the learner sees them
        "labels": compute_fingerprint(S.session, *labels),
        "classes": targets.classes.tolist(),
        "learner": fingerprint_estimator(learner.estimator),
        "method": method.method,
        "C": method.C,
        "draw": [method.draw, method.draw_fraction, method.draw_rows_per_class],
        "learning_rate": method.learning_rate,
        "class_prior": None if class_shares is None else class_shares.tolist(),
        "seed": settings.seed if settings.is_seeded else None,
    }
    return Checkpoint(settings.store.open_entry("fits", key), learner.estimator)


def _read_evidence(group: ArrayGroup) -> np.ndarray:
    return group.read_array("L")


def _write_evidence(group: ArrayGroup, L: np.ndarray) -> None:
    group.write_arrays(L=L)
