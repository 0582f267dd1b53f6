"""A stored result is reused only for the code, settings and data that made it."""

import json
import os
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from helpers import TinyNet, create_frames, write_kitti_directory
from torch import nn

import flowsiege
from flowsiege import InputError
from flowsiege.runs.identity.modules import identify_module

SETTINGS = {"data": "kitti", "placements": 1, "patch": "stripes:size=24", "quiet": True}


@pytest.fixture(autouse=True)
def _write_data(_isolate_directory_and_seed, monkeypatch):
    write_kitti_directory(Path("kitti"), scenes=1)
    monkeypatch.setattr("flowsiege.reporting.page.write_report", lambda result: None)


@dataclass
class Config:
    limit: float


class Holder(nn.Identity):
    def __init__(self, setting):
        super().__init__()
        self.setting = setting


class EnvironmentClamp(nn.Module):
    def forward(self, frames):
        clamped = frames.clamp(max=float(os.environ.get("CLAMP_LIMIT", "0.9")))
        return (clamped + clamped.detach()) / 2 if "CLAMP_DETACHES" in os.environ else clamped


@pytest.mark.parametrize(
    "wrap",
    [
        lambda value: Namespace(limit=value),
        lambda value: {"inner": [Namespace(limit=value)]},
        Config,
        torch.tensor,
        lambda value: lambda frames: frames * value,
    ],
)
def test_a_nested_setting_changes_the_identity(wrap):
    first, same, other = (identify_module(Holder(wrap(value))) for value in (0.5, 0.5, 0.75))
    assert first == same != other


def test_a_verified_object_reuses_its_result_and_logs_it(capsys):
    class Counting(TinyNet):
        call_count = 0

        def forward(self, frame1, frame2):
            self.call_count += 1
            return super().forward(frame1, frame2)

    model = Counting()
    first = flowsiege.evaluate(model, out="run", **SETTINGS)
    assert flowsiege.evaluate(model, out="run", **SETTINGS) == first
    assert "Reusing the stored result in run" in capsys.readouterr().err


def test_a_change_that_no_hash_sees_raises_and_is_not_pooled_in_a_report(monkeypatch):
    first = flowsiege.evaluate(TinyNet(), defense=EnvironmentClamp(), out="runs/first", **SETTINGS)
    flowsiege.evaluate(TinyNet(), defense=EnvironmentClamp(), out="runs/second", seed=1, **SETTINGS)
    monkeypatch.setenv("CLAMP_LIMIT", "0.89")
    with pytest.raises(InputError, match="gave another flow or gradient"):
        flowsiege.evaluate(TinyNet(), defense=EnvironmentClamp(), out="runs/first", **SETTINGS)
    flowsiege.evaluate(TinyNet(), defense=EnvironmentClamp(), out="runs/third", seed=2, **SETTINGS)
    assert flowsiege.load_result("runs/first") == first
    assert [row.seeds for row in flowsiege.report("runs").rows if row.attack == "patch"] == [[0, 1], [2]]


def test_an_object_resumes_only_with_the_stored_gradient(interrupt_run, monkeypatch):
    def train_patch():
        return flowsiege.patch(
            TinyNet(), defense=EnvironmentClamp(), data="kitti", size=16, steps=4, out="run"
        )

    interrupt_run(train_patch, 1)
    monkeypatch.setenv("CLAMP_DETACHES", "1")
    with pytest.raises(InputError, match="gave another flow or gradient"):
        train_patch()
    monkeypatch.delenv("CLAMP_DETACHES")
    assert train_patch().cost.steps == 4


@pytest.mark.parametrize("is_top_level", [True, False])
def test_a_hook_on_a_builtin_model_takes_effect(is_top_level):
    def scale_output(module, inputs, output):
        return output.mul_(0.5 if is_top_level else 0) if isinstance(output, torch.Tensor) else output

    model = flowsiege.load_model()
    before = flowsiege.evaluate(model, **SETTINGS)
    (model if is_top_level else model.conv2).register_forward_hook(scale_output)
    after = flowsiege.evaluate(model, **SETTINGS)
    pair = flowsiege.open_data("kitti").read(0)
    expected_epe = (model(pair.frame1, pair.frame2) - pair.truth).norm(dim=1).mean().item()
    assert after.rows[0].epe == pytest.approx(expected_epe, rel=1e-4)
    assert after.rows[0].epe != pytest.approx(before.rows[0].epe, rel=1e-2)


def test_one_value_written_through_numpy_reaches_the_packed_weights():
    used, unused, pair = flowsiege.load_model(), flowsiege.load_model(), create_frames()
    before = used(*pair)
    for model in used, unused:
        model.conv1[0].weight.numpy()[3, 1, 2, 5] += 5
    assert used(*pair).equal(unused(*pair))
    assert not used(*pair).equal(before)


def test_a_job_whose_code_changed_in_the_queue_does_not_run():
    Path("mine.py").write_text("from torch.nn import Identity\n")
    planned = {"source_sha256": "0" * 64}
    with pytest.raises(InputError, match="After the sweep was planned, the source files"):
        flowsiege.evaluate(defense="mine.py:Identity", planned_inputs=planned, out="run", **SETTINGS)
    assert not Path("run").exists()


def test_clean_epe_covers_the_pixels_outside_the_patch(compact):
    result = flowsiege.evaluate(**SETTINGS | {"patch": torch.ones(4, 40, 40), "position": (10, 20)})
    pair = flowsiege.open_data("kitti").read(0)
    errors = (compact(pair.frame1, pair.frame2) - pair.truth).norm(dim=1)[0]
    errors[10:50, 20:60] = torch.nan
    stored = json.loads((result.folder / "result.json").read_text())
    assert stored["rows"][-1]["clean_epe"] == pytest.approx(errors.nanmean().item(), rel=1e-4)
    assert stored["warnings"] == [diagnostic["message"] for diagnostic in stored["diagnostics"]]
    assert [(d["code"], d["severity"]) for d in stored["diagnostics"]] == [("few-pairs", "warning")]
    assert [finding["threat"] for finding in stored["findings"]] == ["fixed-pose"]
