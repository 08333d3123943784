"""The report's figures, drawn without pyplot and so without global state.

They hold no class names, since a browser has fonts for more scripts than Matplotlib.
"""

import base64
import io

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dsemiboost.evaluation.gain import Gain

_BLUE, _GRAY, _RED = "#1f6fb2", "#8a949e", "#b3261e"
# The palette comes in pairs of dark and light. The dark ones go first.
CLASS_COLORS = [to_hex(colormaps["tab20"](i)) for i in (*range(0, 20, 2), *range(1, 20, 2))]


def plot_gain(gain: Gain) -> str:
    """Plot both accuracies with their intervals."""
    figure, [axes] = _create_figure(9, 1.15)
    for height, (interval, color) in enumerate(
        [(gain.labels_only, _GRAY), (gain.with_unlabeled, _BLUE)]
    ):
        axes.hlines(height, interval.low, interval.high, color, linewidth=3, alpha=0.5)
        axes.plot(interval.value, height, "o", color=color, markersize=8)
    axes.set_yticks([0, 1], ["Labels alone", "With unlabeled rows"])
    axes.set_ylim(-0.6, 1.6)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _encode_data_url(figure)


def plot_coverage(curve: pd.DataFrame) -> str:
    """Plot precision against coverage."""
    figure, [axes] = _create_figure(4.6, 2.6)
    coverage, precision = np.r_[0, curve["coverage"]], curve["precision"].to_numpy()
    axes.step(coverage, np.r_[precision[:1], precision], color=_BLUE)
    axes.set_xlabel("Coverage", fontsize=9)
    axes.set_ylabel("Precision", fontsize=9)
    axes.set_ylim(min(precision[coverage[1:] >= 0.1].min(), 0.9) - 0.03, 1.01)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return _encode_data_url(figure)


def plot_confusions(counts: pd.Series) -> str:
    """Plot a confusion matrix that is too large for a table, from counts by pair of codes."""
    figure, [axes] = _create_figure(4.2, 4)
    labels, predictions = (counts.index.get_level_values(level) for level in (0, 1))
    fractions = counts / counts.groupby(level=0).transform("sum")
    n_classes = 1 + max(labels.max(), predictions.max())
    colors = to_rgba_array(np.where(labels == predictions, _BLUE, _RED), 0.15 + 0.85 * fractions)
    size = max(240 / n_classes, 1) ** 2
    axes.scatter(predictions, labels, s=size, c=colors, marker="s", linewidths=0)
    axes.set(xlim=(-1, n_classes), ylim=(n_classes, -1), aspect="equal")
    axes.set_xlabel("Predicted class index", fontsize=9)
    axes.set_ylabel("Labeled class index", fontsize=9)
    return _encode_data_url(figure)


def plot_rounds(history: pd.DataFrame) -> str:
    """Plot α, the error and the objective by round."""
    titles = {"alpha": "Weight α", "error": "Error on pseudo-labels", "objective": "Objective"}
    figure, panels = _create_figure(9, 2.2, len(titles))
    for axes, (column, title) in zip(panels, titles.items(), strict=True):
        axes.plot(history.index, history[column], "o-", color=_BLUE, markersize=4)
        axes.set_title(title, fontsize=10, loc="left")
        axes.set_xlabel("Round")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _encode_data_url(figure)


def plot_map(points: np.ndarray, color_indices: np.ndarray, labeled: np.ndarray) -> str:
    """Plot two principal components of `points`. The color index -1 is gray."""
    figure, [axes] = _create_figure(5, 4.2)
    centered = np.pad(points - points.mean(axis=0), [(0, 0), (0, 1)])  # at least two columns
    x, y = (centered @ np.linalg.eigh(centered.T @ centered).eigenvectors[:, :-3:-1]).T
    colors = to_rgba_array([*CLASS_COLORS, "lightgray"])[color_indices]
    axes.scatter(x[~labeled], y[~labeled], s=7, c=colors[~labeled], alpha=0.45, linewidths=0)
    size = 34 if labeled.sum() <= 300 else 12
    axes.scatter(
        x[labeled], y[labeled], s=size, c=colors[labeled], edgecolors="black", linewidths=0.7
    )
    axes.set_axis_off()
    return _encode_data_url(figure)


def _create_figure(width: float, height: float, n_panels: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure((width, height), layout="constrained")
    panels = list(figure.subplots(1, n_panels, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    return figure, panels


def _encode_data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130, facecolor="white")
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
