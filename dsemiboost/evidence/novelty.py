"""The part of a fitted model that `score_novelty` uses, and how a fit makes it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dsemiboost.data.encodings import TextEncoding
from dsemiboost.data.features import Features
from dsemiboost.data.text import TermWeights
from dsemiboost.reliability.novelty import NoveltyReference, fit_novelty
from dsemiboost.rows import Rows
from dsemiboost.similarity.embedding import Embedding, restore_embedding

# Scoring needs none of these, so that serving a model imports no Dask.
lazy from dsemiboost.data.sizes import SAMPLE_VALUES
lazy from dsemiboost.data.table import gather_rows
lazy from dsemiboost.data.targets import Targets
lazy from dsemiboost.execution.tasks import create_task
lazy from dsemiboost.similarity.neighbors import build_neighbor_graph
lazy from dsemiboost.similarity.points import Points

SAMPLE_ROWS = 3000  # of each kind: labeled and unlabeled
MAX_TERMS = 8192  # of a text column; the components of all terms would take up to 67 MB


@dataclass(frozen=True)
class NoveltyScorer:
    """Encodes the similarity's columns, embeds them, and scores the points."""

    features: Features
    embedding: Embedding
    reference: NoveltyReference

    def score_block(self, block: Rows) -> np.ndarray:
        """Return the novelty of each raw row."""
        if not block.shape[0]:
            return np.empty(0, np.float32)
        return self.reference.score_points(self.embedding.transform(self.features(block)))

    def to_dict(self) -> dict[str, Any]:
        """Serialize to built-in types and numeric arrays. The keys are a stored format."""
        return {
            "features": self.features.to_dict(),
            "embedding": self.embedding.to_arrays(),
            "reference": self.reference.to_arrays(),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], text_model: Any) -> Self:
        """Invert `to_dict`. `text_model` is the classifier's parameter."""
        return cls(
            Features.from_dict(data["features"]).relocate_text_model(text_model),
            restore_embedding(data["embedding"]),
            NoveltyReference.from_arrays(data["reference"]),
        )


def fit_novelty_scorer(points: Points, targets: Targets) -> NoveltyScorer:
    """Fit a scorer on a sample of the rows, in one task."""
    table, features, encode = points.table.numeric, points.table.numeric.features, None
    masks = targets.select_sample(min(SAMPLE_ROWS, SAMPLE_VALUES // (2 * table.n_features)))
    if (encoder := features.encoder) and encoder.has_text and not encoder.pretrained:
        encoder = replace(encoder, terms=list(map(_prune_terms, encoder.terms)))
        # The sample is encoded again, with the terms that the model keeps.
        table, features, encode = (
            points.table,
            replace(features, encoder=encoder),
            encoder.transform,
        )
    session = table.session
    rows = gather_rows(table.blocks, masks), gather_rows(targets.codes, masks)
    shared = session.broadcast_value("embedding", (encode, points.embedding))
    [reference] = session.compute([create_task("fit-novelty", _fit_reference, *rows, shared)])
    return NoveltyScorer(features, points.embedding, reference)


def _fit_reference(X: Rows, codes: np.ndarray, shared: tuple[Any, Embedding]) -> NoveltyReference:
    encode, embedding = shared
    points = embedding.transform(encode(X) if encode else X)
    return fit_novelty(points, codes >= 0, build_neighbor_graph(points))


def _prune_terms(encoding: Any) -> Any:
    """Keep the terms with the largest LSA components."""
    if not isinstance(encoding, TextEncoding) or encoding.components is None:
        return encoding
    norms = np.linalg.norm(encoding.components, axis=1)
    kept = np.sort(np.argsort(-norms, kind="stable")[:MAX_TERMS])
    weights = TermWeights(encoding.weights.buckets[kept], encoding.weights.idf[kept])
    return replace(encoding, weights=weights, components=encoding.components[kept])
