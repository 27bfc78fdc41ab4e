"""Plots how often a label is 1 against how likely that was said to be."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from cleave._drafts import drafting
from cleave.cli._scored import Scored

_MOST_BINS = 20
_LEAST_IN_A_BIN = 200
_MOST_SLICES = 8


def calibration_curve(predicted: Any, labels: Any, weights: Any) -> tuple[Any, Any]:
    """The mean prediction and the mean label, in bins of equally many samples."""
    rows = np.flatnonzero(weights > 0)
    rows = rows[np.argsort(predicted[rows], kind="stable")]
    bins = (
        np.arange(len(rows))
        * min(len(rows) // _LEAST_IN_A_BIN + 1, _MOST_BINS)
        // max(len(rows), 1)
    )
    total, said, seen = (
        np.bincount(bins, (weights * each)[rows]) for each in (1, predicted, labels)
    )
    return said / total, seen / total


def draw_calibration(scored: Scored, slices: dict[str, Any], path: Path) -> None:
    """A panel for each binary label, with a line for all samples and for the largest slices."""
    figure = Figure(figsize=(4.8 * len(scored.binary), 4.8), layout="constrained")
    panels = figure.subplots(1, len(scored.binary), squeeze=False)[0]
    shown = [("all", slice(None)), *list(slices.items())[:_MOST_SLICES]]
    for place, (_, rows) in enumerate(shown):
        style: dict[str, Any] = {"alpha": 0.7} if place else {"color": "black", "zorder": 3}
        for axes, samples in zip(panels, scored.probabilities(rows), strict=True):
            axes.plot(*calibration_curve(*samples), ".-", **style)
    for axes, head in zip(panels, scored.binary, strict=True):
        legend = axes.legend(axes.lines, [name or "(missing)" for name, _ in shown])
        for text in legend.get_texts():
            text.set_parse_math(False)
        axes.axline((0, 0), slope=1, color="grey", linestyle=":")
        axes.set_title(head.name, parse_math=False)
        axes.set(xlabel="predicted", ylabel="observed")
        axes.grid(alpha=0.3)
    with drafting(path.parent) as draft:
        figure.savefig(draft(path.name), format=path.suffix[1:] or "png")
