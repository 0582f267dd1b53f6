from dataclasses import replace
from itertools import product

import pytest
import torch
from helpers import TinyNet, create_frames

from flowsiege import ILP, LGS, Batch, InputError
from flowsiege.attacks import LOSSES, Objective, apply_patch, create_optimizer, optimize, select_recipe
from flowsiege.attacks.context import open_training_set
from flowsiege.attacks.halving import count_passes, plan_halving_rounds, select_by_halving
from flowsiege.attacks.initialization import (
    create_decoy,
    create_initial_colors,
)
from flowsiege.attacks.optimizers import SteepestDescent
from flowsiege.attacks.patch_problem import PatchProblem
from flowsiege.attacks.patch_search import PatchSearch
from flowsiege.attacks.patterns import create_pattern
from flowsiege.attacks.pose_choice import create_pose_choice
from flowsiege.attacks.screening import Screening
from flowsiege.backends import cache_forward
from flowsiege.datasets.sampling import RandomCropSampler
from flowsiege.defenses.registry import load_defense
from flowsiege.io.patches import add_disc_alpha, round_to_8_bits
from flowsiege.models.foreign import Foreign
from flowsiege.structures.threats import PATCH_THREATS, PlacedPatch
from flowsiege.threat_models import PatchPlacement, PatchThreatModel
from flowsiege.transforms import create_alpha

CLEAN = Batch(*create_frames(), ("a",))
CACHED = cache_forward(Foreign(TinyNet()), CLEAN)
CPU = torch.device("cpu")


def create_disc_model(colors, parameterization, **options):
    return PatchThreatModel(add_disc_alpha(colors)[None], parameterization, **options)


def run_steps(threat_model, loss, optimizer, steps, cached=CACHED):
    batches = [(step, cached) for step in steps]
    return list(optimize(threat_model, Objective(LOSSES[loss]), optimizer, batches, [0]))


def create_sampler():
    return RandomCropSampler(open_training_set([(CLEAN.frame1[0], CLEAN.frame2[0])]), CLEAN.size)


@pytest.mark.parametrize("parameterization", ["clip", "tanh", "pyramid", "smooth"])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("name", "learning_rate"), [("clipped", 1e6), ("sign", 0.05), ("adam", 0.05), ("normalized-adam", 0.05)]
)
def test_every_combination_lowers_its_loss_and_stays_in_range(parameterization, loss, name, learning_rate):
    threat_model = create_disc_model(torch.full((3, 24, 24), 0.5), parameterization)
    optimizer = create_optimizer(name, threat_model.list_variables(), learning_rate, clip=0.05)
    steps = run_steps(threat_model, loss, optimizer, [0] * 12)
    assert steps[-1].losses < steps[0].losses
    assert 0 <= threat_model.compute_patches().min() <= threat_model.compute_patches().max() <= 1
    assert all(parameter.grad is None for parameter in CACHED.model.parameters())


@pytest.mark.parametrize(("name", "expected"), [("clipped", [-0.2, 0.3, 0]), ("sign", [-2, 2, 0])])
def test_one_step_in_closed_form(name, expected):
    variable = torch.zeros(3, requires_grad=True)
    optimizer = create_optimizer(name, [variable], 2, 0.3)
    optimizer.step(lambda: (variable @ torch.tensor([0.1, -5, 0])).backward())
    assert variable.tolist() == pytest.approx(expected)


def test_momentum_outweighs_one_opposite_gradient():
    variable = torch.zeros(1, requires_grad=True)
    optimizer = SteepestDescent([variable], 1, norm="linf", momentum=0.9)
    for gradient in 1.0, 1.0, -100.0:
        variable.grad = torch.tensor([gradient])
        optimizer.step(lambda: None)
    assert variable.item() == -3


def test_each_instance_needs_a_seed_and_equally_many_pairs():
    threat_model = PatchThreatModel(torch.ones(2, 4, 8, 8))
    with pytest.raises(InputError, match="got 1 seeds and 1 pairs"):
        run_steps(threat_model, "l2", create_optimizer("sign", threat_model.list_variables(), 1), [0])


def test_smoothness_is_the_mean_magnitude_on_the_disc():
    ramp = (torch.arange(20) * 0.04).repeat(3, 20, 1)
    first, second = (create_disc_model(ramp, "clip", smoothness=2, derivative_order=n) for n in (1, 2))
    assert first.compute_regularization().item() == pytest.approx(2 * 0.04 * 3**0.5, 1e-3)
    assert second.compute_regularization() < 0.02


def test_tiny_smoothness_steers_sign_steps_where_the_network_gives_no_gradient():
    class DetachedNet(TinyNet):
        def forward(self, frame1, frame2):
            return super().forward(frame1.detach(), frame2.detach())

    threat_model = create_disc_model(torch.rand(3, 24, 24), "clip", smoothness=1e-8, derivative_order=2)
    before = threat_model.compute_regularization()
    optimizer = create_optimizer("sign", threat_model.list_variables(), 0.02, 1)
    cached = cache_forward(Foreign(DetachedNet()), CLEAN)
    steps = run_steps(threat_model, "cosine", optimizer, range(10), cached)
    assert threat_model.compute_regularization() < 0.6 * before
    assert not any(step.max_gradients for step in steps)


@pytest.mark.parametrize(
    ("defense", "steps", "settings"),
    [
        (None, 10_000, ("clipped", 1000, 1 / 255, 0)),
        ("lgs", 20_000, ("sign", 0.004, 1 / 255, 1e-8)),
        ("ilp", 20_000, ("sign", 0.004, 1 / 255, 1e-8)),
        ("lgs:threshold=0.1,strength=2.3", 20_000, ("clipped", 10, 0.008, 1e-3)),
    ],
)
def test_thesis_recipe_has_the_settings_of_lis_2022(defense, steps, settings):
    recipe = select_recipe("thesis", load_defense(defense))
    assert (recipe.initialization, recipe.parameterization, recipe.loss) == ("black", "clip", "cosine")
    assert (recipe.optimizer, recipe.learning_rate, recipe.clip, recipe.smoothness) == settings
    assert (recipe.steps, recipe.steps_per_pair, recipe.stretch) == (steps, 1, 1.5)


@pytest.mark.parametrize("threat", PATCH_THREATS)
@pytest.mark.parametrize("defense", [LGS(), "ilp+lgs", "guard", "jpeg"])
def test_auto_is_the_same_for_every_defense(defense, threat):
    recipe = select_recipe("auto", load_defense(defense), threat)
    assert replace(recipe, derivative_order=1) == select_recipe("auto", None, threat)
    assert recipe.smoothness == 0


def test_an_overridden_field_holds_in_every_trial():
    recipe = select_recipe("auto").override_fields(learning_rate=0.5, parameterization="tanh")
    trials = recipe.list_trials()
    assert {(t.optimizer, t.learning_rate, t.parameterization) for t in trials} == {
        (recipe.optimizer, 0.5, "tanh")
    }
    assert len(trials) == len({trial.surrogate for trial in trials}) > 1


@pytest.mark.parametrize(("motion", "expected"), [("static", False), ("random", True)])
def test_a_rotating_patch_is_initialized_with_rings(motion, expected):
    problem = PatchProblem(CACHED.model, create_alpha(40), CPU, PatchPlacement(motion=motion))
    screening = Screening(problem, select_recipe("auto"), CLEAN.size, [], has_trials=True)
    first = screening.select_start(lambda patches, crops: [0] * len(patches)).colors
    assert first.std() > 0.4
    assert first.equal(first.rot90(1, (1, 2))) == expected


@pytest.mark.parametrize("favors_earlier", [True, False])
@pytest.mark.parametrize("threat", PATCH_THREATS)
@pytest.mark.parametrize("steps", [16, 37, 130])
def test_a_search_takes_exactly_its_steps_and_keeps_a_better_earlier_patch(favors_earlier, threat, steps):
    earlier = round_to_8_bits(add_disc_alpha(torch.rand(3, 24, 24)))
    pass_counts = []

    class StubbedProblem(PatchProblem):
        def score_candidates(self, loss, sampler, patches, crops):
            pass_counts.append(len(patches) * len(crops))
            return [float(torch.equal(patch, earlier) == favors_earlier) for patch, _ in patches]

    model = Foreign(TinyNet())
    model.register_forward_hook(lambda _, __, flow: pass_counts.append(len(flow) * flow.requires_grad))
    search = PatchSearch(
        StubbedProblem(model, create_alpha(24), CPU, pose_choice=create_pose_choice(threat, None, None)),
        select_recipe("auto", threat=threat).override_fields(steps=steps),
        [create_sampler()],
        earlier_patches=[PlacedPatch(earlier)],
    )
    updates = [step.step for step in search.run_steps()]
    assert torch.equal(search.select_outcomes()[0].placed.patch, earlier) == favors_earlier
    assert updates == list(range(search.update_count))
    assert sum(pass_counts) == steps


def test_halving_stays_within_its_passes_and_finds_the_best_on_distinct_crops():
    for count, pass_count in product(range(13), range(120)):
        for min_pass_count in 1, 8:
            assert count_passes(plan_halving_rounds(count, pass_count, min_pass_count)) <= pass_count
    seen = []

    def score_candidates(patches, crops):
        seen.extend(crops)
        return [-abs(patch - 7.0) for patch in patches]

    assert select_by_halving(plan_halving_rounds(11, 80), score_candidates, first_crop=5) == 7
    assert seen == list(range(5, 5 + len(seen)))


def test_a_decoy_is_constant_and_evades_a_defense_that_normalizes_by_the_maximum():
    flat = torch.full((1, 3, 128, 192), 0.5)  # so that the patch alone decides the maximum
    colors = create_pattern("stripes:size=64,width=6")[:3]
    decoy = create_decoy((64, 64), square=1)
    decoyed = create_disc_model(colors, "smooth", overlay=decoy)
    is_covered = apply_patch(torch.ones(3, 64, 64), 0 * flat, 0 * flat, (30, 60), angle=5)[0][0, 0] > 0
    marked = []
    for threat_model in create_disc_model(colors, "smooth"), decoyed:
        frame1, _ = apply_patch(threat_model.compute_patches(), flat, flat, (30, 60), angle=5)
        marked.append(ILP().maps(frame1)["marked"][0, 0][is_covered].mean())
    assert marked[1] < min(0.2, marked[0] / 2.5)
    run_steps(decoyed, "endpoint", create_optimizer("adam", decoyed.list_variables(), 1, 1), [0, 1])
    assert torch.equal(decoyed.compute_patches()[0, :3] * decoy[3], decoy[:3] * decoy[3])


@pytest.mark.parametrize(("level", "axis"), [(1, 2), (2, 1)])
def test_a_pyramid_moves_whole_rows_and_columns(level, axis):
    threat_model = create_disc_model(torch.zeros(3, 10, 14), "pyramid")
    variable = threat_model.list_variables()[level]
    profile = torch.rand_like(variable[0])
    variable.data.copy_(profile)
    threat_model.project_()
    assert profile.shape[axis] == 1
    assert torch.allclose(threat_model.compute_patches()[0, :3], profile.expand(3, 10, 14))


def test_widened_stripes_are_nearer_to_half_white_after_lgs():
    frame = torch.zeros(1, 3, 128, 128)

    def measure_white_fraction(widens_stripes):
        colors = create_initial_colors((96, 96), has_rings=False, widens_stripes=widens_stripes)[0]
        defended = LGS()(apply_patch(colors, frame, frame, (16, 16), angle=5)[0])
        return defended[..., 40:88, 40:88].mean()

    assert measure_white_fraction(False) < 0.4
    assert measure_white_fraction(True) == pytest.approx(0.5, abs=0.06)
