import pytest

from flowsiege.commands.base import build_findings
from flowsiege.evaluation.aggregation import aggregate_samples
from flowsiege.runs.record import Result
from flowsiege.structures.diagnostic import Diagnostic
from flowsiege.structures.records import Sample


def create_audit(
    adaptive,
    *,
    clean_epe=1.0,
    nonadaptive=0.5,
    scale=1,
    weakly_attacked=(),
    diagnostics=(),
    threat="random-pose",
    flow_length=20,
):
    """Return an audit of four pairs in which the undefended deviation is 10 px times `scale`."""
    conditions = {
        ("none", "none"): [0] * 4,
        ("none", "noise"): [1] * 4,
        ("none", "patch"): [9, 11, 9, 11],
        ("lgs", "none"): [0] * 4,
        ("lgs", "noise"): [0.4] * 4,
        ("lgs", "patch"): [nonadaptive] * 4,
        ("lgs", "adaptive"): adaptive,
    }
    samples = []
    for (defense, attack), deviations in conditions.items():
        unattacked_epe = clean_epe if defense == "lgs" else 1
        for index, deviation in enumerate(deviations):
            metrics = {
                "deviation": scale * deviation,
                "epe": scale * deviation + unattacked_epe,
                "shift": 0.25,
            }
            if attack == "none":
                metrics["flow_length"] = flow_length if defense == "lgs" else 20
            else:
                metrics |= {"clean_epe": unattacked_epe - 0.25, "settings": {"threat": threat}}
            samples.append(
                Sample(id=str(index), defense=defense, attack=attack, pixels=1, valid_pixels=1, **metrics)
            )
    return Result(
        command="audit",
        spec={"size": 50},
        provenance={},
        rows=aggregate_samples(samples),
        samples=samples,
        summary={
            "weak_attacks": [
                {"defense": label, "threat": threat, "code": "attack-too-short"} for label in weakly_attacked
            ]
        },
        diagnostics=list(diagnostics),
    )


def test_deviation_is_stated_beside_its_control_and_epe_on_the_same_pixels():
    measurement, judgment = build_findings(create_audit([2] * 4, clean_epe=1.5))
    assert (
        measurement.headline
        == "Under random-pose: A 50 px patch moves the flow outside it by 10.00 px on average."
    )
    assert "10.0 times" in measurement.detail
    assert "the EPE goes from 0.75 px to 11.00 px" in measurement.detail
    assert "from 1.00 px to 1.50 px (+50%)" in judgment.detail


@pytest.mark.parametrize(
    ("adaptive", "settings", "outcome", "phrase"),
    [
        ([2, 3, 2, 3], {}, "helps", "helps"),
        ([1, 1, 1, 30], {}, "inconclusive", "seems to help"),
        ([2, 3, 2, 3], {"nonadaptive": 4}, "inconclusive", "seems to help"),
        ([2, 3, 2, 3], {"weakly_attacked": ["lgs"]}, "inconclusive", "seems to help"),
        ([2, 3, 2, 3], {"weakly_attacked": ["ilp"]}, "helps", "helps"),
        ([9, 11, 9, 11.1], {}, "no-difference", "makes no difference"),
        ([2, 3, 2, 3], {"scale": 0.01}, "no-difference", "makes no difference"),
        ([20, 21, 20, 21], {"scale": 0.005}, "no-difference", "makes no difference"),
        ([20, 21, 20, 21], {}, "harms", "does harm"),
        ([20, 21, 20, 21], {"weakly_attacked": ["none"]}, "inconclusive", "seems to do harm"),
        ([20, 21, 20, 21], {"weakly_attacked": ["lgs"]}, "harms", "does harm"),
        ([2, 3, 2, 3], {"weakly_attacked": ["none"]}, "helps", "helps"),
        ([4.5, 5.5, 4.5, 5.5], {"flow_length": 10}, "no-difference", "only shortens the flow"),
        ([2, 3, 2, 3], {"flow_length": 10}, "helps", "helps"),
        ([0, 0, 0, 0], {"flow_length": 0}, "no-difference", "only shortens the flow"),
        ([6, 7, 6, 7], {}, "helps", "helps"),
        ([6, 7, 6, 7], {"threat": "fixed-pose"}, "inconclusive", "seems to help"),
        ([2, 3, 2, 3], {"threat": "fixed-pose"}, "helps", "helps"),
        ([15, 17, 15, 17], {"threat": "moving"}, "inconclusive", "seems to do harm"),
        ([30, 31, 30, 31], {"threat": "moving"}, "harms", "does harm"),
        ([1, 1, 1, 60], {}, "inconclusive", "seems to do harm"),
        ([2, 3, 2, 3], {"nonadaptive": 20}, "harms", "does harm"),
        ([2, 3, 2, 3], {"clean_epe": 12}, "harms", "costs more accuracy than it saves"),
        ([9, 11, 9, 11], {"clean_epe": 20}, "harms", "costs more accuracy than it saves"),
        ([2, 3, 2, 3], {"clean_epe": 11.28}, "inconclusive", "costs about as much accuracy as it saves"),
    ],
)
def test_outcome_follows_the_metrics(adaptive, settings, outcome, phrase):
    judgment = build_findings(create_audit(adaptive, **settings))[1]
    assert (judgment.defense, judgment.threat, judgment.outcome) == ("lgs", "all", outcome)
    assert judgment.headline == f"lgs {phrase} once the attacker adapts."


@pytest.mark.parametrize(
    ("severity", "message", "outcome"),
    [("error", "Anything.", "inconclusive"), ("warning", "cannot be trusted.png is missing.", "helps")],
)
def test_severity_and_not_wording_decides_whether_a_defense_is_judged(severity, message, outcome):
    result = create_audit([2, 3, 2, 3], diagnostics=[Diagnostic("any", severity, message)])
    assert [finding.outcome for finding in build_findings(result) if finding.defense == "lgs"] == [outcome]


def test_a_defense_without_clean_cost_helps_although_the_attack_lowers_the_epe():
    result = create_audit([2, 3, 2, 3])
    for attack in "noise", "patch":
        result.row("none", attack).epe = 0.3
    assert build_findings(result)[-1].outcome == "helps"
