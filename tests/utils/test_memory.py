"""Memory limits, and failed allocations."""

import subprocess
import sys

import cv2
import numpy as np
import psutil
import pytest
import torch
from helpers import TinyNet, create_frames

import flowsiege
from flowsiege import InputError
from flowsiege._utils import memory

LIMITED_SCRIPT = """
import resource, sys
import psutil
from flowsiege import InputError
from flowsiege._utils.memory import create_placeholder_frames, require_memory

limit = getattr(psutil.Process().memory_info(), sys.argv[2]) + 10**9
resource.setrlimit(getattr(resource, sys.argv[1]), (limit, limit))
frames = create_placeholder_frames((1000, 1000))
require_memory(900, frames, "network")
try:
    require_memory(1100, frames, "network")
except InputError as error:
    print(error)
"""


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces these limits")
@pytest.mark.parametrize(("resource", "usage_field"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_resource_limits_reduce_the_capacity(resource, usage_field):
    command = [sys.executable, "-c", LIMITED_SCRIPT, resource, usage_field]
    assert "may use 1.0 GB" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "2000"}),
        ("0::/slurm/job/step", {"slurm/job/memory.max": "2000", "slurm/job/step/memory.max": "max"}),
        (
            "5:cpu:/other\n4:memory:/slurm/job\n0::/",
            {"memory/slurm/job/memory.limit_in_bytes": "2000", "memory/other/memory.limit_in_bytes": "1"},
        ),
        ("4:memory:/docker/container", {"memory/memory.limit_in_bytes": "2000"}),
    ],
)
def test_cgroup_limits_include_ancestors(monkeypatch, tmp_path, membership, files):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    assert list(memory._read_cgroup_limits()) == [2000]


HUGE = "16384x16384"
OVERSIZED_CALLS = {
    "evaluate": lambda: flowsiege.evaluate(resize=HUGE),
    "generated crop": lambda: flowsiege.evaluate(crop=HUGE),
    "resized crop": lambda: flowsiege.evaluate(crop=HUGE, resize="64x64"),
    "audit": lambda: flowsiege.audit(resize=HUGE),
    "custom model": lambda: flowsiege.perturb(TinyNet(), resize=HUGE),
    "flow": lambda: flowsiege.flow(*create_frames(), resize=HUGE),
    "train": lambda: flowsiege.train(resize=HUGE, steps=1, batch_size=1, train_crop="64x64"),
}


@pytest.mark.parametrize("call", OVERSIZED_CALLS)
def test_oversized_frames_are_rejected_before_allocation(monkeypatch, call):
    monkeypatch.setattr(memory, "_get_capacity", lambda _: 8e9)
    for allocator in "flowsiege.datasets.pairs.generate_scene", "torch.nn.functional.interpolate":
        monkeypatch.setattr(allocator, lambda *_, **__: pytest.fail("frames were allocated"))
    with pytest.raises(InputError, match=f"needs about .* GB .*{HUGE}"):
        OVERSIZED_CALLS[call]()


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: np.empty(2**60, np.uint8),
        lambda: cv2.resize(np.zeros((1, 1)), (2**27, 2**27)),
    ],
)
def test_a_failed_cpu_allocation_gives_one_message(allocate):
    class Oversized(torch.nn.Module):
        def forward(self, frame1, frame2):
            return allocate()

    with pytest.raises(InputError, match=r"^The process ran out of memory"):
        flowsiege.flow(*create_frames(), model=Oversized())


def test_other_errors_are_not_reported_as_allocation_failures():
    with pytest.raises(RuntimeError, match="shape"), memory.report_allocation_failures():
        torch.zeros(2).view(3)
