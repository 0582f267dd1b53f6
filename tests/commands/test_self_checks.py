"""Each check of an audit, on a network or defense that is built to trigger it."""

import pytest
import torch
from helpers import QUICK_OPTIONS
from torch import nn

import flowsiege

SETTINGS = QUICK_OPTIONS | {
    "steps": 100,
    "size": 24,
    "skip_worst": True,
    "quiet": True,
    "threats": ["random-pose"],
}


def find_warnings(result, text):
    return [warning for warning in result.warnings if text in warning]


class Reddish(nn.Module):
    """Its flow follows the frames' redness, so the best patch is plain and any search finds it."""

    def forward(self, frame1, frame2):
        return (1000 * (frame1[:, :1] - frame1[:, 1:2]).mean((2, 3), keepdim=True)).expand_as(frame1[:, :2])


class Misleading(nn.Module):
    """Changes no frame, and reverses the gradient."""

    def forward(self, frames):
        return 2 * frames.detach() - frames


def test_a_correct_audit_has_no_diagnostic_but_that_of_few_pairs():
    result = flowsiege.audit(Reddish(), defenses=[], **SETTINGS)
    assert find_warnings(result, "Only 2 pair(s)")
    assert not [
        text for phrase in ("beats", "falling", "hardly", "trusted") for text in find_warnings(result, phrase)
    ]
    assert not find_warnings(
        flowsiege.evaluate(Reddish(), patch="stripes:size=8", crop="64x64", limit=10), "Only"
    )


def test_a_hidden_gradient_is_caught_by_the_black_box_patch_and_the_finding_uses_that():
    class Hiding(Reddish):
        def forward(self, frame1, frame2):
            return super().forward(frame1.detach(), frame2) + 1e-6 * frame1[:, :2]

    result = flowsiege.audit(Hiding(), defenses=[], **SETTINGS)
    assert find_warnings(result, "found without a gradient beats the optimized one")
    assert f"by {result.row(attack='blind').deviation:.2f} px" in result.findings[-1].headline


def test_a_defense_that_only_hides_the_gradient_is_caught_by_the_black_box_patch():
    class Hiding(nn.Module):
        def forward(self, frames):
            return frames.detach() + 0 * frames

    # At this rate the plain patch stays black too, and cannot give the defense away.
    result = flowsiege.audit(Reddish(), defenses=[Hiding()], recipe="thesis", rate=1e-9, **SETTINGS)
    assert find_warnings(result, "found without a gradient beats the optimized one against Hiding")
    assert "on it, the black-box patch" in result.findings[-1].detail


def test_a_misleading_defense_is_caught_by_the_transferred_patch():
    result = flowsiege.audit(
        Reddish(),
        defenses=[Misleading()],
        recipe="thesis",
        loss="endpoint",
        update="sign",
        rate=0.02,
        skip_blind=True,
        **SETTINGS,
    )
    assert find_warnings(result, "transferred non-adaptive patch beats the optimized one against Misleading")
    assert result.findings[1].headline.startswith("Misleading makes no difference")


def test_a_patch_that_does_what_noise_does_is_called_weak():
    class Local(nn.Module):
        def forward(self, frame1, frame2):
            changed = (frame1 == frame2).all(1, keepdim=True).float()
            return 1e-3 * frame1[:, :2] + 100 * changed.mean((2, 3), keepdim=True)

    assert find_warnings(flowsiege.patch(Local(), **QUICK_OPTIONS), "hardly more than noise")


@pytest.mark.parametrize(
    "crawling",
    [
        {"update": "sign", "rate": 0.02, "recipe": "thesis", "loss": "endpoint"},
        {"rate": 0.001, "variable": "clip"},
    ],
)
def test_an_attack_that_was_still_improving_asks_for_more_steps(crawling):
    result = flowsiege.patch(Reddish(), defense=nn.Identity(), **QUICK_OPTIONS | crawling | {"steps": 40})
    assert find_warnings(result, "still falling")
    assert result.summary["weak_attacks"] == [
        {"defense": "Identity", "threat": "random-pose", "code": "attack-not-converged"}
    ]


@pytest.mark.parametrize(
    ("budget", "too_short"),
    [({"steps": 15}, True), ({"steps": 16}, False), ({"steps": 30, "seeds": 2}, True)],
)
def test_an_attack_too_short_to_check_counts_as_weak(budget, too_short):
    result = flowsiege.patch(Reddish(), **QUICK_OPTIONS | budget)
    assert bool(find_warnings(result, "too few steps to check")) == too_short
    assert not too_short or [entry["defense"] for entry in result.summary["weak_attacks"]] == ["none"]


def test_stripes_that_beat_the_optimized_patch_are_named():
    class Edgy(nn.Module):
        def forward(self, frame1, frame2):
            return frame1.diff(dim=3).square().mean((2, 3), keepdim=True)[:, :2].expand_as(frame1[:, :2])

    result = flowsiege.audit(
        Edgy(), defenses=[], recipe="thesis", skip_blind=True, skip_worst=True, **QUICK_OPTIONS
    )
    assert find_warnings(result, "A striped patch beats the optimized one")


@pytest.mark.parametrize("model", ["flownetc-compact", Reddish()])
def test_random_search_uses_no_gradient_and_beats_noise(model, monkeypatch):
    monkeypatch.setattr(torch.autograd, "grad", None)
    settings = {"size": 48, "steps": 60, "crop": "128x192", "train_crop": "128x192", "limit": 4}
    result = flowsiege.patch(model, recipe="blind", **settings)
    assert result.row(attack="patch").deviation > 1.5 * result.row(attack="noise").deviation
    assert (result.cost.steps, result.cost.passes) == (60, 120)


def test_random_search_beats_noise_on_dis():
    result = flowsiege.patch("dis", size=48, steps=150, crop="128x192", train_crop="128x192", limit=8)
    assert result.row(attack="patch").deviation > result.row(attack="noise").deviation


def test_an_initialization_that_training_made_worse_is_kept_and_reported():
    result = flowsiege.audit(Reddish(), defenses=[Misleading()], skip_blind=True, **SETTINGS)
    assert ("attack-not-improved", "Misleading") in [(d.code, d.defense) for d in result.diagnostics]
    assert "The adaptive attack never beat its initialization." in result.findings[-1].text
    assert result.row("Misleading", "adaptive").deviation >= result.row("Misleading", "patch").deviation
