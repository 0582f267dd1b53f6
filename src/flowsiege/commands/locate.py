"""`flowsiege locate`: the deviation that a patch causes, by its position."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from torch import Tensor

from flowsiege.backends.dispatch import cache_forward
from flowsiege.commands.base import Command
from flowsiege.commands.shared.data import open_evaluation_set
from flowsiege.commands.shared.execution import execute_run
from flowsiege.commands.shared.images import create_image_panel, store_image
from flowsiege.commands.shared.placement import place_patches
from flowsiege.commands.shared.position_maps import GridPatch, evaluate_position_maps
from flowsiege.commands.shared.samples import create_evaluator
from flowsiege.commands.shared.setup import with_setup
from flowsiege.config.studies import LocateConfig
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.evaluation.controls import create_noise_patch
from flowsiege.evaluation.position_search import Cell
from flowsiege.evaluation.positions import PositionGrid
from flowsiege.evaluation.setup import EvaluationSetup
from flowsiege.io.color import compute_color_scale, render_flow
from flowsiege.io.images import to_uint8
from flowsiege.io.patches import encode_patch_file
from flowsiege.reporting.formatting import describe_epe_change, describe_extra_metrics, format_pixels
from flowsiege.runs.charts import Chart, Panel
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import Result
from flowsiege.runs.tables import describe_defense
from flowsiege.structures.finding import Finding
from flowsiege.threat_models.base import concatenate_parameters, render_attack

MAX_SHOWN_PAIRS = 3


def run_locate(config: LocateConfig, setup: EvaluationSetup) -> Result:
    """Evaluate the patch of `setup` and a noise control at the grid positions of `config`."""
    dataset, patch = open_evaluation_set(config), setup.components.patch
    assert patch is not None
    # The control is always searched, so that it adds only a fifth to the passes of a whole map.
    grid_patches = [
        GridPatch("noise", create_noise_patch(patch, config.seed), is_searched=True),
        GridPatch("patch", patch, is_searched=config.search),
    ]

    def measure_positions(run: RunDirectory) -> ResultPart:
        run.write_artifact("patch", "patch.png", encode_patch_file(patch))
        return evaluate_position_maps(run, config, setup, dataset, grid_patches)

    analyze = partial(_analyze_maps, config, setup, dataset, patch)
    return execute_run(config, setup, dataset, measure_positions, analyze)


def _analyze_maps(
    config: LocateConfig,
    setup: EvaluationSetup,
    dataset: TransformedDataset,
    patch: Tensor,
    run: RunDirectory,
    result: Result,
) -> ResultPart:
    """Return the charts of the pairs with the largest worst-case deviation, and the worst position."""
    samples = [sample for sample in result.samples if sample.attack == "patch"]
    indices = [index for index, sample in enumerate(samples) if sample.deviation_map]
    if not indices:
        return ResultPart()
    indices.sort(key=lambda index: -samples[index]["worst_deviation"])
    evaluator = create_evaluator(config, setup.components)
    threat_model = place_patches(config, setup.components, {"patch": patch})["patch"]
    map_panels, flow_panels, positions = [], [], []
    for index in indices[:MAX_SHOWN_PAIRS]:
        cached = cache_forward(setup.targets[0].model, dataset.read(index).to(setup.device))
        grid = PositionGrid(evaluator, cached, threat_model, config.stride)
        deviations = samples[index]["deviation_map"]
        row, column = divmod(int(np.nanargmax(np.array(deviations, float))), len(deviations[0]))
        map_panels.append(_create_map_panel(run, index, grid, deviations, (row, column)))
        flow_panels += _create_flow_panels(run, grid, (row, column))
        positions.append({"id": samples[index].id, "top": row * grid.stride, "left": column * grid.stride})
    note = (
        "Each cell lies at the patch's center, and the cross marks the worst position. The pairs with the "
        "largest deviation are shown."
    )
    charts = [
        Chart(name="map", title="Deviation by position", note=note, panels=map_panels),
        Chart(name="worst", title="At the worst position", columns=3, panels=flow_panels),
    ]
    return ResultPart(charts=charts, summary={"worst": positions[0]})


def _create_map_panel(
    run: RunDirectory,
    pair_index: int,
    grid: PositionGrid,
    deviations: list[list[float | None]],
    worst_cell: Cell,
) -> Panel:
    clean = grid.cached.clean
    center_y, center_x = ((side - 1) / 2 for side in grid.threat_model.size)
    return Panel(
        kind="map",
        title=f"Pair {clean.ids[0]}",
        values=deviations,
        unit="Deviation (px)",
        size=clean.size,
        y=[row * grid.stride + center_y for row in range(len(deviations))],
        x=[column * grid.stride + center_x for column in range(len(deviations[0]))],
        marked=worst_cell,
        picture=store_image(run, f"frame/{pair_index}", f"frame-{pair_index}", to_uint8(clean.frame1[0])),
    )


def _create_flow_panels(run: RunDirectory, grid: PositionGrid, cell: Cell) -> list[Panel]:
    clean = grid.cached.clean
    parameters = concatenate_parameters([grid.sample_parameters(cell)], clean.frame1.device)
    attacked = render_attack(grid.threat_model, clean, parameters)
    clean_flow = grid.cached.clean_flow[0]
    attacked_flow = grid.cached(attacked.frame1, attacked.frame2)[0]
    scale = compute_color_scale(clean_flow, attacked_flow)
    return [
        create_image_panel(run, f"Pair {clean.ids[0]}", to_uint8(attacked.frame1[0])),
        create_image_panel(run, "Clean flow", render_flow(clean_flow, scale)),
        create_image_panel(run, "Attacked flow", render_flow(attacked_flow, scale)),
    ]


def build_locate_findings(result: Result) -> Iterator[Finding]:
    """Yield the deviation in `result` at the worst position, and its statistics over all positions."""
    _, noise, patch = result.rows
    yield Finding(
        headline=f"At its worst position the patch{describe_defense(patch.defense)} moves the flow by "
        f"{format_pixels(patch.worst_deviation)}.",
        detail=f"Over the positions the mean is {format_pixels(patch.deviation)}, the median "
        f"{format_pixels(patch.median_deviation)} and the minimum {format_pixels(patch.best_deviation)}; "
        f"each is averaged over the pairs. A noise patch reaches {format_pixels(noise.deviation)} on average "
        f"and {format_pixels(noise.worst_deviation)} at worst."
        f"{describe_epe_change(patch.clean_epe, patch.epe)}{describe_extra_metrics(result, patch)}",
        defense=patch.defense,
    )


COMMAND = Command(LocateConfig, with_setup(run_locate), build_locate_findings)
