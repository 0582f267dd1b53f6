"""`ResultPart`: what one stage of a command contributes to its result."""

from dataclasses import dataclass, field
from typing import Any

from flowsiege.runs.charts import Chart
from flowsiege.runs.record import Cost, Curve, Example
from flowsiege.structures.diagnostic import Diagnostic
from flowsiege.structures.records import Sample


@dataclass(frozen=True)
class ResultPart:
    """The fields are those of `Result`. `first + second` joins two parts, in that order."""

    samples: list[Sample] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    example: Example | None = None
    cost: Cost = field(default_factory=Cost)

    def __add__(self, other: "ResultPart") -> "ResultPart":
        summary = self.summary | other.summary
        for name in self.summary.keys() & other.summary.keys():
            if isinstance(summary[name], list):
                summary[name] = self.summary[name] + other.summary[name]
            elif isinstance(summary[name], dict):
                summary[name] = self.summary[name] | other.summary[name]
        return ResultPart(
            samples=self.samples + other.samples,
            curves=self.curves + other.curves,
            charts=self.charts + other.charts,
            diagnostics=self.diagnostics + other.diagnostics,
            summary=summary,
            provenance=other.provenance | self.provenance,
            example=self.example or other.example,
            cost=self.cost.add_cost(other.cost),
        )
