"""Lp-bounded attacks through `perturb`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TinyNet, get_shared_path, write_kitti_directory

import flowsiege
from flowsiege import InputError
from flowsiege.attacks.losses import LOSSES, DistanceLoss
from flowsiege.attacks.registry import PERTURBATION_ATTACKS
from flowsiege.attacks.targets import create_text_flow
from flowsiege.commands.perturb import resolve_perturb_config
from flowsiege.commands.perturb.attacker import PairAttacker
from flowsiege.config.perturbations import PerturbConfig
from flowsiege.structures.flow_inputs import FlowInputs

SMALL = {"crop": "64x128", "limit": 1}
VARIANTS = {
    "linf": {},
    "l2": {"norm": "l2", "loss": "l1"},
    "first": {"frames": "first"},
    "shared": {"frames": "shared"},
}


@pytest.fixture
def final_frames(monkeypatch):
    """Collect (pair, clean frames, final frames) of all that is evaluated, and draw no figures."""
    seen, measure_attack = [], PairAttacker._measure_attack

    def record_frames(self, evaluator, cached, *arguments):
        measurements, attacked = measure_attack(self, evaluator, cached, *arguments)
        frames = (torch.cat([pair.frame1, pair.frame2]) for pair in (cached.clean, attacked))
        seen.append((cached.clean.ids[0], *frames))
        return measurements, attacked

    monkeypatch.setattr(PairAttacker, "_measure_attack", record_frames)
    monkeypatch.setattr("flowsiege.reporting.page.write_report", lambda _: None)
    return seen


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("attack", [*PERTURBATION_ATTACKS, "universal"])
def test_every_attack_is_within_its_bound_in_range_repeatable_and_independent_of_other_pairs(
    final_frames, attack, variant
):
    settings = {"attack": attack, "epsilon": 0.03, "steps": 1 if attack == "fgsm" else 3, "crop": "32x48"}
    result = flowsiege.perturb(TinyNet(), limit=3, **settings, **VARIANTS[variant])
    together = final_frames[-1]
    for _, clean, final in final_frames:
        change = (final - clean)[: 1 if variant == "first" else 2]
        assert (
            0.003
            < (change.abs().max() if result.spec["norm"] == "linf" else change.square().mean().sqrt())
            < 0.030001
        )
        assert 0 <= final.min() <= final.max() <= 1
        assert variant != "first" or final[1].equal(clean[1])
        unclipped = ((final > 0) & (final < 1)).all(0)
        assert variant != "shared" or (change[0] - change[1])[unclipped].abs().max() < 1e-6
    assert result.rows[-1].deviation > 3 * result.row(attack="noise").deviation
    flowsiege.perturb(TinyNet(), limit=2, every=2, **settings, **VARIANTS[variant])
    assert final_frames[-1][0] == together[0]
    assert final_frames[-1][2].equal(together[2])


def test_fgsm_in_closed_form(final_frames):
    flowsiege.perturb(network := TinyNet(), attack="fgsm", epsilon="4/255", target="zero", **SMALL)
    _, clean, final = final_frames[-1]
    network(*clean.requires_grad_().split(1)).norm(dim=1).mean().backward()
    wrong = (final - (clean - 4 / 255 * clean.grad.sign()).clamp(0, 1)).abs() > 1e-6
    assert wrong.float().mean() < 1e-3  # where rounding decides the gradient's sign


def test_cospgd_weights_by_the_cosine_of_the_softmax():
    flow, reference = torch.tensor([[np.log(3), 0], [0, 0]]).view(2, 1, 2, 1, 1)
    alike, mask = 0.5 / (0.625**0.5 * 0.5**0.5), torch.ones(1, 1, 1, dtype=torch.bool)
    loss = replace(LOSSES["l2"], is_weighted=True)
    values = [loss(flow, FlowInputs(reference, mask, target=target)).item() for target in (None, reference)]
    assert values == pytest.approx([-alike * np.log(3), (1 - alike) * np.log(3)])


def test_deviation_grows_with_the_bound_and_none_changes_nothing(run_cli):
    arguments = "perturb --epsilon 0 0.002 2/255 0.02 --steps 10 --resize 64x128 --limit 1 --json --out run"
    rows = [row for row in json.loads(run_cli(*arguments.split())[1])["rows"] if row["attack"] != "noise"]
    assert (rows[1]["deviation"], rows[1]["rounded_deviation"], rows[1]["linf"]) == (0, 0, 0)
    assert rows[1]["epe"] == rows[0]["epe"] < rows[2]["epe"] < rows[3]["epe"] < rows[4]["epe"]
    assert rows[2]["rounded_linf"] == pytest.approx(1 / 255, abs=1e-6)
    assert Path("run/figures/budgets.pdf").exists()


@pytest.mark.parametrize("defense", ["lgs", "ilp"])
def test_without_ground_truth_it_leaves_the_clean_prediction_through_a_defense(final_frames, defense):
    result = flowsiege.perturb(defense=defense, against="prediction", crop="128x192", limit=1)
    assert result.rows[-1].deviation > 1.5 * result.rows[-2].deviation


@pytest.mark.parametrize("target", ["zero", "negated", "next", "text:42", "aim.flo"])
def test_targeted_attacks_approach_their_target(final_frames, target):
    flowsiege.write_flow("aim.flo", torch.full((2, 32, 64), 4.0))
    result = flowsiege.perturb(target=target, steps=30, epsilon=0.03, **SMALL)
    assert result.rows[-1].target_distance < 0.9 * min(row.target_distance for row in result.rows[:2])


def test_text_is_drawn_in_the_values_of_schrodi_et_al():
    flow = create_text_flow("42", (256, 640))[0, 0]
    assert [half.unique().tolist() for half in flow.chunk(2, 1)] == [[-90, -5], [-5, 90]]
    assert create_text_flow("Größe <b>", (64, 64)).max() == 90
    with pytest.raises(InputError, match="font has no '東'"):
        create_text_flow("東", (64, 64))


def test_a_universal_perturbation_is_trained_apart_saved_and_reused(final_frames, tmp_path):
    data = write_kitti_directory(tmp_path / "kitti", 4)
    trained = flowsiege.perturb(TinyNet(), attack="universal", steps=7, data=data, resize="32x48")
    assert (trained.provenance["data"]["pairs"], trained.provenance["train_data"]["pairs"]) == (2, 2)
    again = flowsiege.perturb(
        TinyNet(), perturbation=trained.folder / "perturbations/0.02.npy", data=data, limit=2
    )
    assert again.rows[-1].deviation == trained.rows[-1].deviation


@pytest.mark.parametrize("attack", ["mifgsm", "universal"])
def test_interrupted_attacks_resume_to_the_same_rows(final_frames, interrupt_run, attack):
    settings = {"attack": attack, "steps": 7, "crop": "32x48", "limit": 3, "target": "negated"}
    whole = flowsiege.perturb(TinyNet(), out="whole", **settings)
    interrupt_run(lambda: flowsiege.perturb(TinyNet(), out="resumed", **settings), 2)
    resumed = flowsiege.perturb(TinyNet(), out="resumed", **settings)
    assert (resumed.samples, resumed.curves[0].values) == (whole.samples, whole.curves[0].values)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--epsilon 8", "write 8/255"),
        ("--epsilon 0,02", "decimal point"),
        ("--epsilon=-0.1", "0 or more"),
        ("--attack fgsm --steps 5", "one step"),
        ("--target 42", "text:WORDS"),
        ("--model dis", "has no gradient"),
    ],
)
def test_bad_input_gets_one_message(run_cli, arguments, message):
    status, _, err = run_cli("perturb", *arguments.split())
    assert (status, message in err) == (2, True)


def test_real_raft_small_deviates_where_noise_does_nothing(final_frames):
    result = flowsiege.perturb(
        "raft-small",
        weights=get_shared_path("data/weights/raft/raft-small.pth"),
        data=get_shared_path("data/sintel"),
        crop="128x256",
        limit=1,
        steps=12,
    )
    clean, noise, attacked = (row.epe for row in result.rows)
    assert noise < 3 * clean < 20 * clean < attacked


@pytest.mark.parametrize("against", ["truth", "prediction"])
@pytest.mark.parametrize("attack", ["pcfa", "universal"])
def test_against_makes_an_attack_untargeted(final_frames, monkeypatch, tmp_path, attack, against):
    references, select_reference = set(), DistanceLoss._select_reference

    def record_reference(self, inputs):
        reference, mask = select_reference(self, inputs)
        references.add(
            (inputs.target is not None, "prediction" if reference is inputs.clean_flow else "truth")
        )
        return reference, mask

    monkeypatch.setattr(DistanceLoss, "_select_reference", record_reference)
    training = {"train_data": write_kitti_directory(tmp_path / "kitti", 2)} if attack == "universal" else {}
    result = flowsiege.perturb(TinyNet(), attack=attack, against=against, steps=5, **training, **SMALL)
    assert references == {(False, against)}
    assert (result.spec["against"], result.spec["target"]) == (against, None)
    assert result.rows[-1].deviation > 2 * result.row(attack="noise").deviation


@pytest.mark.parametrize(("attack", "steps"), [("pcfa", 3), ("universal", 20)])
def test_an_attack_against_ground_truth_moves_the_flow_away_from_it(final_frames, attack, steps):
    class Brightness(torch.nn.Module):
        """Its flow exceeds all ground truth, so the EPE grows with the brightness of frame 1."""

        def forward(self, frame1, frame2):
            return 1000 + 100 * frame1[:, :2] + frame2[:, :2]

    result = flowsiege.perturb(Brightness(), attack=attack, against="truth", steps=steps, **SMALL)
    assert result.rows[-1].epe > result.row(attack="none").epe + 50 * result.spec["epsilon"][0]


def test_training_pairs_without_ground_truth_are_reported(final_frames, tmp_path):
    frames_directory = write_kitti_directory(tmp_path / "kitti", 2)
    for path in list(frames_directory.rglob("flow_*/*.png")):
        path.unlink()
    result = flowsiege.perturb(
        TinyNet(), attack="universal", against="truth", steps=2, train_data=frames_directory, **SMALL
    )
    assert any("training pairs have no ground truth" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("truth", None)),
        ({"target": "zero"}, (None, "zero")),
        ({"attack": "pcfa"}, (None, "zero")),
        ({"attack": "universal"}, (None, "negated")),
        ({"attack": "pcfa", "against": "truth"}, ("truth", None)),
    ],
)
def test_a_resolved_config_is_valid_and_resolves_to_itself(options, expected):
    resolved = resolve_perturb_config(PerturbConfig(**options))
    assert (resolved.against, resolved.target) == expected
    assert resolve_perturb_config(PerturbConfig(**resolved.model_dump())) == resolved


def test_options_without_effect_are_rejected_or_reported(final_frames):
    np.save("second.npy", np.stack([np.zeros((3, 64, 128)), np.full((3, 64, 128), 0.01)]).astype("float32"))
    for options, message in [
        ({"against": "truth", "target": "zero"}, "untargeted"),
        ({"perturbation": "second.npy", "attack": "pgd"}, "Leave out `attack` pgd"),
        ({"perturbation": "second.npy", "frames": "first"}, "is for `frames` second"),
    ]:
        with pytest.raises(InputError, match=message):
            flowsiege.perturb(TinyNet(), **options, **SMALL)
    result = flowsiege.perturb(TinyNet(), perturbation="second.npy", steps=5, **SMALL)
    assert any("`steps` had no effect" in warning for warning in result.warnings)
