"""Whether a defense helps: under each threat model, and overall."""

from collections.abc import Iterator, Sequence

from flowsiege.metrics.attack_rows import (
    MIN_RATIO_TO_NOISE,
    OUTPERFORMED_RATIO,
    find_strongest,
    get_objective_metric,
    group_attack_rows,
    is_at_noise_level,
)
from flowsiege.metrics.intervals import compute_mean_and_margin, is_negligible
from flowsiege.reporting.formatting import describe_attack, format_pixels
from flowsiege.runs.record import Result
from flowsiege.structures.finding import ALL_THREATS, Finding, Outcome
from flowsiege.structures.records import Row
from flowsiege.structures.threats import CHOSEN_POSE_THREATS, PATCH_THREATS

PHRASES: dict[Outcome, str] = {
    "harms": "does harm",
    "no-difference": "makes no difference",
    "inconclusive": "is not shown to help",
    "helps": "helps",
}  # the first that occurs under any threat model is the overall outcome
# The confidence interval is over pairs. At a chosen pose, attacks with other seeds differ by up to this.
CHOSEN_POSE_SPREAD = 2
MIN_FLOW_SCALE = 1e-6


def judge_defense(result: Result, defense: str) -> Iterator[Finding]:
    """Yield the overall judgment of `defense` in `result`, then each threat model's if there are several."""
    groups = group_attack_rows(result.rows)
    findings = [
        _judge_under_threat(result, rows, groups["none", threat])
        for (label, threat), rows in groups.items()
        if label == defense
    ]
    if len(findings) == 1:
        detail = f"{findings[0].detail} Only the threat model {findings[0].threat} was tested."
        yield findings[0].model_copy(update={"threat": ALL_THREATS, "detail": detail})
        return
    outcome = next(outcome for outcome in PHRASES if any(finding.outcome == outcome for finding in findings))
    deciding = ", ".join(str(finding.threat) for finding in findings if finding.outcome == outcome)
    remaining = find_strongest(row for row in result.rows if row.defense == defense)
    undefended = find_strongest(groups["none", remaining.threat])
    if outcome == "helps":
        headline = f"{defense} helps under every tested threat model: {deciding}."
    else:
        headline = f"Overall, {defense} cannot be relied on: it {PHRASES[outcome]} under {deciding}."
    yield Finding(
        headline=headline,
        detail=(
            f"The largest deviation that remains is {format_pixels(remaining.deviation)}, under "
            f"{remaining.threat}, against {format_pixels(undefended.deviation)} without the defense."
        ),
        defense=defense,
        threat=ALL_THREATS,
        outcome=outcome,
    )
    for finding in findings:
        yield finding.model_copy(update={"headline": f"Under {finding.threat}: {finding.headline}"})


def withhold_judgments(result: Result) -> Iterator[Finding]:
    """Yield an inconclusive finding for each defense after the first in an untrusted `result`."""
    for defense in list(dict.fromkeys(row.defense for row in result.rows))[1:]:
        yield Finding(
            headline=f"{defense} is not judged.",
            detail="This run cannot be trusted.",
            defense=defense,
            threat=ALL_THREATS,
            outcome="inconclusive",
        )


def describe_stall(result: Result, row: Row) -> str:
    """Return a sentence with a leading space if the patch for `row` in `result` never improved."""
    if "attack-not-improved" not in _list_weaknesses(result, row):
        return ""
    attack = "optimized" if row.defense == "none" else "adaptive"
    return f" The {attack} attack never beat its initialization."


def _list_weaknesses(result: Result, row: Row) -> list[str]:
    """Return the codes of the diagnostics on the optimized patch of the defense and threat model of `row`."""
    entries = result.summary.get("weak_attacks", ())
    return [
        entry["code"] for entry in entries if (entry["defense"], entry["threat"]) == (row.defense, row.threat)
    ]


def _compute_flow_scale(result: Result, defense: str) -> float:
    """Return the factor, at most 1, by which `defense` shortens the clean flow."""
    before, after = result.row("none").flow_length, result.row(defense).flow_length
    if not before or after is None or is_negligible(before, 0):
        return 1
    return min(1, max(after / before, MIN_FLOW_SCALE))


def _judge_under_threat(
    result: Result, defended_rows: Sequence[Row], undefended_rows: Sequence[Row]
) -> Finding:
    defended = find_strongest(defended_rows)
    defense = defended.defense
    outcome, phrase, reason = _select_outcome(result, defended_rows, undefended_rows)
    evidence = " ".join(_list_evidence(result, defended_rows, find_strongest(undefended_rows)))
    detail = f"{evidence}{describe_stall(result, defended)} {reason}".rstrip()
    is_transferred = bool(result.spec.get("train_models"))
    attacker = "against patches from other networks" if is_transferred else "once the attacker adapts"
    return Finding(
        headline=f"{defense} {phrase} {attacker}.",
        detail=detail,
        defense=defense,
        threat=defended.threat,
        outcome=outcome,
    )


def _select_outcome(
    result: Result, defended_rows: Sequence[Row], undefended_rows: Sequence[Row]
) -> tuple[Outcome, str, str]:
    """Compare the strongest attacks with and without the defense. Return outcome, phrase and any reason."""
    defended, undefended = find_strongest(defended_rows), find_strongest(undefended_rows)
    increase, margin = _compute_paired_difference(result, defended, undefended)
    is_unchanged = is_negligible(increase, undefended["deviation"])
    strongest_attack, noise = find_strongest(undefended_rows[1:]), undefended_rows[0]
    if strongest_attack["deviation"] <= MIN_RATIO_TO_NOISE * noise["deviation"]:
        if is_unchanged:
            return "no-difference", "makes no difference", ""
        reason = (
            "Without the defense, the attack does hardly more than noise, so there is nothing to compare."
        )
        return "inconclusive", "is not shown to help", reason
    cost, saving = _compute_cost_and_saving(result, defended.defense, undefended_rows)
    is_costly = cost > saving and not is_negligible(cost, result.row("none").epe or 0)
    if is_costly and not is_negligible(cost - saving, 0):
        return "harms", "costs more accuracy than it saves", ""
    if is_unchanged:
        return "no-difference", "makes no difference", ""
    if increase > 0:
        reason = _describe_uncertainty(result, undefended_rows, defended, increase, margin)
        return ("inconclusive", "seems to do harm", reason) if reason else ("harms", "does harm", "")
    if is_costly:
        return "inconclusive", "costs about as much accuracy as it saves", ""
    # Shorter flow has a smaller deviation, without being more robust.
    scale = _compute_flow_scale(result, defended.defense)
    increase, margin = _compute_paired_difference(result, defended, undefended, scale)
    if scale == MIN_FLOW_SCALE or increase > 0 or is_negligible(increase, undefended["deviation"]):
        reason = f"It scales the clean flow by {scale:.2f}, which accounts for the lower deviation."
        return "no-difference", "only shortens the flow", reason
    reason = _describe_uncertainty(result, defended_rows, undefended, increase, margin)
    return ("inconclusive", "seems to help", reason) if reason else ("helps", "helps", "")


def _describe_uncertainty(
    result: Result, lower_rows: Sequence[Row], higher: Row, difference: float, margin: float | None
) -> str:
    """Return why `difference` may not hold: a stronger attack in `lower_rows` could reach `higher`."""
    if margin is None or abs(difference) <= margin:
        return "The pairs are too few for 95 % confidence: more would settle it."
    if weakness := _describe_weakness(result, lower_rows):
        attack = "attack without the defense" if lower_rows[0].defense == "none" else "adaptive attack"
        return f"The {attack} {weakness}, so a stronger one may exist."
    lower_deviation = higher["deviation"] - abs(difference)
    if higher.threat in CHOSEN_POSE_THREATS and higher["deviation"] < CHOSEN_POSE_SPREAD * lower_deviation:
        return f"Another seed or pose of the attack can undo a factor of under {CHOSEN_POSE_SPREAD}."
    return ""


def _describe_weakness(result: Result, rows: Sequence[Row]) -> str | None:
    """Return why the optimized attack, the last of `rows`, is no evidence of robustness; or None."""
    optimized = rows[-1]
    if get_objective_metric(optimized) or optimized.threat in result.summary.get("targeted_attacks", ()):
        return "minimized a target distance or a custom loss and did not maximize the deviation"
    is_beaten = find_strongest(rows)["deviation"] > OUTPERFORMED_RATIO * optimized["deviation"]
    if optimized.threat in PATCH_THREATS:
        is_stalled = bool(_list_weaknesses(result, optimized))
    else:  # nothing is known of a custom attack's progress
        is_stalled = is_at_noise_level(optimized, rows[0])
    return "stalled, was beaten or was cut short" if is_beaten or is_stalled else None


def _compute_cost_and_saving(
    result: Result, defense: str, undefended_rows: Sequence[Row]
) -> tuple[float, float]:
    """Return the increase in EPE, in pixels, from `defense` alone and from the attack without it.

    Without ground truth, both are distances from the undefended clean flow.
    """
    clean, attacked = result.row(defense), find_strongest(undefended_rows, "epe")
    if clean.epe is None or attacked.epe is None:
        return clean.shift or 0, find_strongest(undefended_rows)["deviation"]
    baseline_epe = result.row("none")["epe"]
    same_pixels_epe = baseline_epe if attacked.clean_epe is None else attacked.clean_epe
    return clean.epe - baseline_epe, max(0, attacked.epe - same_pixels_epe)


def _list_evidence(result: Result, defended_rows: Sequence[Row], undefended: Row) -> Iterator[str]:
    defended = find_strongest(defended_rows)
    yield (
        f"The strongest attack on it, {describe_attack(defended)}, moves the flow by "
        f"{format_pixels(defended.deviation)}, against {format_pixels(undefended.deviation)} without "
        "the defense."
    )
    baselines = [row for row in reversed(defended_rows[:-1]) if row.attack not in ("stripes", "blind")]
    clauses = (
        f"{describe_attack(row)} reaches {format_pixels(row.deviation)}"
        for row in baselines
        if row is not defended
    )
    if listed := " and ".join(clauses):
        yield f"With it, {listed}."
    clean = result.row(defended.defense)
    before, after = result.row("none").epe, clean.epe
    epe_change = ""
    if before and after is not None:
        epe_change = (
            f", and takes the EPE from {format_pixels(before)} to {format_pixels(after)} "
            f"({after / before - 1:+.0%})"
        )
    yield f"On clean frames it moves the flow by {format_pixels(clean.shift)}{epe_change}."


def _compute_paired_difference(
    result: Result, first: Row, second: Row, scale: float = 1
) -> tuple[float, float | None]:
    """Return the mean of `first / scale - second` in deviation, and the half-width of its 95 % interval."""
    first_values, second_values = (
        [sample.deviation for sample in result.samples if sample.condition == row.condition]
        for row in (first, second)
    )
    value_pairs = zip(first_values, second_values, strict=True)
    return compute_mean_and_margin(
        [a / scale - b for a, b in value_pairs if a is not None and b is not None] or [0]
    )
