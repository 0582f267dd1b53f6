"""Loading the options that are tensors: patches, shapes, masks, regions and target flows."""

import re
from collections.abc import Callable
from dataclasses import astuple
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast, get_args

import cv2
import torch
import torch.nn.functional as F
from torch import Tensor

from flowsiege.attacks.objective import Target
from flowsiege.attacks.patterns import create_pattern, is_pattern
from flowsiege.attacks.recipes import DEFAULT_SIZES
from flowsiege.attacks.targets import create_text_flow
from flowsiege.config.attacks import PatchTrainingConfig
from flowsiege.config.evaluation import NetworkConfig
from flowsiege.config.fields import parse_size
from flowsiege.config.perturbations import PerturbConfig
from flowsiege.datasets.pairs import create_batch
from flowsiege.datasets.transforms import center_crop, resize_batch
from flowsiege.errors import InputError
from flowsiege.evaluation.setup import Components
from flowsiege.io.flows import FORMATS, read_flow
from flowsiege.io.images import IMAGE_SUFFIXES, decode_image, to_tensor
from flowsiege.io.patches import add_disc_alpha, read_patch, read_pose, round_to_8_bits
from flowsiege.io.training_records import attach_training_record, get_training_record
from flowsiege.runs.cache_key import hash_json
from flowsiege.runs.identity.tensors import hash_patch, hash_tensor
from flowsiege.structures.batch import Batch, check_frames
from flowsiege.transforms.shapes import Area, Shape, create_alpha


def load_tensor_options(config: NetworkConfig, device: torch.device) -> Components:
    """Return the tensors that `config` names or holds, on `device`, with their hashes."""
    options, hashes = vars(config), dict[str, str]()
    mask, region = (_load_area(options.get(name), name) for name in ("mask", "region"))
    target, target_flow = _load_target(options.get("target"), config)
    alpha = _load_alpha(config) if isinstance(config, PatchTrainingConfig) else None
    custom_alpha = None if options.get("shape") is None else alpha
    for name, value in ("mask", mask), ("region", region), ("target", target_flow), ("shape", custom_alpha):
        if isinstance(value, Tensor):
            hashes[f"{name}_sha256"] = hash_tensor(value)
    patch = None
    pose = None
    if options.get("patch") is not None:
        loaded = load_patch(options["patch"])
        patch = attach_training_record(round_to_8_bits(loaded).to(device), get_training_record(loaded))
        hashes["patch_sha256"] = hash_patch(patch)
        if isinstance(options["patch"], str | Path) and Path(options["patch"]).expanduser().is_file():
            pose = read_pose(options["patch"])
        if pose is not None:
            hashes["patch_sha256"] = hash_json([hashes["patch_sha256"], astuple(pose)])
    return Components(
        target=target, mask=mask, region=region, alpha=alpha, patch=patch, pose=pose, hashes=hashes
    )


def load_patch(patch: str | Path | Tensor) -> Tensor:
    """Return the (4,h,w) `patch` that a file, a pattern or a (3 or 4,h,w) tensor in [0,1] gives."""
    if isinstance(patch, str) and is_pattern(patch) and not Path(patch).is_file():
        return create_pattern(patch)
    if isinstance(patch, str | Path):
        return read_patch(patch)
    if not isinstance(patch, Tensor):
        raise InputError(f"A patch must be a file, a pattern or a torch tensor, not {type(patch).__name__}.")
    if patch.ndim != 3 or len(patch) not in (3, 4):
        raise InputError(f"A patch must have shape (3,h,w) or (4,h,w), not {tuple(patch.shape)}.")
    check_frames(patch[None, :3], patch[None, -3:])
    return patch.float() if len(patch) == 4 else add_disc_alpha(patch.float())


def _read_coverage(path: str, name: str) -> Tensor:
    """Return (H,W) in [0,1]: an image's alpha, if it varies, and otherwise its brightest channel."""
    file = Path(path).expanduser()
    if file.suffix.lower() not in IMAGE_SUFFIXES:
        forms = "disc, rectangle" if name == "shape" else "TOP,LEFT,BOTTOM,RIGHT in pixels"
        raise InputError(f"Bad {name} '{path}': give {forms}, or an image file.")
    image = to_tensor(decode_image(file, cv2.IMREAD_UNCHANGED))
    return image[3] if len(image) == 4 and image[3].min() < 1 else image[:3].amax(0)


def _load_area(area: Any, name: str) -> Area | None:
    if area is None:
        return None
    if isinstance(area, str):
        if re.fullmatch(r"\s*-?\d+(\s*[,\s]\s*-?\d+){3}\s*", area):
            top, left, bottom, right = map(int, re.findall(r"-?\d+", area))
            return top, left, bottom, right
        coverage = _read_coverage(area, name)
        # A label image has small integers; the halo that JPEG leaves around a white shape is not inside.
        area = coverage > (0.5 * coverage.max() if area.lower().endswith((".jpg", ".jpeg")) else 0)
    mask = torch.as_tensor(area).detach().cpu().bool().squeeze()
    if mask.ndim != 2 or not mask.any():
        raise InputError(f"{name} must be an (H,W) mask with a nonzero pixel, got shape {tuple(mask.shape)}.")
    return mask


def _load_alpha(config: PatchTrainingConfig) -> Tensor:
    size, shape = (
        parse_size(config.size) if isinstance(config.size, str) else config.size,
        vars(config)["shape"],
    )
    if shape is None or (isinstance(shape, str) and shape in get_args(Shape)):
        return create_alpha(size or DEFAULT_SIZES[config.recipe], cast(Shape | None, shape))
    alpha = create_alpha(
        0, _read_coverage(shape, "shape") if isinstance(shape, str) else torch.as_tensor(shape)
    )
    if isinstance(size, int):
        height, width = (max(1, round(side * size / max(alpha.shape[1:]))) for side in alpha.shape[1:])
        size = height, width
    return round_to_8_bits(F.interpolate(alpha[None], size, mode="area")[0] if size else alpha)


def _load_target(target: Any, config: NetworkConfig) -> tuple[Target | None, Tensor | None]:
    """Return the target, and the (2,H,W) flow that it was given as, if any."""
    if target is None or (isinstance(target, str) and target == "next" and isinstance(config, PerturbConfig)):
        return None, None
    if not isinstance(target, str):
        flow = torch.as_tensor(target).detach().cpu().float()
        flow = flow[0] if flow.ndim == 4 and len(flow) == 1 else flow
        if flow.ndim != 3 or len(flow) != 2 or not flow.isfinite().all(0).any():
            raise InputError(
                f"target must be flow of shape (2,H,W) with a finite pixel, got {tuple(flow.shape)}."
            )
        flow = torch.where(flow.isfinite().all(0), flow, torch.nan)
    elif target in ("zero", "negated"):
        return cast(Target, target), None
    elif target.startswith("text:"):
        create_text_flow(target[5:], (64, 64))  # raises for bad text before the run
        return _cache_by_size(partial(create_text_flow, target[5:])), None
    elif Path(target).suffix.lower() in FORMATS:
        flow = read_flow(Path(target).expanduser())
        if flow.isnan().all():
            raise InputError(f"{target} holds no valid pixel to aim at.")
    else:
        names = "zero, negated, next" if isinstance(config, PerturbConfig) else "zero, negated"
        raise InputError(f"Unknown target '{target}'. Give {names}, text:WORDS or a flow file.")
    return _cache_by_size(partial(_fit_flow, flow, config.crop_size)), flow


def _fit_flow(flow: Tensor, crop: tuple[int, int] | None, size: tuple[int, int]) -> Tensor:
    """Crop and resize (2,H,W) `flow` as the frames were, unless it has their `size` already."""
    blank = flow.new_zeros(3, *flow.shape[1:])
    batch = create_batch("target", blank, blank, flow)
    if crop and batch.size != size and batch.size[0] >= crop[0] and batch.size[1] >= crop[1]:
        batch = center_crop(batch, crop)
    return convert_to_target(resize_batch(batch, size))


def convert_to_target(batch: Batch) -> Tensor:
    """Return the (B,2,H,W) ground truth of `batch`, with NaN where it is unknown."""
    ground_truth, valid = batch.labels
    return torch.where(valid[:, None], ground_truth, torch.nan)


def _cache_by_size(create_flow: Callable[[tuple[int, int]], Tensor]) -> Callable[[Batch], Tensor]:
    create_on_device = lru_cache(4)(lambda size, device: create_flow(size).to(device))
    return lambda clean: create_on_device(clean.size, clean.frame1.device)
