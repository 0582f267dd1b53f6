"""Signs that an attack is too weak to say anything about robustness."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from flowsiege.attacks.patch_search import MIN_STEPS_TO_COMPARE, SearchOutcome
from flowsiege.metrics.attack_rows import (
    OUTPERFORMED_RATIO,
    get_objective_metric,
    group_attack_rows,
    is_at_noise_level,
)
from flowsiege.structures.diagnostic import Diagnostic
from flowsiege.structures.records import Row
from flowsiege.structures.threats import PATCH_THREATS

MAX_LATE_GROWTH = 1.3  # annealing the learning rate alone adds less
MIN_GAIN = 1.01  # over the initialization
BASELINE_ATTACKS = {
    "patch": "The transferred non-adaptive patch",
    "blind": "A patch found without a gradient",
    "stripes": "A striped patch",
}


def diagnose_gradients(name: str, max_gradients: Tensor) -> list[Diagnostic]:
    """Return a diagnostic if the (steps,) `max_gradients` of the attack `name` are zero or not finite."""
    if nonfinite_count := int((~max_gradients.isfinite()).sum()):
        message = (
            f"The gradient of the {name} was not finite in {nonfinite_count} of {len(max_gradients)} steps, "
            "so this result cannot be trusted."
        )
        return [Diagnostic("nonfinite-gradient", "error", message)]
    if max_gradients.any():
        return []
    message = (
        f"The gradient of the {name} was zero in every step: the network, the defense or the loss detaches "
        "or hides its input. The attack learned nothing, so this result cannot be trusted."
    )
    return [Diagnostic("zero-gradient", "error", message)]


def diagnose_search(
    name: str, defense: str, outcome: SearchOutcome, *, uses_gradient: bool
) -> Iterator[Diagnostic]:
    """Yield the signs that the search for a patch fell short.

    Args:
        name: Of the patch, in a sentence.
        defense: The label of the defense that it was trained against.
        outcome: Of the search.
        uses_gradient: False for random search.
    """
    if not outcome.is_checked:
        message = (
            f"The {name} had too few steps to check whether it was still improving. A stronger patch "
            f"probably exists; give --steps of at least {MIN_STEPS_TO_COMPARE} for each seed and rate."
        )
        yield Diagnostic("attack-too-short", "warning", message, defense)
    if outcome.growth > MAX_LATE_GROWTH:
        message = (
            f"The loss of the {name} was still falling: its effect grew {outcome.growth:.1f}-fold in the "
            "second half of the steps. A stronger patch probably exists; give more --steps."
        )
        yield Diagnostic("attack-not-converged", "warning", message, defense)
    if outcome.is_checked and outcome.gain < MIN_GAIN:
        cause = (
            "The gradient may be masked or the steps too few" if uses_gradient else "The steps may be too few"
        )
        message = (
            f"The {name} never beat its initialization: optimization reached {outcome.gain:.2f} times its "
            f"effect, and the stronger one was kept. {cause}, so a stronger attack probably exists."
        )
        yield Diagnostic("attack-not-improved", "warning", message, defense)


def diagnose_attack_rows(rows: Sequence[Row]) -> Iterator[Diagnostic]:
    """Compare each optimized attack in `rows` with its noise control and its baselines."""
    for (defense, threat), group in group_attack_rows(rows).items():
        *others, optimized = group
        by_attack = {row.attack: row for row in others}
        subject = f"The optimized {threat} patch" if threat in PATCH_THREATS else f"The attack {threat}"
        where = "" if defense == "none" else f" against {defense}"
        if is_at_noise_level(optimized, by_attack["noise"]):
            message = (
                f"{subject}{where} does hardly more than noise. It may be too weak to say anything about "
                "robustness: try more --steps."
            )
            yield Diagnostic("attack-at-noise-level", "warning", message, defense)
        deviations = {attack: row.deviation or 0 for attack, row in by_attack.items()}
        baseline = max(BASELINE_ATTACKS, key=lambda attack: deviations.get(attack, 0))
        limit = OUTPERFORMED_RATIO * max(optimized.deviation or 0, deviations["noise"])
        if not get_objective_metric(optimized) and deviations.get(baseline, 0) > limit:
            message = (
                f"{BASELINE_ATTACKS[baseline]} beats the optimized one{where} under {threat}. The "
                "gradient may be masked or the steps too few, so a stronger attack probably exists."
            )
            yield Diagnostic("attack-outperformed", "warning", message, defense)


def diagnose_perturbation(noise: Row, attacked: Row) -> Iterator[Diagnostic]:
    """Compare the row `attacked` of a perturbation with its `noise` control."""
    if noise.deviation and is_at_noise_level(attacked, noise):
        message = (
            f"{attacked.attack} does hardly more than noise. It may be too weak to say anything about "
            "robustness: try more --steps, or --attack mifgsm."
        )
        yield Diagnostic("attack-at-noise-level", "warning", message, attacked.defense)
