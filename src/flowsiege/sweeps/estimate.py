"""A rough duration for each job: its passes through the network, times one measured pass."""

import math
import time
from functools import cache
from statistics import fmean

import torch

from flowsiege.attacks.context import DEFAULT_CROP
from flowsiege.commands.shared.patch_plan import create_recipe, list_patch_threats
from flowsiege.commands.shared.setup import split_weights
from flowsiege.commands.train.stages import resolve_stages
from flowsiege.config import studies
from flowsiege.config.attacks import AuditConfig, PatchTrainingConfig
from flowsiege.config.fields import parse_size
from flowsiege.config.perturbations import CorruptConfig, PerturbConfig
from flowsiege.config.training import TrainConfig
from flowsiege.defenses.base import Preprocessing
from flowsiege.evaluation.position_search import SEARCH_FRACTION, compute_grid_shape
from flowsiege.models.loading import create_untrained_model
from flowsiege.structures.threats import RANDOM_POSE
from flowsiege.sweeps.planning import PlannedCell

TIMED_FRAME_SIZE = (256, 512)
REPORT_SECONDS = 2
PATTERNS_PER_STUDY = 6
DEFENSE_SLOWDOWN = 1.5
# In forward passes of the whole frame.
ATTACK_STEP_COST = 2.2
TRAINING_STEP_COST = 3.5
PLACEMENT_COST = 0.9


def estimate_seconds(cell: PlannedCell, device: torch.device) -> float:
    """Return the approximate duration of the job of `cell` on `device`."""
    config = cell.config
    models = config.models if isinstance(config, studies.TransferConfig) else [config.model]
    pass_count = len(cell.data.evaluation_set) * _count_passes_per_pair(cell)
    pixel_count = math.prod(cell.data.frame_size) * pass_count + _count_training_pixels(cell)
    slowdown = 1 if config.list_defenses() == ["none"] else DEFENSE_SLOWDOWN
    seconds_per_pixel = sum(_measure_seconds_per_pixel(split_weights(model)[0], device) for model in models)
    return REPORT_SECONDS + pixel_count * slowdown * seconds_per_pixel


@cache
@torch.no_grad()
def _measure_seconds_per_pixel(name: str, device: torch.device) -> float:
    network = create_untrained_model(name).eval().requires_grad_(False).to(device)
    frames = torch.rand(2, 1, 3, *TIMED_FRAME_SIZE)
    for _ in range(2):  # the first pass is a warm-up
        start_time = time.perf_counter()
        network.compute_flow(*frames.to(device)).cpu()
    return (time.perf_counter() - start_time) / math.prod(TIMED_FRAME_SIZE)


def _count_passes_per_pair(cell: PlannedCell) -> float:
    config = cell.config
    pose_passes = PLACEMENT_COST * getattr(config, "placements", 1) if any(cell.patch_size) else 0
    grid_shape = compute_grid_shape(cell.data.frame_size, cell.patch_size, getattr(config, "stride", 50))
    grid_passes = PLACEMENT_COST * math.prod(grid_shape)
    match config:
        case AuditConfig():
            return (1 + len(config.defenses)) * (
                1 + 4 * pose_passes + SEARCH_FRACTION * grid_passes + 4 * (len(config.threats) - 1)
            )
        case studies.LocateConfig():
            return grid_passes * (SEARCH_FRACTION + (SEARCH_FRACTION if config.search else 1))
        case studies.PatternsConfig():
            searched_fraction = 1 if config.whole_grid else SEARCH_FRACTION
            return grid_passes * PATTERNS_PER_STUDY * len(config.studies) * searched_fraction
        case studies.TuneConfig():
            return len(config.thresholds) * len(config.strengths) * (1 + 2 * pose_passes)
        case studies.TransferConfig():
            return 1 + pose_passes * (1 + len(config.models))
        case studies.InspectConfig():
            return 10 * pose_passes
        case PerturbConfig():
            step_count = {"universal": 0, "pcfa": 11}.get(config.attack, 1) * (config.steps or 0)
            return 1 + max(1, len(config.epsilon)) * (4 + ATTACK_STEP_COST * step_count)
        case CorruptConfig():
            return 1 + 2 * len(config.corruptions) * len(config.severities)
        case TrainConfig():
            return 12 + (4 * ATTACK_STEP_COST * config.scoring_steps if config.attack else 0)
    return 1 + 2 * pose_passes  # the clean pair, a noise control and a patch


def _count_training_pixels(cell: PlannedCell) -> float:
    config = cell.config
    if isinstance(config, TrainConfig):
        step_cost = TRAINING_STEP_COST
        if config.attack:
            step_cost = 2 * TRAINING_STEP_COST + ATTACK_STEP_COST * config.attack_steps
        return step_cost * sum(
            stage.steps * stage.batch_size * math.prod(parse_size(stage.crop))
            for stage in resolve_stages(config)
        )
    if not cell.data.training_sets:
        return 0
    if isinstance(config, PerturbConfig):
        return ATTACK_STEP_COST * (config.steps or 0) * len(config.epsilon) * math.prod(cell.data.frame_size)
    assert isinstance(config, PatchTrainingConfig)
    crop = parse_size(config.train_crop) if config.train_crop else DEFAULT_CROP
    threats = list_patch_threats(config) or [RANDOM_POSE]
    pixel_count = fmean(
        math.prod(crop if threat == RANDOM_POSE else cell.data.frame_size) for threat in threats
    )
    if getattr(config, "per_pair", False):
        pixel_count = len(cell.data.evaluation_set) * math.prod(cell.data.frame_size)
    step_count = sum(
        create_recipe(config, None if defense == "none" else Preprocessing()).steps
        for defense in config.list_defenses()
    )
    return ATTACK_STEP_COST * step_count * config.batch_size * pixel_count
