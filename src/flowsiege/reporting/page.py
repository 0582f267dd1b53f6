"""`report.html`: one file that works offline."""

import base64
import warnings
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from flowsiege._utils.files import read_bytes, write_bytes
from flowsiege.io.color import render_flow
from flowsiege.io.images import encode_image
from flowsiege.metrics.attack_rows import group_attack_rows
from flowsiege.reporting.bars import draw_deviation_chart, draw_metric_chart
from flowsiege.reporting.charts import draw_chart
from flowsiege.reporting.figures import DPI, draw_curve_chart
from flowsiege.reporting.formatting import describe_attack, describe_direction
from flowsiege.reporting.threat_table import build_threat_table
from flowsiege.runs.record import Result
from flowsiege.runs.tables import Rows
from flowsiege.structures.records import Row
from flowsiege.structures.threats import CHOSEN_POSE_THREATS, PATCH_THREATS, format_attack_key

MEDIA_TYPES = {".png": "image/png", ".jpg": "image/jpeg"}
# Images are neither resampled nor strongly compressed, which saves most of the time.
PUBLISHING: dict[Any, Any] = {"pdf.fonttype": 42, "pdf.compression": 1, "image.composite_image": False}
TEMPLATES = Environment(
    loader=PackageLoader("flowsiege.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals.update(
    describe_attack=describe_attack,
    describe_direction=describe_direction,
    format_attack_key=format_attack_key,
)


def write_report(result: Result) -> Path:
    """Write the page and each figure's PDF into the directory of `result`, and return the page's path."""
    files = {name: result.folder / file for name, file in result.artifacts.items()}
    files = {name: file for name, file in files.items() if file.suffix in MEDIA_TYPES and file.exists()}
    charts = [chart for chart in result.charts if chart.panels]
    figures = {chart.name: draw_chart(chart, files) for chart in charts}
    metrics = result.summary.get("metrics", {})
    # Figures are named by index, because the name of a metric may not be a valid file name.
    metric_names = {f"metric-{index}": name for index, name in enumerate(metrics, 1)}
    optional_figures = {"deviation": draw_deviation_chart(result), "curves": draw_curve_chart(result)}
    optional_figures |= {stem: draw_metric_chart(result, name) for stem, name in metric_names.items()}
    figures |= {name: figure for name, figure in optional_figures.items() if figure}
    page = TEMPLATES.get_template("run.html").render(
        result=result,
        table=Rows(result.rows).build_table(metrics),
        overview=build_threat_table(result),
        metric_names=metric_names,
        defenses=list(dict.fromkeys(row.defense for row in result.rows)),
        illustrated_rows=_list_illustrated_rows(result),
        pose_threats=CHOSEN_POSE_THREATS,
        images={
            name: _encode_data_url(read_bytes(file), MEDIA_TYPES[file.suffix]) for name, file in files.items()
        },
        wheel=_render_color_wheel(),
        charts=charts,
        figures={
            name: _publish_figure(figure, result.folder / f"figures/{name}.pdf")
            for name, figure in figures.items()
        },
    )
    write_bytes(result.folder / "report.html", page.encode(errors="replace"))
    return result.folder / "report.html"


def _list_illustrated_rows(result: Result) -> list[Row]:
    """Return the clean rows, those of the first threat model if it is built in, and each optimized attack."""
    groups = group_attack_rows(result.rows)
    first_threat = next((threat for _, threat in groups if threat in PATCH_THREATS), None)
    return [
        row
        for row in result.rows
        if row.attack == "none" or row.threat == first_threat or row is groups[row.defense, row.threat][-1]
    ]


def _encode_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _publish_figure(figure: Figure, pdf: Path) -> str:
    """Write `figure` to the file `pdf`, and return it as a data URL."""
    data_url, content = render_figure(figure)
    write_bytes(pdf, content)
    return data_url


def render_figure(figure: Figure) -> tuple[str, bytes]:
    """Return `figure` as an SVG data URL, and as a PDF with the TrueType fonts that publishers require."""
    pdf, svg = BytesIO(), BytesIO()
    # The warnings are of glyphs that the bundled font lacks.
    with warnings.catch_warnings(action="ignore"), matplotlib.rc_context(PUBLISHING):
        figure.savefig(svg, format="svg", dpi=DPI, metadata={"Date": None})
        figure.set_layout_engine("none")  # it is laid out now
        figure.savefig(pdf, format="pdf", dpi=DPI, metadata={"CreationDate": None})
    return _encode_data_url(svg.getvalue(), "image/svg+xml"), pdf.getvalue()


def _render_color_wheel() -> str:
    axis = torch.linspace(-1, 1, 96)
    flow = torch.stack(torch.meshgrid(axis, axis, indexing="xy"))
    return _encode_data_url(
        encode_image(render_flow(flow / flow.norm(dim=0).clamp(min=1), 1.001)), "image/png"
    )
