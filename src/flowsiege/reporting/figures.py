"""The style that all figures share, and the chart of a result's curves."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flowsiege.runs.record import Result

COLORS = {
    "noise": "#a9b0b8",
    "stripes": "#6d7782",
    "blind": "#c9a227",
    "patch": "#2a6fb0",
    "adaptive": "#d1562b",
}
CLEAN_COLOR = "#20794d"
SMOOTHED_POINTS = 50
WIDTH = 9  # inches
DPI = 130


def style_axes(axes: Axes) -> Axes:
    """Give `axes` the grid and spines of a report, and return it."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e3e6ea")
    axes.set_axisbelow(True)
    return axes


def escape_mathtext(text: str) -> str:
    """Return `text` with its dollar signs escaped, which matplotlib would parse as mathtext."""
    return text.replace("$", r"\$")


def draw_curve_chart(result: Result) -> Figure | None:
    """Return the curves of `result`, each under its means over intervals of steps; None if it has none."""
    curves = [curve for curve in result.curves if curve.steps]
    if not curves:
        return None
    quantities = list(dict.fromkeys(curve.quantity for curve in curves))
    figure = Figure(figsize=(WIDTH, 3 * len(quantities)), layout="constrained")
    panels = [style_axes(axes) for axes in figure.subplots(len(quantities), squeeze=False)[:, 0]]
    for index, curve in enumerate(curves):
        axes = panels[quantities.index(curve.quantity)]
        color = f"C{index}"
        points = np.array([curve.steps, curve.values]).T
        point_count = min(SMOOTHED_POINTS, len(points) if len(points) < 32 else max(len(points) // 16, 8))
        means = np.array([part.mean(0) for part in np.array_split(points, point_count)])
        axes.plot(*means.T, marker=".", color=color, label=escape_mathtext(curve.name))
        axes.plot(*points[:: 1 + len(points) // 1000].T, color=color, alpha=0.15, linewidth=0.7)
        axes.set(xlabel="Step", ylabel=escape_mathtext(curve.quantity.capitalize()))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
