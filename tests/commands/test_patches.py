import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK_OPTIONS, TinyNet, save_image, write_frame_directory, write_kitti_directory
from torch import nn

import flowsiege
from flowsiege import InputError
from flowsiege.runs.directory import RunDirectory


def has_warning(result, text):
    return any(text in warning for warning in result.warnings)


def test_an_audit_has_every_condition_and_counts_its_cost():
    result = flowsiege.audit(
        defenses=["lgs", flowsiege.ILP(threshold=0.2)], threats=["random-pose"], batch_size=2, **QUICK_OPTIONS
    )
    attacks = ["none", "noise", "stripes", "blind", "patch", "adaptive"]
    expected = [("none", a) for a in attacks[:5]] + [(d, a) for d in ("lgs", "ilp") for a in attacks]
    assert [(row.defense, row.attack) for row in result.rows] == expected
    assert len(result.samples) == 2 * len(expected)
    assert all((row.deviation == 0) == (row.attack == "none") for row in result.rows)
    assert (result.cost.steps, result.cost.passes) == (3 * (6 + 2), 3 * 2 * (6 + 2 * 2))
    assert 0 < result.cost.seconds_per_step * 24 < result.cost.seconds
    assert result.spec["defenses"][1] == "ilp:block=16,overlap=8,threshold=0.2,strength=15,radius=5"
    assert flowsiege.load_result(result.folder) == result
    assert all((result.folder / file).exists() for file in result.artifacts.values())
    assert result.rows._repr_html_().count("<tr>") == 18


def test_a_trained_patch_beats_noise_on_other_scenes():
    result = flowsiege.patch(size=64, steps=100, crop="192x320", train_crop="192x320", limit=4)
    assert result.row(attack="patch").deviation > 3 * result.row(attack="noise").deviation


@pytest.mark.parametrize("recipe", ["auto", "thesis"])
@pytest.mark.parametrize("defense", ["none", "lgs"])
def test_a_saved_patch_gives_the_same_metrics(recipe, defense):
    trained = flowsiege.patch(recipe=recipe, defense=defense, **QUICK_OPTIONS)
    again = flowsiege.evaluate(
        patch=trained.folder / "patch.png", defense=defense, crop="64x128", limit=2, placements=1
    )
    assert [(r.deviation, r.epe) for r in again.rows] == [(r.deviation, r.epe) for r in trained.rows]
    assert trained.cost.steps == 6


@pytest.mark.parametrize("checkpoints", [3, 40])  # before halfway, and after it
def test_an_interrupted_search_ends_with_the_same_patch(interrupt_run, checkpoints):
    def train_patch(out):
        return flowsiege.patch(TinyNet(), update="adam", out=out, quiet=True, **QUICK_OPTIONS | {"steps": 80})

    whole = train_patch("whole")
    interrupt_run(lambda: train_patch("resumed"), checkpoints)
    resumed = train_patch("resumed")
    assert (resumed.samples, resumed.cost.passes) == (whole.samples, 80)
    assert resumed.curves[0].values == whole.curves[0].values


def test_a_run_interrupted_repeatedly_ends_with_the_same_result(monkeypatch):
    settings = QUICK_OPTIONS | {"steps": 15, "defenses": ["lgs"], "steps_per_pair": 4}
    whole = flowsiege.audit(TinyNet(), out="whole", **settings)
    save, calls = RunDirectory.save_checkpoint, []

    def save_then_stop(self, part, state, now=False):
        save(self, part, state, now=True)
        calls.append(part)
        if len(calls) % 3 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(RunDirectory, "save_checkpoint", save_then_stop)
    resumed = None
    while not resumed and len(calls) < 60:
        try:
            resumed = flowsiege.audit(TinyNet(), out="resumed", **settings)
        except KeyboardInterrupt:
            continue
    assert len(calls) == 2 * 3 * (5 + 1 + 1 + 1) + 2  # no step and no pair twice
    assert resumed.samples == whole.samples
    assert [curve.values for curve in resumed.curves] == [curve.values for curve in whole.curves]
    assert not (resumed.folder / "checkpoints").exists()


def test_a_finished_run_is_returned_after_its_data_moved_but_not_after_it_changed(tmp_path):
    first = flowsiege.evaluate(data=write_kitti_directory(tmp_path / "a"), out="run")
    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    assert flowsiege.evaluate(data=moved, out="run") == first
    shutil.copy(moved / "training/image_2/000001_10.png", moved / "training/image_2/000000_10.png")
    with pytest.raises(InputError, match="different run"):
        flowsiege.evaluate(data=moved, out="run")


def test_changed_code_with_the_same_weights_is_another_run():
    class Scaled(TinyNet):
        factor = 1

        def forward(self, frame1, frame2):
            return self.factor * super().forward(frame1, frame2)

    before = flowsiege.evaluate(Scaled(), limit=1)
    Scaled.factor = 2
    assert flowsiege.evaluate(Scaled(), limit=1).rows[0].epe != before.rows[0].epe


def test_a_users_module_is_evaluated_in_evaluation_mode_and_restored_unchanged():
    class Dropping(TinyNet):
        def forward(self, frame1, frame2):
            return nn.functional.dropout(super().forward(frame1, frame2), 0.5, self.training)

    module = Dropping()
    module.conv.eval()
    result = flowsiege.audit(module, defenses=[nn.AvgPool2d(3, 1, 1), nn.AvgPool2d(5, 1, 2)], **QUICK_OPTIONS)
    assert not has_warning(result, "cannot be trusted")
    assert len({row.defense for row in result.rows}) == 3
    assert (module.training, module.conv.training) == (True, False)
    assert module.conv.weight.requires_grad
    assert module.conv.weight.grad is None


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (torch.Tensor.detach, "zero in every step"),
        (lambda frame: frame + 0.1 * torch.rand_like(frame), "is random"),
        (lambda frame: frame + (frame * 0).sqrt(), "not finite in 2 of 2"),
        (lambda frame: frame * torch.nan, "flow was not finite"),
    ],
)
def test_untrustworthy_networks_are_diagnosed(change, warning):
    class Faulty(TinyNet):
        def forward(self, frame1, frame2):
            return super().forward(change(frame1), change(frame2))

    result = flowsiege.audit(Faulty(), defenses=[], **QUICK_OPTIONS)
    assert any(warning in text and "cannot be trusted" in text for text in result.warnings)
    assert "Do not rely on these figures" in (result.folder / "report.html").read_text()


def test_data_alone_is_split_and_frames_without_ground_truth_have_no_epe(tmp_path):
    data = write_frame_directory(tmp_path / "clip", [f"{n}.png" for n in range(6)])
    result = flowsiege.patch(data=data, size=16, steps=2)
    assert (result.provenance["data"]["pairs"], result.provenance["train_data"]["pairs"]) == (3, 1)
    stored = json.loads((result.folder / "result.json").read_text())
    assert [(row["epe"], row["fl"]) for row in stored["rows"]] == [(None, None)] * 3


def test_a_single_pair_is_evaluated_with_a_patch_from_generated_scenes(tmp_path):
    result = flowsiege.patch(data=write_kitti_directory(tmp_path / "one", 1), size=16, steps=1)
    assert has_warning(result, "trained on generated scenes")


def test_a_pair_without_valid_ground_truth_is_excluded_and_counted(tmp_path):
    root = write_kitti_directory(tmp_path / "kitti")
    save_image(root / "training/flow_occ/000001_10.png", np.zeros((64, 96, 3), np.uint16))
    result = flowsiege.evaluate(data=root)
    assert (result.rows[0].pairs, result.rows[0].pairs_with_truth) == (3, 2)
    assert has_warning(result, "no valid pixel of ground truth and are excluded from the EPE: 000001")


def test_a_damaged_evaluated_frame_stops_the_run_before_training(tmp_path):
    root = write_kitti_directory(tmp_path / "kitti")
    (root / "training/image_2/000001_11.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"000001_11\.png"):
        flowsiege.audit(data=root, size=16, out="run")
    assert not Path("run").exists()


def test_a_damaged_training_frame_is_skipped_and_named(tmp_path):
    clip = write_frame_directory(tmp_path / "clip", ["1.png", "2.png", "3.png"])
    (clip / "3.png").write_bytes(b"")
    assert has_warning(
        flowsiege.patch(train_data=clip, steps_per_pair=1, **QUICK_OPTIONS), "3.png is not an image"
    )


def test_the_same_flat_frame_twice_gives_finite_metrics(tmp_path):
    for name in "12":
        save_image(tmp_path / f"still/{name}.png", np.full((64, 96, 3), 90, np.uint8))
    result = flowsiege.audit(data=tmp_path / "still", size=16, steps=2, recipe="thesis", train_crop="64x64")
    assert all(np.isfinite([row.deviation, row.cosine]).all() for row in result.rows)


def test_a_defense_with_other_settings_is_another_run():
    class Dormant(nn.Module):
        def __init__(self, threshold):
            super().__init__()
            self.threshold = threshold

        def forward(self, frames):
            return frames * (frames <= self.threshold)

    small = {"crop": "64x128", "limit": 1}
    errors = {flowsiege.evaluate(defense=nn.AvgPool2d(n, 1, n // 2), **small).rows[0].epe for n in (3, 9)}
    assert len(errors) == 2
    flowsiege.evaluate(defense=Dormant(2), out="run", **small)
    with pytest.raises(InputError, match="different run"):
        flowsiege.evaluate(defense=Dormant(3), out="run", **small)


def test_a_clean_run_does_not_take_a_patched_runs_directory():
    flowsiege.evaluate(patch="noise:size=16", crop="64x128", limit=1, out="run")
    with pytest.raises(InputError, match="different run"):
        flowsiege.evaluate(crop="64x128", limit=1, out="run")


def test_training_pairs_come_at_the_evaluated_scale(tmp_path):
    clip = write_frame_directory(tmp_path / "clip", ["1.png", "2.png"], (100, 200))
    result = flowsiege.patch(train_data=clip, crop="128x256", resize="64x64", size=16, steps=1, limit=1)
    assert result.spec["train_crop"] == "50x50"


def test_a_position_outside_the_frames_raises():
    with pytest.raises(InputError, match="top, then left"):
        flowsiege.evaluate(patch="stripes", position=(600, 100))


def test_frames_that_cannot_fit_raise_at_once(monkeypatch):
    monkeypatch.setattr("flowsiege._utils.memory._get_capacity", lambda _: 8e9)
    huge = torch.zeros(1, 3, 1440, 2560, requires_grad=True)
    with pytest.raises(InputError, match=r"raft needs about [\d.]+ GB .* `resize`"):
        flowsiege.load_model("raft", "random")(huge, huge)


def test_kitti_2015s_drives_are_excluded_from_training_and_reported_unless_kept():
    drive = "2011_09_26_drive_{:04d}_sync/image_02/data"
    for number in 1, 5:
        write_frame_directory(
            Path("raw") / drive.format(number), ["0000000000.png", "0000000001.png"], (64, 128)
        )
    apart, kept = (
        flowsiege.patch(TinyNet(), train_data="raw", keep_overlap=k, **QUICK_OPTIONS) for k in (False, True)
    )
    assert [result.provenance["train_data"]["pairs"] for result in (apart, kept)] == [1, 2]
    assert (has_warning(apart, "KITTI 2015"), has_warning(kept, "KITTI 2015")) == (True, False)


@pytest.mark.parametrize("defense", ["none", "lgs", "ilp", "jpeg", "tv", "guard"])
def test_training_on_flat_still_frames_stays_finite(defense):
    for name in "12":
        save_image(Path(f"flat/{name}.png"), np.full((64, 128, 3), 128, np.uint8))
    result = flowsiege.patch(defense=defense, train_data="flat", **QUICK_OPTIONS | {"steps": 2, "limit": 1})
    assert np.isfinite(result.curves[0].values).all()
    assert not has_warning(result, "not finite")
