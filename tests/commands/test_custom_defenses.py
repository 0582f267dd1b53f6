from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import QUICK_OPTIONS, TinyNet
from torch import nn

import flowsiege


class Mine(nn.Module):
    name = "mine"

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, frames):
        return self.function(frames)


def median(frames):
    return torch.from_numpy(
        np.stack([[cv2.medianBlur(plane, 3) for plane in frame] for frame in frames.numpy()])
    )


@pytest.mark.parametrize("function", [median, lambda x: median(x.detach()), lambda x: (8 * x).round() / 8])
def test_a_defense_without_a_gradient_is_attacked_as_with_a_straight_through_one(function):
    by_hand = Mine(lambda x: function(x.detach()) + (x - x.detach()))
    ours, theirs = (flowsiege.patch(TinyNet(), defense=d, **QUICK_OPTIONS) for d in (Mine(function), by_hand))
    assert ours.row("mine", "adaptive").deviation == theirs.row("mine", "adaptive").deviation
    assert [any("BPDA" in warning for warning in result.warnings) for result in (ours, theirs)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 255 * x, "divide by 255"),
        (lambda x: x[..., 1:], "differ in shape"),
        (lambda x: x.a, "mine failed"),
    ],
)
def test_a_defense_that_gives_no_frames_raises_before_any_training(function, message):
    with pytest.raises(flowsiege.InputError, match=message):
        flowsiege.audit(TinyNet(), defenses=[Mine(function)], **QUICK_OPTIONS)
    assert not Path("runs").exists()


def test_a_defense_that_works_in_place_harms_no_other_condition():
    rows = [
        flowsiege.evaluate(TinyNet(), defense=Mine(f), patch="stripes:size=16", crop="64x64", limit=1).rows
        for f in (lambda x: x.mul_(0.5), lambda x: x * 0.5)
    ]
    assert rows[0] == rows[1]


def test_latex_marks_and_explains_rows_that_cannot_be_trusted():
    result = flowsiege.evaluate(weights="random", crop="64x64", limit=1)
    flowsiege.report(result.folder, out="table.tex")
    text = Path("table.tex").read_text("utf-8")
    assert r"none$^\dagger$" in text
    assert any(line.startswith("%") and "timing only" in line for line in text.splitlines())
