"""The unit of time, and measuring one case in a process of its own."""

import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

import flowsiege


def measure_median_seconds(work, repeats=3):
    """Time `work` after one call to warm up."""
    work()
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


@cache
def _list_flownetc_convolutions():
    """Return each call of a layer of 64 or more outputs, as a plain module and its input at 64x64."""
    network, calls = flowsiege.load_model("flownetc", "random"), []

    def record_call(layer, inputs):
        kind = nn.ConvTranspose2d if layer.transposed else nn.Conv2d
        plain = kind(layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride, layer.padding)
        calls.append((plain, inputs[0].shape))

    for layer in network.modules():
        if getattr(layer, "out_channels", 0) >= 64:
            layer.register_forward_pre_hook(record_call)
    network(torch.rand(1, 3, 64, 64), torch.rand(1, 3, 64, 64))
    return calls


@torch.no_grad()
def measure_unit_seconds(height, width):
    """One unit: plain PyTorch's time on the CPU for the convolutions of one FlowNetC pass at this size."""
    work = [
        (layer, torch.rand(1, channels, rows * height // 64, columns * width // 64))
        for layer, (_, channels, rows, columns) in _list_flownetc_convolutions()
    ]

    def run_layers():
        for layer, features in work:
            layer(features)

    return measure_median_seconds(run_layers, 5 if height * width < 3e5 else 3)


def read_peak_bytes():
    """Linux's high-water mark, which unlike `getrusage` is not inherited from the parent."""
    status = Path("/proc/self/status")
    return (
        1024 * int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1]) if status.exists() else float("nan")
    )


def _run_with_peak(case, arguments):
    with TemporaryDirectory() as directory, chdir(directory):
        return case(*arguments), read_peak_bytes() / 1e9


def run_in_subprocess(case, *arguments):
    """Return what a case returns and its peak memory in GB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run_with_peak, case, arguments).result()
