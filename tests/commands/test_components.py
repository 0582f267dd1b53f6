"""Users' losses, metrics, transforms, attacks and threat models go wherever built-in ones do."""

import json
import os
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import TinyNet, create_frames
from torch import nn

import flowsiege
from flowsiege import InputError, attacks

SIZE = (32, 48)
OPTIONS = {"quiet": True, "report": False}
PATCH_OPTIONS = OPTIONS | {"size": 8, "steps": 20, "placements": 2}
PARTS = """
import torch
import flowsiege
SCALE = 1
def push_right(flow, inputs):
    return -(flow - inputs.clean_flow)[:, 0].mean((1, 2))
def mean_u(flow, inputs, factor=1):
    return SCALE * factor * flow[:, 0].mean((1, 2))
def darken_images(images):
    return images / 2
def brighten_frame(model, frame1, frame2, epsilon=0.01):
    return (frame1 + epsilon).clamp(0, 1), frame2
class Tint(flowsiege.ThreatModel):
    def __init__(self, bound=0.05):
        super().__init__()
        self.bound, self.offset = bound, torch.nn.Parameter(torch.full((1, 3, 32, 48), 1e-3))
    def forward(self, batch, parameters):
        return flowsiege.AttackedBatch((batch.frame1 + self.offset).clamp(0, 1), batch.frame2)
    def project_(self):
        self.offset.clamp_(-self.bound, self.bound)
"""


@pytest.fixture
def data():
    Path("parts.py").write_text(PARTS)
    frames1, frames2 = create_frames(size=SIZE, count=4)
    return [(*pair, torch.zeros(2, *SIZE)) for pair in zip(frames1, frames2, strict=True)]


def compute_mean_u(flow, inputs):
    return flow[:, 0].mean((1, 2))


def compute_clean_flows(data):
    with torch.no_grad():
        return torch.cat([TinyNet()(frame1[None], frame2[None]) for frame1, frame2, _ in data])


@pytest.mark.parametrize(
    ("metrics", "factor"),
    [
        ({"mine": compute_mean_u}, 1),
        ([flowsiege.Metric("mine", compute_mean_u)], 1),
        ("mine=parts.py:mean_u:factor=3", 3),
        ({"mine": "parts.py:mean_u"}, 1),
    ],
)
def test_a_metric_reaches_rows_samples_findings_and_the_stored_result(data, metrics, factor):
    result = flowsiege.evaluate(TinyNet(), data=data, metrics=metrics, **OPTIONS)
    expected = factor * compute_clean_flows(data)[:, 0].mean((1, 2))
    assert [sample["mine"] for sample in result.samples] == pytest.approx(expected.tolist(), rel=1e-4)
    assert flowsiege.load_result(result.folder).row()["mine"] == pytest.approx(
        expected.mean().item(), rel=1e-4
    )
    assert "mine is" in result.findings[0].text
    assert not (result.folder / "report.html").exists()


def test_a_metric_states_its_reduction(data):
    metric = flowsiege.Metric("largest", compute_mean_u, reduction="max")
    result = flowsiege.evaluate(TinyNet(), data=data, metrics=metric, **OPTIONS)
    assert result.row().largest == pytest.approx(
        compute_clean_flows(data)[:, 0].mean((1, 2)).max().item(), rel=1e-4
    )


@pytest.mark.parametrize("command", ["patch", "perturb"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_loss_steers_the_attack(data, command, sign):
    def compute_loss(flow, inputs):
        return -sign * compute_mean_u(flow - inputs.clean_flow, inputs)

    options = PATCH_OPTIONS if command == "patch" else OPTIONS | {"steps": 3}
    result = getattr(flowsiege, command)(
        TinyNet(), data=data, loss=compute_loss, metrics={"u": compute_mean_u}, **options
    )
    clean, noise, attacked = result.rows
    assert sign * (attacked["u"] - clean["u"]) > abs(noise["u"] - clean["u"])
    assert attacked["loss"] == pytest.approx(-sign * (attacked["u"] - clean["u"]), abs=1e-3)


def test_an_edited_component_gets_a_new_run_and_an_unchanged_one_is_reused(data):
    evaluate = partial(flowsiege.evaluate, data=data, metrics="parts.py:mean_u", **OPTIONS)
    first = evaluate()
    assert evaluate().folder == first.folder
    Path("parts.py").write_text(PARTS.replace("SCALE = 1", "SCALE = 2"))
    assert evaluate().row().mean_u == pytest.approx(2 * first.row().mean_u)
    with pytest.raises(InputError, match="holds a different run"):
        evaluate(out=first.folder)


def test_a_metric_that_changes_where_no_hash_sees_it_is_not_reused(data, monkeypatch):
    def compute_scaled(flow, inputs):
        return float(os.environ["METRIC_SCALE"]) * compute_mean_u(flow, inputs)

    monkeypatch.setenv("METRIC_SCALE", "1")
    flowsiege.evaluate(data=data, metrics=compute_scaled, out="run", **OPTIONS)
    monkeypatch.setenv("METRIC_SCALE", "2")
    with pytest.raises(InputError, match="holds a different run"):
        flowsiege.evaluate(data=data, metrics=compute_scaled, out="run", **OPTIONS)


def test_attacks_and_threat_models_get_rows_controls_and_findings_in_an_audit(data):
    result = flowsiege.audit(
        TinyNet(),
        data=data,
        defenses=nn.Identity(),
        threats=["random-pose", "parts.py:Tint"],
        attacks={
            "pgd": partial(attacks.pgd, epsilon=0.02, steps=3),
            "bar": partial(attacks.train_patch, size=(4, 16), steps=4),
            "shared": partial(attacks.train_universal, steps=3),
        },
        skip_worst=True,
        **PATCH_OPTIONS | {"report": True},
    )
    frames1, frames2, _ = map(torch.stack, zip(*data[:2], strict=True))
    attacked = attacks.pgd(network := TinyNet(), frames1, frames2, epsilon=0.02, steps=3)
    expected = (network(attacked.frame1, attacked.frame2) - network(frames1, frames2)).norm(dim=1).mean()
    assert result.row("none", "pgd").deviation == pytest.approx(expected.item(), rel=1e-3)
    # Shuffling keeps the mean of a tint, which is most of what moves this network.
    for threat, ratio in ("pgd", 3), ("Tint", 1.1):
        assert (
            result.row("none", threat).deviation
            > ratio * result.row("none", "noise", threat=threat).deviation
        )
    assert result.row("none", "noise") is result.row("none", "noise", threat="random-pose")
    assert flowsiege.read_patch(result.folder / result.artifacts["patch/none/bar"]).shape == (4, 4, 16)
    outcomes = {f.threat: f.outcome for f in result.findings if f.defense == "Identity"}
    assert outcomes.keys() == {"all", "random-pose", "Tint", "pgd", "bar", "shared"}
    assert outcomes["all"] == outcomes["pgd"] == outcomes["Tint"] == "no-difference"
    assert "Tint" in (result.folder / "report.html").read_text()


def test_a_finished_run_with_a_python_attack_is_never_reused(data):
    perturb = partial(
        flowsiege.perturb, data=data, attack=partial(attacks.pgd, steps=1), out="run", **OPTIONS
    )
    perturb()
    with pytest.raises(InputError, match="nothing can verify"):
        perturb()


def test_perturb_runs_a_custom_attack_at_each_bound_and_saves_its_frames(data):
    result = flowsiege.perturb(
        TinyNet(),
        data=data,
        attack="parts.py:brighten_frame",
        epsilon=[0.01, 0.03],
        save=["frames", "flows"],
        **OPTIONS,
    )
    assert [row.linf for row in result.rows if row.attack == "brighten_frame"] == pytest.approx(
        [0.01, 0.03], abs=1e-6
    )
    tensors = flowsiege.load_result(result.folder).load_tensors(result.samples[-1])
    assert tensors["frame1"][0].equal((data[-1][0] + 0.03).clamp(0, 1))
    assert torch.allclose(tensors["flow"], TinyNet()(tensors["frame1"], tensors["frame2"]), atol=1e-4)


def test_perturb_optimizes_a_threat_model_on_each_pair(data):
    result = flowsiege.perturb(TinyNet(), data=data, threat="parts.py:Tint:bound=0.02", steps=5, **OPTIONS)
    _, noise, attacked = result.rows
    assert attacked.linf == pytest.approx(0.02, abs=1e-6)
    assert attacked.deviation > 3 * noise.deviation


def test_an_interrupted_threat_model_resumes_to_the_same_rows(data, interrupt_run):
    patch = partial(flowsiege.patch, TinyNet(), data=data, threat="parts.py:Tint", **PATCH_OPTIONS)
    whole = patch(out="whole")
    interrupt_run(partial(patch, out="resumed"), 7)
    assert patch(out="resumed").rows == whole.rows


def test_a_frame_transform_also_changes_the_reference(data):
    transparent = torch.zeros(4, 8, 8)
    result = flowsiege.evaluate(
        TinyNet(), data=data, patch=transparent, frame_transforms="parts.py:darken_images", **OPTIONS
    )
    clean, _, patched = result.rows
    assert patched.deviation < 1e-5
    assert patched.epe != pytest.approx(clean.epe, rel=0.01)


def test_a_patch_transform_changes_only_the_patch(data):
    evaluate = partial(flowsiege.evaluate, TinyNet(), data=data, **OPTIONS)
    darkened = evaluate(patch=torch.full((3, 8, 8), 0.8), patch_transforms="parts.py:darken_images")
    assert darkened.rows[-1].deviation == pytest.approx(
        evaluate(patch=torch.full((3, 8, 8), 0.4)).rows[-1].deviation
    )


def test_a_targeted_rectangle_stays_in_its_region_and_is_measured_in_its_mask(data):
    mask, target = torch.zeros(SIZE, dtype=torch.bool), torch.full((2, *SIZE), 500.0)
    mask[:10, :20] = True
    options = PATCH_OPTIONS | {"size": (6, 14), "region": (16, 20, 32, 48), "save": ["frames", "poses"]}
    result = flowsiege.patch(TinyNet(), data=data, mask=mask, target=target, **options)
    assert flowsiege.read_patch(result.folder / "patch.png")[3].equal(torch.ones(6, 14))
    assert result.rows[-1].target_distance < result.row(attack="noise").target_distance
    sample = result.samples[2]
    tensors = result.load_tensors(sample)
    is_changed = (tensors["frame1"] != data[0][0]).any(1).any(0)
    assert is_changed[16:, 20:].sum() == is_changed.sum() > 0
    assert (sample.pixels, tensors["poses"].shape) == (200, (2, 1, 1, 3, 3))


def test_files_give_the_shape_the_mask_and_the_region_on_the_command_line(data, run_cli):
    cross, mask = np.zeros((12, 12), np.uint8), np.zeros((64, 128), np.uint8)
    cross[4:8], cross[:, 4:8], mask[:10] = 255, 255, 1
    cv2.imwrite("cross.png", cross)
    cv2.imwrite("mask.png", mask)
    arguments = (
        "patch --crop 64x128 --limit 1 --steps 2 --shape cross.png --mask mask.png --region 20,0,64,128"
    )
    status, output, errors = run_cli(
        *arguments.split(), "--loss", "parts.py:push_right", "--no-report", "--json", "--out", "run"
    )
    assert status == 0, errors
    assert flowsiege.read_patch("run/patch.png")[3].equal(torch.from_numpy(cross) / 255)
    assert json.loads(output)["samples"][-1]["pixels"] == 1280


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": {"epe": compute_mean_u}}, "name epe is taken"),
        ({"metrics": {"mine": lambda flow, inputs: flow.mean()}}, r"mine must return one value per sample"),
        ({"loss": lambda flow, inputs: inputs.depth}, "The loss failed: AttributeError"),
        ({"loss": "endpont"}, "Did you mean 'endpoint'"),
        ({"attacks": {"noise": attacks.pgd}}, "name noise is taken"),
        ({"attacks": {"mine": lambda model, frame1, frame2: None}}, "must return an AttackResult"),
        ({"threat": nn.Identity()}, "instance of ThreatModel"),
        ({"region": (0, 0, 6, 6)}, "does not fit inside region"),
        ({"mask": torch.ones(5, 5)}, r"mask has shape \(5, 5\)"),
        ({"mask": (0, 0, 8, 8), "train_crop": "16x16"}, "Leave out `train_crop`"),
    ],
)
def test_a_bad_component_fails_before_the_training(data, options, message):
    with pytest.raises(InputError, match=message):
        flowsiege.patch(TinyNet(), data=data, out="run", **PATCH_OPTIONS, **options)
    assert not Path("run/checkpoints").exists()


def test_a_custom_attack_must_keep_its_bound(data):
    with pytest.raises(InputError, match=r"beyond the bound of 0\.02"):
        flowsiege.perturb(
            TinyNet(), data=data, attack=lambda model, frame1, frame2: (frame2, frame1), **OPTIONS
        )


class Blur(nn.Module):
    def forward(self, frames):
        return nn.functional.avg_pool2d(frames, 5, 1, 2, count_include_pad=False)


def test_an_attack_gets_the_mask_and_the_target_of_the_run_or_is_diagnosed(data):
    received = []

    def record_options(model, frame1, frame2, mask=None, target=None):
        received.append((mask, target))
        return frame1, frame2

    custom = {"recording": record_options, "brighten_frame": "parts.py:brighten_frame"}
    result = flowsiege.patch(
        TinyNet(), data=data, attacks=custom, mask=(0, 0, 20, 20), target="zero", **PATCH_OPTIONS
    )
    assert set(received) == {((0, 0, 20, 20), "zero")}
    (message,) = [item.message for item in result.diagnostics if item.code == "attack-option-unused"]
    assert "brighten_frame" in message


def test_a_targeted_or_ineffective_attack_never_shows_that_a_defense_helps(data):
    custom = {
        "targeted": partial(attacks.pgd, steps=3, target="zero"),
        "identity": lambda model, a, b: (a, b),
    }
    result = flowsiege.audit(
        TinyNet(), data=data, defenses=Blur(), threats="parts.py:Tint", attacks=custom, steps=2, **OPTIONS
    )
    outcomes = {finding.threat: finding.outcome for finding in result.findings if finding.defense == "Blur"}
    assert set(result.summary["targeted_attacks"]) == {"targeted"}
    assert outcomes["targeted"] != "helps" != outcomes["all"]
    assert outcomes["identity"] == "no-difference"


def test_the_clean_cost_of_a_defense_is_measured_inside_the_mask(data):
    result = flowsiege.audit(
        TinyNet(), data=data, defenses=Blur(), mask=(0, 0, 10, 20), skip_worst=True, **PATCH_OPTIONS
    )
    frames = [torch.stack(column) for column in list(zip(*data[:2], strict=True))[:2]]
    difference = TinyNet()(*map(Blur(), frames)) - TinyNet()(*frames)
    assert result.row("Blur").shift == pytest.approx(
        difference[..., :10, :20].norm(dim=1).mean().item(), rel=1e-3
    )


@pytest.mark.parametrize(
    "attack", [partial(attacks.pgd, epsilon=2 / 255, steps=1), "parts.py:brighten_frame:epsilon=2/255"]
)
def test_perturb_reports_the_bound_that_an_attack_has_fixed(data, attack):
    attacked = flowsiege.perturb(TinyNet(), data=data, attack=attack, **OPTIONS).rows[-1]
    assert attacked.settings["epsilon"] == 2 / 255 == pytest.approx(attacked.linf, abs=1e-6)
    with pytest.raises(InputError, match="has its own epsilon"):
        flowsiege.perturb(TinyNet(), data=data, attack=attack, epsilon=0.1, **OPTIONS)


def test_code_that_works_in_place_or_changes_the_mode_changes_no_other_row(data):
    def subtract_in_place(flow, inputs):
        flow -= inputs.clean_flow
        return inputs.clean_flow.add_(5).mean((1, 2, 3))

    def switch_to_training(model, frame1, frame2):
        model.train()
        return frame1.zero_(), frame2

    class DropoutNet(TinyNet):
        def forward(self, frame1, frame2):
            return nn.functional.dropout(super().forward(frame1, frame2), training=self.training)

    patch = partial(flowsiege.patch, DropoutNet(), data=data, **PATCH_OPTIONS)
    rows = patch(metrics=subtract_in_place, attacks=switch_to_training).rows
    assert [row.deviation for row in rows[:3]] == [row.deviation for row in patch().rows]


def test_a_threat_model_may_paste_in_place_and_hold_frozen_parameters(data):
    class Paste(flowsiege.ThreatModel):
        def __init__(self):
            super().__init__()
            self.colors = nn.Parameter(torch.full((1, 3, 8, 8), 0.5))
            self.gain = nn.Parameter(torch.ones(1), requires_grad=False)

        def forward(self, batch, parameters):
            batch.frame2[..., :8, :8] = self.gain * self.colors.clamp(0, 1)
            return flowsiege.AttackedBatch(batch.frame1, batch.frame2)

    for command in flowsiege.patch, flowsiege.perturb:
        assert command(TinyNet(), data=data, threat=Paste(), steps=3, **OPTIONS).rows[-1].deviation > 0.01


def test_a_random_function_is_rejected_as_a_transform(data):
    with pytest.raises(InputError, match="different output for the same images"):
        flowsiege.perturb(
            TinyNet(), data=data, frame_transforms=lambda x: x + 0.05 * torch.randn_like(x), **OPTIONS
        )


def test_an_attack_must_leave_an_excluded_frame_unchanged(data):
    with pytest.raises(InputError, match="changed both frames"):
        flowsiege.perturb(
            TinyNet(), data=data, attack="parts.py:brighten_frame", frames="second", norm="l2", **OPTIONS
        )
