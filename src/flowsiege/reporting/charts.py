"""Drawing a stored `Chart`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from flowsiege.reporting.figures import CLEAN_COLOR, COLORS, DPI, WIDTH, escape_mathtext, style_axes
from flowsiege.runs.charts import Chart, Panel
from flowsiege.runs.tables import format_setting

PALETTE = ("#2a6fb0", "#d1562b", "#20794d", "#8a5fb0", "#c9a227")
COLORMAP = "inferno"
TITLE_HEIGHT = 0.3  # inches
MAX_ANNOTATED_CELLS = 130


def draw_chart(chart: Chart, files: Mapping[str, Path]) -> Figure:
    """Draw `chart`. `files` holds its images by artifact name; a missing one leaves its panel empty."""
    width = WIDTH * DPI // chart.columns
    images = [
        _read_thumbnail(files[panel.picture], width) if panel.picture and panel.picture in files else None
        for panel in chart.panels
    ]
    row_count = math.ceil(len(chart.panels) / chart.columns)
    figure = Figure(figsize=(WIDTH, row_count * _compute_row_height(chart, images[0])), layout="constrained")
    scale = _create_color_scale(chart)
    font_size = _select_title_size(chart.columns)
    colored_axes = []
    for index, (panel, image) in enumerate(zip(chart.panels, images, strict=True)):
        axes = figure.add_subplot(row_count, chart.columns, index + 1)
        axes.set_title(escape_mathtext(panel.title), fontsize=font_size)
        axes.set(xlabel=escape_mathtext(panel.x_label), ylabel=escape_mathtext(panel.y_label))
        if panel.kind == "picture":
            _draw_image(axes, image)
        elif panel.kind == "heat":
            _draw_heatmap(axes, panel, scale)
            colored_axes.append(axes)
        elif panel.kind == "map":
            _draw_location_map(axes, panel, scale, image)
            colored_axes.append(axes)
        else:
            _draw_series(axes, panel)
    if colored_axes:
        colors = ScalarMappable(scale, COLORMAP)
        label = escape_mathtext(chart.panels[0].unit)
        figure.colorbar(colors, ax=colored_axes, label=label, fraction=0.03, aspect=30, format="%g")
    return figure


def _compute_row_height(chart: Chart, first_image: np.ndarray | None) -> float:
    """Return the height of one row of panels, in inches."""
    first = chart.panels[0]
    if first_image is None:
        return {"heat": 1.3 + 0.38 * len(first.y), "points": 3.4, "bars": 3.2}.get(first.kind, 2.9)
    line_count = max(1 + panel.title.count("\n") for panel in chart.panels)
    image_height = 0.92 * WIDTH / chart.columns * first_image.shape[0] / first_image.shape[1]
    return min(4, image_height) + TITLE_HEIGHT * (1 + line_count) / 2


def _select_title_size(column_count: int) -> int:
    if column_count < 3:
        return 10
    return 8 if column_count < 6 else 6


def _read_thumbnail(file: Path, width: int) -> np.ndarray:
    """Downsample a photograph once; matplotlib would resample it slowly for each format."""
    with Image.open(file) as image:
        if image.mode == "RGB":
            image.thumbnail((width, image.height))
        return np.asarray(image)


def _create_color_scale(chart: Chart) -> Normalize:
    values = [v for panel in chart.panels for line in panel.values for v in line if v is not None] or [0]
    low, high = min(values), max(max(values), 1e-9)
    is_logarithmic = chart.panels[0].kind == "heat" and 0 < 20 * low < high
    return LogNorm(low, high) if is_logarithmic else Normalize(low, high)


def _draw_image(axes: Axes, image: np.ndarray | None) -> None:
    axes.set(xticks=[], yticks=[], frame_on=image is not None and image.shape[2] == 3)
    axes.spines[:].set_color("#dfe3e8")
    if image is not None:
        axes.imshow(image, interpolation="none")


def _draw_location_map(axes: Axes, panel: Panel, scale: Normalize, image: np.ndarray | None) -> None:
    height, width = panel.size or (1, 1)
    if image is not None:
        gray = image.mean(2, keepdims=True).astype(np.uint8).repeat(3, 2)
        axes.imshow(gray, interpolation="none", extent=(-0.5, width - 0.5, height - 0.5, -0.5))
    x, y = np.array(panel.x, float), np.array(panel.y, float)
    half_cell = max([*np.diff(x), *np.diff(y)], default=10) / 2
    axes.imshow(
        np.array(panel.values, float),
        COLORMAP,
        scale,
        alpha=0.65,
        interpolation="none",
        extent=(x[0] - half_cell, x[-1] + half_cell, y[-1] + half_cell, y[0] - half_cell),
    )
    if panel.marked:
        axes.plot(x[panel.marked[1]], y[panel.marked[0]], "x", color="#0077ff", markeredgewidth=2)
    axes.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5), xticks=[], yticks=[])


def _draw_heatmap(axes: Axes, panel: Panel, scale: Normalize) -> None:
    values = np.array(panel.values, float)
    origin: Literal["upper", "lower"] = "upper" if isinstance(panel.y[0], str) else "lower"
    axes.imshow(values, COLORMAP, scale, aspect="auto", origin=origin, interpolation="nearest")
    for axis, names in (axes.xaxis, panel.x), (axes.yaxis, panel.y):
        axis.set_ticks(
            range(len(names)),
            [escape_mathtext(format_setting(name)).replace(":", "\n") for name in names],
            fontsize=8,
        )
    if values.size <= MAX_ANNOTATED_CELLS:
        _annotate_cells(axes, values, scale)
    if panel.marked:
        corner = panel.marked[1] - 0.5, panel.marked[0] - 0.5
        axes.add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor="#19c3ff", linewidth=2.5))


def _annotate_cells(axes: Axes, values: np.ndarray, scale: Normalize) -> None:
    for (row, column), value in np.ndenumerate(values):
        color = "black" if np.isnan(value) or np.greater(scale(value), 0.6) else "white"
        axes.text(
            column,
            row,
            f"{value:.3g}",
            ha="center",
            va="center",
            color=color,
            fontsize=8 if values.shape[1] < 9 else 6,
        )


def _draw_series(axes: Axes, panel: Panel) -> None:
    style_axes(axes)
    series_count = len(panel.series)
    is_sequential = panel.kind == "bars" and series_count > 2
    for index, series in enumerate(panel.series):
        color: Any
        if is_sequential:
            color = colormaps["Blues"](0.3 + 0.7 * index / series_count)
        else:
            color = (COLORS | {"clean": CLEAN_COLOR}).get(series.name, PALETTE[index % len(PALETTE)])
        style: dict[str, Any] = {"color": color}
        values = np.array(series.y, float)
        if panel.kind == "bars":
            axes.bar(
                np.arange(len(values)) + 0.8 * (index - (series_count - 1) / 2) / series_count,
                values,
                0.8 / series_count,
                **style,
            )
            label_style: dict[str, Any] = (
                {"rotation": 40, "ha": "right", "rotation_mode": "anchor", "fontsize": 8}
                if len(values) > 7
                else {}
            )
            axes.set_xticks(
                range(len(values)),
                [escape_mathtext(format_setting(name)) for name in series.x],
                **label_style,
            )
        else:
            line = ".--" if index == 1 else ".-"  # dashed, so that it cannot hide the first
            axes.plot(series.x, values, "o" if panel.kind == "points" else line, markersize=5, **style)
            axes.locator_params("x", nbins=5)
    if panel.kind == "points":
        axes.set(xticks=[], yticks=[])
    else:
        axes.set_ylim(
            0, axes.get_ylim()[1] * (1.15 if is_sequential else 1)
        )  # room for a legend across the top
    if series_count > 1:
        # Without the space, matplotlib would skip a label that starts with an underscore.
        labels = [escape_mathtext(f" {series.name}") for series in panel.series]
        axes.legend(
            axes.containers or axes.lines,
            labels,
            frameon=panel.kind == "points",
            fontsize=8,
            ncols=series_count if is_sequential else 1,
        )
