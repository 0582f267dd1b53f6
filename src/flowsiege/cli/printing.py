"""Results on a terminal."""

import json
import sys
from datetime import timedelta
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from flowsiege.runs.comparison import Comparison
    from flowsiege.runs.record import Result

LOG_WIDTH = 120
MAX_ROWS = 80  # longer tables appear in the report only


def print_result(result: "Result", *, as_json: bool) -> None:
    """Print the table, findings, warnings and paths of `result`; with `as_json`, its JSON on stdout."""
    from flowsiege.reporting.threat_table import build_threat_table
    from flowsiege.runs.tables import Rows

    console = _create_console(as_json)
    if as_json:
        print(result.to_json())
    else:
        if 0 < len(result.rows) <= MAX_ROWS:
            console.print(_create_table(Rows(result.rows).build_table(result.summary.get("metrics"))))
        for finding in result.findings:
            console.print(Text.assemble((finding.headline, "bold"), " ", finding.detail, "\n"))
        if overview := build_threat_table(result):
            console.print("The largest deviation found", style="bold")
            console.print(_create_table(overview.format_lines(), len(overview.threats) + 2))
            for threat, meaning in overview.meanings.items():
                console.print(f"{threat}: {meaning}")
            console.print()
    for warning in result.warnings:
        console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
    for name in result.artifacts.keys() & {"patch", "weights"}:
        console.print(
            f"{name.capitalize()}: {result.folder.absolute() / result.artifacts[name]}",
            soft_wrap=True,
        )
    if "perturbation" in result.summary:
        console.print(
            f"Perturbation: {result.folder.absolute() / result.summary['perturbation']}", soft_wrap=True
        )
    directory = result.folder.absolute()
    if (directory / "report.html").exists():
        console.print(f"Report: {directory / 'report.html'}", soft_wrap=True)
    else:
        console.print(f"Result: {directory / 'result.json'}", soft_wrap=True)


def print_comparison(comparison: "Comparison", *, as_json: bool) -> None:
    """Print `comparison` as tables, or with `as_json` as JSON. Exit with status 1 if a job failed."""
    from flowsiege.runs.tables import format_setting

    console = _create_console(as_json)
    jobs = comparison.jobs
    if as_json:
        print(comparison.model_dump_json(indent=1))
    else:
        console.print(comparison.title, style="bold")
        if jobs and not comparison.files:  # a dry run
            lines = [
                [
                    job.key,
                    job.step,
                    " ".join(f"{k}={format_setting(v)}" for k, v in job.labels.items()),
                    str(timedelta(seconds=round(job.estimate))) if job.estimate else job.status,
                ]
                for job in jobs
            ]
            console.print(_create_table([["Job", "Step", "Settings", "Time"], *lines], text_column_count=3))
        if len(comparison.rows) <= MAX_ROWS:
            for index, description in enumerate(comparison.protocols):
                table = comparison.build_table(index, brief=True)
                console.print(
                    description, _create_table(table, text_column_count=table[0].index("Attack") + 1)
                )
        if figures := [[f.label, f.published, f.ours] for f in comparison.published]:
            console.print(_create_table([["Figure", "Published", "Here"], *figures], text_column_count=1))
    for warning in comparison.warnings:
        console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
    failed = {job.key: job for job in jobs if job.status == "failed"}
    for job in failed.values():
        console.print(f"Failed: {job.step} {job.key}: {job.error}", style="red", soft_wrap=True)
    for line in *comparison.notes, *(f"Wrote {file.absolute()}" for file in comparison.files):
        console.print(line, soft_wrap=True)
    if failed:
        sys.exit(1)


def _create_console(as_json: bool) -> Console:
    console = Console(markup=False, highlight=False, emoji=False, stderr=as_json)
    if not console.is_terminal:
        console.width = max(console.width, LOG_WIDTH)
    return console


def _create_table(lines: list[list[str]], text_column_count: int = 2) -> Table:
    """The first `text_column_count` columns are left-aligned text, and the others numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(lines[0]):
        table.add_column(
            title,
            justify="left" if index < text_column_count else "right",
            overflow="fold",
            no_wrap="px" in title,
        )
    for line in lines[1:]:
        table.add_row(*line)
    return table


def print_catalog(catalog: dict[str, dict[str, str]], *, as_json: bool) -> None:
    """Print the names and descriptions in `catalog` by kind, or with `as_json` as JSON."""
    if as_json:
        print(json.dumps(catalog, indent=1))
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for kind, entries in catalog.items():
        table.add_row(Text(("\n" if table.rows else "") + kind.capitalize(), "bold"))
        for name, description in entries.items():
            table.add_row(f"  {name}", description)
    Console(markup=False, highlight=False, emoji=False).print(table)
