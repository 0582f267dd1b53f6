"""`Result`: the one versioned record of a run. Reports read nothing else."""

import json
from html import escape
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    computed_field,
    create_model,
)

from flowsiege._utils.files import read_bytes, write_bytes
from flowsiege.errors import InputError
from flowsiege.runs.charts import Chart
from flowsiege.runs.migrations import FIELDS_ADDED_IN_SCHEMA_2, migrate_result
from flowsiege.runs.tables import Rows, format_html_table
from flowsiege.structures.diagnostic import Diagnostic
from flowsiege.structures.finding import Finding
from flowsiege.structures.records import Row, Sample, Setting

SCHEMA_VERSION = 2
ALL_AT_ONCE = "all at once"  # the source of a patch trained on every network


class Curve(BaseModel):
    """A quantity over optimization steps."""

    name: str
    quantity: str
    steps: list[int]
    values: list[float]
    seconds_per_step: float | None = None


class Example(BaseModel):
    """The pair in the images, and the norms in pixels at which their colors saturate."""

    id: str
    flow_scale: float
    deviation_scale: float


class Cost(BaseModel):
    """The time, optimization steps and passes of attacked pairs that a run took."""

    seconds: float = 0.0
    steps: int = 0
    seconds_per_step: float | None = None
    passes: int = 0
    validation_passes: int = 0

    def add_cost(self, other: "Cost") -> "Cost":
        """Return the sum of this cost and `other`."""
        steps = self.steps + other.steps
        step_seconds = sum((cost.seconds_per_step or 0) * cost.steps for cost in (self, other))
        return Cost(
            seconds=self.seconds + other.seconds,
            steps=steps,
            seconds_per_step=step_seconds / steps if steps else None,
            passes=self.passes + other.passes,
            validation_passes=self.validation_passes + other.validation_passes,
        )


class Result(BaseModel):
    """The content of result.json, as docs/results.md describes it.

    Attributes:
        schema_version: Of the stored format.
        command: The command that made it.
        spec: Its resolved options.
        provenance: The hashes of its inputs, the versions and the hardware.
        rows: The metrics of each condition over all pairs.
        samples: The metrics of each condition on each pair.
        curves: The loss of each optimization by step.
        charts: The figures, as data.
        summary: What a command found beyond its rows.
        artifacts: The files that it wrote, by name, relative to `folder`.
        example: The pair that the report shows.
        diagnostics: What limits how far it can be trusted.
        findings: Its conclusions.
        cost: Its time, steps and passes.
        folder: The run's directory.
    """

    schema_version: int = SCHEMA_VERSION
    command: str
    spec: dict[str, Any]
    provenance: dict[str, Any]
    rows: Annotated[list[Row], AfterValidator(Rows)] = Field(default_factory=Rows)
    samples: list[Sample] = Field([], repr=False)
    curves: list[Curve] = Field([], repr=False)
    charts: list[Chart] = Field([], repr=False)
    summary: dict[str, Any] = {}  # what a study found beyond its rows
    artifacts: dict[str, str] = {}
    example: Example | None = None
    diagnostics: list[Diagnostic] = []
    findings: list[Finding] = []
    cost: Cost = Cost()
    folder: Path = Field(Path(), exclude=True)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def warnings(self) -> list[str]:
        """The message of each diagnostic."""
        return [diagnostic.message for diagnostic in self.diagnostics]

    @property
    def is_trusted(self) -> bool:
        """Whether no diagnostic has the severity `error`."""
        return all(diagnostic.severity != "error" for diagnostic in self.diagnostics)

    def row(self, defense: str = "none", attack: str = "none", **settings: Setting) -> Row:
        """Return the first matching row.

        Args:
            defense: Its label, or `none`.
            attack: Its name, or `none` for the clean frames.
            **settings: Values that the row's settings must have, such as `epsilon` or `threat`.
        """
        for row in self.rows:
            row_settings = row.settings | {"threat": row.threat}
            if (row.defense, row.attack) == (defense, attack) and settings.items() <= row_settings.items():
                return row
        raise KeyError(f"No row has defense '{defense}', attack '{attack}' and settings {settings}.")

    def load_tensors(self, sample: Sample) -> dict[str, Any]:
        """Return the tensors that `save` kept, each with a leading axis over the placements.

        Args:
            sample: One of `samples`.

        Returns:
            `flow` (N,2,H,W) in pixels, `frame1` and `frame2` (N,3,H,W), and `poses` (N,copies,frames,3,3).
        """
        import safetensors.torch  # reading a result does not otherwise need torch

        if sample.file is None:
            raise InputError("This sample has no stored tensors. Run with --save flows, poses or frames.")
        return safetensors.torch.load(read_bytes(self.folder / sample.file))

    def to_json(self) -> str:
        """Return the content of result.json, with the fields of this record's `schema_version`."""
        excluded = FIELDS_ADDED_IN_SCHEMA_2 if self.schema_version == 1 else None
        return json.dumps(self.model_dump(mode="json", exclude=excluded), indent=1, allow_nan=False)

    def write_json(self) -> None:
        """Write result.json into `folder`."""
        write_bytes(self.folder / "result.json", self.to_json().encode())

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>Warning: {escape(warning)}</p>" for warning in self.warnings)
        return format_html_table(Rows(self.rows).build_table(self.summary.get("metrics"))) + notes


# Skipping the bulky fields while parsing is several times as fast as building and dropping them.
_BRIEF_FIELDS: dict[str, Any] = dict.fromkeys(
    {*Result.model_fields, "warnings"} - {"samples", "curves", "charts"}, (Any, None)
)
_Brief = create_model("_Brief", **_BRIEF_FIELDS)


def load_result(folder: str | Path, *, brief: bool = False) -> Result:
    """Open a stored run.

    Args:
        folder: Its directory, or its result.json.
        brief: Whether to skip the samples, curves and charts, which is faster.
    """
    folder = Path(folder).expanduser()
    file = folder / "result.json" if folder.is_dir() else folder
    content = read_bytes(file)
    try:
        if brief:
            stored = _Brief.model_validate_json(content).model_dump(exclude_unset=True)
        else:
            stored = json.loads(content)
        if stored["schema_version"] <= SCHEMA_VERSION:
            return Result(**migrate_result(stored), folder=file.parent)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged, or is not a flowsiege result.") from error
    raise InputError(f"{file} was written by a newer flowsiege. Upgrade to open it.")
