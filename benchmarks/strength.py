"""`python -m benchmarks.strength SECTION ...`: how strong attacks and defenses are on real frames.

The sections that compare recipes keep their runs in runs/, and resume after an interruption.
"""

import argparse
import sys
from functools import partial
from itertools import product
from math import ceil
from pathlib import Path
from statistics import fmean

import torch

import flowsiege
from benchmarks.baselines import train_with_adam, train_with_badpart
from benchmarks.tables import print_header, print_row
from flowsiege import attacks
from flowsiege.attacks.context import get_device
from flowsiege.backends import cache_forward
from flowsiege.commands.shared.data import open_training_and_evaluation_sets
from flowsiege.config.attacks import PatchConfig
from flowsiege.config.fields import parse_size
from flowsiege.datasets.sampling import RandomCropSampler
from flowsiege.defenses.registry import load_defense
from flowsiege.evaluation.controls import create_noise_patch
from flowsiege.evaluation.evaluator import Evaluator
from flowsiege.io.patches import read_patch
from flowsiege.structures.threats import FixedPose, PlacedPatch
from flowsiege.threat_models import PatchPlacement, PatchThreatModel

DEFENSES = "none", "lgs", "ilp"
# The search of Scheurer et al.: update and rate, each with and without the tanh variable.
SEARCH = list(
    product([("clipped", 10), ("clipped", 100), *(("sign", r) for r in (0.01, 0.1, 1))], ("clip", "tanh"))
)


PLAIN, DEEP = "flownetc-compact", "robust-flownetc-compact"
PATCH_SIZE = 100
CROP = "320x1216"
SHIFTS = {"fixed-pose": (0, 0), "moving": (0, 40)}


def get_evaluation_options(options):
    return {"data": options.data, "crop": CROP, "placements": options.placements, "quiet": True}


def run_patch(options, seed, model=PLAIN, **settings):
    defaults = {"size": PATCH_SIZE, "train_data": options.train_data, "train_crop": options.train_crop}
    result = flowsiege.patch(model, seed=seed, **get_evaluation_options(options) | defaults | settings)
    for warning in result.warnings:
        if not warning.startswith("KITTI"):  # those on the data are the same in every run
            print(f"{result.folder}: {warning}", file=sys.stderr)
    return result


def run_seeds(options, model=PLAIN, **settings):
    return [run_patch(options, seed, model, **settings) for seed in range(options.seeds)]


def compute_mean_deviation(runs):
    return fmean(run.rows[-1].deviation for run in runs)


def compute_noise_deviation(runs):
    return fmean(run.rows[1].deviation for run in runs)


def format_deviations(runs):
    return _format_with_range([compute_mean_deviation([run]) for run in runs])


def _format_with_range(values, form=".2f"):
    return f"{fmean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def report_encoders(options):
    print_header("Encoder", "Receptive field", "Clean error", "Noise", "Patch", "By seed")
    for text in options.encoders:
        name, _, weights = text.partition("@")
        runs = run_seeds(options, name, weights=weights or None, steps=options.steps)
        field = flowsiege.load_model(name, weights).receptive_field
        seeds = [f"{compute_mean_deviation([run]):.2f}" for run in runs]
        print_row(
            name,
            field,
            runs[0].rows[0].epe,
            compute_noise_deviation(runs),
            compute_mean_deviation(runs),
            ", ".join(seeds),
        )


def report_recipes(options):
    _compare_with_thesis_recipe(options, options.steps)


def report_long_runs(options):
    _compare_with_thesis_recipe(options, 10_000)


def _compare_with_thesis_recipe(options, steps):
    print_header("Defense", "Noise", f"thesis, {steps:,} steps", f"auto, {options.steps:,} steps", "Ratio")
    for defense in options.defenses:
        thesis = run_seeds(options, defense=defense, recipe="thesis", steps=steps)
        auto = run_seeds(options, defense=defense, recipe="auto", steps=options.steps)
        print_row(
            defense,
            compute_noise_deviation(auto),
            format_deviations(thesis),
            format_deviations(auto),
            compute_mean_deviation(auto) / compute_mean_deviation(thesis),
        )


def report_search(options):
    print_header(f"At {options.steps} steps in all", "Noise", "Best of ten settings", "auto")
    for defense in options.defenses:
        best = [_select_best_of_ten(options, defense, seed) for seed in range(options.seeds)]
        auto = run_seeds(options, defense=defense, recipe="auto", steps=options.steps)
        print_row(defense, compute_noise_deviation(auto), format_deviations(best), format_deviations(auto))


def _select_best_of_ten(options, defense, seed):
    """The choice is free, and sees the evaluated pairs: both favor the search."""
    settings = {"recipe": "thesis", "steps": options.steps // 10, "placements": ceil(options.placements / 3)}
    settings["clip"] = 1  # that of Lis 2022 would keep so short a run nearly black
    found = (
        run_patch(options, seed, defense=defense, update=update, rate=rate, variable=variable, **settings)
        for (update, rate), variable in SEARCH
    )
    best = max(found, key=lambda result: result.rows[-1].deviation).folder / "patch.png"
    return flowsiege.evaluate(
        PLAIN, defense=defense, patch=best, seed=seed, **get_evaluation_options(options)
    )


def open_pairs(options, crop):
    """Return the training set and the evaluation set."""
    config = PatchConfig(data=options.data, train_data=options.train_data, crop=crop, quiet=True)
    return open_training_and_evaluation_sets(config, None)


@torch.no_grad()
def evaluate_patches(model, dataset, patches, placements, seed):
    """Return the mean deviation of each `PlacedPatch` in `patches`, and first that of noise."""
    evaluator, device = Evaluator(seed=seed, draw_count=placements, is_brief=True), get_device(model, dataset)
    noise = patches[0]._replace(patch=create_noise_patch(patches[0].patch, seed))
    threat_models = [
        PatchThreatModel(patch[None], placement=PatchPlacement().fix_pose(pose)).to(device)
        for patch, pose in (noise, *patches)
    ]
    deviations = [[] for _ in threat_models]
    for clean in dataset.stream_pairs(0):
        cached = cache_forward(model, clean.to(device))
        for values, threat_model in zip(deviations, threat_models, strict=True):
            values += [item.values["deviation"] for item in evaluator.measure_attack(cached, threat_model)]
    return [fmean(values) for values in deviations]


def compare_at_pose(options, defense, pose, recipe, train_baseline):
    """Return the deviations of noise, the baseline and `recipe` for each seed, at equal passes."""
    network = flowsiege.load_model(options.model, options.weights, device="auto")
    model = network if defense == "none" else flowsiege.Defended(network, load_defense(defense))
    training_set, evaluation_set = open_pairs(options, options.crop)
    crop, device, rows = parse_size(options.crop), get_device(model, training_set), []
    steps = options.steps // 2 if recipe == "blind" else options.steps  # its step has two passes
    for seed in range(options.seeds):
        sampler = RandomCropSampler(training_set, crop, seed=seed, is_centered=True)
        baseline = train_baseline(model, sampler, PATCH_SIZE, pose, options.steps, device)
        settings = {"position": pose.position, "shift": pose.shift if any(pose.shift) else None}
        result = attacks.train_patch(
            model, training_set, steps=steps, recipe=recipe, crop=crop, seed=seed, **settings
        )
        patches = [PlacedPatch(patch, pose) for patch in (baseline, result.patch)]
        rows.append(evaluate_patches(model, evaluation_set, patches, 1, seed))
    return list(zip(*rows, strict=True))


def report_baseline(options, recipe, title, train_baseline):
    print_header(options.model, "Threat model", "Noise", title, recipe, "Ratio")
    for defense, threat in product(options.defenses, options.threats):
        pose = FixedPose(tuple(options.position), SHIFTS[threat])
        noise, baseline, ours = compare_at_pose(options, defense, pose, recipe, train_baseline)
        print_row(
            defense,
            threat,
            fmean(noise),
            *map(_format_with_range, (baseline, ours)),
            fmean(ours) / fmean(baseline),
        )


def report_published(options):
    """The patches of Scheurer et al. for `--model`, at the random poses of each seed."""
    model = flowsiege.load_model(options.model, options.weights, device="auto")
    prefix = "SpyNet" if options.model.startswith("spynet") else "RAFT"
    published = [PlacedPatch(read_patch(options.patches / f"{prefix}_{name}.png")) for name in DEFENSES]
    training_set, evaluation_set = open_pairs(options, CROP)
    crop = options.train_crop and parse_size(options.train_crop)
    print_header(options.model, "Noise", "Published: none", "lgs", "ilp", "auto")
    for seed in range(options.seeds):
        result = attacks.train_patch(model, training_set, steps=options.steps, crop=crop, seed=seed)
        patches = [*published, PlacedPatch(result.patch)]
        print_row(f"seed {seed}", *evaluate_patches(model, evaluation_set, patches, options.placements, seed))


SECTIONS = {
    "encoders": report_encoders,
    "recipes": report_recipes,
    "search": report_search,
    "long_runs": report_long_runs,
    "adam": partial(report_baseline, recipe="auto", title="Plain Adam", train_baseline=train_with_adam),
    "badpart": partial(report_baseline, recipe="blind", title="BadPart", train_baseline=train_with_badpart),
    "published": report_published,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--data", required=True, help="KITTI 2015")
    parser.add_argument("--train-data", required=True, help="the unlabeled pairs of KITTI 2015")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--placements", type=int, default=4)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--defenses", nargs="*", default=DEFENSES)
    parser.add_argument("--encoders", nargs="+", default=[PLAIN, DEEP])
    parser.add_argument("--train-crop")
    parser.add_argument("--model", default=PLAIN, help="for adam, badpart and published")
    parser.add_argument("--weights")
    parser.add_argument(
        "--threats", nargs="+", choices=SHIFTS, default=list(SHIFTS), help="for adam and badpart"
    )
    parser.add_argument("--crop", default="256x640", help="likewise")
    parser.add_argument("--position", nargs=2, type=int, default=(80, 270), help="likewise")
    parser.add_argument("--patches", type=Path, help="the directory of the patches of Scheurer et al.")
    options = parser.parse_args()
    if "published" in options.sections and not options.patches:
        parser.error("published needs --patches")
    for section in options.sections:
        SECTIONS[section](options)
