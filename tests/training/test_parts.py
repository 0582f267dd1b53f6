from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import compute_relative_error, convert_to_frames, create_frames, create_scene

from flowsiege import Batch
from flowsiege.commands.train.stages import convert_stage, resolve_stages
from flowsiege.config.training import TrainConfig
from flowsiege.datasets import augmentation
from flowsiege.models.loading import create_untrained_model
from flowsiege.ops.warp import warp_image
from flowsiege.training.batches import BatchSampler
from flowsiege.training.distributed import DistributedContext
from flowsiege.training.losses import compute_matching_loss, compute_supervised_loss
from flowsiege.training.muon import Muon
from flowsiege.training.reparameterization import add_reparameterization, fold_reparameterization
from flowsiege.training.stages import iterate_steps


@pytest.mark.parametrize("model", ["flownetc-compact:dilation=2", "robust-flownetc-compact"])
def test_the_reparameterization_folds_into_the_plain_network(model):
    network, plain = create_untrained_model(model), create_untrained_model(model)
    add_reparameterization(network)
    network(*create_frames(size=(128, 192), count=2))  # moves batch norm's statistics
    plain.load_state_dict(fold_reparameterization(network).state_dict())
    pair = create_frames(5, (128, 192))
    assert compute_relative_error(plain(*pair), network.eval()(*pair)) < 1e-4


def test_matching_loss_is_minimal_at_the_true_displacement():
    ground_truth = torch.tensor([16.0, -32.0]).view(1, 2, 1, 1).expand(1, 2, 128, 128)

    def compute_loss(i, j, valid=True):
        cost = torch.zeros(1, 441, 16, 16)
        cost[:, (i + 10) * 21 + j + 10] = 2
        return compute_matching_loss(cost, ground_truth, torch.full((1, 128, 128), valid), 10, 2)

    assert compute_loss(-2, 1) < 1e-6
    assert compute_loss(1, -2) > 10
    assert compute_loss(1, -2, valid=False) == 0


@pytest.mark.parametrize(
    ("model", "factors", "expected"),
    [
        ("flownetc", (64, 32, 16, 8, 4), 3.5 / 20 * 0.62),
        ("robust-flownetc", (64, 32, 16, 8, 4), 5 * (1 - 0.8**5) / 0.2),
        ("pwcnet", (64, 32, 16, 8, 4), 5 * 0.01125),
        ("spynet", (32, 16, 8, 4, 2, 1), 5 * 63 / 32),
        ("raft-small", (1, 1, 1), 3.5 * (1 + 0.8 + 0.64)),
    ],
)
def test_each_loss_in_closed_form_with_half_the_ground_truth_missing(model, factors, expected):
    with torch.device("meta"):
        network = create_untrained_model(model)
    valid = (torch.arange(64) % 2 == 0).expand(1, 64, 64)
    ground_truth = torch.tensor([3.0, -4.0]).view(1, 2, 1, 1) * valid
    flows = [torch.zeros(1, 2, 64 // factor, 64 // factor) for factor in factors]
    loss = compute_supervised_loss(network, flows, ground_truth, valid, gamma=0.8, is_quick=False)
    assert loss.item() == pytest.approx(expected / 2, rel=1e-4)


@pytest.mark.parametrize("model", ["flownetc-compact", "pwcnet", "spynet", "raft-small"])
def test_the_last_prediction_is_the_flow_in_pixels(model):
    network, pair = create_untrained_model(model).eval(), create_frames(size=(128, 128))
    last = torch.nn.functional.interpolate(
        network.compute_predictions(*pair)[-1], (128, 128), mode="bilinear"
    )
    assert compute_relative_error(last, network(*pair)) < 1e-5


def test_muon_steps_are_nearly_orthogonal():
    weight = torch.zeros(8, 6, 3, 3, requires_grad=True)
    weight.grad = torch.randn(8, 6, 3, 3) * torch.logspace(0, -1.5, 8).view(8, 1, 1, 1)
    Muon([weight], 1.0, 0.0, torch.float32).step()
    singular = torch.linalg.svdvals(weight.detach().flatten(1))
    assert singular.max() / singular.min() < 2
    assert (weight * weight.grad).sum() < 0


def test_each_stage_follows_torchs_one_cycle_schedule():
    stages = resolve_stages(TrainConfig(stages=["chairs:data=a+b,steps=300", "things:data=c"], steps=200))
    assert [(len(s.data), s.steps, s.frozen_norm) for s in stages] == [(2, 300, False), (1, 200, True)]
    stages = list(map(convert_stage, stages))
    expected = []
    for rate, steps in (4e-4, 300), (1.25e-4, 200):
        optimizer = torch.optim.AdamW([torch.zeros(1)])
        cycle = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, rate, steps + 100, pct_start=0.05, cycle_momentum=False, anneal_strategy="linear"
        )
        for _ in range(steps):
            expected += cycle.get_last_lr()
            optimizer.step()
            cycle.step()
    assert [step.compute_learning_rate(is_quick=False) for step in iterate_steps(stages)] == pytest.approx(
        expected
    )
    assert [step.stage_index for step in iterate_steps(stages)] == 300 * [0] + 200 * [1]
    assert list(iterate_steps(stages, 350)) == list(iterate_steps(stages))[350:]


def test_augmented_ground_truth_still_maps_frame_2_onto_frame_1(monkeypatch):
    monkeypatch.setattr(augmentation, "_apply_color_jitter", lambda frame, _: frame.clone())
    image = convert_to_frames(create_scene(1, (300, 400))[0])
    ground_truth = torch.tensor([6.0, -4.0]).view(1, 2, 1, 1).expand(1, 2, 300, 400)
    pair = Batch(
        image, image.roll((-4, 6), (2, 3)), ("a",), ground_truth, torch.ones(1, 300, 400, dtype=torch.bool)
    )
    signs = set()
    for seed in range(30):
        augmented = augmentation.augment_pair(pair, np.random.default_rng(seed), (200, 256), (-0.2, 0.8))
        residual, negated_residual = (
            (warp_image(augmented.frame2, flow, "border") - augmented.frame1).abs().quantile(0.6)
            for flow in (augmented.truth, -augmented.truth)
        )
        assert residual < 0.4 * negated_residual
        signs.add(tuple(augmented.truth[0, :, 0, 0].sign().tolist()))
    assert len(signs) >= 3


def test_augmentation_jitters_colors_within_range_and_adds_no_ground_truth():
    valid = torch.rand(1, 64, 96) < 0.2
    pair = replace(
        Batch(*create_frames(), ("a",)), truth=torch.full((1, 2, 64, 96), 8.0) * valid, valid=valid
    )
    for seed in range(10):
        augmented = augmentation.augment_pair(pair, np.random.default_rng(seed), (64, 96), (0, 1))
        assert 0 <= augmented.frame1.min() <= augmented.frame1.max() <= 1
        assert abs(augmented.frame1.mean() - pair.frame1.mean()) > 1e-4
        assert len(augmented.truth[:, 0][augmented.valid].unique()) == 1
        assert not augmented.truth[:, 0][~augmented.valid].any()


@pytest.mark.parametrize("preset", ["chairs", "things", "sintel", "kitti"])
def test_every_stage_but_kitti_flips(preset):
    pair = Batch(*create_frames(), ("a",), torch.ones(1, 2, 64, 96), torch.ones(1, 64, 96, dtype=torch.bool))
    stages = resolve_stages(TrainConfig(stages=[f"{preset}:data=a,crop=32x32,batch_size=16"]))
    step = next(iterate_steps([convert_stage(stages[0])]))
    batch = BatchSampler(0, True, DistributedContext(torch.device("cpu"))).sample_batch(
        step, [lambda _: pair]
    )
    assert bool((batch.truth < 0).any()) == (preset != "kitti")
