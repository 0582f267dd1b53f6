"""`Comparison`: several runs side by side, as `report`, `sweep` and `reproduce` store them."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from flowsiege._utils.files import read_bytes
from flowsiege.errors import InputError
from flowsiege.runs.tables import (
    CLEAN_METRICS,
    METRIC_COLUMNS,
    format_html_table,
    format_metric_title,
    format_setting,
    format_with_margin,
)
from flowsiege.structures.records import Setting

FILE = "comparison.json"
SCHEMA_VERSION = 1
BRIEF_METRICS = ("deviation", "epe", "worst_epe")
UNTRUSTED_MARK = "†"

Status = Literal["done", "failed", "submitted", "missing"]


class Line(BaseModel):
    """One condition of runs that differ only in their seed.

    `line["epe"]` is the mean of that metric, built-in or custom, or None if the line lacks it.
    """

    protocol: int  # its index in the comparison's protocols
    variant: dict[str, Setting]  # what distinguishes its runs from the others of that protocol
    defense: str
    attack: str
    settings: dict[str, Setting] = {}
    seeds: list[int]  # of each pooled run
    mean: dict[str, float]
    spread: dict[str, float] = {}  # the standard deviation over the seeds
    trusted: bool = True  # whether none of its runs has an error

    def __getitem__(self, name: str) -> Any:
        if name in Line.model_fields and name not in self.mean:
            return getattr(self, name)
        return self.mean.get(name)

    def format_metric(self, name: str) -> str:
        """Return the mean of the metric `name` as text, with its standard deviation over the seeds."""
        if name not in self.mean:
            return "–"
        return format_with_margin(name, self.mean[name], self.spread.get(name))


def list_metrics(lines: Iterable[Line]) -> list[str]:
    """Return the names of the metrics in any of `lines`: the built-in ones, then the custom ones."""
    names = dict.fromkeys(name for line in lines for name in line.mean)
    return [name for name in METRIC_COLUMNS | names if name in names]


class Source(BaseModel):
    """The job that made another one's patch, weights or perturbation."""

    key: str
    family: str
    name: str

    @staticmethod
    def from_job(job: "JobRecord") -> "Source":
        """Return the reference to `job`."""
        labels = (
            f"{k}={format_setting(v)}"
            for k, v in job.labels.items()
            if k not in ("seed", "model", *job.sources)
        )
        return Source(key=job.key, family=job.family, name=" ".join([f"@{job.step}", *labels]))


class JobRecord(BaseModel):
    """A cell of a sweep's grid. Cells that ask for the same work share a key."""

    key: str
    family: str  # equal for jobs that differ only in seeds, their inputs' included
    step: str
    command: str
    labels: dict[str, Setting]
    sources: dict[str, Source] = {}
    status: Status = "missing"
    error: str | None = None
    estimate: float | None = None  # seconds


class Figure(BaseModel):
    """A published value, beside the measured one."""

    label: str
    published: str
    ours: str


class Comparison(BaseModel):
    """The pooled rows of several runs, in one table for each protocol.

    Attributes:
        schema_version: Of the stored format.
        title: Of the page.
        origin: The file of a sweep.
        protocols: A description of each table.
        rows: The lines of all tables.
        metrics: The `unit` and `higher_is_better` of each custom metric.
        runs: The directories of the pooled runs.
        jobs: The cells of a sweep.
        published: The published figures, beside those measured here.
        notes: What was done, and what is left.
        warnings: What limits how far it can be trusted.
        files: What was written.
    """

    schema_version: int = SCHEMA_VERSION
    title: str
    origin: str | None = None
    protocols: list[str] = []
    rows: list[Line] = []
    metrics: dict[str, dict[str, Any]] = {}
    runs: list[str] = []
    jobs: list[JobRecord] = []
    published: list[Figure] = []
    notes: list[str] = []
    warnings: list[str] = []
    files: list[Path] = Field([], exclude=True)

    def list_lines(self, protocol: int) -> list[Line]:
        """Return the rows of the protocol with the index `protocol`."""
        return [line for line in self.rows if line.protocol == protocol]

    def list_columns(self, protocol: int) -> tuple[list[str], list[str], list[str]]:
        """Return the names that the lines of `protocol` use in their variants, settings and metrics."""
        lines = self.list_lines(protocol)
        variants = list(dict.fromkeys(key for line in lines for key in line.variant))
        settings = list(dict.fromkeys(key for line in lines for key in line.settings))
        metrics = list_metrics(lines)
        if all(line.attack == "none" for line in lines):
            metrics = [name for name in metrics if name in CLEAN_METRICS or name not in METRIC_COLUMNS]
        return variants, settings, metrics

    def build_table(self, protocol: int, *, brief: bool = False) -> list[list[str]]:
        """Return a header and a line of text for each row of `protocol`; `brief` omits minor metrics."""
        variants, settings, metrics = self.list_columns(protocol)
        if brief:
            metrics = [name for name in metrics if name in BRIEF_METRICS or name not in METRIC_COLUMNS]
        names = [name.replace("_", " ").capitalize() for name in (*variants, "defense", "attack", *settings)]
        return [[*names, "Seeds", *(format_metric_title(name, self.metrics) for name in metrics)]] + [
            [
                *(format_setting(line.variant.get(key, "")) for key in variants),
                line.defense,
                line.attack + ("" if line.trusted else UNTRUSTED_MARK),
                *(format_setting(line.settings.get(key, "")) for key in settings),
                str(len(line.seeds)),
                *map(line.format_metric, metrics),
            ]
            for line in self.list_lines(protocol)
        ]

    def _repr_html_(self) -> str:
        return "".join(
            format_html_table(self.build_table(protocol)) for protocol in range(len(self.protocols))
        )


def load_comparison(directory: Path) -> Comparison:
    """Open the comparison that is stored in `directory`."""
    content = read_bytes(directory / FILE)
    try:
        if json.loads(content)["schema_version"] <= SCHEMA_VERSION:
            return Comparison.model_validate_json(content)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{directory / FILE} is damaged, or is not flowsiege's. Move it away.") from error
    raise InputError(f"{directory / FILE} was written by a newer flowsiege. Upgrade to open it.")


def get_job_directory(sweep: Path, key: str) -> Path:
    """Return the run directory of the job `key`, below the directory `sweep`."""
    return sweep / "jobs" / key
