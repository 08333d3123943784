"""The record of one run, and its stored form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """The content of summary.json, whose keys are documented in docs/operations.md."""

    run_id: str
    start_time: str
    is_promoted: bool
    reason: str
    previous_run_id: str | None
    versions: dict[str, str]
    fingerprints: dict[str, str | None]
    metrics: dict[str, float]
    phase_seconds: dict[str, float]
    diagnostics: dict[str, Any]
    history: list[dict[str, Any]]
    job_settings: dict[str, Any]
    input_summary: dict[str, Any] | None = None  # absent in version 0.1, like `threshold`
    threshold: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, field) for key, field in _SUMMARY_FIELDS.items()}

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> RunSummary:
        return cls(
            **{field: document[key] for key, field in _SUMMARY_FIELDS.items() if key in document}
        )


# The stored keys never change. The attribute names may.
_SUMMARY_FIELDS = {
    "run": "run_id",
    "started": "start_time",
    "promoted": "is_promoted",
    "reason": "reason",
    "previous": "previous_run_id",
    "versions": "versions",
    "fingerprints": "fingerprints",
    "metrics": "metrics",
    "timings": "phase_seconds",
    "fit": "diagnostics",
    "history": "history",
    "job": "job_settings",
    "input": "input_summary",
    "threshold": "threshold",
}
