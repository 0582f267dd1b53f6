"""The contract of every registered network."""

import pytest
import torch
from helpers import compute_relative_error, create_frames

import flowsiege
from flowsiege.models.loading import BUNDLED
from flowsiege.models.registry import NETWORKS


@pytest.fixture(name="model", scope="module", params=NETWORKS)
def load_random_model(request):
    return flowsiege.load_model(request.param, "random")


@pytest.mark.parametrize("size", [(131, 203), (494, 685), (64, 64), (1, 17)])
def test_any_size_gives_finite_flow_of_that_size(model, size):
    flow = model(torch.rand(1, 3, *size), torch.rand(1, 3, *size))
    assert flow.shape == (1, 2, *size)
    assert flow.isfinite().all()


def test_a_batch_equals_single_calls(model):
    frame1, frame2 = create_frames(count=3)
    singles = torch.cat([model(frame1[[index]], frame2[[index]]) for index in range(3)])
    assert compute_relative_error(model(frame1, frame2), singles) < 1e-4


def test_bundled_weights_are_at_most_8_mb():
    assert 0 < max(file.stat().st_size for file in BUNDLED.glob("*.safetensors")) <= 8e6
