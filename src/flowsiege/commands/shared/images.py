"""The images that a report shows."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from flowsiege.backends.base import CachedForward
from flowsiege.backends.dispatch import cache_forward
from flowsiege.defenses.base import measure_change
from flowsiege.evaluation.conditions import Condition
from flowsiege.evaluation.evaluator import Evaluator
from flowsiege.io.color import compute_color_scale, render_flow
from flowsiege.io.images import encode_image, to_uint8
from flowsiege.io.patches import encode_patch
from flowsiege.runs.charts import Panel
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.record import Example
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.structures.threats import PATCH_THREATS, format_attack_key
from flowsiege.threat_models.base import concatenate_parameters, render_attack

MAX_IMAGE_SIDE = 960
MARK_COLOR = (1.0, 0.2, 0.1)


def store_image(run: RunDirectory, name: str, stem: str, image: np.ndarray) -> str:
    """Store an (H,W,3) `image` in `run` as `stem`.jpg, at a page's size. Return its artifact's `name`."""
    if (scale := MAX_IMAGE_SIDE / max(image.shape[:2])) < 1:
        size = [max(1, round(side * scale)) for side in image.shape[1::-1]]
        image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    run.write_artifact(name, f"pictures/{stem}.jpg", encode_image(image, ".jpg"))
    return name


def create_image_panel(run: RunDirectory, title: str, image: np.ndarray) -> Panel:
    """Store an (H,W,3) 8-bit `image` in `run`, and return its panel with a `title`."""
    stem = f"panel-{len(run.artifacts)}"
    return Panel(kind="picture", title=title, picture=store_image(run, stem, stem, image))


def create_patch_panel(run: RunDirectory, title: str, patch: Tensor) -> Panel:
    """Store a (4,h,w) `patch` in `run` without loss, and return its panel with a `title`."""
    stem = f"panel-{len(run.artifacts)}"
    run.write_artifact(stem, f"pictures/{stem}.png", encode_patch(patch))
    return Panel(kind="picture", title=title, picture=stem)


def render_heatmap(values: Tensor, scale: float) -> np.ndarray:
    """Return (H,W) `values` as an (H,W,3) image, from black at zero to yellow at `scale`."""
    levels = to_uint8(values.nan_to_num(0)[None] / max(scale, 1e-12))
    return cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB)


def store_example(
    run: RunDirectory, evaluator: Evaluator, conditions: Sequence[Condition], clean: Batch
) -> Example:
    """Store the frame, flow, deviation and marks of each condition, at its first evaluated draw.

    Args:
        run: Keeps the images, as the artifacts KIND/DEFENSE/ATTACK.
        evaluator: Gives the draws.
        conditions: A built-in threat model that comes first shows every attack, and others their last.
        clean: The pair to show.
    """
    flows: dict[tuple[str, str], tuple[Tensor, Tensor]] = {}

    scaled_keys = []

    def store_kind(kind: str, key: tuple[str, str], image: np.ndarray) -> None:
        store_image(run, f"{kind}/{key[0]}", f"{key[1]}-{kind}", image)

    for condition in conditions:
        target, cached = condition.target, cache_forward(condition.target.model, clean)
        for attack, slug, group_index, attacked in _render_attacks(evaluator, condition, cached):
            key = f"{target.label}/{attack}", f"{target.slug}-{slug}"
            frame = attacked.frame1
            flow = (
                cached.clean_flow if attack == "none" else cached(frame, attacked.frame2, attacked.footprint)
            )
            inputs = evaluator.objective.build_inputs(cached, attacked)
            flows[key] = flow[0].cpu(), ((flow - inputs.clean_flow) * inputs.mask)[0].cpu()
            if group_index == 0:
                scaled_keys.append(key)
            if target.defense and (marked := target.model.suspected(frame)) is not None:
                defended = target.defense.pair(frame, attacked.frame2)[0]
                # `suspected` sees one frame, so it misses what a defense derives from the other.
                marked = marked.maximum(measure_change(frame, defended))
                store_kind("marks", key, to_uint8(overlay_marks(frame, marked)[0]))
                frame = defended
            store_kind("frame", key, to_uint8(frame[0]))
    # A later threat model can be a hundred times as strong, and would leave all other images blank.
    flow_scale, deviation_scale = (
        compute_color_scale(*fields) for fields in zip(*map(flows.__getitem__, scaled_keys), strict=True)
    )
    for key, (flow, difference) in flows.items():
        store_kind("flow", key, render_flow(flow, flow_scale))
        if not key[0].endswith("/none"):
            store_kind("deviation", key, render_heatmap(torch.hypot(*difference), deviation_scale))
    return Example(id=clean.ids[0], flow_scale=flow_scale, deviation_scale=deviation_scale)


def _render_attacks(
    evaluator: Evaluator, condition: Condition, cached: CachedForward
) -> Iterator[tuple[str, str, int, AttackedBatch]]:
    """Yield each shown attack's key, a form of it for a file name, its group's index, and its frames."""
    clean = cached.clean
    yield "none", "none", 0, AttackedBatch(clean.frame1, clean.frame2)
    for index, group in enumerate(condition.groups):
        attacks, is_built_in = list(group.get_attacks(cached).items()), group.threat in PATCH_THREATS
        for name, threat_model in attacks if is_built_in and index == 0 else attacks[-1:]:
            parameters = concatenate_parameters(
                evaluator.sample_draws(threat_model, clean)[:1], clean.frame1.device
            )
            key = format_attack_key(name, group.threat)
            slug = key.replace("/", "-") if is_built_in else f"custom-{index}"
            yield key, slug, index, render_attack(threat_model, clean, parameters)


def overlay_marks(frames: Tensor, marked: Tensor) -> Tensor:
    """Return (B,3,H,W) `frames` in pale gray, with the (B,1,H,W) `marked` pixels in red."""
    gray = (0.35 + 0.6 * frames.mean(1, keepdim=True)).expand_as(frames)
    return torch.lerp(gray, frames.new_tensor(MARK_COLOR).view(3, 1, 1), marked)
