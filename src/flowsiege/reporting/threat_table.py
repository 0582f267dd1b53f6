"""The overview of an audit: the largest deviation and the outcome, by defense and threat model."""

from dataclasses import dataclass

from flowsiege.metrics.attack_rows import find_strongest, group_attack_rows
from flowsiege.reporting.formatting import format_pixels
from flowsiege.runs.record import Result
from flowsiege.structures.finding import ALL_THREATS, Outcome
from flowsiege.structures.threats import PATCH_THREATS


@dataclass(frozen=True)
class ThreatCell:
    """One defense under one threat model, or overall.

    Attributes:
        deviation: Of the strongest attack, with its unit.
        noise: Likewise, of the noise control. The overall cell has none.
        outcome: None for the undefended network.
    """

    deviation: str
    noise: str | None
    outcome: Outcome | None

    @property
    def label(self) -> str:
        """The outcome in words, or nothing."""
        return (self.outcome or "").replace("-", " ")


@dataclass(frozen=True)
class ThreatTable:
    """The `cells` by defense, for each of the `threats` and overall, and the threats' `meanings`."""

    threats: list[str]
    cells: dict[str, list[ThreatCell]]
    meanings: dict[str, str]

    def format_lines(self) -> list[list[str]]:
        """Return a header, and a line of text for each defense."""
        lines = [
            [defense, *(f"{cell.deviation} {cell.label}".rstrip() for cell in cells)]
            for defense, cells in self.cells.items()
        ]
        return [["Defense", *self.threats, "Overall"], *lines]


def build_threat_table(result: Result) -> ThreatTable | None:
    """Return the overview of `result`, or None unless it is an audit."""
    groups = group_attack_rows(result.rows)
    if result.command != "audit" or any(row.deviation is None for rows in groups.values() for row in rows):
        return None
    outcomes = {(f.defense, f.threat): f.outcome for f in result.findings if f.outcome}
    threats = list(dict.fromkeys(threat for _, threat in groups))
    cells = {}
    for defense in dict.fromkeys(defense for defense, _ in groups):
        overall_outcome = outcomes.get((defense, ALL_THREATS))
        cells[defense] = [
            ThreatCell(
                format_pixels(find_strongest(groups[defense, threat]).deviation),
                format_pixels(groups[defense, threat][0].deviation),
                outcomes.get((defense, threat), overall_outcome),
            )
            for threat in threats
        ]
        strongest = find_strongest(row for row in result.rows if row.defense == defense)
        cells[defense].append(ThreatCell(format_pixels(strongest.deviation), None, overall_outcome))
    meanings = {threat: PATCH_THREATS[threat] for threat in threats if threat in PATCH_THREATS}
    return ThreatTable(threats, cells, meanings)
