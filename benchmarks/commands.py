"""Every command and its Python function, on frames of sizes that nothing was tuned for."""

import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import psutil
import torch

import flowsiege
from flowsiege._utils.seeding import create_generator
from flowsiege.datasets.scenes import generate_scene
from flowsiege.io.images import to_tensor, write_image
from flowsiege.models.flownetc import FlowNetC

SAMPLING_INTERVAL_SECONDS = 0.005
NETWORK_CODE = [
    function.__code__
    for function in (FlowNetC.estimate_from_normalized, torch.autograd.grad, torch.autograd.backward)
]
# The frames' size, and the number of evaluated pairs.
INPUTS = {"small": ((150, 250), 1), "large": ((600, 1070), 3)}
PATCH = {"size": 60, "steps": 40, "placements": 2}
# Leading arguments and options. Those without arguments also get the frames as --data.
CALLS = {
    "audit": ((), PATCH | {"defenses": ["lgs"], "threats": ["random-pose"], "skip_worst": True}),
    "patch": ((), PATCH),
    "evaluate": ((), {"patch": "patch.png"}),
    "locate": ((), {"patch": "patch.png", "stride": 160}),
    "patterns": ((), {"studies": ["shape"], "size": 60, "stride": 300}),
    "transfer": ((), PATCH | {"models": ["flownetc-compact", "robust-flownetc-compact"]}),
    "tune": ((), {"patch": "patch.png", "thresholds": [0.1, 0.3], "strengths": [3, 15]}),
    "inspect": ((), {"patch": "patch.png"}),
    "perturb": ((), {"steps": 4}),
    "corrupt": ((), {"corruptions": ["fog", "shot-noise", "glass-blur"], "severities": [3]}),
    "train": ((), {"steps": 10, "validate_every": 10, "data": None}),
    "sweep": (("sweep.toml",), {}),
    "reproduce": (("thesis-table-4.1",), {"quick": True}),
    "report": (("stored",), {}),
    "flow": (("frames",), {"out": "flows", "format": "flo"}),
    "defend": (("frames/0.png",), {"defense": "ilp", "out": "defended.png"}),
    "export": (("patch.png",), {"width": "20cm", "out": "patch.pdf"}),
    "list": ((), {}),
}


def _write_inputs(name, scale):
    """Write the inputs, and return the call's arguments and options."""
    (size, pairs), (arguments, options) = INPUTS[scale], CALLS[name]
    image = generate_scene(create_generator("commands"), *size)[0]
    for number in range(2 * pairs + 2):
        write_image(Path(f"frames/{number}.png"), to_tensor(np.roll(image, 3 * number, 1)))
    write_image(Path("patch.png"), torch.rand(3, 60, 60))
    Path("sweep.toml").write_text(
        f'command = "evaluate"\ndata = "frames"\nlimit = {pairs}\ngrid.defense = ["none", "lgs"]'
    )
    if name == "report":
        for seed in range(pairs):
            flowsiege.evaluate(crop="64x64", limit=1, seed=seed, out=f"stored/{seed}", quiet=True)
    if not arguments and name != "list":
        options = {"data": "frames", "limit": pairs} | options
    if name == "train":
        options |= {"train_crop": "{}x{}".format(*(side // 128 * 64 + 64 for side in size))}
    return arguments, {key: value for key, value in options.items() if value is not None}


def time_command(name, scale):
    """Return the seconds, and the peak memory of all its processes in GB."""
    arguments, options = _write_inputs(name, scale)
    command = [sys.executable, "-m", "flowsiege", name, *arguments]
    for key, value in options.items():
        command.append(f"--{key.replace('_', '-')}")
        if value is not True:
            command += map(str, value if isinstance(value, list) else [value])
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children(recursive=True))))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.05)
    assert process.returncode == 0, command
    return time.perf_counter() - started, peak / 1e9


def time_function(name, scale):
    """Return the seconds, and those of them in the network's forward and backward passes.

    The second is sampled: a timer signal attributes the time since the last one to the present call stack.
    """
    arguments, options = _write_inputs(name, scale)
    function = getattr(flowsiege, name)
    network_seconds = 0.0

    def sample_stack(_, frame):
        nonlocal network_seconds, last_sample
        now = time.perf_counter()
        if any(caller.f_code in NETWORK_CODE for caller, _ in traceback.walk_stack(frame)):
            network_seconds += now - last_sample
        last_sample = now
        signal.setitimer(signal.ITIMER_REAL, SAMPLING_INTERVAL_SECONDS)

    previous_handler = signal.signal(signal.SIGALRM, sample_stack)
    started = last_sample = time.perf_counter()
    signal.setitimer(signal.ITIMER_REAL, SAMPLING_INTERVAL_SECONDS)
    try:
        function(*arguments, **options)
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    return time.perf_counter() - started, network_seconds
