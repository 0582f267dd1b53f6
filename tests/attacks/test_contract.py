"""What every attack guarantees. A newly registered Lp-bounded attack is covered without an edit."""

import copy
import pickle
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TinyNet
from torch import nn

import flowsiege
from flowsiege import AttackedBatch, InputError, ThreatModel, attacks
from flowsiege.attacks.registry import PERTURBATION_ATTACKS
from flowsiege.transforms import RandomLighting

SIZE = 24, 32
EPSILONS = [0.03, 0.004, 0.01]
RECIPE = attacks.PatchRecipe(initialization="black", parameterization="clip", learning_rate=0.25, steps=8)


def create_random_frames(low=0.0, high=1.0):
    """Return two batches of three frames, in which a third of the values is `low` or `high`."""
    values = 1.5 * torch.rand(2, 3, 3, *SIZE, generator=torch.Generator().manual_seed(0)) - 0.25
    return [low + (high - low) * frames.clamp(0, 1) for frames in values]


def create_pairs():
    return list(zip(*create_random_frames(), strict=True))


class LocalNet(nn.Module):
    """Not linear, and in training mode neither deterministic nor independent of the batch."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(6, 4, 5, padding=2), nn.BatchNorm2d(4), nn.Dropout(), nn.Tanh(), nn.Conv2d(4, 2, 1)
        )

    def forward(self, frame1, frame2):
        return 10 * self.layers(torch.cat([frame1, frame2], 1))


class LinearNet(nn.Module):
    """The flow at every pixel is the dot product of the frames with fixed weights."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(6, *SIZE).sign() * (0.5 + torch.rand(6, *SIZE)) / 100)

    def forward(self, frame1, frame2):
        values = (torch.cat([frame1, frame2], 1) * self.weights).sum((1, 2, 3))
        return values.view(-1, 1, 1, 1).expand(-1, 2, *SIZE)


class BrightnessNet(nn.Module):
    """The flow at every pixel is the mean of frame 1."""

    def forward(self, frame1, frame2):
        return frame1.mean((1, 2, 3)).view(-1, 1, 1, 1).expand(-1, 2, *frame1.shape[2:])


class ColorOffset(ThreatModel):
    def __init__(self):
        super().__init__(frame_transforms=[RandomLighting()])
        self.offset = nn.Parameter(torch.full((1, 3, 1, 1), 0.01))

    def forward(self, batch, parameters):
        return AttackedBatch((batch.frame1 + self.offset).clamp(0, 1), batch.frame2)


def compute_rightward_loss(flow, inputs):
    return -(flow - inputs.clean_flow)[:, 0].mean((1, 2))


def compute_leftward_loss(flow, inputs):
    return -compute_rightward_loss(flow, inputs)


def attack_frames(name, model, frame1, frame2, **options):
    """Return the attacked pairs as (B,6,H,W)."""
    attack = PERTURBATION_ATTACKS[name]
    step_count = min(attack.method.steps, 5 if attack.method.is_batched else 2)
    result = attack(model, frame1, frame2, **{"steps": step_count} | options)
    return torch.cat([result.frame1, result.frame2], 1)


def attack_with_patch(model, frame1, frame2, **options):
    pairs = list(zip(frame1, frame2, strict=True))
    patch = attacks.train_patch(model, pairs, size=8, steps=20, **options).patch
    return torch.cat(attacks.apply_patch(patch, frame1, frame2, (4, 4)), 1)


def attack_universally(model, frame1, frame2, **options):
    result = attacks.train_universal(model, list(zip(frame1, frame2, strict=True)), steps=6, **options)
    return (torch.cat([frame1, frame2], 1) + result.perturbation.flatten(0, 1)).clamp(0, 1)


def attack_with_color_offset(model, frame1, frame2, **options):
    pairs = list(zip(frame1, frame2, strict=True))
    result = attacks.train_threat_model(model, pairs, ColorOffset(), steps=6, optimizer="adam", **options)
    return torch.cat([(frame1 + result.threat_model.offset.detach()).clamp(0, 1), frame2], 1)


ATTACKS = {name: partial(attack_frames, name) for name in PERTURBATION_ATTACKS} | {
    "train_patch": attack_with_patch,
    "train_universal": attack_universally,
    "train_threat_model": attack_with_color_offset,
}
# An attack whose default norm is l2 need not support linf.
NAMES_AND_NORMS = [
    (name, norm)
    for name, attack in PERTURBATION_ATTACKS.items()
    for norm in dict.fromkeys([attack.method.norm, "l2"])
]
for_all_attacks = pytest.mark.parametrize("name", ATTACKS)
for_perturbation_attacks = pytest.mark.parametrize("name", PERTURBATION_ATTACKS)
for_all_norms = pytest.mark.parametrize(("name", "norm"), NAMES_AND_NORMS)


def measure_norms(perturbations, norm):
    rows = perturbations.flatten(1)
    return rows.abs().amax(1) if norm == "linf" else rows.square().mean(1).sqrt()


def capture_global_state():
    generators = torch.get_rng_state().tolist(), pickle.dumps(np.random.get_state()), random.getstate()
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    return generators, modes, torch.get_num_threads(), sorted(Path().rglob("*"))


@for_all_norms
def test_a_samples_result_does_not_depend_on_its_batch(name, norm):
    model = LocalNet().double()
    frame1, frame2 = (frames.double() for frames in create_random_frames())
    ground_truth, target = torch.randn(2, 3, 2, *SIZE).double()
    ground_truth[1] = torch.nan
    per_sample = {"epsilon": torch.tensor(EPSILONS), "mask": torch.rand(3, *SIZE) > 0.5}

    def attack_rows(rows, tensors, **options):
        options |= {key: values[rows] for key, values in (per_sample | tensors).items()}
        return attack_frames(name, model, frame1[rows], frame2[rows], norm=norm, **options)

    for tensors, options in (
        ({"ground_truth": ground_truth}, {}),
        ({"target": target}, {"frame_transforms": [RandomLighting()]}),
    ):
        expected = attack_rows([0, 1, 2], tensors, **options)
        for rows in [2, 0], [1]:
            actual = attack_rows(rows, tensors, **options)
            torch.testing.assert_close(actual, expected[rows], rtol=0, atol=1e-7)


@for_all_norms
@pytest.mark.parametrize("frames", ["both", "first", "second", "shared"])
def test_each_sample_keeps_its_own_bound(name, norm, frames):
    clean = create_random_frames()
    attacked = attack_frames(name, LocalNet(), *clean, epsilon=EPSILONS, norm=norm, frames=frames)
    assert 0 <= attacked.min() <= attacked.max() <= 1
    perturbations = attacked - torch.cat(clean, 1)
    changed = perturbations[:, {"first": slice(3), "second": slice(3, 6)}.get(frames, slice(6))]
    assert changed.count_nonzero() == perturbations.count_nonzero()
    ratios = measure_norms(changed, norm) / torch.tensor(EPSILONS)
    assert ratios.min() > 0
    assert 0.5 < ratios.max() < 1 + 1e-4


@for_perturbation_attacks
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_epsilon_of_zero_leaves_its_sample_unchanged(name):
    clean = create_random_frames()
    attacked = attack_frames(name, LocalNet(), *clean, epsilon=[0.01, 0, 0.01])
    assert (attacked == torch.cat(clean, 1)).flatten(1).all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_universal_perturbation_keeps_its_bound(norm):
    result = attacks.train_universal(LocalNet(), create_pairs(), epsilon=0.01, steps=10, norm=norm)
    assert result.perturbation.shape == (2, 3, *SIZE)
    assert 0.005 < measure_norms(result.perturbation[None], norm) < 0.01 * (1 + 1e-4)


@for_all_attacks
def test_no_state_changes_and_no_file_is_written(name):
    model = LocalNet()
    model.layers[3].eval()
    model.layers[4].bias.requires_grad_(False)
    model.layers[4].weight.grad = torch.ones(2, 4, 1, 1)
    frames = [frames.requires_grad_() for frames in create_random_frames()]
    weights, expected = copy.deepcopy(model.state_dict()), capture_global_state()
    attacked = ATTACKS[name](model, *frames)
    assert capture_global_state() == expected
    assert 0 <= attacked.min() <= attacked.max() <= 1
    assert [part.training for part in model.modules()] == [True] * 5 + [False, True]
    assert [weight.requires_grad for weight in model.parameters()] == [True] * 5 + [False]
    assert [weight.grad is None for weight in model.parameters()] == [True] * 4 + [False, True]
    assert (model.layers[4].weight.grad == 1).all()
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    torch.testing.assert_close(frames, create_random_frames(), rtol=0, atol=0)
    assert [frame.grad for frame in frames] == [None, None]


@for_all_attacks
def test_the_callers_mode_does_not_change_the_result(name):
    model, options = LocalNet(), {"mask": torch.rand(SIZE) > 0.2}
    expected = ATTACKS[name](model, *create_random_frames(), **options)
    for create_mode in torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu"):
        with create_mode():
            state = capture_global_state()
            actual = ATTACKS[name](copy.deepcopy(model), *create_random_frames(), **copy.deepcopy(options))
            assert capture_global_state() == state
        assert torch.equal(actual, expected)


@for_all_attacks
def test_a_failing_loss_raises_and_leaves_the_model_in_training_mode(name):
    model = LocalNet()
    with pytest.raises(InputError, match="one value per sample"):
        ATTACKS[name](model, *create_random_frames(), loss=lambda flow, inputs: flow.mean())
    assert all(part.training for part in model.modules())


@for_all_attacks
def test_the_loss_decides_the_direction(name):
    model, clean = BrightnessNet(), create_random_frames(0.4, 0.6)
    left, right = (
        ATTACKS[name](model, *clean, loss=loss)[:, :3]
        for loss in (compute_leftward_loss, compute_rightward_loss)
    )
    assert (left.mean((1, 2, 3)) < right.mean((1, 2, 3))).all()


@for_all_attacks
def test_the_seed_alone_decides_the_randomness(name):
    def maximize_deviation(flow, inputs):
        return attacks.LOSSES["l2"](flow, flowsiege.FlowInputs(inputs.clean_flow, inputs.mask))

    model, clean = LocalNet(), create_random_frames()
    results = []
    for global_seed, seed in enumerate([1, 1, 2]):
        torch.manual_seed(global_seed)
        results.append(ATTACKS[name](model, *clean, loss=maximize_deviation, seed=seed))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


@for_all_norms
def test_a_linear_model_gives_the_closed_form_optimum(name, norm):
    model, clean = LinearNet(), create_random_frames(0.2, 0.8)
    attack = PERTURBATION_ATTACKS[name]
    result = attack(model, *clean, epsilon=EPSILONS, norm=norm, loss=compute_rightward_loss)
    perturbations = torch.cat([result.frame1, result.frame2], 1) - torch.cat(clean, 1)
    weights = model.weights.detach()
    direction = weights.sign() if norm == "linf" else weights / weights.square().mean().sqrt()
    expected = torch.tensor(EPSILONS).view(-1, 1, 1, 1) * direction
    if norm == "linf":
        torch.testing.assert_close(perturbations, expected, rtol=0, atol=1e-6)
    gains = (perturbations * weights).sum((1, 2, 3)) / (expected * weights).sum((1, 2, 3))
    # L-BFGS stalls at the kink of pcfa's penalty, short of the optimum.
    assert gains.tolist() == pytest.approx([1] * 3, abs=0.15 if name == "pcfa" else 0.02)


def test_a_universal_perturbation_reaches_the_closed_form_optimum():
    model, pairs = LinearNet(), list(zip(*create_random_frames(0.2, 0.8), strict=True))
    result = attacks.train_universal(model, pairs, epsilon=0.02, steps=15, loss=compute_rightward_loss)
    torch.testing.assert_close(result.perturbation.flatten(0, 1), 0.02 * model.weights.detach().sign())


def test_a_patch_reaches_the_closed_form_optimum():
    model = LinearNet()
    options = {"size": (6, 10), "position": (3, 5), "recipe": RECIPE, "loss": compute_rightward_loss}
    patch = attacks.train_patch(model, create_pairs(), **options).patch
    gradient = (model.weights[:3] + model.weights[3:])[:, 3:9, 5:15]
    assert torch.equal(patch[:3], (gradient > 0).float())


@pytest.mark.parametrize(
    ("key", "values", "options"),
    [
        ("seed", [3, 4], {"steps": 40}),
        ("seed", [3, 4], {"recipe": "blind"}),
        ("seed", [3, 4], {"recipe": "thesis", "batch_size": 2, "patch_transforms": [RandomLighting()]}),
        ("learning_rate", [0.01, 0.1], {}),
        ("learning_rate", [0.01, 0.1], {"optimizer": "adam", "motion": "random"}),
        ("initial_patch", torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)), {}),
    ],
)
def test_instances_in_one_batch_equal_single_runs(key, values, options):
    train_patch = partial(
        attacks.train_patch, LocalNet(), create_pairs(), **{"size": 8, "steps": 8} | options
    )
    batched = train_patch(**{key: values})
    assert not torch.equal(*batched.patch)
    for index, value in enumerate(values):
        single = train_patch(**{key: value})
        torch.testing.assert_close(batched.patch[index], single.patch, rtol=0, atol=0)
        torch.testing.assert_close(batched.losses[:, index], single.losses[:, 0], rtol=1e-4, atol=1e-4)


def test_a_trained_patch_appears_only_inside_its_region():
    model, is_changed = LocalNet(), torch.zeros(SIZE, dtype=torch.bool)

    def record_changes(_, frames):
        is_changed.logical_or_(frames[0][0, 0] != 0.5)

    model.register_forward_pre_hook(record_changes)
    gray = torch.full((3, *SIZE), 0.5)
    attacks.train_patch(model, [(gray, gray)], size=(4, 8), steps=20, region=(2, 10, 14, 28))
    assert is_changed.sum() == is_changed[2:14, 10:28].sum() > 2 * 4 * 8


@for_perturbation_attacks
@pytest.mark.parametrize("is_tensor", [False, True])
def test_only_the_pixels_in_the_mask_matter(name, is_tensor):
    model, clean = LocalNet(), create_random_frames()
    mask = torch.zeros(SIZE, dtype=torch.bool)
    mask[4:12, 6:20] = True
    target = torch.randn(2, *SIZE)
    masked = attack_frames(name, model, *clean, target=target, mask=mask if is_tensor else (4, 6, 12, 20))
    assert torch.equal(masked, attack_frames(name, model, *clean, target=target.where(mask, torch.nan)))
    assert not torch.equal(masked, attack_frames(name, model, *clean, target=target))


@for_all_attacks
def test_the_flow_moves_toward_a_target(name):
    model, clean = BrightnessNet(), create_random_frames(0.4, 0.6)
    targets = torch.tensor([[-1.0, -2], [2, 3]])[..., None, None].expand(-1, -1, *SIZE)
    low, high = (ATTACKS[name](model, *clean, target=target) for target in targets)
    assert (low[:, :3].mean((1, 2, 3)) < high[:, :3].mean((1, 2, 3))).all()


def test_the_weights_of_cospgd_are_never_negative():
    flow = torch.randn(1000, 2, 1, 1)
    inputs = flowsiege.FlowInputs(flow, torch.ones(1000, 1, 1, dtype=torch.bool), target=flow + 1)
    assert attacks.DistanceLoss(attacks.LOSSES["l2"].distance, is_weighted=True)(flow, inputs).min() >= 0


@for_all_attacks
def test_a_zero_gradient_gives_a_warning(name):
    def compute_constant_loss(flow, inputs):
        return 0 * compute_rightward_loss(flow, inputs)

    with pytest.warns(RuntimeWarning, match="gradient was zero in every step"):
        ATTACKS[name](BrightnessNet(), *create_random_frames(), loss=compute_constant_loss)


def test_a_patchs_loss_gets_the_ground_truth_and_the_mask_without_the_patch():
    recorded = []

    def record_inputs(flow, inputs):
        recorded.append(inputs)
        return compute_rightward_loss(flow, inputs)

    flow = torch.randn(2, *SIZE)
    options = {"size": (4, 6), "position": (2, 3), "mask": (0, 0, 10, 20), "steps": 1, "loss": record_inputs}
    attacks.train_patch(LocalNet(), [(*create_pairs()[0], flow)], **options)
    expected = torch.zeros(1, *SIZE, dtype=torch.bool)
    expected[:, :10, :20] = True
    expected[:, 2:6, 3:9] = False
    assert torch.equal(recorded[0].mask, expected)
    torch.testing.assert_close(recorded[0].ground_truth[0], flow)


def test_a_patch_has_the_given_shape():
    def train_alpha(**options):
        return attacks.train_patch(LocalNet(), create_pairs(), steps=2, **options).patch[3]

    alpha = torch.randint(256, (7, 9)) / 255
    assert torch.equal(train_alpha(size=(6, 10)), torch.ones(6, 10))
    assert torch.equal(train_alpha(size=8, shape="rectangle"), torch.ones(8, 8))
    assert train_alpha(size=8)[[0, 4], [0, 4]].tolist() == [0, 1]
    assert torch.equal(train_alpha(shape=alpha), alpha)
    assert torch.equal(train_alpha(initial_patch=alpha.expand(4, -1, -1)), alpha)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 8}, "give 8 / 255"),
        ({"epsilon": [0.1, 0.1]}, "one for each of the 3 pairs"),
        ({"step_size": -1}, "step_size must be 0 or more"),
        ({"parameterization": "tan"}, "tanh"),
        ({"target": torch.zeros(2, 2, *SIZE)}, "target is for 2 pairs"),
        ({"mask": torch.ones(2, *SIZE)}, "mask is for 2 pairs"),
        ({"clean_flow": torch.zeros(1, 2, *SIZE)}, "clean_flow must have shape"),
    ],
)
def test_an_invalid_perturbation_option_raises(options, message):
    for name in PERTURBATION_ATTACKS:
        with pytest.raises(InputError, match=message):
            attack_frames(name, TinyNet(), *create_random_frames(), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size must be 4 pixels or more"),
        ({"seed": []}, "nonempty"),
        ({"seed": [1, 2], "learning_rate": [1, 2, 3]}, "must have one length"),
        ({"initial_patch": torch.arange(2.0).view(2, 1, 1, 1).expand(2, 4, 8, 8)}, "the same alpha"),
        ({"initial_patch": torch.ones(3, 8, 8), "shape": torch.ones(6, 6)}, "but initial_patch has"),
        ({"recipe": attacks.PatchRecipe(parameterization="tan")}, "tanh"),
    ],
)
def test_an_invalid_patch_option_raises(options, message):
    with pytest.raises(InputError, match=message):
        attacks.train_patch(TinyNet(), create_pairs(), **{"size": 8, "steps": 2} | options)


def test_an_optimizer_class_takes_a_learning_rate_for_each_instance():
    options = {"size": 8, "steps": 3, "optimizer": torch.optim.SGD}
    together = attacks.train_patch(TinyNet(), create_pairs(), learning_rate=[1, 50], **options)
    alone = attacks.train_patch(TinyNet(), create_pairs(), learning_rate=50, **options)
    assert together.patch[1].equal(alone.patch)
    assert not together.patch[0].equal(alone.patch)


@for_perturbation_attacks
def test_the_documented_perturbation_call(name):
    frame1, frame2 = (frames[:1] for frames in create_random_frames())
    attack = getattr(attacks, name)
    result = attack(TinyNet(), frame1, frame2, epsilon=2 / 255, steps=min(20, attack.method.steps))
    assert result.frame1.shape == result.frame2.shape == frame1.shape
    assert not result.frame1.requires_grad


def test_the_documented_patch_calls():
    model = BrightnessNet()
    frame1, frame2 = torch.rand(2, 1, 3, 180, 370)
    data = torch.utils.data.TensorDataset(frame1[..., :104, :104], frame2[..., :104, :104])
    patch = attacks.train_patch(model, data, size=100, steps=400, loss=compute_rightward_loss, seed=0).patch
    patched1, patched2 = attacks.apply_patch(patch, frame1, frame2, position=(80, 270))
    assert patch.shape == (4, 100, 100)
    assert patched1[..., 130, 320].flatten().tolist() == pytest.approx([1] * 3)
    assert torch.equal(patched2[..., :80, :], frame2[..., :80, :])


def test_the_documented_audit_call():
    quick = {"size": 8, "steps": 2, "placements": 1, "defenses": [], "skip_worst": True, "report": False}
    result = flowsiege.audit(
        TinyNet(),
        data=create_pairs(),
        attacks={"mine": attacks.fgsm},
        metrics={"mine": compute_leftward_loss},
        **quick,
    )
    assert result.row("none", "patch")["mine"] != 0
    assert result.row("none", "mine").deviation > 0
