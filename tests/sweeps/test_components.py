"""Custom code and tensor files in sweeps."""

from inspect import signature
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK_OPTIONS, save_image

import flowsiege
from flowsiege.config.sweeps import ReproduceConfig, SweepConfig
from flowsiege.sweeps.planning import Plan
from flowsiege.sweeps.sweep_file import read_sweep
from flowsiege.sweeps.worker import execute_job

CUSTOM_CODE = """
def compute_loss(flow, inputs):
    return -(flow - inputs.clean_flow)[:, 0].mean((1, 2))

def compute_drift(flow, inputs):
    return {scale} * (flow - inputs.clean_flow)[:, 0].abs().mean((1, 2))

def keep_frames(model, frame1, frame2):
    return frame1, frame2

def darken_frames(frames):
    return frames / 2
"""
SMALL_FRAMES = 'crop = "64x128"\nlimit = 2\n'


def write_inputs(version):
    Path("custom.py").write_text(CUSTOM_CODE.format(scale=version))
    area = np.zeros((64, 128, 3), np.uint8)
    area[version:48, :96] = 255
    save_image(Path("area.png"), area)
    flowsiege.write_flow("target.flo", torch.full((2, 64, 128), float(version)))


def plan_jobs(text):
    Path("sweep.toml").write_text(SMALL_FRAMES + text)
    plan = Plan(Path("out").absolute(), torch.get_num_threads(), quiet=True)
    for cell in read_sweep(Path("sweep.toml")).cells:
        plan.add_cell(cell)
    return list(plan.jobs.values())


def test_a_sweep_with_a_custom_loss_and_metric_gives_the_commands_rows():
    write_inputs(1)
    shared = "".join(f"{key} = {value!r}\n" for key, value in QUICK_OPTIONS.items())
    Path("sweep.toml").write_text(
        shared
        + """
        [[step]]
        command = "patch"
        size = "12x20"
        loss = "custom.py:compute_loss"
        metrics = { drift = "custom.py:compute_drift" }
        region = "area.png"

        [[step]]
        command = "evaluate"
        patch = "@patch"
        split = 1
        """
    )
    comparison = flowsiege.sweep("sweep.toml", workers=1, threads=torch.get_num_threads(), quiet=True)
    assert [job.error or job.status for job in comparison.jobs] == ["done", "done"]
    trained, evaluated = map(flowsiege.load_result, comparison.runs)
    expected = flowsiege.patch(
        **QUICK_OPTIONS | {"size": "12x20"},
        loss="custom.py:compute_loss",
        metrics={"drift": "custom.py:compute_drift"},
        region="area.png",
        report=False,
    )
    assert trained.rows == expected.rows
    assert evaluated.row("none", "patch")["drift"] == expected.row("none", "patch")["drift"] > 0


@pytest.mark.parametrize(
    "option",
    [
        'loss = "custom.py:compute_loss"',
        'metrics = "custom.py:compute_drift"',
        'attacks = { identity = "custom.py:keep_frames" }',
        'frame_transforms = "custom.py:darken_frames"',
        'mask = "area.png"',
        'region = "area.png"',
        'shape = "area.png"',
        'target = "target.flo"',
    ],
)
def test_the_key_follows_the_content_of_a_file(option):
    keys = []
    for version in 1, 1, 9:
        write_inputs(version)
        keys += [job.key for job in plan_jobs(f'command = "patch"\nsize = 16\n{option}')]
    assert keys[0] == keys[1] != keys[2]


def test_a_job_fails_if_its_mask_changes_after_planning():
    write_inputs(1)
    (job,) = plan_jobs('command = "evaluate"\nmask = "area.png"')
    write_inputs(9)
    job.get_log_path().parent.mkdir(parents=True)
    assert execute_job(job)
    assert "After the sweep was planned, the mask changed" in job.error


def test_a_job_that_saves_tensors_is_not_split():
    text = 'command = "evaluate"\nsplit = 1\n'
    assert len(plan_jobs(text)) == 3
    assert len(plan_jobs(text + 'save = "flows"')) == 1


@pytest.mark.parametrize(("name", "config_type"), [("sweep", SweepConfig), ("reproduce", ReproduceConfig)])
def test_the_signature_lists_each_option(name, config_type):
    assert list(signature(getattr(flowsiege, name)).parameters)[1:] == list(config_type.model_fields)
