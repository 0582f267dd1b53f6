"""The commands that keep no run directory: the flow of one pair, and one defended frame."""

from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from flowsiege._utils.plugins import describe_exception
from flowsiege._utils.progress import log_message
from flowsiege.config.evaluation import FlowConfig
from flowsiege.datasets.pairs import FilePair
from flowsiege.datasets.transformed import crop_and_resize
from flowsiege.diagnostics.models import check_models, compute_checked_flow, require_finite_flow
from flowsiege.errors import InputError
from flowsiege.evaluation.setup import DefendedModel, EvaluationSetup
from flowsiege.io.color import render_flow
from flowsiege.io.flows import check_flow_suffix, encode_flow
from flowsiege.io.images import check_image_suffix, encode_image, read_image, to_uint8
from flowsiege.io.outputs import OutputWriter, normalize_name
from flowsiege.models.base import FlowModel
from flowsiege.structures.batch import Batch, check_frames

Frame = str | Path | Tensor


@torch.no_grad()
def compute_pair_flow(config: FlowConfig, setup: EvaluationSetup, first: Frame, second: Frame) -> Tensor:
    """Return the (2,H,W) flow of one pair in pixels, on the CPU, and write it to any `config.out`.

    Args:
        config: The options.
        setup: What `config` names.
        first: An image file, or (3,H,W) RGB in [0,1].
        second: Likewise.
    """
    writes_image = config.out is not None and (
        config.colour or config.out.suffix.lower() in (".jpg", ".jpeg")
    )
    writer = OutputWriter(overwrite=config.overwrite, inputs=[first, second, config.weights])
    if config.out:
        if writes_image:
            check_image_suffix(config.out)
        else:
            check_flow_suffix(config.out)
        writer.check_paths([config.out])
    if isinstance(first, str | Path) and isinstance(second, str | Path):
        pair = FilePair(Path(first).name, Path(first).expanduser(), Path(second).expanduser()).read()
    else:
        pair = Batch(_load_frame(first), _load_frame(second), ("given",))
        check_frames(pair.frame1, pair.frame2)
    pair = crop_and_resize(pair, config.crop_size, config.resize_size).to(setup.device)
    check_models(setup, pair, quiet=False)
    model = setup.targets[0].model
    flow = require_finite_flow(compute_checked_flow(model, pair), model, pair)[0].cpu()
    log_diagnostics(model)
    if config.out and writes_image:
        writer.write_files({config.out: encode_image(render_flow(flow, config.scale), config.out.suffix)})
    elif config.out:
        writer.write_files({config.out: encode_flow(flow, config.out)})
    return flow


@torch.no_grad()
def defend_frame(
    image: Frame, target: DefendedModel, out: Path | None, maps: Path | None, *, overwrite: bool
) -> Tensor:
    """Return the (3,H,W) frame that a defense passes to the network.

    Args:
        image: An image file, or (3,H,W) RGB in [0,1].
        target: The network with the defense.
        out: An image file to write the frame to.
        maps: A directory for the defense's intermediate maps.
        overwrite: Whether to replace files that flowsiege did not write.
    """
    writer = OutputWriter(overwrite=overwrite, inputs=[image])
    if out:
        check_image_suffix(out)
        writer.check_paths([out])
    frames = _load_frame(image)
    defense = target.defense
    stages: dict[str, Tensor] = {}
    try:
        defended = defense(frames)[0] if defense else frames[0]
        if maps and defense:
            stages = defense.maps(frames) | {"marked": cast(Tensor, target.model.suspected(frames))}
    except InputError:
        raise
    except Exception as error:  # a user's defense may raise anything
        raise InputError(f"{target.label} failed on this frame: {describe_exception(error)}") from error
    log_diagnostics(target.model)
    if defense and defense.preserves_frames and not maps:
        log_message(
            "guard acts inside the network and changes no frame. --maps shows what it marks.", quiet=False
        )
    images = {maps / f"{name}.png": values[0] for name, values in stages.items()} if maps else {}
    if out:
        if normalize_name(str(out.resolve())) in {normalize_name(str(path.resolve())) for path in images}:
            raise InputError(f"{out} is also the path of one of the maps. Give another --out or --maps.")
        images[out] = defended
    writer.write_files({path: encode_image(to_uint8(values), path.suffix) for path, values in images.items()})
    return defended


def log_diagnostics(model: FlowModel) -> None:
    """Log the diagnostics of `model`, even in a quiet run."""
    for diagnostic in model.caveats:
        prefix = "Note" if diagnostic.severity == "info" else "Warning"
        log_message(f"{prefix}: {diagnostic.message}", quiet=False)


def _load_frame(frame: Frame) -> Tensor:
    """Return `frame` as (1,3,H,W)."""
    tensor = read_image(frame) if isinstance(frame, str | Path) else frame
    frames = tensor[None] if isinstance(tensor, Tensor) and tensor.ndim == 3 else tensor
    check_frames(frames)
    if len(frames) > 1:
        raise InputError(
            f"Expected one frame, not {len(frames)}. Call the network or defense itself on a batch."
        )
    return frames
