"""The findings of `audit`, `patch` and `evaluate`: each threat model's deviation, and the judgments."""

from collections.abc import Iterator, Sequence

from flowsiege._utils.messages import format_message
from flowsiege.metrics.attack_rows import get_objective_metric, group_attack_rows
from flowsiege.reporting.formatting import (
    describe_attack,
    describe_epe_change,
    describe_extra_metrics,
    format_pixels,
)
from flowsiege.reporting.judgments import describe_stall, judge_defense, withhold_judgments
from flowsiege.runs.record import Result
from flowsiege.runs.tables import describe_defense
from flowsiege.structures.finding import Finding
from flowsiege.structures.records import Row
from flowsiege.structures.threats import PATCH_THREATS, FixedPose


def build_patch_findings(result: Result) -> Iterator[Finding]:
    """Yield the measurements for the first defense in the rows of `result`, then judge each other one."""
    first, *defenses = dict.fromkeys(row.defense for row in result.rows)
    groups = [rows for (defense, _), rows in group_attack_rows(result.rows).items() if defense == first]
    if not groups:
        yield _describe_clean_accuracy(result, result.row(first))
    for rows in groups:
        yield _describe_attack(result, rows)
    if result.is_trusted:
        for defense in defenses:
            yield from judge_defense(result, defense)
    else:
        yield from withhold_judgments(result)


def _describe_clean_accuracy(result: Result, clean: Row) -> Finding:
    if clean.epe is None:
        headline = "The data has no ground truth, so there is no EPE to report."
        detail = format_message("Give --patch to measure deviation.")
    else:
        headline = f"On clean frames the EPE{describe_defense(clean.defense)} is {format_pixels(clean.epe)}."
        detail = f"{clean.fl:.1f} % of the pixels of {clean.pairs_with_truth} pair(s) are outliers."
    return Finding(
        headline=headline, detail=detail + describe_extra_metrics(result, clean), defense=clean.defense
    )


def _describe_attack(result: Result, rows: Sequence[Row]) -> Finding:
    """`rows` are those of one defense and threat model, from its noise control to its optimized attack."""
    noise, optimized = rows[0], rows[-1]
    has_objective = get_objective_metric(optimized) is not None
    is_patch = optimized.threat in PATCH_THREATS
    strongest = optimized if has_objective else max(reversed(rows[1:]), key=lambda row: row["deviation"])
    control = "a noise patch" if is_patch else "its noise control"
    detail = f"{control.capitalize()} moves it by {format_pixels(noise.deviation)}."
    if noise.deviation:
        ratio = strongest["deviation"] / noise.deviation
        detail = f"That is {ratio:.1f} times the {format_pixels(noise.deviation)} of {control}."
    if strongest.deviation_fl is not None:
        detail += f" {strongest.deviation_fl:.1f} % of the pixels move by over 3 px and 5 %."
    if strongest is not optimized:
        detail += (
            f" The strongest is {describe_attack(strongest)}; the optimized one reaches "
            f"{format_pixels(optimized.deviation)}."
        )
    if optimized.worst_deviation is not None:
        subject = "it" if strongest is optimized else "that one"
        detail += (
            f" At the worst position found {subject} reaches {format_pixels(optimized.worst_deviation)}."
        )
    detail += describe_epe_change(strongest.clean_epe, strongest.epe)
    if strongest.target_distance is not None and noise.target_distance is not None:
        detail += (
            f" The flow ends {format_pixels(strongest.target_distance)} from the target, against "
            f"{format_pixels(noise.target_distance)} under noise."
        )
    detail += describe_extra_metrics(result, strongest)
    subject = f"The attack {optimized.threat}"
    area = ""
    if is_patch:
        detail += describe_stall(result, noise) + _describe_pose(result, strongest)
        subject = f"A {result.spec['size']} px patch" if "size" in result.spec else "The patch"
        subject += " for each pair" if result.spec.get("per_pair") else ""
        area = "" if result.spec.get("patch_area") == "scored" else " outside it"
    if result.spec.get("mask"):
        area = " in the mask"
    deviation = format_pixels(strongest.deviation)
    subject += describe_defense(noise.defense)
    headline = f"{subject} moves the flow{area} by {deviation} on average."
    return Finding(
        headline=f"Under {optimized.threat}: {headline}" if is_patch else headline,
        detail=detail,
        defense=noise.defense,
        threat=optimized.threat,
    )


def _describe_pose(result: Result, row: Row) -> str:
    for entry in result.summary.get("poses", ()):
        if (entry["defense"], entry["threat"], entry["attack"]) == (row.defense, row.threat, row.attack):
            return f" It lies {FixedPose(entry['position'], entry['shift'])}."
    return ""
