"""The page that compares runs, and the files beside it."""

import base64
import hashlib
import os
from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

from matplotlib.figure import Figure

from flowsiege._utils.files import read_bytes
from flowsiege.errors import InputError
from flowsiege.io.outputs import OutputWriter, record_output
from flowsiege.reporting.figures import WIDTH, escape_mathtext, style_axes
from flowsiege.reporting.ownership import append_manifest, find_unmodified_files, is_same_table, render_table
from flowsiege.reporting.page import TEMPLATES, render_figure
from flowsiege.runs.comparison import FILE, Comparison, Line, load_comparison
from flowsiege.runs.tables import format_setting

MAX_LABELED_POINTS = 20
MAX_CHARTS = 20
SUFFIXES = (".html", ".csv", ".tex")
PAGE = "report.html"
MARKERS = "osD^v"
MODEL_SETTINGS = (
    "weights",
    "target",
    "threshold",
    "strength",
)  # of a row's network or defense, not its attack


def check_free(out: Path, origin: str | None = None, *, overwrite: bool = False) -> None:
    """Raise `InputError` if `out` belongs to a run or to another sweep. Nothing is changed.

    Args:
        out: A directory, or for a report also one .html, .csv or .tex file.
        origin: The sweep's file, or None for a report. A sweep writes its report last, so the paths of its
            report are checked here too.
        overwrite: Whether a sweep may replace the user's files and the report of another sweep.
    """
    if out.suffix.lower() in SUFFIXES and not origin:
        directory = out.parent
        is_taken = out.stem.lower() == "report" and (
            (directory / "run.json").exists() or bool(_read_origin(directory))
        )
    else:
        directory = out
        stored_origin = _read_origin(out)
        is_other_sweep = stored_origin not in (None, origin)
        if origin and stored_origin and (overwrite or not Path(stored_origin).exists()):  # or it has moved
            is_other_sweep = False
        is_taken = is_other_sweep or (out / "run.json").exists()
    if is_taken:
        raise InputError(f"{directory} holds other results. Nothing was changed; give another --out.")
    if origin:
        paths = _list_directory_files(out)
        _check_paths(paths, find_unmodified_files(out / PAGE, paths), overwrite=overwrite)


def _read_origin(directory: Path) -> str | None:
    return load_comparison(directory).origin if (directory / FILE).exists() else None


def write_record(comparison: Comparison, directory: Path, *, overwrite: bool = False) -> None:
    """Write only comparison.json, as a sweep does at its start.

    Args:
        comparison: What to write.
        directory: The sweep's.
        overwrite: Whether a file that is not flowsiege's unmodified output may be replaced.
    """
    unmodified = find_unmodified_files(directory / PAGE, _list_directory_files(directory))
    _write_files({directory / FILE: _render_record(comparison)}, unmodified, overwrite=overwrite)


def write_comparison(
    comparison: Comparison, out: Path, *, as_folder: bool = False, overwrite: bool = False
) -> None:
    """Write the page, its figures and the tables, or raise `InputError` before anything is changed.

    Args:
        comparison: What to write. Its `files` are set to the page and the tables.
        out: A directory for all files, or one .html, .csv or .tex file.
        as_folder: Whether `out` is a directory whatever its suffix.
        overwrite: Whether files that are not flowsiege's unmodified output may be replaced.
    """
    if out.suffix.lower() in SUFFIXES and not as_folder:
        files = [out]
        contents = {}
    else:
        files = [out / f"report{suffix}" for suffix in SUFFIXES]
        contents = {out / FILE: _render_record(comparison)}
    tables = [file for file in files if file.suffix.lower() != ".html"]
    contents |= {file: render_table(comparison, file.suffix) for file in tables}
    if files[0] in tables:
        is_regular_file = out.is_file() and not out.is_symlink()
        unmodified = [out] if is_regular_file and is_same_table(read_bytes(out), contents[out]) else []
    else:
        page, figures = _render_page(comparison, files[0])
        contents |= figures
        contents[files[0]] = append_manifest(page.encode(errors="replace"), contents)
        unmodified = find_unmodified_files(files[0], [*contents, *_list_figure_files(files[0])])
    _write_files(contents, unmodified, overwrite=overwrite)
    comparison.files = files


def _check_paths(paths: list[Path], unmodified: list[Path], *, overwrite: bool) -> None:
    OutputWriter(overwrite=overwrite).check_paths(path for path in paths if path not in unmodified)


def _write_files(contents: dict[Path, bytes], unmodified: list[Path], *, overwrite: bool) -> None:
    _check_paths(list(contents), unmodified, overwrite=overwrite)
    for path in unmodified:  # the files that prove them unmodified are about to be replaced
        record_output(path)
    OutputWriter(overwrite=overwrite).write_files(contents)


def _list_directory_files(directory: Path) -> list[Path]:
    reports = [directory / f"report{suffix}" for suffix in SUFFIXES]
    return [directory / FILE, *reports, *_list_figure_files(directory / PAGE)]


def _list_figure_files(page_path: Path) -> list[Path]:
    return [page_path.parent / f"figures/{page_path.stem}-{index + 1}.pdf" for index in range(MAX_CHARTS)]


def _render_record(comparison: Comparison) -> bytes:
    return comparison.model_dump_json(indent=1).encode()


def _render_page(comparison: Comparison, file: Path) -> tuple[str, dict[Path, bytes]]:
    """Return the HTML of the page at `file`, and the content of each PDF figure that it links to."""
    charts, figures = {}, {}
    for index, figure_file in enumerate(_list_figure_files(file)[: len(comparison.protocols)]):
        if chart := _draw_trade_off(comparison.list_lines(index)):
            charts[index], figures[figure_file] = render_figure(chart)
    script = TEMPLATES.get_template("sort.js").render()
    pages = {Path(run).name if comparison.jobs else run: Path(run, PAGE) for run in comparison.runs}
    html = TEMPLATES.get_template("comparison.html").render(
        comparison=comparison,
        stem=quote(file.stem),
        charts=charts,
        links={
            name: "./" + quote(os.path.relpath(page, file.parent.resolve()), errors="replace")
            for name, page in pages.items()
        },
        format_setting=format_setting,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return html, figures


def _draw_trade_off(lines: list[Line]) -> Figure | None:
    """Draw a point for each variant and defense: its clean EPE against the strongest attack's deviation."""
    points = _find_trade_off_points(lines)
    if not points:
        return None
    is_labeled = len(points) <= MAX_LABELED_POINTS
    legend_height = 0.1 * len(points) if is_labeled else 0
    figure = Figure(figsize=(WIDTH, 3.4 + legend_height), layout="constrained")
    axes = style_axes(figure.subplots())
    variants = list(dict.fromkeys(variant for variant, _ in points))
    defenses = list(dict.fromkeys(defense for _, defense in points))
    batches = defaultdict(list)  # a call per point would be slow for a thousand
    for (variant, defense), pair in points.items():
        batches[variant if is_labeled else "", defense if is_labeled or len(defenses) <= 10 else ""].append(
            pair
        )
    for index, ((variant, defense), pairs) in enumerate(batches.items()):
        name = ", ".join(filter(None, [variant, "no defense" if defense == "none" else defense])) or "runs"
        color_index = variants.index(variant) if is_labeled and len(defenses) <= len(MARKERS) else index
        axes.errorbar(
            [clean.mean["epe"] for clean, _ in pairs],
            [attacked.mean["deviation"] for _, attacked in pairs],
            xerr=[clean.spread.get("epe", 0) for clean, _ in pairs],
            yerr=[attacked.spread.get("deviation", 0) for _, attacked in pairs],
            fmt=MARKERS[defenses.index(defense) % len(MARKERS)] if defense else "o",
            color=f"C{color_index}",
            elinewidth=0.8,
            label=escape_mathtext(f" {name}"),
        )
    axes.set(xlabel="EPE on clean frames (px)", ylabel="Deviation, strongest attack (px)", ylim=(0, None))
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)
    return figure


def _find_trade_off_points(lines: list[Line]) -> dict[tuple[str, str], tuple[Line, Line]]:
    """Return the clean line and that of the strongest attack, by variant and defense."""
    groups = defaultdict(list)
    for line in lines:
        model_settings = [(key, value) for key, value in line.settings.items() if key in MODEL_SETTINGS]
        name = " ".join(
            value if isinstance(value, str) else f"{key}={format_setting(value)}"
            for key, value in [*line.variant.items(), *model_settings]
            if value != ""
        )
        groups[name, line.defense].append(line)
    points = {}
    for group_key, group in groups.items():
        clean = next((line for line in group if line.attack == "none" and "epe" in line.mean), None)
        attacked = [line for line in group if line.attack != "none" and "deviation" in line.mean]
        if clean and attacked:
            points[group_key] = clean, max(attacked, key=lambda line: line.mean["deviation"])
    return points
