"""The zero-flow test of Ranjan et al. 2019: both frames are one noise image, so any flow is an error."""

import cv2
import torch
from torch import Tensor

from flowsiege._utils.seeding import create_generator
from flowsiege.commands.inspect.features import select_layers
from flowsiege.commands.shared.images import create_image_panel, render_heatmap
from flowsiege.evaluation.controls import create_noise_patch
from flowsiege.evaluation.setup import EvaluationSetup
from flowsiege.io.color import compute_color_scale, render_flow
from flowsiege.io.images import to_uint8
from flowsiege.metrics.pixelwise import compute_endpoint_error, compute_masked_mean
from flowsiege.models.layers import observe_layers
from flowsiege.runs.charts import Chart, Panel
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.parts import ResultPart
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.threat_models.base import concatenate_parameters
from flowsiege.threat_models.placement import PatchPlacement

MAX_LAYER_MAPS = 14
MAP_WIDTH = 320  # pixels
TITLE_SUFFIXES = {"none": "", "patch": ", patched"}  # by shown attack


def run_zero_flow_test(
    run: RunDirectory, setup: EvaluationSetup, patch: Tensor, frame_size: tuple[int, int], seed: int
) -> ResultPart:
    """Return the mean norm of the flow outside a centered patch, and a chart of the layers' activations.

    Args:
        run: Keeps the images.
        setup: With one target.
        patch: (4,h,w) RGBA in [0,1], on the model's device.
        frame_size: Height and width in pixels.
        seed: Of the image and of the noise control.
    """
    pairs = _render_pairs(patch, frame_size, seed)
    flows, norms = {}, {}
    for attack, pair in pairs.items():
        flows[attack], norms[attack] = _compute_flow_and_norms(setup, pair)
    mask = pairs["patch"].mask
    assert mask is not None
    mean_norms = {
        attack: compute_masked_mean(compute_endpoint_error(flow, torch.zeros_like(flow)), mask).item()
        for attack, flow in flows.items()
    }
    panels = [
        create_image_panel(run, f"frames{suffix}", to_uint8(pairs[attack].frame1[0]))
        for attack, suffix in TITLE_SUFFIXES.items()
    ]
    for layer in select_layers(list(norms["none"]), MAX_LAYER_MAPS, setup.network.matching or ()):
        layer_norms = {attack: norms[attack][layer] for attack in TITLE_SUFFIXES}
        panels += _create_layer_panels(run, layer, layer_norms, frame_size)
    scale = compute_color_scale(flows["none"][0], flows["patch"][0])
    for attack, suffix in TITLE_SUFFIXES.items():
        panels.append(create_image_panel(run, f"flow{suffix}", render_flow(flows[attack][0], scale)))
    note = (
        "Both frames are one noise image. Each layer shows the L2 norm of its features and its mean, on one "
        "scale."
    )
    chart = Chart(name="zero-flow", title="The zero-flow test", note=note, columns=4, panels=panels)
    return ResultPart(charts=[chart], summary={"zero_flow": mean_norms})


def _render_pairs(patch: Tensor, frame_size: tuple[int, int], seed: int) -> dict[str, AttackedBatch]:
    generator = create_generator(seed, "zero flow")
    frame = torch.from_numpy(generator.random((1, 3, *frame_size), dtype="float32")).to(patch.device)
    clean = Batch(frame, frame)
    top, left = ((outer - inner) // 2 for outer, inner in zip(frame_size, patch.shape[1:], strict=True))
    placement = PatchPlacement(position=(top, left))
    draw = placement.sample_parameters(generator, patch.shape[1:], clean)
    parameters = concatenate_parameters([draw], patch.device)
    patches = {"none": torch.zeros_like(patch), "noise": create_noise_patch(patch, seed), "patch": patch}
    return {attack: placement(rgba[None], clean, parameters) for attack, rgba in patches.items()}


def _compute_flow_and_norms(setup: EvaluationSetup, pair: AttackedBatch) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the flow of `pair`, and the (h,w) L2 norms of each layer's output at its first call."""
    norms = {}

    def record_norms(layer: str, call: int, output: Tensor) -> None:
        if call == 1:
            norms[layer] = output[0].float().square().sum(0).sqrt().nan_to_num(0, 0, 0)

    with observe_layers(setup.network, record_norms):
        flow = setup.targets[0].model.compute_flow(pair.frame1, pair.frame2)
    return flow.nan_to_num(0, 0, 0), norms


def _create_layer_panels(
    run: RunDirectory, layer: str, norms_by_attack: dict[str, Tensor], frame_size: tuple[int, int]
) -> list[Panel]:
    scale = max(float(norms.max()) for norms in norms_by_attack.values())
    map_size = MAP_WIDTH, max(1, MAP_WIDTH * frame_size[0] // frame_size[1])
    panels = []
    for attack, norms in norms_by_attack.items():
        image = cv2.resize(render_heatmap(norms, scale), map_size, interpolation=cv2.INTER_NEAREST)
        panels.append(create_image_panel(run, f"{layer}{TITLE_SUFFIXES[attack]}: {norms.mean():.3g}", image))
    return panels
