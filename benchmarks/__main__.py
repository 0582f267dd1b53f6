"""`python -m benchmarks [SECTION ...]` prints Markdown tables. Run nothing else beside it."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import flowsiege
from benchmarks import cases
from benchmarks.commands import CALLS, INPUTS, time_command, time_function
from benchmarks.measure import measure_median_seconds, measure_unit_seconds, run_in_subprocess
from benchmarks.tables import print_header, print_row
from flowsiege._utils.devices import select_device
from flowsiege.datasets.transforms import center_crop
from flowsiege.models.registry import NETWORKS

DEFAULT_SIZE = (320, 512)
# network, defense, steps, the published code's units, the target
PATCH_STEPS = [
    ("flownetc", "none", 160, 15.7, 1.3),
    ("flownetc", "lgs", 120, 16.9, 2.0),
    ("flownetc", "ilp", 120, 18.9, 2.3),
    ("spynet", "none", 48, 7.5, 3.0),
    ("raft-small", "none", 48, 7.1, 2.8),
    ("raft", "none", 32, 21.1, 8.4),
]
OTHER_SIZES = [
    ("flownetc", (192, 704), 24, 64),
    ("flownetc", (437, 1021), 153, 24),
    ("raft-small", (203, 331), 77, 24),
]


def report_patches(_):
    print_header(
        "Patch step, 50 px on 320x512", "Units", "Target", "Published / ours", "Plain dense", "Peak GB"
    )
    for model, defense, steps, published, target in PATCH_STEPS:
        unit = measure_unit_seconds(*DEFAULT_SIZE)
        seconds, peak = run_in_subprocess(cases.time_patch_step, model, defense, DEFAULT_SIZE, 50, steps)
        dense, _ = run_in_subprocess(cases.time_dense_step, model, defense, DEFAULT_SIZE, 50)
        print_row(
            f"{model}, {defense}", seconds / unit, target, published * unit / seconds, dense / unit, peak
        )


def report_profiles(_):
    print_header("Patch step", "Costliest operators")
    for model, defense, *_ in PATCH_STEPS[1:5]:
        fractions = run_in_subprocess(cases.profile_patch_step, model, defense, DEFAULT_SIZE)[0]
        print_row(f"{model}, {defense}", ", ".join(f"{name} {fraction:.0%}" for name, fraction in fractions))


def report_sizes(_):
    print_header("Patch step", "Frames", "Patch", "Units", "Plain dense", "Peak GB")
    for model, size, patch_size, steps in OTHER_SIZES:
        unit = measure_unit_seconds(*size)
        seconds, peak = run_in_subprocess(cases.time_patch_step, model, "none", size, patch_size, steps)
        dense, _ = run_in_subprocess(cases.time_dense_step, model, "none", size, patch_size)
        print_row(model, "{}x{}".format(*size), patch_size, seconds / unit, dense / unit, peak)


def report_peers(options):
    if not options.peers.exists():
        print(f"\nNo peers: {options.peers} does not exist.")
        return
    found = json.loads(subprocess.check_output([options.peers, "-m", "benchmarks.peers"]).splitlines()[-1])
    print_header("Patch step in units", *found)
    for model in found["ptlflow"]:
        print_row(model, *(times.get(model, "") for times in found.values()))


def report_locate(_):
    print_header("Location map, FlowNetC, 102 px on 384x1280", "Units", "Target", "Peak GB")
    unit = measure_unit_seconds(384, 1280)
    seconds, peak = run_in_subprocess(cases.time_map_position, 25)
    print_row("one of 576 positions", seconds / unit, 0.45, peak)


def report_defenses(options):
    size = 320, 1216
    pairs = [cases.create_scene(size, number)[:2] for number in range(3)]
    if options.data:
        data = flowsiege.open_data(options.data)
        pairs = [
            (p.frame1, p.frame2) for p in (center_crop(data.read(n), size) for n in range(min(4, len(data))))
        ]
    print_header("A pair of 320x1216, forward and backward", "Units", "Target", "Peak GB")
    for name, target in ("lgs", 0.06), ("ilp", 0.25):
        unit = measure_unit_seconds(*size)
        seconds, peak = run_in_subprocess(
            cases.time_defense, name, [torch.cat(pair).numpy() for pair in pairs]
        )
        print_row(name, seconds / unit, target, peak)


def report_scaling(_):
    print_header("Work", "Seconds", "Peak GB")
    for count in 8, 80:
        print_row(f"evaluate a patch on {count} pairs", *run_in_subprocess(cases.time_evaluation, count))
    for gradient in False, True:
        (seconds, _), peak = run_in_subprocess(cases.time_pass, "raft", (1080, 1920), gradient)
        print_row(f"RAFT on 1080x1920, flow{' and gradient' * gradient}", seconds, peak)
    command = [Path(sys.executable).with_name("flowsiege"), "--help"]
    print_row("flowsiege --help", measure_median_seconds(lambda: subprocess.check_output(command), 5), "")


def report_networks(_):
    small, large = (192, 320), (768, 1280)
    print_header("One pass, in units", "192x320", "768x1280", "Bytes per pixel", "Peak GB")
    units = measure_unit_seconds(*small), measure_unit_seconds(*large)
    for model in NETWORKS:
        ((quick, _), _), ((slow, per_pixel), peak) = (
            run_in_subprocess(cases.time_pass, model, s, False) for s in (small, large)
        )
        print_row(model, quick / units[0], slow / units[1], round(per_pixel), peak)


def report_reading(_):
    shapes = (375, 1242), (2160, 3840)
    print_header("Reading, in ms", *("{}x{}".format(*size) for size in shapes))
    times = [run_in_subprocess(cases.time_readers, size)[0] for size in shapes]
    for kind in times[0]:
        print_row(kind, *(round(1000 * found[kind]) for found in times))


def report_whole_frames(_):
    print_header("I-FGSM on 256x640", "Step / bare forward and backward", "Target")
    for model, steps in ("flownetc-compact", 40), ("raft-small", 12):
        print_row(
            model,
            np.divide(*run_in_subprocess(cases.time_perturbation_step, model, (256, 640), steps)[0]),
            1.1,
        )
    print_header("Corruption of 375x1242, slowest severity", "ms", "Target")
    for name, seconds in run_in_subprocess(cases.time_corruptions, (375, 1242))[0].items():
        print_row(name, round(1000 * seconds), 300)


def report_training(_):
    print_header("Share of a training step", "Making the batch", "Target")
    for source, fraction in run_in_subprocess(cases.measure_batch_fractions)[0].items():
        print_row(source, fraction, 0.15)


def report_sweeps(_):
    print_header("Work", "Seconds", "Target")
    print_row("a sweep's overhead per job, of 12", run_in_subprocess(cases.time_sweep_overhead, 12)[0], 2)
    print_row("a report over 1,000 runs", run_in_subprocess(cases.time_report, 1000)[0], 30)


def report_guard(_):
    print_header("Forward pass on 320x1216", "Guarded / plain", "Target")
    for model in "flownetc-compact", "raft-small", "spynet":
        print_row(model, run_in_subprocess(cases.measure_guard_cost, model, (320, 1216))[0], 4)


def report_commands(options):
    print_header(
        "Seconds",
        *(f"{scale}: {column}" for scale in INPUTS for column in ("command", "Python", "network", "GB")),
    )
    for name in options.commands:
        cells = []
        for scale in INPUTS:
            (seconds, peak), _ = run_in_subprocess(time_command, name, scale)
            cells += [seconds, *run_in_subprocess(time_function, name, scale)[0], peak]
        print_row(name, *cells)


SECTIONS = {
    "patches": report_patches,
    "profiles": report_profiles,
    "sizes": report_sizes,
    "peers": report_peers,
    "locate": report_locate,
    "defenses": report_defenses,
    "scaling": report_scaling,
    "networks": report_networks,
    "reading": report_reading,
    "whole_frames": report_whole_frames,
    "training": report_training,
    "sweeps": report_sweeps,
    "guard": report_guard,
    "commands": report_commands,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--data", help="real frames for the defenses; default: generated scenes")
    parser.add_argument("--peers", type=Path, default=".venv-peers/bin/python", help="the peers' Python")
    parser.add_argument("--commands", nargs="+", choices=CALLS, default=CALLS, help="for that section")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {select_device(None)}, {torch.get_num_threads()} threads, ", end="")
    unit = measure_unit_seconds(*DEFAULT_SIZE)
    print(f"{torch.backends.cpu.get_cpu_capability()}; a unit at 320x512 is {unit:.3f} s")
    for name in options.sections or SECTIONS:
        SECTIONS[name](options)
