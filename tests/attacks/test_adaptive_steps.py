"""APGD's schedule (Croce and Hein 2020), observed through the frames that the model gets."""

from itertools import accumulate, count

import pytest
import torch
from torch import nn

from flowsiege import attacks
from flowsiege.attacks.adaptive_steps import _list_check_intervals

EPSILON = 0.125
CHECKED_STEPS = [22, 41, 57, 70, 80, 87, 93, 99]  # of 100


class RecordingNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.perturbations = []

    def forward(self, frame1, frame2):
        self.perturbations.append(frame1.detach()[:, 0, 0, 0] - 0.5)
        return frame1[:, :2]


def run_apgd(losses, gradients):
    """Return the (101,B) iterates and the (B,) result for scripted (101,B) `losses` and `gradients`."""
    model, steps = RecordingNet(), count()
    gray = torch.full((losses.shape[1], 3, 1, 1), 0.5, dtype=torch.float64)

    def get_scripted_loss(flow, inputs):
        step = next(steps)
        return losses[step] + gradients[step] * (flow - flow.detach())[:, 0, 0, 0]

    options = {"epsilon": EPSILON, "steps": 100, "loss": get_scripted_loss, "clean_flow": gray[:, :2]}
    result = attacks.apgd(model, gray, gray, **options)
    return torch.stack(model.perturbations), result.frame1[:, 0, 0, 0] - 0.5


def compute_expected_iterates(initial, losses, gradients):
    """Algorithm 1 of the paper, for one number."""

    def project_value(value):
        return min(EPSILON, max(-EPSILON, value))

    iterates, previous = [initial], initial
    step_size, last_check, was_halved = 2 * EPSILON, 0, True
    for step in range(100):
        origin = step
        if step in CHECKED_STEPS:
            successes = sum(losses[n + 1] < losses[n] for n in range(last_check, step))
            is_unimproved = min(losses[: step + 1]) == min(losses[: last_check + 1])
            was_halved = successes < 0.75 * (step - last_check) or (is_unimproved and not was_halved)
            last_check = step
            if was_halved:
                step_size /= 2
                origin = losses.index(min(losses[: step + 1]))
                previous = iterates[origin]
        current = iterates[origin]
        moved = project_value(current - step_size * gradients[origin])
        if step:
            moved = project_value(current + 0.75 * (moved - current) + 0.25 * (current - previous))
        iterates.append(moved)
        previous = current
    return iterates


def test_intervals_start_at_22_percent_and_shrink_by_3_down_to_6():
    intervals = _list_check_intervals(100)
    assert list(intervals.values()) == [22, 19, 16, 13, 10, 7, 6, 6]
    assert list(intervals) == list(accumulate(intervals.values())) == CHECKED_STEPS
    assert _list_check_intervals(1) == {}


def test_each_sample_follows_the_published_algorithm_and_returns_its_best_iterate():
    improvement_rates = torch.tensor([1, 0.85, 0.75, 0.5, 0])
    changes = torch.where(torch.rand(101, 5) < improvement_rates, -1, 4) * (0.5 + torch.rand(101, 5))
    losses, gradients = changes.cumsum(0), torch.randn(101, 5).sign()
    iterates, results = run_apgd(losses, gradients)
    for actual, result, own_losses, own_gradients in zip(
        iterates.T, results, losses.T, gradients.T, strict=True
    ):
        expected = compute_expected_iterates(actual[0].item(), own_losses.tolist(), own_gradients.tolist())
        assert actual.tolist() == pytest.approx(expected, abs=1e-9)
        assert result == actual[own_losses.argmin()]
