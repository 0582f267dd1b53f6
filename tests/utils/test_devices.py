"""The GPU path: against the CPU where there is a GPU, and on tensors without values everywhere."""

import subprocess
import sys

import pytest
import torch
from helpers import QUICK_OPTIONS, compute_relative_error, create_frames

import flowsiege
from flowsiege import LGS, Batch, Defended
from flowsiege._utils.devices import HAS_FP32_PRECISION, use_float32_precision
from flowsiege.attacks import Objective, create_optimizer, optimize
from flowsiege.backends import cache_forward
from flowsiege.models import registry
from flowsiege.threat_models import PatchPlacement, PatchThreatModel

NETWORKS = ["flownetc-compact", "pwcnet", "spynet", "raft-small:iterations=2", "raft:iterations=2"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize(
    ("name", "optimizer_name"), [*((name, "sign") for name in NETWORKS), (NETWORKS[0], "adam")]
)
def test_a_step_never_reads_from_the_device(name, optimizer_name):
    """Reading a value of the meta device raises, as does mixing its tensors with the CPU's."""
    model = Defended(flowsiege.load_model(name, "random"), LGS()).to("meta")
    cached = cache_forward(model, Batch(*create_frames(count=2), ("a", "b")).to(torch.device("meta")))
    threat_model = PatchThreatModel(
        torch.zeros(1, 4, 16, 16, device="meta"),
        "pyramid",
        smoothness=1,
        placement=PatchPlacement(motion="random", copies=2),
    )
    optimizer = create_optimizer(optimizer_name, threat_model.list_variables(), 0.1, 1)
    (step,) = optimize(threat_model, Objective(), optimizer, [(0, cached)], [0])
    assert step.losses.is_meta


@needs_gpu
@pytest.mark.parametrize("name", [name for name in registry.NETWORKS if name != "dis"])
def test_flow_and_gradient_agree_with_the_cpu(name):
    results = []
    for device in "cpu", "cuda":
        frame1, frame2 = (
            frame.to(device).requires_grad_() for frame in create_frames(size=(131, 203), count=2)
        )
        with use_float32_precision(torch.device(device), tf32=False):
            flow = flowsiege.load_model(name, "random", device=device)(frame1, frame2)
            results.append((flow.cpu(), torch.autograd.grad(flow.mean(), frame1)[0].cpu()))
    assert compute_relative_error(results[1][0], results[0][0]) < 1e-4
    assert compute_relative_error(results[1][1], results[0][1]) < 2e-2


@needs_gpu
def test_an_audit_agrees_with_the_cpu():
    cpu, gpu = (flowsiege.audit(device=device, out=device, **QUICK_OPTIONS) for device in ("cpu", "cuda"))
    assert [row.epe for row in gpu.rows] == pytest.approx([row.epe for row in cpu.rows], rel=0.05)


EVALUATION_OPTIONS = {"crop": "128x192", "limit": 2}
STRIPES_OPTIONS = EVALUATION_OPTIONS | {"patch": "stripes:size=32"}


@needs_gpu
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(
            ("evaluate", STRIPES_OPTIONS | {"defense": defense})
            for defense in ("none", "lgs", "ilp", "guard")
        ),
        ("evaluate", STRIPES_OPTIONS | {"motion": "random"}),
        ("evaluate", STRIPES_OPTIONS | {"model": "dis"}),
        ("locate", STRIPES_OPTIONS | {"stride": 48}),
        ("patterns", EVALUATION_OPTIONS | {"studies": ["shape"], "size": 32, "stride": 96}),
        ("tune", STRIPES_OPTIONS | {"thresholds": [0.1, 0.3], "strengths": [3]}),
        ("corrupt", EVALUATION_OPTIONS | {"corruptions": ["fog", "shot-noise"], "severities": [3]}),
        ("perturb", EVALUATION_OPTIONS | {"steps": 1}),
    ],
)
def test_metrics_agree_with_the_cpu(name, settings):
    """A GPU evaluates its placements in batches of whole frames, and a CPU one by one in regions."""
    cpu, gpu = (getattr(flowsiege, name)(device=device, out=device, **settings) for device in ("cpu", "cuda"))
    assert cpu.rows
    for actual, expected in zip(gpu.rows, cpu.rows, strict=True):
        assert (actual.epe, actual.deviation) == pytest.approx(
            (expected.epe, expected.deviation), rel=5e-3, abs=1e-4
        )


PRECISION_SCRIPT = """
import os, sys, traceback
import torch
from torch import backends
from torch.backends import cudnn
from flowsiege._utils.devices import HAS_FP32_PRECISION, use_float32_precision

matmul = backends.cuda.matmul
NAMES = ["cudnn.allow_tf32", "matmul.allow_tf32", "torch.get_float32_matmul_precision()"]
if HAS_FP32_PRECISION:
    LEVELS = "backends", "cudnn", "cudnn.conv", "cudnn.rnn", "matmul", "backends.mkldnn.matmul"
    NAMES += [f"{level}.fp32_precision" for level in LEVELS]

def read_flag(name):
    try:
        return eval(name)
    except RuntimeError:
        return "raises"

def check_precision(setup, tf32):
    exec(setup)
    expected = [read_flag(name) for name in NAMES]
    with use_float32_precision(torch.device("cuda"), tf32=tf32):
        if HAS_FP32_PRECISION:
            assert [level.fp32_precision == "tf32" for level in (cudnn.conv, matmul)] == [tf32, tf32]
        if "fp32_precision" not in setup:
            assert [cudnn.allow_tf32, matmul.allow_tf32] == [tf32, tf32]
    assert [read_flag(name) for name in NAMES] == expected
    if setup.startswith("backends.fp32_precision"):  # inherited values stay inherited
        backends.fp32_precision = "none"
        assert (cudnn.fp32_precision, matmul.fp32_precision) == ("none", "none")

# Some states cannot be reset, so each case runs in a child process.
for setup in sys.argv[1:]:
    for tf32 in False, True:
        if os.fork() == 0:
            try:
                check_precision(setup, tf32)
            except Exception:
                print(setup, tf32, traceback.format_exc(), flush=True)
            os._exit(0)
        os.wait()
"""


def test_precision_is_set_and_restored_under_both_apis():
    setups = [
        "pass",
        "cudnn.allow_tf32 = False",
        "matmul.allow_tf32 = True",
        "torch.set_float32_matmul_precision('medium')",
    ]
    if HAS_FP32_PRECISION:
        for level in "backends", "cudnn", "cudnn.conv", "matmul":
            setups += [f"{level}.fp32_precision = '{value}'" for value in ("ieee", "tf32")]
    command = [sys.executable, "-c", PRECISION_SCRIPT, *setups]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == ""
